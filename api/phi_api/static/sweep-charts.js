// The charts of one or more sweeps. Each point's color and marker show its layer's verdict.
import { buildErrorBars, buildReferenceLine, createChartGrid, escapePlotlyText } from "./charts.js";
import { getLineStyle } from "./charts.js";
import { getEvaluatedLayers, hasEvaluatedLayers, VERDICT_STYLES } from "./verdicts.js";

/**
 * @typedef {object} Metric Accessors of a layer result.
 * @property {function(object): number} getValue
 * @property {function(object): number[]} getInterval
 */

/**
 * @typedef {object} XAxis
 * @property {string} title
 * @property {function(object, object): number} getValue Takes a layer result and its sweep.
 */

const LOSS_DELTA_METRIC = {
  getValue: (result) => result.loss_delta,
  getInterval: (result) => result.loss_delta_ci,
};
const MEAN_KL_METRIC = {
  getValue: (result) => result.mean_kl,
  getInterval: (result) => result.mean_kl_ci,
};
const LAYER_INDEX_AXIS = { title: "layer", getValue: (result) => result.layer };
const RELATIVE_DEPTH_AXIS = {
  title: "relative depth",
  getValue: (result, sweep) => (result.layer + 1) / sweep.provenance.model.blocks,
};
const MEAN_KL_AXIS = { title: "mean KL, nats per token", getValue: (result) => result.mean_kl };

function createControlRatioMetric(controlName) {
  return {
    getValue: (result) => result.controls[controlName]?.ratio,
    getInterval: (result) => result.controls[controlName]?.ratio_ci,
  };
}

function formatSweepLabel(sweep) {
  const name = sweep.spec.name ?? sweep.spec.model;
  return escapePlotlyText(`${name.slice(-40)} (${sweep.id.slice(0, 4)})`);
}

/** Build a trace with one point per evaluated layer of `sweep`. */
function buildLayerTrace(sweep, xAxis, metric, overrides) {
  const results = getEvaluatedLayers(sweep);
  const styles = results.map((result) => VERDICT_STYLES[result.verdict]);
  const yValues = results.map(metric.getValue);
  return {
    x: results.map((result) => xAxis.getValue(result, sweep)),
    y: yValues,
    text: results.map((result) => `layer ${result.layer}: ${result.verdict}`),
    hovertemplate: "%{y:.3f}, %{text}<extra></extra>",
    mode: "lines+markers",
    marker: {
      size: 10,
      color: styles.map((style) => style.color),
      symbol: styles.map((style) => style.marker),
    },
    error_y: buildErrorBars(yValues, results.map(metric.getInterval)),
    ...overrides,
  };
}

/** Build an empty trace per verdict, so that an exported chart has a legend for its markers. */
function buildVerdictLegendTraces(sweeps) {
  const verdicts = new Set(sweeps.flatMap(getEvaluatedLayers).map((result) => result.verdict));
  return Object.entries(VERDICT_STYLES)
    .filter(([verdict]) => verdicts.has(verdict))
    .map(([verdict, style]) => ({
      name: verdict,
      x: [null],
      y: [null],
      mode: "markers",
      marker: { size: 9, color: style.color, symbol: style.marker },
    }));
}

/** Build one trace per sweep, followed by the verdict legend. */
function buildSweepTraces(sweeps, xAxis, metric, overrides = {}) {
  const traces = sweeps.map((sweep, index) =>
    buildLayerTrace(sweep, xAxis, metric, {
      name: formatSweepLabel(sweep),
      showlegend: sweeps.length > 1,
      line: getLineStyle(index),
      ...overrides,
    }),
  );
  return [...traces, ...buildVerdictLegendTraces(sweeps)];
}

function buildLimitLines(sweeps, limitName) {
  const limits = new Set(sweeps.map((sweep) => sweep.spec.limits[limitName]));
  const labelAnchor = limitName === "loss_delta" ? "top" : "bottom";
  return [...limits].map((limit) => buildReferenceLine(limit, `limit ${limit}`, labelAnchor));
}

