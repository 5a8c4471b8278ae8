// Filters and sorts the leaderboard. The address keeps the choice, so that a view can be linked to.
document.addEventListener("DOMContentLoaded", () => {
  const form = document.querySelector("#xb-board-filter");
  if (!form) return;
  const table = document.querySelector(".xb-board table");
  const headers = [...table.querySelectorAll("th[data-metric]")];
  const rows = [...table.tBodies[0].rows];
  const { checkpoint, metric } = form.elements;

  function sort(header, descending = header.dataset.better === "higher") {
    // A missing score goes last either way.
    const key = (row) => (descending ? -1 : 1) * row.cells[header.cellIndex].dataset.value;
    const scored = rows.filter((row) => !isNaN(key(row))).sort((a, b) => key(a) - key(b));
    table.tBodies[0].append(...scored, ...rows.filter((row) => isNaN(key(row))));
    for (const other of headers) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", descending ? "descending" : "ascending");
  }

  function filter() {
    const chosen = headers.find((header) => header.dataset.metric === metric.value);
    for (const header of headers) {
      for (const row of table.rows) row.cells[header.cellIndex].hidden = chosen && header !== chosen;
    }
    for (const row of rows) row.hidden = checkpoint.value && checkpoint.value !== row.dataset.checkpoint;
    if (chosen) sort(chosen);
    form.querySelector("output").textContent = `${rows.filter((row) => !row.hidden).length} of ${rows.length} rows`;
  }

  for (const header of headers) {
    header.querySelector("button").addEventListener("click", () => {
      const order = header.getAttribute("aria-sort");
      sort(header, order ? order === "ascending" : undefined);
    });
  }
  for (const select of [checkpoint, metric]) {
    select.value = new URLSearchParams(location.search).get(select.name) ?? select.value;
    select.selectedIndex = Math.max(select.selectedIndex, 0);
  }
  form.addEventListener("change", () => {
    history.replaceState(null, "", `?${new URLSearchParams(new FormData(form))}`);
    filter();
  });
  form.hidden = false;
  sort(headers[0]);
  filter();
});
