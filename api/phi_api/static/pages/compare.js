import { getResource } from "../api.js";
import { createElement, createSelect, renderPageLink, setChildren } from "../dom.js";
import { createSweepCharts } from "../sweep-charts.js";
import { describeBands, renderLayerStrip, renderVerdictLegend } from "../verdicts.js";

const KL_SCALE_WARNING =
  "Each layer has its own scale of KL: compare loss rises and control ratios, not KL, between layers.";

function renderSweepRow(sweep) {
  const { id, spec, provenance } = sweep;
  const link = renderPageLink(`sweeps/${id}`, `${spec.name ?? spec.model} (${id.slice(0, 4)})`);
  const description = provenance
    ? `${describeBands(sweep)} · ${provenance.corpus_label} · ${spec.budget}`
    : sweep.status;
  return createElement(
    "div",
    { class: "band-row" },
    createElement(
      "div",
      { class: "row space-between" },
      link,
      createElement("small", {}, description),
    ),
    provenance && renderLayerStrip(sweep, provenance.model.blocks),
  );
}

/** Render the bands and shared charts of several sweeps. `sweepIds` is comma-separated. */
export async function renderComparePage(root, _signal, sweepIds) {
  if (!sweepIds) throw new Error("Choose two or more sweeps to compare.");
  const sweeps = await Promise.all(sweepIds.split(",").map((id) => getResource(`sweeps/${id}`)));
  const charts = createSweepCharts();
  const drawCharts = () => charts.drawSweeps(sweeps, depthSelect.value === "relative");
  const depthSelect = createSelect(
    [
      ["absolute", "Absolute depth"],
      ["relative", "Relative depth"],
    ],
    { "aria-label": "Depth", oninput: drawCharts },
  );
  const blockCounts = new Set(sweeps.map((sweep) => sweep.provenance?.model.blocks));
  if (blockCounts.size > 1) depthSelect.value = "relative";
  setChildren(
    root,
    createElement("h1", {}, "Compare sweeps"),
    createElement(
      "div",
      { class: "row" },
      depthSelect,
      createElement("small", {}, KL_SCALE_WARNING),
    ),
    createElement("div", { class: "card" }, sweeps.map(renderSweepRow), renderVerdictLegend()),
    charts.element,
  );
  await drawCharts();
}
