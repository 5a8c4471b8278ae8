// Filters the ledger. The address keeps the choice, so that a view can be linked to.
document.addEventListener("DOMContentLoaded", () => {
  const form = document.querySelector("#xb-ledger-filter");
  if (!form) return;
  const selects = [...form.querySelectorAll("select")];

  function filter() {
    let [shown, all] = [0, 0];
    for (const paper of document.querySelectorAll("[data-paper]")) {
      const rows = [...paper.querySelectorAll("tr[data-outcome]")];
      for (const row of rows) {
        const own = { ...paper.dataset, ...row.dataset };
        row.hidden = selects.some(({ name, value }) => value && value !== own[name]);
      }
      for (const group of [paper, ...paper.querySelectorAll("tbody")]) {
        group.hidden = !group.querySelector("tr[data-outcome]:not([hidden])");
      }
      [shown, all] = [shown + rows.filter((row) => !row.hidden).length, all + rows.length];
    }
    form.querySelector("output").textContent = `${shown} of ${all} claims`;
  }

  for (const select of selects) {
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
  // The browser scrolled to the anchor before the rows were hidden, and the filters belong at the top.
  if (location.hash === "#the-claims") addEventListener("load", () => form.scrollIntoView({ behavior: "instant" }));
});
