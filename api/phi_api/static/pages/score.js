// Scores a pasted text, and shows per-token heatmaps of PHi and next-token loss.
import { getResource, pollResource, postResource } from "../api.js";
import {
  createElement,
  createSelect,
  formatNumber,
  isJobActive,
  renderError,
  renderField,
  renderNotice,
  renderPageLink,
  renderProgress,
  setChildren,
} from "../dom.js";
import { getEvaluatedLayers, hasEvaluatedLayers, renderVerdictBadge } from "../verdicts.js";

const SCORING_POLL_INTERVAL_MS = 200;
const MAX_HIGHLIGHT_OPACITY = 0.65;
const INDEX_OFFSETS_BY_KEY = { ArrowRight: 1, ArrowLeft: -1 };

/** Return the 2nd and 98th percentiles of `values`, so that outliers do not flatten the scale. */
function computeColorScale(values) {
  const sortedValues = [...values].sort((left, right) => left - right);
  const getQuantile = (fraction) => sortedValues[Math.floor(fraction * (values.length - 1))];
  return { low: getQuantile(0.02), high: getQuantile(0.98) };
}

function describeToken({ text, phi, loss }) {
  return `${JSON.stringify(text)}: PHi ${formatNumber(phi, 1)}, loss ${formatNumber(loss, 2)}`;
}

function renderToken(token, metricName, { low, high }) {
  const normalizedValue = (token[metricName] - low) / (high - low || 1);
  const opacity = MAX_HIGHLIGHT_OPACITY * Math.min(1, Math.max(0, normalizedValue));
  const style = `--highlight-opacity:${opacity.toFixed(2)}`;
  return createElement("span", { style, title: describeToken(token) }, token.text);
}

/** Render `tokens` highlighted by the field `metricName`, in the color `rgb` ("R G B"). */
function renderTokenHeatmap(tokens, metricName, title, rgb) {
  const scale = computeColorScale(tokens.map((token) => token[metricName] ?? 0));
  const tokenElements = tokens.map((token) => renderToken(token, metricName, scale));
  const tokenDetails = createElement(
    "p",
    { class: "token-details muted", "aria-live": "polite" },
    "Point at a token, or step with the arrow keys.",
  );
  let selectedIndex = -1;

  function selectToken(index) {
    if (!tokenElements[index]) return;
    tokenElements[selectedIndex]?.classList.remove("selected");
    tokenElements[index].classList.add("selected");
    tokenDetails.textContent = tokenElements[index].title;
    selectedIndex = index;
  }

  const attributes = {
    class: "tokens",
    tabindex: 0,
    style: `--highlight-rgb:${rgb}`,
    onmouseover: (event) => selectToken(tokenElements.indexOf(event.target)),
    onkeydown: (event) => selectToken(selectedIndex + (INDEX_OFFSETS_BY_KEY[event.key] ?? 0)),
  };
  const scaleCaption = `clear at ${formatNumber(scale.low, 1)}, deepest at ${formatNumber(scale.high, 1)} nats`;
  const header = createElement(
    "div",
    { class: "row space-between" },
    createElement("h2", {}, title),
    createElement("small", {}, scaleCaption),
  );
  const heatmap = createElement("div", attributes, tokenElements);
  return createElement("section", { class: "card" }, header, tokenDetails, heatmap);
}

function describeScore(result, layerIndex) {
  const phi = `mean PHi ${formatNumber(result.phi, 1)} nats per token`;
  const percentile =
    result.percentile == null
      ? ""
      : `, above ${formatNumber(result.percentile, 0)}% of held-out text of its length`;
  const loss = `Mean loss ${formatNumber(result.loss, 2)} over ${result.n_tokens} tokens`;
  return `layer ${layerIndex}: ${phi}${percentile}. ${loss}.`;
}

function renderTruncationNotice(tokenCount) {
  return renderNotice(
    `The first ${tokenCount} prompt tokens did not fit the sweep's context and were not seen. ` +
      "Sweep with a larger context.",
  );
}

