// Whatever pointing shows can also be had by a tap, or by focusing and then the arrow keys.
const plain = (html) => {
  const parsed = new DOMParser().parseFromString(String(html).replaceAll("<br>", " "), "text/html");
  return parsed.body.textContent;
};

// Rows of { text, element }. A text is a function, as it follows the chosen target.
const rowsOf = (area) => {
  const chart = area.querySelector(".js-plotly-plot");
  if (chart) return chart._fullData.flatMap((trace, i) => rowsOfTrace(trace, chart.calcdata[i]));
  const items = (parent) =>
    [...parent.querySelectorAll("[title], path:has(title)")].map((element) => ({
      element,
      text: () => (element.title || element.textContent).replaceAll("\n", ", "),
    }));
  const rows = area.querySelectorAll("tr, .hit");
  return [...(rows.length ? rows : [area])].map(items).filter((row) => row.length);
};

const rowsOfTrace = (trace, points) => {
  const item = (name, value) => ({
    text: () => `${plain(name)}: ${Number.isFinite(value) ? short(value) : "not scored"}`,
  });
  if (trace.type === "heatmap") {
    return [...points[0].z].map((row, y) => [...row].map((z, x) => item(trace.text[y][x], z)));
  }
  if (trace.hovertext) return []; // A link, which the table lists.
  return [points.map((point) => item(`${trace.name} at ${short(point.x)}`, point.y))];
};

for (const area of document.querySelectorAll("[data-inspect]")) {
  const output = area.closest("section").querySelector("output");
  let [row, column] = [0, -1];
  const clear = () => {
    area.querySelector(".inspected")?.classList.remove("inspected");
    output.textContent = "";
  };
  const show = (rows) => {
    clear();
    row = Math.max(0, Math.min(row, rows.length - 1));
    column = Math.max(0, Math.min(column, rows[row].length - 1));
    const { element, text } = rows[row][column];
    element?.classList.add("inspected");
    element?.scrollIntoView({ block: "nearest", inline: "nearest" });
    output.textContent = text();
  };
  area.tabIndex = 0;
  area.addEventListener("blur", clear);
  area.addEventListener("focus", () => (output.textContent = "The arrow keys read the values."));
  area.addEventListener("keydown", (event) => {
    const moves = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };
    const rows = event.key in moves ? rowsOf(area) : [];
    if (!rows.length) return;
    event.preventDefault();
    [row, column] = [row + moves[event.key][0], column + moves[event.key][1]];
    show(rows);
  });
  area.addEventListener("click", (event) => {
    const rows = area.matches(".chart") ? [] : rowsOf(area);
    rows.forEach((items, y) => {
      const x = items.findIndex(({ element }) => element.contains(event.target));
      if (x < 0) return;
      [row, column] = [y, x];
      show(rows);
    });
  });
}

for (const area of document.querySelectorAll(".scroll")) {
  const mark = () => area.classList.toggle("wider", area.scrollWidth > area.clientWidth + 2);
  new ResizeObserver(() => requestAnimationFrame(mark)).observe(area);
}
