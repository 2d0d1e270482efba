// Show the cells and runs behind a number, from the JSON of page_data.py. The URL fragment selects the view:
// #cells-N (the cells of a summary), #cell-N, #run-ID, or #table-7/cell-N (that cell, highlighted in its table).

const dialog = document.getElementById("details");
const VIEWS = { cells: renderSummary, cell: renderCell, run: renderRun };
let pageData = null;

function getPageData() {
  return (pageData ??= JSON.parse(document.getElementById("page-data").textContent));
}

function listSections(runId) {
  const { runs, sections, columns } = getPageData();
  const getColumn = (index) => columns[index].split("\0");
  return runs[runId].sections.map((index) => {
    const [title, series, plots, header, ...indices] = sections[index];
    return { title, series, plots, header: header === null ? null : getColumn(header), columns: indices.map(getColumn) };
  });
}

function createLink(href, text) {
  return createElement("a", { href }, text);
}

// `labelColumns` lists the indices of the columns that hold text instead of numbers.
function createTable(header, rows, labelColumns) {
  const createRow = (tag, cells) =>
    createElement("tr", {}, cells.map((cell, i) => createElement(tag, labelColumns.includes(i) ? { class: "label" } : {}, cell)));
  const body = createElement("tbody", {}, rows.map((row) => createRow("td", row)));
  return createElement("table", {}, createElement("thead", {}, createRow("th", header)), body);
}

// `lines` are { color, section }, whose sections have the same `series`. Return a chart for each quantity.
function createCharts(lines) {
  const { header, plots } = lines[0].section;
  const getColumn = ({ section }, name) => section.columns[section.header.indexOf(name)] ?? [];
  const charts = plots.map(([x, y]) => {
    const series = lines.map((line) => ({ color: line.color, x: getColumn(line, header[x]), y: getColumn(line, header[y]) }));
    return createChart(header[x], header[y], series);
  });
  return createElement("div", { class: "charts" }, charts);
}

function renderSection(section) {
  const rows = section.columns[0].map((_, row) => section.columns.map((column) => column[row]));
  let content;
  if (!section.header) {
    content = createElement("dl", {}, rows.map(([name, value]) => [createElement("dt", {}, name), createElement("dd", {}, value)]));
  } else if (section.plots.length && rows.length > 1) {
    const values = createElement("details", {}, createElement("summary", {}, "Values"), createTable(section.header, rows, []));
    content = [createCharts([{ color: getSeriesColor(0), section }]), values];
  } else {
    content = createTable(section.header, rows, [0]);
  }
  return createElement("section", {}, createElement("h3", {}, section.title), content);
}

function renderLocations(cellIndex) {
  return getPageData().cells[cellIndex].locations.map(([location, label]) => {
    const href = `#${location.toLowerCase().replace(" ", "-")}/cell-${cellIndex}`;
    if (!location) return createElement("div", {}, `${label} (no table shows this value)`);
    return createElement("div", {}, createLink(href, location), label && `: ${label}`);
  });
}

function renderRevisionWarning(cells) {
  const { runs } = getPageData();
  const scoredRuns = cells.flatMap((cell) => cell.seeds.map(([runId]) => runs[runId])).filter((run) => run.revisions.length);
  const revisions = new Set(scoredRuns.flatMap((run) => run.revisions));
  return revisions.size > 1 && createElement("p", { class: "note warning" }, `Mixed code versions: ${[...revisions].join(", ")}.`);
}

// Return a table with the mean and each seed's value of the cells at `indices`, for each distinct subject.
function renderCellTables(indices) {
  const { cells } = getPageData();
  return [...new Set(indices.map((index) => cells[index].subject))].map((subject) => {
    const rows = indices.filter((index) => cells[index].subject === subject).map((index) => [
      renderLocations(index),
      createLink(`#cell-${index}`, cells[index].mean),
      cells[index].seeds.map(([runId, , value]) => [createLink(`#run-${runId}`, value), " "]),
    ]);
    return [createElement("p", {}, subject), createTable(["cell", "mean", "by seed"], rows, [0, 2])];
  });
}

