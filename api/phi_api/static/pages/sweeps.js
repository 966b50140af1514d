import { getResource } from "../api.js";
import {
  createElement,
  formatCreationTime,
  renderNotice,
  renderPageLink,
  renderTable,
  renderWrappedText,
  setChildren,
} from "../dom.js";
import { describeBands, hasEvaluatedLayers } from "../verdicts.js";

const SWEEP_HEADERS = ["", "Sweep", "Settings", "Status", "Band", "Owner", "Submitted"];

/** Render a paginated table of sweeps, from which several can be selected for comparison. */
export async function renderSweepListPage(root) {
  const selectedIds = new Set();
  const compareButton = createElement(
    "button",
    { disabled: true, onclick: openComparison },
    "Compare selected",
  );
  const showMoreButton = createElement(
    "button",
    { hidden: true, onclick: loadNextPage },
    "Show more",
  );
  const tableContainer = createElement("div", { class: "card" });
  const rows = [];
  let nextCursor = null;

  function openComparison() {
    location.hash = `#/compare/${[...selectedIds].join(",")}`;
  }

  function updateSelection(sweepId, isSelected) {
    if (isSelected) selectedIds.add(sweepId);
    else selectedIds.delete(sweepId);
    compareButton.disabled = selectedIds.size < 2;
  }

  function renderRow(sweep) {
    const name = sweep.spec.name ?? sweep.spec.model;
    const onchange = (event) => updateSelection(sweep.id, event.target.checked);
    return [
      createElement("input", { type: "checkbox", "aria-label": `Select ${name}`, onchange }),
      renderWrappedText(renderPageLink(`sweeps/${sweep.id}`, name)),
      `${sweep.spec.recipe}, ${sweep.spec.budget}`,
      sweep.status,
      hasEvaluatedLayers(sweep) && renderWrappedText(describeBands(sweep)),
      sweep.owner,
      formatCreationTime(sweep),
    ];
  }

  async function loadNextPage() {
    const cursorParameter = nextCursor ? `&cursor=${nextCursor}` : "";
    const page = await getResource(`sweeps?limit=50${cursorParameter}`);
    rows.push(...page.items.map(renderRow));
    nextCursor = page.next;
    showMoreButton.hidden = !nextCursor;
    setChildren(tableContainer, renderTable(SWEEP_HEADERS, rows));
  }

  await loadNextPage();
  const content = rows.length
    ? [compareButton, tableContainer, showMoreButton]
    : renderNotice("No sweeps yet. ", renderPageLink("new", "Start one"), ".");
  setChildren(root, createElement("h1", {}, "Sweeps"), content);
}
