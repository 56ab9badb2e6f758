// Colours the players and joins each set's members by arcs, which follow the text as it wraps.
for (const view of document.querySelectorAll(".arcs")) {
  const { scores, sets } = JSON.parse(view.dataset.arcs);
  const spans = [...view.querySelectorAll(".players span")];
  const svg = view.querySelector("svg");
  const limit = largest(scores);
  spans.forEach((span, i) => {
    span.style.background = colour(scores[i], limit && (0.75 * Math.abs(scores[i])) / limit);
    span.title = `${span.textContent}: ${short(scores[i])}`;
  });
  view.querySelector(".low").textContent = short(-limit);
  view.querySelector(".high").textContent = short(limit);

  const curve = (from, to) => {
    const frame = svg.getBoundingClientRect();
    const [a, b] = [from, to].map((i) => spans[i].getClientRects()[0]);
    if (view.classList.contains("listed")) {
      const [y0, y1] = [a, b].map((box) => box.top + box.height / 2 - frame.top);
      const x = a.left - frame.left;
      const bend = x - Math.min(1.3 * x, 20 + 0.5 * (y1 - y0));
      return `M${x} ${y0} C${bend} ${y0} ${bend} ${y1} ${x} ${y1}`;
    }
    const [x0, x1] = [a, b].map((box) => box.left + box.width / 2 - frame.left);
    const wraps = b.top > a.bottom;
    const [y0, y1] = [(wraps ? a.bottom : a.top) - frame.top, b.top - frame.top];
    const rise = 58 - 44 * Math.exp(-Math.abs(x1 - x0) / 200);
    return `M${x0} ${y0} C${x0} ${y0 + (wraps ? rise : -rise)} ${x1} ${y1 - rise} ${x1} ${y1}`;
  };
  let chosen = null;
  const draw = () => {
    const paths = sets.map(([players, score], i) => {
      const d = players.slice(1).map((to, at) => curve(players[at], to)).join("");
      const stroke = colour(score, chosen === null || chosen === i ? 0.85 : 0.1);
      return `<path d="${d}" style="stroke: ${stroke}" stroke-width="${1 + 6 * Math.abs(score / sets[0][1])}"/>`;
    });
    svg.innerHTML = paths.reverse().join("");
  };
  [...view.querySelectorAll("tr")].slice(1).forEach((row, i) => {
    row.tabIndex = 0;
    const states = { pointerenter: i, focus: i, pointerleave: null, blur: null };
    for (const [event, state] of Object.entries(states)) {
      row.addEventListener(event, () => { chosen = state; draw(); });
    }
  });
  new ResizeObserver(draw).observe(view);
  draw();
}
