// The list view and the detail page that studies and probes share.
import { getJobPath, getResource, pollResource } from "./api.js";
import {
  createElement,
  describeAdapter,
  formatCreationTime,
  isJobActive,
  renderCard,
  renderDescriptionList,
  renderIfChanged,
  renderJobStatus,
  renderPageLink,
  renderTable,
  renderWrappedText,
  setChildren,
} from "./dom.js";
import { createJobActions } from "./job-actions.js";
import { renderSkippedRows } from "./skipped-rows.js";

const LIST_HEADERS = ["Name", "Status", "Finding", "Owner", "Submitted"];

/**
 * Render a paginated table of jobs and their findings. Resolves once its first page has loaded.
 * @param {string} collectionPath "studies" or "probes".
 * @param {function(object): string} getTitle Returns a job's title.
 */
export async function renderFindingList(collectionPath, getTitle) {
  const showMoreButton = createElement(
    "button",
    { hidden: true, onclick: loadNextPage },
    "Show more",
  );
  const tableContainer = createElement("div");
  const rows = [];
  let nextCursor = null;

  function renderRow(job) {
    const link = renderPageLink(getJobPath(job), renderWrappedText(getTitle(job)));
    return [link, job.status, renderWrappedText(job.finding), job.owner, formatCreationTime(job)];
  }

  async function loadNextPage() {
    const cursorParameter = nextCursor ? `&cursor=${nextCursor}` : "";
    const page = await getResource(`${collectionPath}?limit=50${cursorParameter}`);
    rows.push(...page.items.map(renderRow));
    nextCursor = page.next;
    showMoreButton.hidden = !nextCursor;
    const content = rows.length ? renderTable(LIST_HEADERS, rows) : "None yet. Start one above.";
    setChildren(tableContainer, content);
  }

  await loadNextPage();
  return createElement("div", { class: "card" }, tableContainer, showMoreButton);
}

function renderSettingValue(name, value) {
  if (name === "sweep") return renderPageLink(`sweeps/${value}`, value);
  return typeof value === "object" ? JSON.stringify(value) : String(value);
}

function renderSettings({ spec, result }) {
  const { model, device, steps, kl_weight, contrastive } = result ?? {};
  const { name: modelName, revision, precision, quantization, adapter } = model ?? {};
  const effectiveSettings = {
    steps,
    kl_weight,
    contrastive,
    device,
    model: modelName,
    revision,
    precision,
    quantization,
    adapter: describeAdapter(adapter),
  };
  const entries = [...Object.entries(spec), ...Object.entries(effectiveSettings)]
    .filter(([, value]) => value != null)
    .map(([name, value]) => [name, renderSettingValue(name, value)]);
  return renderCard("Settings", renderDescriptionList(Object.fromEntries(entries)));
}

/**
 * Render a study's or a probe's page into `root`, and poll the job until it ends or `signal` aborts.
 * @param {function(object): string} getTitle Returns the job's title.
 * @param {function(HTMLElement, object): Promise} renderResult Renders the job into a container,
 *   once the job has a result.
 */
export function renderFindingPage(root, signal, jobPath, getTitle, renderResult) {
  const heading = createElement("h1");
  const statusContainer = createElement("div");
  const resultContainer = createElement("div");
  const settingsContainer = createElement("div");
  const actions = createJobActions(jobPath);
  const renderExportButtons = () => [
    actions.renderExportButton("CSV", "/results.csv", "csv"),
    actions.renderExportButton("JSON", "", "json"),
  ];
  setChildren(
    root,
    heading,
    statusContainer,
    renderSkippedRows(jobPath),
    actions.element,
    resultContainer,
    settingsContainer,
  );
  return pollResource(jobPath, signal, async (job) => {
    heading.textContent = getTitle(job);
    const statusState = [job.status, job.progress, job.waiting];
    renderIfChanged(statusContainer, statusState, () => renderJobStatus(job));
    renderIfChanged(settingsContainer, job.status, () => renderSettings(job));
    actions.updateButtons(job, Boolean(job.result), renderExportButtons);
    if (job.result) await renderResult(resultContainer, job);
    return isJobActive(job);
  });
}
