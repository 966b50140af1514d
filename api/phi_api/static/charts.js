// Plotly charts, and helpers that build their traces.
import { createElement } from "./dom.js";

/**
 * @typedef {object} ChartSpec
 * @property {string} title Unique within a grid.
 * @property {string} xTitle
 * @property {string} yTitle
 * @property {object[]} traces Plotly traces.
 * @property {object[]} [shapes] Plotly shapes.
 * @property {number} [legendRows] Number of legend rows to add height for.
 */

const SERIES_COLORS = ["#3b82c4", "#d1699b", "#7a8794", "#2aa5a5", "#a9843f", "#8b78e0"];
const LINE_DASHES = ["solid", "dash", "dot", "dashdot", "longdash", "longdashdot"];
const BAR_PATTERNS = ["", "/", "."];
const ANNOTATION_COLOR = "#8a94a0";
// Over fewer layers than this, Plotly's automatic ticks can be fractional.
const MIN_LAYER_RANGE_FOR_AUTO_TICKS = 12;

let plotlyLoaded;

function loadPlotly() {
  // An exported report has Plotly inline. The dashboard fetches it on first use.
  plotlyLoaded ??=
    window.Plotly ??
    new Promise((resolve, reject) => {
      const attributes = { src: "static/plotly.min.js", onload: resolve, onerror: reject };
      document.head.append(createElement("script", attributes));
    });
  return plotlyLoaded;
}

