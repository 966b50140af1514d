// The buttons under a job's title: cancel, retry, export and delete.
import { deleteResource, downloadFile, postResource } from "./api.js";
import { createElement, isJobActive, renderError, renderIfChanged, setChildren } from "./dom.js";

/** Create the button row of the job at `jobPath`. It is empty until `updateButtons` is called. */
export function createJobActions(jobPath) {
  const buttonRow = createElement("div", { class: "row" });
  const errorContainer = createElement("div");
  let jobName;

  /** Render a button that awaits `action()`, and shows its error under the row. */
  function renderButton(label, action, attributes = {}) {
    async function runAction() {
      try {
        await action();
        setChildren(errorContainer);
      } catch (error) {
        setChildren(errorContainer, renderError(error.message));
      }
    }
    return createElement("button", { onclick: runAction, ...attributes }, label);
  }

  /** Render a button that saves `jobPath + pathSuffix` as a file named after the job. */
  function renderExportButton(label, pathSuffix, extension) {
    return renderButton(label, () => downloadFile(jobPath + pathSuffix, `${jobName}.${extension}`));
  }

  async function deleteJob() {
    if (!confirm(`Delete ${jobName} and its files?`)) return;
    await deleteResource(jobPath);
    const [collectionPath] = jobPath.split("/");
    location.hash = `#/${collectionPath}`;
  }

  async function retryJob() {
    await postResource(`${jobPath}/retry`);
    dispatchEvent(new Event("hashchange")); // Renders the page again, which restarts its polling.
  }

  /** Show the buttons that apply to `job`, including `renderResultActions()` if `hasResults`. */
  function updateButtons(job, hasResults, renderResultActions) {
    jobName = `${job.kind}-${job.id}`;
    const isActive = isJobActive(job);
    renderIfChanged(buttonRow, [isActive, hasResults], () => [
      isActive && renderButton("Cancel", () => postResource(`${jobPath}/cancel`)),
      ["failed", "cancelled"].includes(job.status) && renderButton("Retry", retryJob),
      hasResults && renderResultActions(),
      !isActive && renderButton("Delete", deleteJob),
    ]);
  }

  return { element: [buttonRow, errorContainer], renderButton, renderExportButton, updateButtons };
}
