// Colours each text by the chosen target's scores. A score of null is a unit that is not scored.
const short = (x) => String(Number(x.toPrecision(3)));
for (const view of document.querySelectorAll(".explanation")) {
  const buttons = [...view.querySelectorAll(".targets button")];
  const choose = (row) => {
    buttons.forEach((button, i) => button.setAttribute("aria-pressed", i === row));
    for (const method of view.querySelectorAll(".method")) {
      const { scores, chosen } = JSON.parse(method.dataset.rows)[row];
      const limit = scores.reduce((most, score) => Math.max(most, Math.abs(score)), 0);
      method.querySelectorAll(".text span").forEach((span, i) => {
        const score = scores[i];
        const strength = limit && (0.75 * Math.abs(score)) / limit;
        span.style.background = `rgb(var(--${score < 0 ? "negative" : "positive"}) / ${strength})`;
        span.classList.toggle("unseen", score === null);
        span.classList.toggle("chosen", chosen.includes(i));
        span.title = `${span.textContent.trim()}: ${score === null ? "not scored" : short(score)}`;
      });
      method.querySelector(".low").textContent = short(-limit);
      method.querySelector(".high").textContent = short(limit);
    }
  };
  buttons.forEach((button, i) => button.addEventListener("click", () => choose(i)));
  choose(Number(view.dataset.start));
}
