// Rendering of verdicts and bands. A `summary` is a sweep, or an item of GET /v1/bands.
import { createElement } from "./dom.js";

/** Each verdict has a glyph and a Plotly marker, so that it is identifiable without color. */
export const VERDICT_STYLES = {
  usable: { glyph: "✓", color: "#0a7d5c", textColor: "#fff", marker: "circle" },
  uninformative: { glyph: "?", color: "#e6b422", textColor: "#221a00", marker: "diamond" },
  bypassed: { glyph: "↷", color: "#9558b2", textColor: "#fff", marker: "square" },
  degraded: { glyph: "▲", color: "#c8501a", textColor: "#fff", marker: "triangle-up" },
  collapsed: { glyph: "▼", color: "#a01c3c", textColor: "#fff", marker: "triangle-down" },
  diverged: { glyph: "✕", color: "#5b6472", textColor: "#fff", marker: "x" },
};
const STATUS_GLYPHS = { failed: "!", running: "…" };
const MAX_FULLY_LABELED_BLOCKS = 40;
const SPARSE_LABEL_INTERVAL = 4;

function formatColorVariables(style) {
  return style && `--verdict-color:${style.color};--verdict-text-color:${style.textColor}`;
}

function joinClassNames(...classNames) {
  return classNames.filter(Boolean).join(" ");
}

/** Return the layer results of `summary` that have a verdict. */
export function getEvaluatedLayers(summary) {
  return summary.layers.filter((result) => result.verdict);
}

/** Return whether at least one layer of `summary` has a verdict. */
export function hasEvaluatedLayers(summary) {
  return getEvaluatedLayers(summary).length > 0;
}

/** Render a verdict as a colored badge, or `fallbackText` if `verdict` is null. */
export function renderVerdictBadge(verdict, fallbackText = "untested") {
  const style = VERDICT_STYLES[verdict];
  if (!style) return createElement("span", { class: "badge untested" }, fallbackText);
  const attributes = { class: "badge", style: formatColorVariables(style) };
  return createElement("span", attributes, `${style.glyph} ${verdict}`);
}

/** Render the legend for `renderLayerStrip`. */
export function renderVerdictLegend() {
  const caption = "underline: band (dotted where untested) · ★ recommended · striped: disagreement";
  const verdicts = [...Object.keys(VERDICT_STYLES), null];
  const badges = verdicts.map((verdict) => renderVerdictBadge(verdict));
  const captionElement = createElement("span", { class: "muted" }, caption);
  return createElement("div", { class: "row legend" }, badges, captionElement);
}

/** Describe the usable bands and the recommended layer in one line. */
export function describeBands(summary) {
  if (!summary.bands.length) {
    return `No usable layer of ${getEvaluatedLayers(summary).length} tested`;
  }
  const ranges = summary.bands.map(([first, last]) =>
    first === last ? first : `${first}–${last}`,
  );
  const untestedCount = summary.untested_in_bands.length;
  const untestedNote = untestedCount ? ` (${untestedCount} untested inside)` : "";
  return `Usable: ${ranges.join(", ")}${untestedNote} · use layer ${summary.recommended_layer}`;
}

function renderLayerCell(layerIndex, blockCount, result) {
  const style = VERDICT_STYLES[result?.verdict];
  const hasDisagreement = result?.disagreement || result?.seeds_agree === false;
  const state = result ? (result.verdict ?? result.status ?? "failed") : "untested";
  const depthPercent = Math.round((100 * (layerIndex + 1)) / blockCount);
  const disagreementNote = hasDisagreement ? ", with disagreement" : "";
  const title = `Layer ${layerIndex} (${depthPercent}% deep): ${state}${disagreementNote}`;
  const attributes = {
    class: joinClassNames("cell", !style && "untested", hasDisagreement && "disagreement"),
    style: formatColorVariables(style),
    title,
    "aria-label": title,
  };
  const glyph = style?.glyph ?? STATUS_GLYPHS[state];
  return result?.sweep
    ? createElement("a", { ...attributes, href: `#/sweeps/${result.sweep}` }, glyph)
    : createElement("span", { ...attributes, role: "img" }, glyph);
}

function renderLayerTick(layerIndex, blockCount, result, summary) {
  const isRecommended = layerIndex === summary.recommended_layer;
  const isInBand = summary.bands.some(([first, last]) => first <= layerIndex && layerIndex <= last);
  const hasLabel =
    isRecommended ||
    blockCount <= MAX_FULLY_LABELED_BLOCKS ||
    layerIndex % SPARSE_LABEL_INTERVAL === 0;
  const className = joinClassNames(
    "tick",
    isInBand && "in-band",
    !result?.verdict && "gap",
    isRecommended && "recommended",
  );
  return createElement("span", { class: className }, isRecommended && "★", hasLabel && layerIndex);
}

/**
 * Render one cell per block of the model, colored by its verdict, above an axis of layer indices.
 * @param {object} summary
 * @param {number} blockCount
 * @param {number} widthFraction Width relative to the container, in (0, 1].
 */
export function renderLayerStrip(summary, blockCount, widthFraction = 1) {
  const resultsByLayer = new Map(summary.layers.map((result) => [result.layer, result]));
  const columns = Array.from({ length: blockCount }, (_, layerIndex) => {
    const result = resultsByLayer.get(layerIndex);
    return [
      renderLayerCell(layerIndex, blockCount, result),
      renderLayerTick(layerIndex, blockCount, result, summary),
    ];
  });
  const columnStyle = `grid-template-columns:repeat(${blockCount},minmax(0,1fr))`;
  const style = `${columnStyle};width:${100 * widthFraction}%`;
  return createElement("div", { class: "strip", style }, columns);
}
