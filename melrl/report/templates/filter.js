// Hides the items that the form rules out, and the groups that are then empty. It only ever reads a model's text.
const form = document.querySelector("form");
if (form) {
  const items = [...document.querySelectorAll("[data-item]")];
  const apply = () => {
    const chosen = [...form.querySelectorAll("select")].filter((select) => select.value);
    const sought = form.elements.search.value.toLowerCase();
    const has = (node) => node?.textContent.toLowerCase().includes(sought);
    for (const item of items) {
      const shared = item.closest("[data-group]")?.querySelector("[data-shared]");
      const fits = chosen.every((select) => item.dataset[select.name] === select.value);
      item.hidden = !(fits && (!sought || has(item) || has(shared)));
    }
    for (const group of document.querySelectorAll("[data-group]")) {
      group.hidden = !group.querySelector("[data-item]:not([hidden])");
    }
    form.querySelector("output").value = `${items.filter((item) => !item.hidden).length} of ${items.length}`;
  };
  form.addEventListener("input", apply);
  form.addEventListener("submit", (event) => event.preventDefault());
  addEventListener("pageshow", apply);
}
