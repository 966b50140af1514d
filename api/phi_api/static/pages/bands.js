// The front page. Each `summary` is an item of GET /v1/bands: the merged results of the sweeps
// that share a model and its settings.
import { getResource } from "../api.js";
import {
  createElement,
  createSelect,
  listWeightDetails,
  renderError,
  renderNotice,
  renderPageLink,
  setChildren,
} from "../dom.js";
import {
  describeBands,
  getEvaluatedLayers,
  renderLayerStrip,
  renderVerdictLegend,
} from "../verdicts.js";

const PAGE_SIZE = 40;

/** Describe the main settings of `summary`, and any that differ among `modelSummaries`. */
function describeSettings(summary, modelSummaries) {
  const isVarying = (name) =>
    modelSummaries.some((other) => JSON.stringify(other[name]) !== JSON.stringify(summary[name]));
  const varyingLimits = Object.entries(summary.limits).filter(([name, value]) =>
    modelSummaries.some((other) => other.limits[name] !== value),
  );
  const corpusHash = isVarying("corpus_hash") ? ` (${summary.corpus_hash.slice(0, 6)})` : "";
  const descriptions = [
    summary.corpus_label + corpusHash,
    `${summary.recipe}, ${summary.budget}`,
    `revision ${summary.revision.slice(0, 7)}`,
    (summary.kl_weight !== 1 || isVarying("kl_weight")) && `KL weight ${summary.kl_weight}`,
    ...["steps", "context", "precision"]
      .filter(isVarying)
      .map((name) => `${name} ${summary[name]}`),
    ...listWeightDetails(summary),
    ...varyingLimits.map(([name, value]) => `${name} limit ${value}`),
  ];
  return descriptions.filter(Boolean).join(" · ");
}

/** Return the sorted indices of the layers whose verdicts differ within or between summaries. */
function findDisagreeingLayers(summaries) {
  const resultsByLayer = Map.groupBy(
    summaries.flatMap(getEvaluatedLayers),
    (result) => result.layer,
  );
  const hasDisagreement = (results) =>
    results.some((result) => result.disagreement || result.verdict !== results[0].verdict);
  return [...resultsByLayer.keys()]
    .filter((layerIndex) => hasDisagreement(resultsByLayer.get(layerIndex)))
    .sort((left, right) => left - right);
}

/** `fullWidthBlockCount` is the number of blocks that fills the row, or null for any number. */
function renderBandRow(summary, modelSummaries, fullWidthBlockCount) {
  const link = renderPageLink(`sweeps/${summary.latest_sweep}`, describeBands(summary));
  const sweepCount = summary.sweeps > 1 && ` · ${summary.sweeps} sweeps`;
  const settings = createElement(
    "small",
    {},
    describeSettings(summary, modelSummaries),
    sweepCount,
  );
  const widthFraction = fullWidthBlockCount ? summary.blocks / fullWidthBlockCount : 1;
  const advice = summary.advice?.replace("No layer is usable. ", "").replaceAll("`", "");
  return createElement(
    "div",
    { class: "band-row" },
    createElement("div", { class: "row space-between" }, link, settings),
    renderLayerStrip(summary, summary.blocks, widthFraction),
    advice && createElement("small", {}, advice),
  );
}

function renderModelCard(modelName, summaries, fullWidthBlockCount) {
  const disagreeingLayers = findDisagreeingLayers(summaries);
  const warning = `⚠ Verdicts differ at layer ${disagreeingLayers.join(", ")}.`;
  return createElement(
    "section",
    { class: "card" },
    createElement("h2", {}, modelName),
    disagreeingLayers.length > 0 && createElement("p", { class: "muted" }, warning),
    summaries.map((summary) => renderBandRow(summary, summaries, fullWidthBlockCount)),
  );
}

function renderModelCards(summaries, useAbsoluteDepth) {
  const blockCounts = summaries.map((summary) => summary.blocks);
  const fullWidthBlockCount = useAbsoluteDepth ? Math.max(...blockCounts) : null;
  const summariesByModel = Map.groupBy(summaries, (summary) => summary.model);
  return [...summariesByModel].map(([modelName, modelSummaries]) =>
    renderModelCard(modelName, modelSummaries, fullWidthBlockCount),
  );
}

function renderEmptyState(isFiltered) {
  if (isFiltered) return renderNotice("Nothing matches. Clear the search or the filters.");
  return renderNotice(
    "No layer has been judged yet. ",
    renderPageLink("new", "Start a sweep"),
    ".",
  );
}

/** Render the usable bands of every model, with search and filters. */
export async function renderBandsPage(root) {
  const searchInput = createElement("input", {
    type: "search",
    placeholder: "Model or corpus",
    "aria-label": "Search",
    maxlength: 200,
  });
  const recipeSelect = createSelect(
    [
      ["", "Any recipe"],
      ["fast", "fast"],
      ["paper", "paper"],
    ],
    { "aria-label": "Recipe" },
  );
  const bandSelect = createSelect(
    [
      ["", "With or without a band"],
      ["true", "With a band"],
      ["false", "Without a band"],
    ],
    { "aria-label": "Band" },
  );
  const depthSelect = createSelect(
    [
      ["relative", "Relative depth"],
      ["absolute", "Absolute depth"],
    ],
    { "aria-label": "Depth", oninput: renderList },
  );
  const filters = [searchInput, recipeSelect, bandSelect];
  const showMoreButton = createElement(
    "button",
    { hidden: true, onclick: () => loadPage(nextCursor) },
    "Show more",
  );
  const listContainer = createElement("div");
  let summaries = [];
  let nextCursor = null;
  let latestRequestId = 0;

  function renderList() {
    const content = summaries.length
      ? renderModelCards(summaries, depthSelect.value === "absolute")
      : renderEmptyState(filters.some((control) => control.value));
    setChildren(listContainer, content);
    showMoreButton.hidden = !nextCursor;
  }

  /** Append the page at `cursor`, or replace the list with the first page if it is undefined. */
  async function loadPage(cursor) {
    const parameters = {
      limit: PAGE_SIZE,
      q: searchInput.value,
      recipe: recipeSelect.value,
      usable: bandSelect.value,
      cursor,
    };
    const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value));
    const requestId = ++latestRequestId;
    try {
      const page = await getResource(`bands?${query}`);
      if (requestId !== latestRequestId) return; // Responses can arrive out of order.
      summaries = cursor ? summaries.concat(page.items) : page.items;
      nextCursor = page.next;
      renderList();
    } catch (error) {
      setChildren(listContainer, renderError(error.message));
    }
  }

  for (const control of filters) control.addEventListener("input", () => loadPage());
  setChildren(
    root,
    createElement("h1", {}, "Usable bands"),
    createElement("div", { class: "row" }, filters, depthSelect),
    renderVerdictLegend(),
    listContainer,
    showMoreButton,
  );
  await loadPage();
}
