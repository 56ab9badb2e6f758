// Shows what the chosen line of a graph rests on: bars beside the text, and arcs in the margin.
for (const view of document.querySelectorAll(".graph")) {
  const { direct, total, lost, prune, start, findings, figures } = JSON.parse(view.dataset.graph);
  const lines = [...view.querySelectorAll(".node:not(.head)")];
  const svg = view.querySelector("svg");
  const first = lines.length - direct.length;
  let row = start;

  const drawBars = () => {
    const limit = largest([...direct[row], ...total[row]]) || 1;
    lines.forEach((line, node) => {
      line.classList.toggle("later", node > first + row);
      if (node >= first) line.setAttribute("aria-pressed", node === first + row);
      line.querySelectorAll(".bar").forEach((bar, column) => {
        const x = [direct, total][column][row][node];
        const width = (100 * Math.abs(x)) / limit;
        bar.lastChild.textContent = node >= first + row ? "" : figures[column][row][node];
        bar.firstChild.style.cssText = `width: ${width}%; background: ${colour(x, 0.6)}`;
      });
    });
    view.closest("section").querySelector(".finding").textContent = findings[row];
    const loss = lost?.[row] > 5e-4 ? `${lost[row].toFixed(3)} never reaches the prompt` : "";
    view.querySelector(".summary").textContent = loss;
  };

  const drawArcs = () => {
    const edges = direct.slice(0, row + 1).flatMap((weights, to) => {
      const onward = to === row ? 1 : total[row][first + to];
      return weights.map((weight, from) => ({ from, to: first + to, carried: weight * onward }));
    });
    const limit = largest(edges.map((edge) => edge.carried));
    const ys = lines.map((line) => line.offsetTop + line.offsetHeight / 2);
    const width = svg.clientWidth;
    svg.innerHTML = edges
      .filter(({ carried }) => carried && Math.abs(carried) >= prune * limit)
      .map(({ from, to, carried }) => {
        const reach = Math.sqrt((ys[to] - ys[from]) / (ys[first + row] - ys[0]));
        const x = width * (1 - 1.28 * reach);
        const stroke = colour(carried, to === first + row ? 0.9 : 0.35);
        return `<path d="M ${width} ${ys[from]} C ${x} ${ys[from]} ${x} ${ys[to]} ${width} ${ys[to]}"
          style="stroke: ${stroke}; stroke-width: ${0.5 + (6 * Math.abs(carried)) / limit}"/>`;
      })
      .join("");
  };

  lines.slice(first).forEach((line, index) =>
    line.addEventListener("click", () => {
      row = index;
      drawBars();
      drawArcs();
    }),
  );
  drawBars();
  drawArcs();
  new ResizeObserver(drawArcs).observe(svg.parentElement);
}
