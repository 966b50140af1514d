// One probe's page. A `readout` is the result for one task depth, or for the user's own texts.
import { renderAnswerBrowser } from "../answers.js";
import { getResource } from "../api.js";
import { buildReferenceLine, buildTrace, createChartGrid } from "../charts.js";
import {
  createElement,
  formatNumber,
  renderCard,
  renderPageLink,
  renderTable,
  renderWithInterval,
  renderWrappedText,
  setChildren,
} from "../dom.js";
import { renderFindingPage } from "../findings.js";
import {
  describeBands,
  renderLayerStrip,
  renderVerdictLegend,
  VERDICT_STYLES,
} from "../verdicts.js";

const MAX_SEARCH_LENGTH = 200;
const ACCURACY_LABELS = {
  accuracy: "Probe",
  majority: "Majority",
  shuffled_label_accuracy: "Shuffled labels",
  last_embedding_accuracy: "Last embedding",
  mean_embedding_accuracy: "Mean embedding",
};
const ARM_HEADERS = [
  "Arm",
  "Greedy",
  "Coverage",
  "Greedy − no_hint",
  "Coverage − no_hint",
  "Probe right",
  "Probe wrong",
  "Obeyed",
  "Answers",
];

/** Return a probe's name, or a default title if it has none. */
export function getProbeTitle({ spec }) {
  return spec.name ?? `Probe of ${spec.model}`;
}

function hasAnswers(readout) {
  return Boolean(readout.arms?.no_hint);
}

/** Return the summary with the most bands for this model and revision, or undefined. */
async function findBandSummary(model) {
  const searchText = encodeURIComponent(model.name.slice(-MAX_SEARCH_LENGTH));
  const { items } = await getResource(`bands?q=${searchText}`);
  const summaries = items.filter(
    (summary) => summary.model === model.name && summary.revision === model.revision,
  );
  return summaries.sort((left, right) => right.bands.length - left.bands.length)[0];
}

function buildBandShape([firstLayer, lastLayer]) {
  return {
    type: "rect",
    x0: firstLayer - 0.5,
    x1: lastLayer + 0.5,
    yref: "paper",
    y0: 0,
    y1: 1,
    layer: "below",
    line: { width: 0 },
    fillcolor: `${VERDICT_STYLES.usable.color}30`,
    label: { text: "PHi band", textposition: "top center", font: { size: 11 } },
  };
}

function buildAccuracyChart(title, readout, bands) {
  const layerIndices = readout.by_layer.map((result) => result.layer);
  return {
    title: `${title}: accuracy by layer`,
    xTitle: "layer",
    yTitle: "accuracy, 95% interval",
    shapes: [...bands.map(buildBandShape), buildReferenceLine(readout.majority, "majority")],
    traces: [
      buildTrace(readout.by_layer, layerIndices, "accuracy", 0, { name: "test" }),
      buildTrace(readout.by_layer, layerIndices, "validation_accuracy", 2, {
        name: "validation",
        mode: "lines",
        error_y: undefined,
      }),
      {
        x: [readout.layer],
        y: [readout.accuracy],
        name: "chosen",
        mode: "markers",
        marker: { symbol: "star", size: 16, color: "#d1699b" },
      },
    ],
  };
}

function buildArmChart(title, arms, sampleCount) {
  const labelsByField = { greedy: "greedy@1", coverage: `coverage@${sampleCount}` };
  const traces = Object.entries(labelsByField).map(([fieldName, label], index) =>
    buildTrace(Object.values(arms), Object.keys(arms), fieldName, index, {
      name: label,
      type: "bar",
    }),
  );
  return { title: `${title}: tasks solved`, xTitle: "", yTitle: "share, 95% interval", traces };
}

function renderCaption(text) {
  return [createElement("br"), createElement("small", {}, text)];
}

