// Fit each table to the window or the printed page, so that no column is clipped or covered.
// A wide table is split into blocks of columns, each with the label columns. A summary on a phone, or a table whose
// labels leave no room for a column, is stacked: each of its rows becomes a list of headers and values.
"use strict";

const PRINT_WIDTH_EM = 63; // 186 mm at 8 pt, less a margin for rounding
const MAX_LABEL_WIDTH_EM = 26;
const MAX_LABEL_FRACTION = 0.36;
const MIN_SUMMARY_WIDTH_EM = 45;
const panels = [...document.querySelectorAll(".panel")];
let fittedWindowWidth = null; // null while printing

function sumValues(values) {
  return values.reduce((total, value) => total + value, 0);
}

// Return the [start, end) ranges of the fewest blocks of at most `maxWidth`, with widths as even as possible.
function splitColumns(widths, firstColumn, maxWidth) {
  const splitGreedily = (limit) => {
    const ranges = [[firstColumn, firstColumn + 1]];
    for (let column = firstColumn + 1; column < widths.length; column++) {
      const range = ranges.at(-1);
      if (sumValues(widths.slice(range[0], column + 1)) <= limit) range[1]++;
      else ranges.push([column, column + 1]);
    }
    return ranges;
  };
  const blockCount = splitGreedily(maxWidth).length;
  let limit = maxWidth;
  while (limit > 1 && splitGreedily(limit - 1).length === blockCount) limit--;
  return splitGreedily(limit);
}

function copyColumns(table, labelCount, [start, end]) {
  const block = table.cloneNode(true);
  for (const row of block.rows) {
    [...row.cells].forEach((cell, column) => column < labelCount || (start <= column && column < end) || cell.remove());
  }
  return block;
}

function stackRows(panel, table) {
  const headerRows = [...table.tHead.rows];
  for (const cell of table.querySelectorAll("td")) {
    cell.dataset.header = headerRows.map((row) => row.cells[cell.cellIndex].textContent.trim()).join(" ").trim();
    cell.classList.toggle("empty", !cell.textContent.trim());
  }
  panel.classList.add("stacked");
}

function fitPanel(panel, widths, availableWidth) {
  if (sumValues(widths) <= availableWidth) return;
  const table = panel.firstElementChild;
  const labelCount = table.rows[0].querySelectorAll(".label").length;
  const maxWidth = availableWidth - sumValues(widths.slice(0, labelCount));
  const isNarrowSummary = panel.classList.contains("summary") && availableWidth < MIN_SUMMARY_WIDTH_EM;
  if (isNarrowSummary || Math.max(0, ...widths.slice(labelCount)) > maxWidth) {
    stackRows(panel, table);
  } else {
    panel.append(...splitColumns(widths, labelCount, maxWidth).map((range) => copyColumns(table, labelCount, range)));
    table.hidden = true;
  }
}

// All widths are in em. Reads and writes are batched, so that the browser computes few layouts.
function fitPanels(isPrinting) {
  fittedWindowWidth = isPrinting ? null : innerWidth;
  if (!panels.length) return;
  for (const panel of panels) {
    panel.replaceChildren(panel.firstElementChild);
    panel.firstElementChild.hidden = false;
    panel.classList.remove("stacked");
  }
  document.body.classList.add("measuring");
  const fontSize = parseFloat(getComputedStyle(panels[0].firstElementChild).fontSize);
  const availableWidth = isPrinting ? PRINT_WIDTH_EM : (panels[0].parentElement.clientWidth - 1) / fontSize;
  const labelWidth = Math.min(MAX_LABEL_WIDTH_EM, MAX_LABEL_FRACTION * availableWidth);
  document.body.style.setProperty("--label-width", `${labelWidth}em`);
  const widths = panels.map((panel) =>
    [...panel.firstElementChild.rows[0].cells].map((cell) => cell.getBoundingClientRect().width / fontSize),
  );
  document.body.classList.remove("measuring");
  panels.forEach((panel, index) => fitPanel(panel, widths[index], availableWidth));
}

fitPanels(false);
addEventListener("resize", () => fittedWindowWidth !== null && fittedWindowWidth !== innerWidth && fitPanels(false));
addEventListener("beforeprint", () => fitPanels(true));
addEventListener("afterprint", () => fitPanels(false));
