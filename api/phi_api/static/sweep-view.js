// The view of one sweep, shared by the dashboard and the exported report.
// The report concatenates this module and its dependencies (see phi_api/dashboard.py). In those
// modules, each import must be on one line, and top-level names must be unique.
import { createElement, formatDuration, formatNumber, formatSignedNumber } from "./dom.js";
import { listWeightDetails, renderCard, renderDescriptionList, renderIfChanged } from "./dom.js";
import { renderJobStatus, renderTable, renderWrappedText } from "./dom.js";
import { createSweepCharts } from "./sweep-charts.js";
import { describeBands, hasEvaluatedLayers, renderLayerStrip } from "./verdicts.js";
import { renderVerdictBadge, renderVerdictLegend } from "./verdicts.js";

function quoteShellArgument(argument) {
  if (/^[\w./:@,=-]+$/.test(argument)) return argument;
  return `'${argument.replaceAll("'", "'\\''")}'`;
}

/** Format the `phisweep sweep` command that reproduces a sweep. */
function formatSweepCommand(spec) {
  const options = {
    revision: spec.revision,
    "corpus-id": spec.corpus,
    layers: spec.layers,
    budget: spec.budget,
    recipe: spec.recipe,
    steps: spec.steps,
    "kl-weight": spec.kl_weight,
    seed: spec.seed,
    seeds: spec.seeds,
    context: spec.context,
    precision: spec.precision,
    limits: JSON.stringify(spec.limits),
  };
  const flags = Object.entries(options)
    .filter(([, value]) => value != null)
    .map(([name, value]) => `--${name} ${quoteShellArgument(String(value))}`);
  return ["phisweep sweep", quoteShellArgument(spec.model), ...flags].join(" ");
}

function describeTrainingPlan(plan) {
  const steps = `${plan.steps} steps of ${plan.batch_tokens} tokens`;
  const corpusNote = plan.limited_by_corpus ? ", all that the corpus supports" : "";
  return `${steps}, from ${plan.train_tokens.toLocaleString()} tokens${corpusNote}`;
}

function renderProvenanceList({ provenance, baseline_loss: baselineLoss }) {
  const { model } = provenance;
  const versions = Object.entries(provenance.versions).map(
    ([name, version]) => `${name} ${version}`,
  );
  return renderDescriptionList({
    Model: `${model.name} (${model.architecture}, ${model.blocks} blocks of width ${model.width})`,
    Revision: model.revision,
    Corpus: `${provenance.corpus_label} (${provenance.corpus_hash})`,
    Training: describeTrainingPlan(provenance.plan),
    "Baseline loss": `${formatNumber(baselineLoss, 3)} nats per token`,
    Device: [provenance.device, model.precision, ...listWeightDetails(model)].join(", "),
    Versions: versions.join(", "),
  });
}

function renderProvenanceCard(sweep) {
  return renderCard(
    "Provenance",
    sweep.provenance && renderProvenanceList(sweep),
    createElement("h2", {}, "Repeat it"),
    createElement("pre", {}, formatSweepCommand(sweep.spec)),
  );
}

function renderLossDelta(result) {
  const interval = result.loss_delta_ci.map(formatSignedNumber).join(" to ");
  return [
    formatSignedNumber(result.loss_delta),
    createElement("br"),
    createElement("small", {}, interval),
  ];
}

function renderLayerCard(sweep, renderLayerActions) {
  if (!sweep.layers.length) return null;
  const headers = ["Layer", "Verdict", "Loss rise", "Mean KL", "Output KL", "Reason", "Time", ""];
  const rows = sweep.layers.map((result) => [
    `${result.layer}${result.layer === sweep.recommended_layer ? " ★" : ""}`,
    renderVerdictBadge(result.verdict, result.status),
    result.loss_delta_ci && renderLossDelta(result),
    result.verdict && formatNumber(result.mean_kl, 1),
    result.verdict && formatNumber(result.output_kl, 2),
    renderWrappedText(result.reason ?? result.error),
    result.seconds != null && formatDuration(result.seconds),
    result.verdict && renderLayerActions(result),
  ]);
  return renderCard("Layers", renderTable(headers, rows));
}

function renderSweepHeader({ id, spec, provenance }) {
  const details = [
    spec.name && spec.model,
    provenance?.corpus_label,
    `${spec.recipe} recipe`,
    `${spec.budget} budget`,
    `sweep ${id}`,
  ];
  return [
    createElement("h1", {}, spec.name ?? spec.model),
    createElement("p", { class: "muted" }, details.filter(Boolean).join(" · ")),
  ];
}

function renderBandCard(sweep) {
  if (!sweep.provenance) return null;
  return renderCard(
    hasEvaluatedLayers(sweep) ? describeBands(sweep) : "No verdict yet",
    sweep.advice && createElement("p", {}, sweep.advice),
    renderLayerStrip(sweep, sweep.provenance.model.blocks),
    renderVerdictLegend(),
  );
}

/**
 * Create the view of a sweep. It is empty until `update(sweep)` is called.
 * @param {*} actions Content shown under the status.
 * @param {function(object): *} renderLayerActions Renders the buttons of an evaluated layer.
 * @returns {{element: HTMLElement, update: function(object): Promise<void>}}
 */
export function createSweepView(actions = null, renderLayerActions = () => null) {
  const headerContainer = createElement("div");
  const statusContainer = createElement("div");
  const bandContainer = createElement("div");
  const layerContainer = createElement("div");
  const provenanceContainer = createElement("div");
  const charts = createSweepCharts();

  function update(sweep) {
    const isPrepared = Boolean(sweep.provenance);
    const statusState = [sweep.status, sweep.progress, sweep.waiting];
    const layerState = [sweep.status, sweep.layers.map((result) => result.status)];
    renderIfChanged(headerContainer, isPrepared, () => renderSweepHeader(sweep));
    renderIfChanged(statusContainer, statusState, () => renderJobStatus(sweep));
    renderIfChanged(bandContainer, layerState, () => renderBandCard(sweep));
    renderIfChanged(layerContainer, layerState, () => renderLayerCard(sweep, renderLayerActions));
    renderIfChanged(provenanceContainer, isPrepared, () => renderProvenanceCard(sweep));
    return charts.drawSweeps([sweep]);
  }

  const element = createElement(
    "div",
    {},
    headerContainer,
    statusContainer,
    actions,
    bandContainer,
    charts.element,
    layerContainer,
    provenanceContainer,
  );
  return { element, update };
}
