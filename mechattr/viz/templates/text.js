const short = (x) => String(Number(x.toPrecision(3)));
const largest = (xs) => xs.reduce((most, x) => Math.max(most, Math.abs(x)), 0);
const colour = (x, alpha) => `rgb(var(--${x < 0 ? "negative" : "positive"}) / ${alpha})`;

// Colours each text by the chosen target's scores. A score of null is a unit that is not scored.
for (const view of document.querySelectorAll(".explanation")) {
  const buttons = [...view.querySelectorAll(".targets button")];
  const choices = JSON.parse(view.dataset.choices);
  const choose = (row) => {
    const { finding, table } = choices[row];
    view.closest("section").querySelector(".finding").textContent = finding;
    const figures = table.slice(1).flatMap((line) => line.slice(1));
    view.querySelectorAll("td").forEach((cell, i) => (cell.textContent = figures[i]));
    if (table.length) view.querySelector("th").textContent = table[0][0];
    buttons.forEach((button, i) => button.setAttribute("aria-pressed", i === row));
    for (const method of view.querySelectorAll(".method")) {
      const { scores, chosen } = JSON.parse(method.dataset.rows)[row];
      const limit = largest(scores);
      method.querySelectorAll(".text span").forEach((span, i) => {
        const score = scores[i];
        const strength = limit && (0.75 * Math.abs(score)) / limit;
        span.style.background = colour(score, strength);
        span.classList.toggle("unseen", score === null);
        span.classList.toggle("chosen", chosen.includes(i));
        span.title = `${span.textContent.trim()}: ${score === null ? "not scored" : short(score)}`;
      });
      method.querySelector(".low").textContent = method.querySelector(".unsigned") ? 0 : short(-limit);
      method.querySelector(".high").textContent = short(limit);
    }
  };
  buttons.forEach((button, i) => button.addEventListener("click", () => choose(i)));
  choose(Number(view.dataset.start));
}