function renderSummary(index) {
  const { summaries, cells } = getPageData();
  if (!Object.hasOwn(summaries, index)) return null;
  const [title, indices] = summaries[index];
  return [
    createElement("h2", {}, title),
    createElement("p", { class: "note" }, `The ${indices.length} cells behind this number. A seed's value leads to its run.`),
    renderRevisionWarning(indices.map((cellIndex) => cells[cellIndex])),
    renderCellTables(indices),
  ];
}

function renderSeedCharts(cell) {
  const sectionsBySeed = cell.seeds.map(([runId]) => listSections(runId));
  const figures = [cell.series, "history"].map((series) => {
    const lines = sectionsBySeed
      .map((sections, index) => ({ color: getSeriesColor(index), section: sections.find((s) => s.series === series) }))
      .filter((line) => line.section?.columns[0].length > 1);
    return lines.length > 0 && createElement("section", {}, createElement("h3", {}, lines[0].section.title), createCharts(lines));
  });
  return createElement("div", { class: "charts" }, figures);
}

function renderCell(index) {
  const { cells, runs } = getPageData();
  if (!Object.hasOwn(cells, index)) return null;
  const cell = cells[index];
  const rows = cell.seeds.map(([runId, seed, value], position) => [
    [cell.seeds.length > 1 && createElement("span", { style: `color: ${getSeriesColor(position)}` }, "●\u00a0"), seed ?? "none"],
    value,
    createLink(`#run-${runId}`, runId.slice(0, 8)),
    runs[runId].revision,
  ]);
  return [
    createElement("h2", {}, `${cell.mean}: ${cell.subject}`),
    renderLocations(index),
    renderRevisionWarning([cell]),
    createTable(["seed", "value", "run", "code version"], rows, [3]),
    cell.seeds.length > 1 ? renderSeedCharts(cell) : renderRun(cell.seeds[0][0]),
  ];
}

function renderRun(runId) {
  const { runs } = getPageData();
  if (!Object.hasOwn(runs, runId)) return null;
  const run = runs[runId];
  return [
    createElement("h2", {}, run.heading),
    run.note && createElement("p", { class: "warning" }, run.note),
    createElement("p", { class: "note" }, createElement("code", {}, `ablator show ${runId}`), " prints this record."),
    createElement("div", { class: "sections" }, listSections(runId).map(renderSection)),
    run.cells.length > 0 && [createElement("h3", {}, "Cells"), renderCellTables(run.cells)],
  ];
}

// Scroll to the section `anchor`, and highlight its cells that show the same score of the runs of cell `index`.
function highlightCell(anchor, index) {
  const { cells } = getPageData();
  const section = document.getElementById(anchor);
  if (!section || !Object.hasOwn(cells, index)) return;
  const runIds = new Set(cells[index].seeds.map(([runId]) => runId));
  const links = [...section.querySelectorAll("table:not([hidden]) a[href^='#cell-']")].filter((link) => {
    const other = cells[link.hash.slice("#cell-".length)];
    return other.subject === cells[index].subject && other.seeds.some(([runId]) => runIds.has(runId));
  });
  for (const link of links) link.parentElement.classList.add("highlighted");
  (links[0] ?? section).scrollIntoView({ block: links.length ? "center" : "start" });
}

function showFragment() {
  for (const cell of document.querySelectorAll(".highlighted")) cell.classList.remove("highlighted");
  const [, anchor, view, key] = location.hash.match(/^#(?:([\w-]+)\/)?(cells|cell|run)-(\w+)$/) ?? [];
  if (!view || anchor) {
    dialog.close("navigation");
    if (anchor) highlightCell(anchor, key);
    return;
  }
  const content = VIEWS[view](key) ?? createElement("p", {}, `This report has no ${view} ${key}.`);
  dialog.querySelector("article").replaceWith(createElement("article", {}, content));
  document.getElementById("back").hidden = !dialog.open;
  dialog.returnValue = "";
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
}

addEventListener("hashchange", showFragment);
document.getElementById("back").addEventListener("click", () => history.back());
dialog.addEventListener("click", (event) => event.target === dialog && dialog.close()); // a click on the backdrop
// Remove the fragment of a dismissed view, so that the same link opens it again.
dialog.addEventListener("close", () => {
  if (!dialog.open && dialog.returnValue !== "navigation") history.pushState(null, "", location.href.split("#")[0]);
});
showFragment();
