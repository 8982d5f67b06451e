// A click on a step, a cell or a rank shows its ledger and its lines. The page's data is in its attributes.
for (const job of document.querySelectorAll("article")) {
  const panel = job.querySelector(".panel");
  if (!panel) continue;
  const cells = [...job.querySelectorAll(".cells i[data-step]")];
  const show = (elements) => {
    job.querySelectorAll(".chosen").forEach((it) => it.classList.remove("chosen"));
    elements.forEach((it) => it.classList.add("chosen"));
    panel.textContent = elements.map((it) => `${it.title}\n${it.dataset.lines}`).join("\n\n");
    panel.scrollIntoView({ block: "nearest" });
  };
  for (const element of job.querySelectorAll(".heat [data-lines]")) {
    element.addEventListener("click", () => show([element]));
  }
  job.querySelector(".chart")?.addEventListener("click", ({ currentTarget: chart, clientX }) => {
    const { left, width } = chart.getBoundingClientRect();
    const [first, end, axis] = [chart.dataset.first, chart.dataset.end, chart.dataset.axis].map(Number);
    const step = first + ((end - first) * Math.max(0, (clientX - left) / width - axis)) / (1 - axis);
    const column = cells.reduce((best, it) => (it.dataset.step <= step ? Math.max(best, it.dataset.step) : best), 0);
    const busiest = cells.filter((it) => it.dataset.step == column).sort((one, other) => other.dataset.ms - one.dataset.ms);
    show(busiest.slice(0, 3));
  });
}
