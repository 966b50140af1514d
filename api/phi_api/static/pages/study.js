// One study's page. Each study kind has a function that builds its charts and cards.
import {
  buildErrorBars,
  buildReferenceLine,
  buildTrace,
  createChartGrid,
  escapePlotlyText,
  getLineStyle,
} from "../charts.js";
import {
  createElement,
  formatNumber,
  renderCard,
  renderTable,
  renderWithInterval,
  renderWrappedText,
  setChildren,
} from "../dom.js";
import { renderFindingPage } from "../findings.js";
import { renderVerdictBadge } from "../verdicts.js";

const PHI_AXIS_TITLE = "PHi, nats per token";
const MAX_BAR_CHART_LAYERS = 3;
const COMPLEXITY_LEVEL_LABELS = ["simplest third", "middle third", "most complex third"];
const CORRELATION_LABELS = {
  r: "nothing held fixed",
  partial_r: "given loss",
  partial_r_given_length: "given loss and length",
};

/** Return a study's name, or a default title if it has none. */
export function getStudyTitle({ spec }) {
  const kind = spec.kind[0].toUpperCase() + spec.kind.slice(1);
  const details = spec.architecture ? `, ${spec.architecture}, seed ${spec.seed}` : "";
  return spec.name ?? `${kind} study${details}`;
}

function formatLayerLabel({ layer, verdict }) {
  return `layer ${layer} (${verdict})`;
}

function renderLayerHeading({ layer, verdict }) {
  return [`Layer ${layer} `, renderVerdictBadge(verdict)];
}

function formatBinRange({ low, high }) {
  return low === high ? String(low) : `${formatNumber(low, 2)}–${formatNumber(high, 2)}`;
}

function buildComplexityChart(layerResult, lossBins) {
  const traces = COMPLEXITY_LEVEL_LABELS.map((name, index) => {
    const records = lossBins.map((bin) => bin.levels[index] ?? {});
    return buildTrace(records, lossBins.map(formatBinRange), "phi", index, { name, type: "bar" });
  });
  const title = `PHi by complexity, ${formatLayerLabel(layerResult)}`;
  return { title, xTitle: "next-token loss", yTitle: PHI_AXIS_TITLE, traces };
}

function buildTaskChart(layerResult) {
  const traces = Object.entries(layerResult.tasks).map(([name, task], index) =>
    buildTrace([task], [task.loss], "phi", index, {
      name,
      mode: "markers",
      error_x: buildErrorBars([task.loss], [task.loss_ci]),
      marker: { color: getLineStyle(index).color, size: 13, symbol: index },
    }),
  );
  const title = `PHi against loss, ${formatLayerLabel(layerResult)}`;
  return { title, xTitle: "next-token loss", yTitle: PHI_AXIS_TITLE, traces };
}

function buildCorrelationChart(layers) {
  const useBars = layers.length <= MAX_BAR_CHART_LAYERS;
  const xValues = useBars ? layers.map(formatLayerLabel) : layers.map((result) => result.layer);
  const barOptions = useBars ? { type: "bar", textposition: "none" } : {};
  const overrides = { text: layers.map(formatLayerLabel), ...barOptions };
  const traces = Object.entries(CORRELATION_LABELS).map(([fieldName, label], index) =>
    buildTrace(layers, xValues, fieldName, index, { name: label, ...overrides }),
  );
  return {
    title: "Correlation by layer",
    xTitle: useBars ? "" : "layer",
    yTitle: "r, 95% interval",
    traces,
    shapes: [buildReferenceLine(0, "")],
  };
}

/** `getCorrelations` returns the record, within a layer's result, that holds its correlations. */
function renderCorrelationCard(layers, getCorrelations = (result) => result) {
  const fieldNames = [...Object.keys(CORRELATION_LABELS), "loss_r"];
  const headers = [
    "Layer",
    "Verdict",
    "Texts",
    ...Object.values(CORRELATION_LABELS),
    "loss itself",
  ];
  const rows = layers.map((result) => {
    const correlations = getCorrelations(result);
    const cells = fieldNames.map((fieldName) => renderWithInterval(correlations, fieldName));
    return [result.layer, renderVerdictBadge(result.verdict), correlations.texts, ...cells];
  });
  const variableName = layers[0].levels ? "the label" : "description length";
  return renderCard(`Correlation of PHi with ${variableName}`, renderTable(headers, rows));
}

