// Renders the specifications of `chart.py` as SVG, at the width of their container.
// Text is inserted only as text nodes, never as markup.
"use strict";

const ROW_PX = 24, CHARACTER_PX = 6.8, HOVER_RADIUS_PX = 12;
const chartsByContainer = new Map();

function readJson(id) {
  return JSON.parse(document.getElementById(id).textContent);
}

function populateNode(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function createHtml(tag, attributes = {}, ...children) {
  return populateNode(document.createElement(tag), attributes, children);
}

function createSvg(tag, attributes = {}, ...children) {
  return populateNode(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// A linear scale from the range of `values` to pixels, with round ticks about `tickPx` apart.
function createAxis(values, startPx, endPx, tickPx) {
  let low = Infinity, high = -Infinity;
  for (const value of values) {
    if (value !== null) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  if (low > high) [low, high] = [0, 1];
  const padding = 0.04 * (high - low || Math.abs(high) || 1);
  [low, high] = [low - padding, high + padding];
  const targetStep = (high - low) / Math.max(Math.abs(endPx - startPx) / tickPx, 3);
  const power = 10 ** Math.floor(Math.log10(targetStep));
  const step = power * [1, 2, 5, 10].find((n) => 1.4 * n * power >= targetStep);
  const ticks = [];
  for (let i = Math.ceil(low / step); i * step <= high; i++) ticks.push(+(i * step).toPrecision(9));
  return { toPixel: (value) => startPx + ((value - low) / (high - low)) * (endPx - startPx), ticks };
}

function buildPathData(mark, toX, toY) {
  const formatPoint = (x, y) => `${toX(x).toFixed(1)} ${toY(y).toFixed(1)}`;
  const indices = [...mark.x.keys()].filter((i) =>
    [mark.x[i], mark.y[i], mark.x2?.[i], mark.y2?.[i]].every((value) => value !== null));
  if (!indices.length) return "";
  const points = indices.map((i) => formatPoint(mark.x[i], mark.y[i]));
  switch (mark.kind) {
    case "points":
      return points.map((point) => `M${point}h0.01`).join("");
    case "segments":
      return indices.map((i, n) => `M${points[n]}L${formatPoint(mark.x2[i], mark.y2[i])}`).join("");
    case "area":
    case "band": {
      const returning = indices.toReversed().map((i) => formatPoint(mark.x[i], mark.y2?.[i] ?? 0));
      return `M${[...points, ...returning].join("L")}Z`;
    }
    default:
      return `M${points.join("L")}`;
  }
}

function createMarkElement(mark, toX, toY) {
  const isFilled = ["area", "band"].includes(mark.kind);
  return createSvg("path", {
    d: buildPathData(mark, toX, toY),
    fill: isFilled ? mark.colour : "none",
    stroke: isFilled ? "none" : mark.colour,
    opacity: mark.opacity ?? 1,
    "stroke-width": mark.size,
    "stroke-linejoin": "round",
    "stroke-linecap": mark.kind === "points" ? "round" : "butt",
    "stroke-dasharray": mark.dashed ? "5 3" : "none",
  });
}

// Shows the entry of `mark.tooltips` under the pointer; a click passes it to `chart.onSelect`.
function addTooltips(container, svg, chart, toX, toY) {
  const tooltip = createHtml("div", { class: "tooltip", hidden: "" });
  container.append(tooltip);
  function findNearest(event) {
    const box = svg.getBoundingClientRect();
    const [left, top] = [event.clientX - box.left, event.clientY - box.top];
    let nearest = null, minDistance = HOVER_RADIUS_PX;
    for (const mark of chart.marks) {
      mark.tooltips?.forEach((name, i) => {
        const distance = Math.hypot(toX(mark.x[i]) - left, toY(mark.y[i]) - top);
        if (distance < minDistance) [nearest, minDistance] = [name, distance];
      });
    }
    return [nearest, Math.min(left, box.width - 120), top];
  }
  svg.addEventListener("pointermove", (event) => {
    const [name, left, top] = findNearest(event);
    Object.assign(tooltip, { hidden: name === null, textContent: name });
    Object.assign(tooltip.style, { left: `${left}px`, top: `${top - 16}px` });
  });
  svg.addEventListener("pointerleave", () => (tooltip.hidden = true));
  svg.addEventListener("click", (event) => {
    const [name] = findNearest(event);
    if (name !== null) chart.onSelect(name);
  });
}

function drawChart(container, chart) {
  chartsByContainer.set(container, chart);
  const width = container.clientWidth || 600, rows = chart.rows ?? [], rowPx = chart.rowPx ?? ROW_PX;
  const maxLength = Math.max(0, ...rows.map((row) => row.length));
  const left = rows.length ? Math.min(CHARACTER_PX * maxLength + 14, 0.52 * width) : chart.y_label ? 58 : 40;
  const [top, right] = [6, width - 10];
  const bottom = top + (rows.length ? rowPx * rows.length : Math.max(width * chart.aspect - 46, 70));
  const collectValues = (...keys) => chart.marks.flatMap((mark) => keys.flatMap((key) => mark[key] ?? []));
  const xAxis = createAxis(collectValues("x", "x2"), left, right, 70);
  const yAxis = rows.length
    ? { toPixel: (row) => top + (row + 0.5) * rowPx, ticks: [...rows.keys()] }
    : createAxis(collectValues("y", "y2"), bottom, top, 45);

  const name = [chart.y_label, chart.x_label].filter(Boolean).join(" against ");
  const svg = createSvg("svg", { viewBox: `0 0 ${width} ${bottom + 40}`, role: "img", "aria-label": name });
  const addText = (text, x, y, anchor, attributes) =>
    svg.appendChild(createSvg("text", { x, y, "text-anchor": anchor, ...attributes }, text));
  const addGridLine = (d) => svg.append(createSvg("path", { d, stroke: "#e9ecf1" }));
  for (const tick of xAxis.ticks) {
    addGridLine(`M${xAxis.toPixel(tick)} ${top}V${bottom}`);
    addText(tick, xAxis.toPixel(tick), bottom + 15, "middle");
  }
  const maxCharacters = Math.round((left - 14) / CHARACTER_PX);
  for (const tick of yAxis.ticks) {
    const text = rows[tick] ?? String(tick);
    const truncated = rows.length && text.length > maxCharacters ? `${text.slice(0, maxCharacters - 1)}…` : text;
    addGridLine(`M${left} ${yAxis.toPixel(tick)}H${right}`);
    addText(truncated, left - 6, yAxis.toPixel(tick) + 4, "end").append(createSvg("title", {}, text));
  }
  const centre = Math.min((left + right) / 2, width - (chart.x_label.length * CHARACTER_PX) / 2);
  addText(chart.x_label, centre, bottom + 34, "middle");
  addText(chart.y_label, -(top + bottom) / 2, 11, "middle", { transform: "rotate(-90)" });
  svg.append(...chart.marks.map((mark) => createMarkElement(mark, xAxis.toPixel, yAxis.toPixel)));

  const legendEntries = chart.marks.filter((mark) => mark.label).map((mark) =>
    createHtml("span", {}, createHtml("i", { style: `background: ${mark.colour}` }), mark.label));
  container.classList.add("chart");
  container.replaceChildren(createHtml("div", { class: "legend" }, ...legendEntries), svg);
  if (chart.onSelect) addTooltips(container, svg, chart, xAxis.toPixel, yAxis.toPixel);
}

function redrawCharts() {
  chartsByContainer.forEach((chart, container) => drawChart(container, chart));
}

for (const [name, chart] of Object.entries(readJson("charts"))) {
  drawChart(document.querySelector(`[data-chart="${name}"]`), chart);
}
addEventListener("resize", redrawCharts);
matchMedia("print").addEventListener("change", redrawCharts); // fires in the printed page's layout
