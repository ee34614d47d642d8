// Builds tables, and keeps every table's figures whole on a narrow screen.

// An input's text goes in as a text node, never as markup.
function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), className ? { className } : {});
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

const notKnown = () => make("span", "unknown", "not known");

// The first column names the row. A heading that is null is a bar's.
function table(headings, rows, total) {
  const line = (cells, tag) =>
    make("tr", "", cells.map((cell, column) => (column ? make(tag, headings[column] === null ? "wide" : "", cell) : make("th", "text", cell))));
  const parts = [make("thead", "", line(headings, "th")), make("tbody", "", rows.map((row) => line(row, "td")))];
  return make("div", "scroll", make("table", "", parts, total && make("tfoot", "", line(total, "td"))));
}

// A figure that is cut off reads as another figure. So where a table does not fit, its rows wrap,
// and each cell carries its heading.
function fitTables() {
  const tables = [...document.querySelectorAll(".scroll > table")];
  for (const one of tables) one.classList.remove("wrapped");
  const tooWide = tables.filter(({ parentElement: box }) => !page.printing && box.scrollWidth > box.clientWidth);
  for (const one of tooWide) {
    const headings = [...one.tHead.rows[0].cells].map((cell) => cell.innerText.replace(/\s+/g, " "));
    for (const row of one.querySelectorAll("tbody tr, tfoot tr")) {
      let column = 0;
      for (const cell of row.cells) {
        cell.dataset.heading = cell.colSpan > 1 ? "" : headings[column];
        column += cell.colSpan;
      }
    }
  }
  for (const one of tooWide) one.classList.add("wrapped");
}