function renderTaskCard(layerResult) {
  const rows = Object.entries(layerResult.tasks).map(([name, task]) => [
    name,
    renderWithInterval(task, "phi"),
    renderWithInterval(task, "loss"),
    renderWithInterval(task, "twin_loss"),
    name !== "in_context" && renderWithInterval(task, "in_context_lead"),
  ]);
  return renderCard(
    renderLayerHeading(layerResult),
    createElement("p", {}, layerResult.reason),
    renderTable(["Task", "PHi", "Loss", "Baseline loss", "Lead of in_context"], rows),
  );
}

function buildAutomataView({ layers }) {
  const chartSpecs = layers.flatMap((result) => [
    buildTaskChart(result),
    buildComplexityChart(result, result.complexity.bins),
  ]);
  const correlationCard = renderCorrelationCard(layers, (result) => result.complexity);
  return { chartSpecs, cards: [...layers.map(renderTaskCard), correlationCard] };
}

function buildComplexityView({ layers }) {
  const layerCharts = layers.map((result) => buildComplexityChart(result, result.bins));
  return {
    chartSpecs: [buildCorrelationChart(layers), ...layerCharts],
    cards: [renderCorrelationCard(layers)],
  };
}

function buildDifficultyView({ layers }, spec) {
  const traces = layers.map((result, index) => {
    const midpoints = result.levels.map((level) => (level.low + level.high) / 2);
    return buildTrace(result.levels, midpoints, "phi", index, { name: formatLayerLabel(result) });
  });
  const labelChart = {
    title: "PHi by label",
    xTitle: escapePlotlyText(spec.label),
    yTitle: PHI_AXIS_TITLE,
    traces,
  };
  return {
    chartSpecs: [labelChart, buildCorrelationChart(layers)],
    cards: [renderCorrelationCard(layers)],
  };
}

function renderSelectionCard(result, subsetLabels) {
  const rows = Object.entries(result.rules).map(([name, rule]) => [
    name,
    ...Object.keys(subsetLabels).map((fieldName) => renderWithInterval(rule, fieldName)),
  ]);
  return renderCard(
    renderLayerHeading(result),
    renderTable(["Rule", ...Object.values(subsetLabels)], rows),
    createElement(
      "p",
      {},
      "PHi adds ",
      renderWithInterval(result, "phi_gain", 3),
      " to the accuracy of loss and length. Its correlation with being right, given both, is ",
      renderWithInterval(result, "partial_r_given_length"),
      ".",
    ),
    createElement(
      "p",
      { class: "muted" },
      "Where lower loss is wrong, anything that rises with loss looks good. " +
        "Judge PHi by what it adds.",
    ),
  );
}

function buildSelectionView(result) {
  const subsetLabels = {
    accuracy: `all ${result.pairs} pairs`,
    where_loss_is_wrong: `the ${result.pairs_where_loss_is_wrong} pairs where lower loss is wrong`,
  };
  const ruleNames = Object.keys(result.rules);
  const ruleResults = Object.values(result.rules);
  const overrides = { type: "bar", name: formatLayerLabel(result) };
  const chartSpecs = Object.entries(subsetLabels).map(([fieldName, label], index) => ({
    title: `On ${label}`,
    xTitle: "",
    yTitle: "share picked right",
    traces: [buildTrace(ruleResults, ruleNames, fieldName, index, overrides)],
    shapes: [buildReferenceLine(0.5, "")],
    legendRows: 3,
  }));
  return { chartSpecs, cards: [renderSelectionCard(result, subsetLabels)] };
}

const VIEW_BUILDERS = {
  automata: buildAutomataView,
  complexity: buildComplexityView,
  difficulty: buildDifficultyView,
  selection: buildSelectionView,
};

function renderStudyResult(container, { spec, result }) {
  const { chartSpecs, cards } = VIEW_BUILDERS[result.kind](result, spec);
  const findingCard = renderCard("Finding", renderWrappedText(result.finding.replaceAll("`", "")));
  const chartGrid = createChartGrid();
  setChildren(container, findingCard, chartGrid.element, cards);
  return chartGrid.drawCharts(chartSpecs);
}

/** Render a study's status and result, and poll until it ends or `signal` aborts. */
export function renderStudyPage(root, signal, studyId) {
  return renderFindingPage(root, signal, `studies/${studyId}`, getStudyTitle, renderStudyResult);
}
