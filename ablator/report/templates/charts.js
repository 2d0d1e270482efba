// DOM construction and line charts for details.js. Strings always become text nodes, never markup.
"use strict";

const CHART = { width: 312, height: 180, left: 46, right: 12, top: 22, bottom: 32 };
const MAX_MARKED_POINT_COUNT = 60;
const SERIES_COLORS = ["#2f86c8", "#e08a00", "#14a07a", "#cc6fa5", "#8f7ad8", "#d5562b", "#7f9a1f", "#888888"];
const SVG_TAGS = new Set(["svg", "g", "line", "polyline", "circle", "text", "title"]);

function createElement(tag, attributes, ...children) {
  const element = document.createElementNS(`http://www.w3.org/${SVG_TAGS.has(tag) ? "2000/svg" : "1999/xhtml"}`, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

function getSeriesColor(index) {
  return SERIES_COLORS[index % SERIES_COLORS.length];
}

// Return round ticks that enclose `values`, and a function that maps a value to the range [start, end].
function createScale(values, start, end, minStep = 0) {
  let low = values.reduce((a, b) => Math.min(a, b));
  let high = values.reduce((a, b) => Math.max(a, b));
  if (low === high) [low, high] = [low - (Math.abs(low) / 20 || 1), high + (Math.abs(high) / 20 || 1)];
  const magnitude = 10 ** Math.floor(Math.log10((high - low) / 4));
  const step = Math.max(minStep, magnitude * [1, 2, 5, 10].find((factor) => factor * magnitude >= (high - low) / 4));
  const [first, last] = [Math.floor(low / step), Math.ceil(high / step)];
  const ticks = Array.from({ length: last - first + 1 }, (_, index) => Number(((first + index) * step).toPrecision(8)));
  return { ticks, map: (value) => start + ((value / step - first) / (last - first)) * (end - start) };
}

// Each of `lines` is { color, x, y }, where x and y are columns of formatted numbers. An empty text is skipped.
function createChart(xLabel, yLabel, lines) {
  const pointsByLine = lines.map(({ x, y }) => x.map((text, i) => [text, y[i]]).filter((point) => point.every(Boolean)));
  const points = pointsByLine.flat().map((point) => point.map(Number));
  if (!points.length || !points.flat().every(Number.isFinite)) return null;
  const { width, height, left, right, top, bottom } = CHART;
  const xScale = createScale(points.map(([x]) => x), left, width - right, 1);
  const yScale = createScale(points.map(([, y]) => y), height - bottom, top);
  const createText = (x, y, anchor, text) => createElement("text", { x, y, "text-anchor": anchor }, text);
  const formatTick = (tick) => tick.toLocaleString("en", { notation: tick >= 1e4 ? "compact" : "standard", maximumSignificantDigits: 6 });
  const createLine = (linePoints, index) => {
    const positions = linePoints.map(([x, y]) => [xScale.map(x), yScale.map(y)]);
    const createMarker = ([cx, cy], i) => createElement("circle", { cx, cy, r: 2.2 }, createElement("title", {}, linePoints[i].join(": ")));
    const markers = positions.length <= MAX_MARKED_POINT_COUNT ? positions.map(createMarker) : [];
    return createElement("g", { color: lines[index].color }, createElement("polyline", { points: positions.join(" ") }), markers);
  };
  return createElement(
    "svg",
    { class: "chart", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${yLabel} by ${xLabel}` },
    createText(0, 11, "start", yLabel),
    createText((left + width - right) / 2, height - 3, "middle", xLabel),
    xScale.ticks.map((tick) => createText(xScale.map(tick), height - bottom + 15, "middle", formatTick(tick))),
    yScale.ticks.map((tick) => [
      createElement("line", { x1: left, x2: width - right, y1: yScale.map(tick), y2: yScale.map(tick) }),
      createText(left - 5, yScale.map(tick) + 4, "end", formatTick(tick)),
    ]),
    pointsByLine.map(createLine),
  );
}
