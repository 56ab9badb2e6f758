// Prunes a neuron graph with its slider, and lists the inputs and outputs of the chosen node.
for (const view of document.querySelectorAll(".neurons")) {
  const { shares, levels, edges, nodes } = JSON.parse(view.dataset.graph);
  const paths = view.querySelectorAll("path");
  const shapes = [...view.querySelectorAll("[data-node]")];
  const slider = view.querySelector("input");

  const prune = () => {
    const kept = new Set(levels[slider.value]);
    const ends = new Set([...kept].flatMap((edge) => edges[edge]));
    paths.forEach((path, edge) => path.classList.toggle("pruned", !kept.has(edge)));
    for (const shape of shapes) {
      const stays = ends.has(Number(shape.dataset.node)) || shape.getAttribute("width") === "11";
      shape.classList.toggle("pruned", !stays);
    }
    const count = view.querySelectorAll("circle:not(.pruned)").length;
    const share = Math.round(100 * shares[slider.value]);
    slider.nextSibling.textContent = `to ${share}% of the influence: ${count} neurons are drawn`;
  };

  const table = (heading, lines) => {
    const made = document.createElement("table");
    [[heading, "carries"], ...lines].forEach((line, row) => {
      const cells = line.map((textContent, column) =>
        Object.assign(document.createElement(row && column ? "td" : "th"), { textContent }),
      );
      made.insertRow().append(...cells);
    });
    return made;
  };

  const choose = (chosen) => {
    const number = Number(chosen?.dataset.node);
    const own = nodes[number] ?? {};
    shapes.forEach((shape) => shape.classList.toggle("chosen", shape === chosen));
    paths.forEach((path, edge) => path.classList.toggle("near", edges[edge].includes(number)));
    view.querySelector(".panel p").textContent = own.about ?? "";
    const sides = [["Its inputs", own.in], ["Its outputs", own.out]].filter(([, lines]) => lines);
    view.querySelector(".tables").replaceChildren(...sides.map((side) => table(...side)));
  };

  for (const shape of shapes) {
    shape.tabIndex = 0;
    shape.addEventListener("focus", () => choose(shape));
  }
  view.querySelector("svg").addEventListener("click", (event) => {
    choose(event.target.closest("[data-node]"));
  });
  slider.addEventListener("input", prune);
  prune();
}
