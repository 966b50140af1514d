import { downloadFile, pollResource } from "../api.js";
import { isJobActive, renderPageLink, setChildren } from "../dom.js";
import { createJobActions } from "../job-actions.js";
import { renderSkippedRows } from "../skipped-rows.js";
import { createSweepView } from "../sweep-view.js";
import { hasEvaluatedLayers } from "../verdicts.js";

/** Render a sweep with its action buttons, and poll until it ends or `signal` aborts. */
export async function renderSweepPage(root, signal, sweepId) {
  const sweepPath = `sweeps/${sweepId}`;
  const actions = createJobActions(sweepPath);

  function renderInstrumentButton({ layer }) {
    const path = `${sweepPath}/layers/${layer}/instrument.zip`;
    const filename = `instrument-${sweepId}-${layer}.zip`;
    const attributes = {
      class: "small",
      "aria-label": `Download the instrument of layer ${layer}`,
    };
    return actions.renderButton("Download", () => downloadFile(path, filename), attributes);
  }

  function renderResultActions() {
    return [
      renderPageLink(`score/${sweepId}`, "Score text with it"),
      actions.renderExportButton("CSV", "/layers.csv", "csv"),
      actions.renderExportButton("JSON", "", "json"),
      actions.renderExportButton("HTML report", "/report.html", "html"),
    ];
  }

  const view = createSweepView(
    [renderSkippedRows(sweepPath), actions.element],
    renderInstrumentButton,
  );
  setChildren(root, view.element);
  await pollResource(sweepPath, signal, async (sweep) => {
    actions.updateButtons(sweep, hasEvaluatedLayers(sweep), renderResultActions);
    await view.update(sweep);
    return isJobActive(sweep);
  });
}
