// The cohort's chart specifications for `chart.js`. `indices` are the rows of the scans to show.
"use strict";

// The scans at each level of a grouping, followed by those whose level is missing.
function splitByLevel(grouping, indices) {
  if (!grouping) return [{ name: "All scans", indices }];
  const levels = [...grouping.levels, "n/a"].map((name) => ({ name, indices: [] }));
  for (const i of indices) levels.at(grouping.codes[i]).indices.push(i);
  return levels.filter((level, n) => n < grouping.levels.length || level.indices.length);
}

function buildPointStyle(data, indices, totalCount, colour) {
  const size = totalCount > 1000 ? 3 : totalCount > 200 ? 5 : 7;
  const tooltips = indices.map((i) => data.scans.scan_id[i]);
  return { kind: "points", colour, size, tooltips, opacity: totalCount > 1000 ? 0.55 : 0.85 };
}

function buildAgeChart(data, measure, grouping, indices) {
  const withAge = indices.filter((i) => data.ages[i] !== null), bars = [], points = [];
  splitByLevel(grouping, withAge).forEach((level, n) => {
    const colour = data.colours[n % data.colours.length];
    const x = level.indices.map((i) => data.ages[i]);
    const getY = (seCount) => level.indices.map((i) => measure.values[i] + seCount * (measure.se?.[i] ?? 0));
    const label = grouping && level.name;
    bars.push({ kind: "segments", x, x2: x, y: getY(-1), y2: getY(1), colour, size: 1, opacity: 0.45 });
    points.push({ ...buildPointStyle(data, level.indices, withAge.length, colour), x, y: getY(0), label });
  });
  return { x_label: "Age", y_label: measure.name, marks: [...bars, ...points], aspect: 0.68 };
}

function computeQuantile(sorted, probability) {
  const position = probability * (sorted.length - 1), index = Math.floor(position);
  return sorted[index] + (position - index) * (sorted[Math.ceil(position)] - sorted[index]);
}

function buildDistributionChart(data, measure, grouping, indices, isColoured) {
  const GOLDEN_RATIO = 0.618034; // spreads the jitter evenly without random numbers
  const levels = splitByLevel(grouping, indices);
  const marks = levels.flatMap((level, row) => {
    if (!level.indices.length) return [];
    const x = level.indices.map((i) => measure.values[i]), sorted = x.toSorted((a, b) => a - b);
    const [low, median, high] = [0.25, 0.5, 0.75].map((p) => [computeQuantile(sorted, p)]);
    const y = x.map((_, n) => row + 0.55 * (((0.5 + n * GOLDEN_RATIO) % 1) - 0.5));
    const colour = isColoured ? data.colours[row % data.colours.length] : "#7b8594";
    return [
      { kind: "segments", x: low, x2: high, y: [row], y2: [row], colour: "#d9dee6", size: 30 },
      { ...buildPointStyle(data, level.indices, indices.length, colour), x, y },
      { kind: "segments", x: median, x2: median, y: [row - 0.42], y2: [row + 0.42], colour: "#1c2430", size: 2 },
    ];
  });
  const rows = levels.map((level) => `${level.name} (${level.indices.length})`);
  return { x_label: measure.name, y_label: "", marks, rows, rowPx: 38 };
}