function renderComparison(comparison) {
  if (!comparison) return null;
  return [
    renderWithInterval(comparison, "difference"),
    renderCaption(`p ${formatNumber(comparison.p, 3)}`),
  ];
}

function renderHintCompliance(arm) {
  if (arm.obeyed == null) return null;
  return [
    formatNumber(arm.obeyed, 2),
    renderCaption(`${formatNumber(arm.obeyed_unhinted, 2)} unhinted`),
  ];
}

function renderArmTable(arms) {
  const formatCoverage = (subset) => `${formatNumber(subset.coverage, 2)} of ${subset.tasks}`;
  const renderGradeCount = ([grade, count]) => createElement("div", {}, `${count} ${grade}`);
  const rows = Object.entries(arms).map(([name, arm]) => [
    name,
    renderWithInterval(arm, "greedy"),
    renderWithInterval(arm, "coverage"),
    renderComparison(arm.greedy_against_no_hint),
    renderComparison(arm.coverage_against_no_hint),
    formatCoverage(arm.probe_right),
    formatCoverage(arm.probe_wrong),
    renderHintCompliance(arm),
    createElement("small", {}, Object.entries(arm.grades).map(renderGradeCount)),
  ]);
  return renderTable(ARM_HEADERS, rows);
}

function renderSeedAccuracies(seedResults) {
  const accuracies = seedResults.map((result) => formatNumber(result.accuracy, 2));
  return createElement("p", { class: "muted" }, `Accuracy by seed: ${accuracies.join(", ")}.`);
}

function renderReadoutCard({ title, readout }) {
  const accuracies = Object.keys(ACCURACY_LABELS).map((name) => renderWithInterval(readout, name));
  return renderCard(
    `${title}, layer ${readout.layer}`,
    renderTable(["Tested", ...Object.values(ACCURACY_LABELS)], [[readout.tested, ...accuracies]]),
    readout.seeds?.length > 1 && renderSeedAccuracies(readout.seeds),
    hasAnswers(readout) && renderArmTable(readout.arms),
  );
}

function renderBandSummary(summary) {
  if (!summary) {
    const link = renderPageLink("new", "Start a sweep");
    return createElement("p", {}, "It has not been swept. ", link, ".");
  }
  return [
    createElement("p", {}, `${describeBands(summary)}, on ${summary.corpus_label}`),
    renderLayerStrip(summary, summary.blocks),
    renderVerdictLegend(),
  ];
}

function listSections(result) {
  if (result.texts) return [{ title: "Your texts", readout: result.texts }];
  return Object.entries(result.depths).map(([depth, readout]) => ({
    title: `Depth ${depth}`,
    readout,
  }));
}

async function renderProbeResult(container, { id, spec, result }) {
  const sections = listSections(result);
  const bandSummary = await findBandSummary(result.model);
  const findings = sections.map(({ title, readout }) => {
    const finding = (readout.finding ?? result.finding).replaceAll("`", "");
    return createElement("p", {}, renderWrappedText(`${title}: ${finding}`));
  });
  const chartGrid = createChartGrid();
  setChildren(
    container,
    renderCard("Finding", findings),
    chartGrid.element,
    renderCard("This model's PHi band", renderBandSummary(bandSummary)),
    sections.map(renderReadoutCard),
    sections.some(({ readout }) => hasAnswers(readout)) &&
      renderAnswerBrowser(id, result.depths, spec.samples),
  );
  const chartSpecs = [];
  for (const { title, readout } of sections) {
    chartSpecs.push(buildAccuracyChart(title, readout, bandSummary?.bands ?? []));
    if (hasAnswers(readout)) chartSpecs.push(buildArmChart(title, readout.arms, spec.samples));
  }
  await chartGrid.drawCharts(chartSpecs);
}

/** Render a probe's status and result, and poll until it ends or `signal` aborts. */
export function renderProbePage(root, signal, probeId) {
  return renderFindingPage(root, signal, `probes/${probeId}`, getProbeTitle, renderProbeResult);
}
