// Start the charts, the choices, the sorting of tables and the theme switch.

const charts = JSON.parse(document.getElementById("charts").textContent);
const KINDS = { lines: lineChart, bars: barChart, forecasts: forecastChart, maps: mapChart };
for (const figure of document.querySelectorAll("figure[data-chart]")) {
  const chart = charts[figure.dataset.chart];
  // A task each, so that a chart that cannot be drawn spares the others.
  queueMicrotask(() => KINDS[chart.kind](figure, chart));
}

for (const select of document.querySelectorAll(".choices > .pickers select")) {
  const choices = select.closest(".choices").querySelectorAll(":scope > .choice");
  select.onchange = () => choices.forEach((choice, place) => (choice.hidden = place !== select.selectedIndex));
}

function sortBy(heading) {
  const direction = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
  const body = heading.closest("table").tBodies[0];
  const words = new Intl.Collator("en", { numeric: true });
  const rows = [...body.rows].sort((...pair) => {
    const [a, b] = pair.map((row) => row.cells[heading.cellIndex]);
    const [x, y] = [a.dataset.value, b.dataset.value];
    if (x && y) return direction * (x - y);
    if (x || y) return x ? -1 : 1; // absent figures come last either way
    return direction * words.compare(a.textContent, b.textContent);
  });
  body.append(...rows);
}
for (const heading of document.querySelectorAll("th")) heading.onclick = () => sortBy(heading);

document.getElementById("theme").onclick = () => {
  const root = document.documentElement.dataset;
  const dark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.theme = dark ? "light" : "dark";
};