/** Build a chart per control for several sweeps, or a chart per group of controls for one. */
function buildControlCharts(sweeps, xAxis) {
  const buildChart = (title, traces, shapes = buildLimitLines(sweeps, "control_ratio")) => ({
    title,
    xTitle: xAxis.title,
    yTitle: "held-out PHi ÷ control's PHi",
    traces,
    shapes,
  });
  if (sweeps.length > 1) {
    const buildTraces = (name) => buildSweepTraces(sweeps, xAxis, createControlRatioMetric(name));
    return [
      buildChart("Shuffled control", buildTraces("shuffled")),
      buildChart("Repeated control", buildTraces("repeated")),
    ];
  }
  const buildControlTrace = (name, index) => {
    const overrides = { name, line: getLineStyle(index) };
    return buildLayerTrace(sweeps[0], xAxis, createControlRatioMetric(name), overrides);
  };
  const gatingTraces = ["shuffled", "repeated"].map(buildControlTrace);
  const oodTraces = ["random", "counting", "tables", "automata"].map(buildControlTrace);
  return [
    buildChart("Controls that gate the verdict", gatingTraces),
    buildChart("Controls never trained on", oodTraces, []),
  ];
}

function buildLossAgainstKlChart(sweeps) {
  const layerLabels = {
    mode: "markers+text",
    texttemplate: getEvaluatedLayers(sweeps[0]).map((result) => ` ${result.layer}`),
    textposition: "middle right",
    cliponaxis: false,
  };
  const overrides = sweeps.length > 1 ? {} : layerLabels;
  return {
    title: "Loss against KL",
    xTitle: MEAN_KL_AXIS.title,
    yTitle: "loss rise, nats per token",
    traces: buildSweepTraces(sweeps, MEAN_KL_AXIS, LOSS_DELTA_METRIC, overrides),
    shapes: buildLimitLines(sweeps, "loss_delta"),
  };
}

function buildLearningCurveChart(sweep) {
  const results = getEvaluatedLayers(sweep);
  const traces = results.map((result, index) => ({
    name: `${VERDICT_STYLES[result.verdict].glyph} ${result.layer}`,
    x: result.curve.map((point) => point.step),
    y: result.curve.map((point) => point.objective),
    hovertemplate: `%{y:.3f}, layer ${result.layer}: ${result.verdict}<extra></extra>`,
    mode: "lines",
    line: { color: `hsl(${30 + (230 * index) / results.length} 60% 50%)`, width: 1.6 },
  }));
  return { title: "Learning curves", xTitle: "step", yTitle: "held-out objective", traces };
}

function buildSweepChartSpecs(sweeps, xAxis) {
  const chartSpecs = [
    {
      title: "Loss rise",
      xTitle: xAxis.title,
      yTitle: "nats per token, 95% interval",
      traces: buildSweepTraces(sweeps, xAxis, LOSS_DELTA_METRIC),
      shapes: buildLimitLines(sweeps, "loss_delta"),
    },
    {
      title: "Mean KL",
      xTitle: xAxis.title,
      yTitle: "nats per token",
      traces: buildSweepTraces(sweeps, xAxis, MEAN_KL_METRIC),
    },
    ...buildControlCharts(sweeps, xAxis),
    buildLossAgainstKlChart(sweeps),
  ];
  if (sweeps.length === 1) chartSpecs.push(buildLearningCurveChart(sweeps[0]));
  return chartSpecs;
}

/**
 * Create the chart grid for sweeps. `drawSweeps(sweeps, useRelativeDepth)` omits sweeps that have
 * no verdict, and redraws only if the x-axis or the number of verdicts has changed.
 */
export function createSweepCharts() {
  const grid = createChartGrid();
  let drawnStateKey;

  async function drawSweeps(sweeps, useRelativeDepth = false) {
    const evaluatedSweeps = sweeps.filter(hasEvaluatedLayers);
    const layerCounts = evaluatedSweeps.map((sweep) => getEvaluatedLayers(sweep).length);
    const stateKey = JSON.stringify([useRelativeDepth, layerCounts]);
    if (!evaluatedSweeps.length || stateKey === drawnStateKey) return;
    drawnStateKey = stateKey;
    const verdictCount = buildVerdictLegendTraces(evaluatedSweeps).length;
    const legendRows = evaluatedSweeps.length > 1 ? evaluatedSweeps.length + verdictCount : 0;
    const xAxis = useRelativeDepth ? RELATIVE_DEPTH_AXIS : LAYER_INDEX_AXIS;
    const chartSpecs = buildSweepChartSpecs(evaluatedSweeps, xAxis);
    await grid.drawCharts(chartSpecs.map((chartSpec) => ({ ...chartSpec, legendRows })));
  }

  return { element: grid.element, drawSweeps };
}
