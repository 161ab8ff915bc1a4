// Tabs, and sorting, searching and unfolding tables. Text from the session is only ever read, never written as HTML.
"use strict";

const ROWS_PER_UNFOLDING = 100;

/** Calls back with a test for texts that hold every word in the search box of an element's section. */
function onSearch(element, callback) {
  const box = element.closest("section").querySelector("input[type=search]");
  const tell = () => {
    const words = box.value.toLowerCase().split(/\s+/).filter(Boolean);
    callback((text) => words.every((word) => text.toLowerCase().includes(word)));
  };
  box?.addEventListener("input", tell);
  if (box?.value) tell();
}

function sortRows(table, heading) {
  const isNumber = heading.classList.contains("number");
  const ascending = heading.ariaSort ? heading.ariaSort === "descending" : !isNumber;
  for (const other of table.tHead.rows[0].cells) other.ariaSort = null;
  heading.ariaSort = ascending ? "ascending" : "descending";

  const compare = isNumber ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
  const keyed = Array.from(table.tBodies[0].rows, (row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, key: (isNumber ? cell.dataset.n : cell.textContent) || null };
  });
  // Blank cells stay last in both directions.
  keyed.sort((a, b) => (a.key && b.key ? compare(a.key, b.key) * (ascending ? 1 : -1) : !a.key - !b.key));
  table.tBodies[0].append(...keyed.map(({ row }) => row));
}

function enliven(table) {
  const more = Object.assign(document.createElement("button"), { className: "more" });
  table.parentElement.after(more);
  let limit = Number(table.dataset.unfolded);
  let matches = () => true;

  const words = (row) => Array.from(row.querySelectorAll(".code, .text"), (it) => it.textContent).join(" ");
  const texts = new Map();
  function refresh() {
    let found = 0;
    for (const row of table.tBodies[0].rows) {
      if (!texts.has(row)) texts.set(row, words(row));
      row.hidden = !matches(texts.get(row)) || ++found > limit;
    }
    const rest = found - limit;
    const next = Math.min(rest, ROWS_PER_UNFOLDING);
    more.hidden = found > 0 && rest <= 0;
    more.disabled = found === 0;
    more.textContent = found ? `Show ${next} more` + (rest > next ? ` of ${rest}` : "") : "No row matches";
  }

  more.addEventListener("click", () => {
    limit += ROWS_PER_UNFOLDING;
    refresh();
  });
  table.tHead.addEventListener("click", ({ target }) => {
    sortRows(table, target.closest("th"));
    refresh();
  });
  onSearch(table, (test) => {
    matches = test;
    refresh();
  });
  refresh();
}

document.querySelectorAll("table[data-unfolded]").forEach(enliven);

for (const list of document.querySelectorAll("[role=tablist]")) {
  const panels = list.parentElement.querySelectorAll("[role=tabpanel]");
  for (const chosen of list.children) {
    chosen.addEventListener("click", () => {
      Array.from(list.children).forEach((tab, at) => {
        tab.ariaSelected = String(tab === chosen);
        panels[at].hidden = tab !== chosen;
      });
    });
  }
}