function renderScoring(scoring) {
  if (isJobActive(scoring)) {
    return createElement("p", {}, renderProgress(scoring), " ", scoring.waiting);
  }
  if (!scoring.results) return renderError(scoring.error ?? "The scoring was cancelled.");
  const [result] = scoring.results;
  const description = describeScore(result, scoring.layer);
  return [
    createElement("p", { id: "score" }, renderVerdictBadge(result.verdict), ` ${description}`),
    result.unseen_prompt_tokens > 0 && renderTruncationNotice(result.unseen_prompt_tokens),
    createElement(
      "div",
      { class: "grid" },
      renderTokenHeatmap(result.tokens, "phi", "PHi", "230 120 20"),
      renderTokenHeatmap(result.tokens, "loss", "Next-token loss", "50 130 220"),
    ),
  ];
}

/** Return those of the recent sweeps and the requested sweep that have an evaluated layer. */
async function loadScorableSweeps(requestedSweepId) {
  const { items: sweeps } = await getResource("sweeps?limit=100");
  if (requestedSweepId && !sweeps.some((sweep) => sweep.id === requestedSweepId)) {
    sweeps.unshift(await getResource(`sweeps/${requestedSweepId}`));
  }
  return sweeps.filter(hasEvaluatedLayers);
}

function formatSweepOption({ id, spec }) {
  return `${id.slice(0, 4)} · ${spec.name ?? spec.model.split("/").at(-1)}`;
}

function renderLayerOptions(sweep) {
  return getEvaluatedLayers(sweep).map(({ layer, verdict }) => {
    const isRecommended = layer === sweep.recommended_layer;
    const label = `${layer}: ${verdict}${isRecommended ? ", recommended" : ""}`;
    return createElement("option", { value: layer, selected: isRecommended }, label);
  });
}

/** Render the scoring form. `requestedSweepId` optionally preselects a sweep. */
export async function renderScorePage(root, signal, requestedSweepId) {
  const heading = createElement("h1", {}, "Score text");
  const sweeps = await loadScorableSweeps(requestedSweepId);
  if (!sweeps.length) {
    const link = renderPageLink("new", "Start a sweep");
    setChildren(root, heading, renderNotice("Scoring needs a trained layer. ", link, "."));
    return;
  }
  const findSweep = (id) => sweeps.find((sweep) => sweep.id === id);
  const sweepOptions = sweeps.map((sweep) => [sweep.id, formatSweepOption(sweep)]);
  const sweepSelect = createSelect(sweepOptions, { oninput: updateLayerOptions });
  const layerSelect = createSelect([]);
  const allowFlaggedCheckbox = createElement("input", { type: "checkbox" });
  const promptInput = createElement("textarea", { rows: 2 });
  const textInput = createElement("textarea", { rows: 7, required: true });
  const resultContainer = createElement("div");
  const submitButton = createElement("button", { class: "primary" }, "Score");

  function updateLayerOptions() {
    setChildren(layerSelect, renderLayerOptions(findSweep(sweepSelect.value)));
  }

  function updateResult(scoring) {
    setChildren(resultContainer, renderScoring(scoring));
    return isJobActive(scoring);
  }

  async function submitScoring(event) {
    event.preventDefault();
    submitButton.disabled = true;
    try {
      const job = await postResource("scorings", {
        sweep: sweepSelect.value,
        layer: Number(layerSelect.value),
        allow_flagged: allowFlaggedCheckbox.checked,
        texts: [{ text: textInput.value, prompt: promptInput.value }],
      });
      await pollResource(`scorings/${job.id}`, signal, updateResult, SCORING_POLL_INTERVAL_MS);
    } catch (error) {
      setChildren(resultContainer, renderError(error.message));
    }
    submitButton.disabled = false;
  }

  const initialSweep =
    findSweep(requestedSweepId) ?? sweeps.find((sweep) => sweep.bands.length) ?? sweeps[0];
  sweepSelect.value = initialSweep.id;
  updateLayerOptions();
  const allowFlaggedLabel = createElement(
    "label",
    {},
    allowFlaggedCheckbox,
    " Allow a flagged layer",
  );
  const form = createElement(
    "form",
    { class: "card", onsubmit: submitScoring },
    createElement(
      "div",
      { class: "fields" },
      renderField("Sweep", sweepSelect),
      renderField("Layer", layerSelect),
    ),
    renderField("Prompt", promptInput, "Optional context that is not scored."),
    renderField("Text", textInput),
    createElement("div", { class: "row" }, submitButton, allowFlaggedLabel),
  );
  setChildren(root, heading, form, resultContainer);
}
