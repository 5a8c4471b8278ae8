// Filters the ledger by paper and verdict. The address keeps the choice, so that a view can be linked to.
document.addEventListener("DOMContentLoaded", () => {
  const form = document.querySelector(".xb-filter");
  if (!form) return;
  const { paper, verdict } = form.elements;

  function filter() {
    let [shown, all] = [0, 0];
    for (const group of document.querySelectorAll("[data-paper]")) {
      const rows = [...group.querySelectorAll("tbody tr")];
      for (const row of rows) {
        const own = row.querySelector(".xb-verdict").textContent;
        row.hidden = !["", group.dataset.paper].includes(paper.value) || !["", own].includes(verdict.value);
      }
      const count = rows.filter((row) => !row.hidden).length;
      group.hidden = !count;
      [shown, all] = [shown + count, all + rows.length];
    }
    form.querySelector("output").textContent = `${shown} of ${all} claims`;
  }

  for (const select of [paper, verdict]) {
    select.value = new URLSearchParams(location.search).get(select.name) ?? "";
    select.selectedIndex = Math.max(select.selectedIndex, 0);
  }
  form.addEventListener("change", () => {
    const chosen = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
    history.replaceState(null, "", `?${chosen}`);
    filter();
  });
  form.hidden = false;
  filter();
});