/** Escape user text for a Plotly label, in which some HTML tags are interpreted. */
export function escapePlotlyText(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

/** Return the Plotly `line` style of a series. Styles repeat after six series. */
export function getLineStyle(seriesIndex) {
  return {
    color: SERIES_COLORS[seriesIndex % SERIES_COLORS.length],
    dash: LINE_DASHES[seriesIndex % LINE_DASHES.length],
    width: 1.6,
  };
}

function getMarkerStyle(seriesIndex, traceType) {
  const { color } = getLineStyle(seriesIndex);
  if (traceType !== "bar") return { color, size: 8, symbol: seriesIndex % SERIES_COLORS.length };
  const shape = BAR_PATTERNS[seriesIndex % BAR_PATTERNS.length];
  return {
    color: `${color}88`,
    line: { color, width: 1 },
    pattern: { shape, fillmode: "overlay", fgcolor: color, solidity: 0.15 },
  };
}

/** Build Plotly error bars. `intervals[i]` is `[lower, upper]` for `values[i]`, or null. */
export function buildErrorBars(values, intervals) {
  const getDistances = (boundIndex) =>
    values.map((value, index) => {
      const interval = intervals[index];
      return interval ? Math.abs(interval[boundIndex] - value) : 0;
    });
  return {
    array: getDistances(1),
    arrayminus: getDistances(0),
    color: ANNOTATION_COLOR,
    thickness: 1,
    width: 3,
  };
}

/**
 * Build a Plotly trace with error bars.
 * @param {object[]} records One per point.
 * @param {Array} xValues One per point.
 * @param {string} fieldName The field that holds y. Its `_ci` field holds the interval.
 * @param {number} seriesIndex Selects the color, dash and marker.
 * @param {object} overrides Plotly trace properties.
 */
export function buildTrace(records, xValues, fieldName, seriesIndex, overrides = {}) {
  const yValues = records.map((record) => record[fieldName]);
  const intervals = records.map((record) => record[`${fieldName}_ci`]);
  return {
    x: xValues,
    y: yValues,
    error_y: buildErrorBars(yValues, intervals),
    mode: "lines+markers",
    line: getLineStyle(seriesIndex),
    yhoverformat: ".3f",
    marker: getMarkerStyle(seriesIndex, overrides.type),
    ...overrides,
  };
}

/** Build a dashed horizontal line. `labelAnchor` is the edge of the label that touches it. */
export function buildReferenceLine(yValue, label, labelAnchor = "bottom") {
  return {
    type: "line",
    xref: "paper",
    x0: 0,
    x1: 1,
    y0: yValue,
    y1: yValue,
    line: { color: ANNOTATION_COLOR, dash: "dash", width: 1 },
    label: {
      text: label,
      textposition: "end",
      yanchor: labelAnchor,
      font: { size: 11, color: ANNOTATION_COLOR },
    },
  };
}

function buildAxis(title) {
  return {
    title: { text: title, standoff: 8 },
    gridcolor: "#8883",
    zeroline: false,
    automargin: true,
  };
}

function buildLayout(chartSpec, textColor) {
  const xValues = chartSpec.traces.flatMap((trace) => trace.x).filter((value) => value != null);
  const needsIntegerTicks =
    chartSpec.xTitle === "layer" &&
    Math.max(...xValues) - Math.min(...xValues) < MIN_LAYER_RANGE_FOR_AUTO_TICKS;
  return {
    xaxis: { ...buildAxis(chartSpec.xTitle), dtick: needsIntegerTicks ? 1 : undefined },
    yaxis: buildAxis(chartSpec.yTitle),
    shapes: chartSpec.shapes,
    font: { color: textColor, family: "system-ui, sans-serif", size: 12 },
    paper_bgcolor: "#0000",
    plot_bgcolor: "#0000",
    margin: { t: 10, r: 10, b: 40, l: 50 },
    showlegend: true,
    legend: { orientation: "h", y: 1.02, yanchor: "bottom" },
    uirevision: chartSpec.xTitle, // Preserves the user's zoom until the x-axis changes.
  };
}

function downloadChart(chartSpec, format) {
  const layout = { ...buildLayout(chartSpec, "#111"), paper_bgcolor: "#fff" };
  const filename = chartSpec.title.toLowerCase().replaceAll(" ", "-");
  const options = { format, filename, width: 640, height: 400, scale: format === "png" ? 3 : 1 };
  return Plotly.downloadImage({ data: chartSpec.traces, layout }, options);
}

function createChart(title) {
  const plot = createElement("div", {
    class: "plot",
    role: "img",
    "aria-label": `${title}. The table holds its figures.`,
  });
  let currentSpec;

  function renderDownloadButton(format) {
    const attributes = {
      class: "small",
      "aria-label": `${title} as ${format}`,
      onclick: () => downloadChart(currentSpec, format),
    };
    return createElement("button", attributes, format.toUpperCase());
  }

  function drawChart(chartSpec) {
    currentSpec = chartSpec;
    plot.style.height = `${18 + (chartSpec.legendRows ?? 0) * 1.2}rem`;
    const layout = buildLayout(chartSpec, getComputedStyle(document.body).color);
    return Plotly.react(plot, chartSpec.traces, layout, {
      responsive: true,
      displayModeBar: false,
    });
  }

  const buttons = createElement(
    "span",
    {},
    renderDownloadButton("svg"),
    " ",
    renderDownloadButton("png"),
  );
  const header = createElement(
    "div",
    { class: "row space-between" },
    createElement("h2", {}, title),
    buttons,
  );
  return { element: createElement("section", { class: "card" }, header, plot), drawChart };
}

/**
 * Create a grid of charts. `drawCharts` updates a chart in place if its title was drawn before.
 * @returns {{element: HTMLElement, drawCharts: function(ChartSpec[]): Promise<void>}}
 */
export function createChartGrid() {
  const element = createElement("div", { class: "grid" });
  const chartsByTitle = new Map();

  async function drawCharts(chartSpecs) {
    await loadPlotly();
    for (const { title } of chartSpecs) {
      if (!chartsByTitle.has(title)) chartsByTitle.set(title, createChart(title));
    }
    element.replaceChildren(...chartSpecs.map(({ title }) => chartsByTitle.get(title).element));
    for (const chartSpec of chartSpecs) {
      await chartsByTitle.get(chartSpec.title).drawChart(chartSpec);
    }
  }

  return { element, drawCharts };
}
