// A swipe scrolls the page, until the reader chooses to zoom.
if (navigator.maxTouchPoints) {
  document.querySelectorAll(".js-plotly-plot").forEach((c) => Plotly.relayout(c, { dragmode: false }));
}

// In a narrow window, a chart's panels go one under another.
for (const chart of document.querySelectorAll(".js-plotly-plot")) {
  const count = chart.layout.meta?.panels ?? 1;
  if (count === 1) continue;
  const wide = { height: chart.layout.height };
  const narrow = { height: wide.height + 320 * Math.floor(count / 2) };
  for (let panel = 0; panel < count; panel++) {
    const [x, y] = ["xaxis", "yaxis"].map((axis) => axis + (panel ? panel + 1 : ""));
    const title = `annotations[${panel}]`;
    const top = 1 - panel / (count - 0.35);
    Object.assign(wide, {
      [`${x}.domain`]: chart.layout[x].domain,
      [`${y}.domain`]: chart.layout[y].domain,
      [`${title}.x`]: chart.layout.annotations[panel].x,
      [`${title}.y`]: chart.layout.annotations[panel].y,
    });
    Object.assign(narrow, {
      [`${x}.domain`]: [0, 1],
      [`${y}.domain`]: [Math.max(0, top - 0.65 / (count - 0.35)), top],
      [`${title}.x`]: 0.5,
      [`${title}.y`]: top,
    });
  }
  const isNarrow = matchMedia("(max-width: 600px)");
  const fit = () => {
    const layout = isNarrow.matches ? narrow : wide;
    chart.style.height = chart.parentElement.style.height = `${layout.height}px`;
    Plotly.relayout(chart, structuredClone(layout));
  };
  isNarrow.addEventListener("change", fit);
  if (isNarrow.matches) fit();
}

// A chart that is laid out for the window would run off the paper.
const resizeCharts = (width) => {
  for (const chart of document.querySelectorAll(".js-plotly-plot")) {
    Plotly.relayout(chart, { width, height: chart.layout.height });
  }
};
addEventListener("beforeprint", () => resizeCharts(680));
addEventListener("afterprint", () => resizeCharts(null));
