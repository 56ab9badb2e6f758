// A plain link to an anchor would leave a notebook's frame, and would find the first of two views.
for (const view of document.querySelectorAll(".citations")) {
  view.addEventListener("click", (event) => {
    const link = event.target.closest("a");
    if (!link) return;
    event.preventDefault();
    const target = view.querySelector(`[id="${link.getAttribute("href").slice(1)}"]`);
    for (const old of view.querySelectorAll(".chosen")) old.classList.remove("chosen");
    target.classList.add("chosen");
    target.closest("details")?.setAttribute("open", "");
    target.scrollIntoView({ block: "center" });
  });
}
