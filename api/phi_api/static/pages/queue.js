import { getJobPath, pollResource } from "../api.js";
import {
  createElement,
  renderCard,
  renderIfChanged,
  renderNotice,
  renderPageLink,
  renderProgress,
  renderTable,
  renderWrappedText,
  setChildren,
} from "../dom.js";

const QUEUE_POLL_INTERVAL_MS = 2000;

function renderWorkers(workers) {
  if (!workers.length) {
    const command = createElement("code", {}, "phisweep worker");
    return renderNotice("No worker is running. Start one with ", command, ".");
  }
  const rows = workers.map((worker) => [
    worker.name,
    worker.device,
    `${worker.memory_gb} GB`,
    worker.job ? `${worker.task} of ${worker.job}` : "idle",
  ]);
  return renderTable(["Worker", "Device", "Memory", "Doing"], rows);
}

function renderJobs(jobs) {
  if (!jobs.length) {
    const link = renderPageLink("new", "Start a sweep");
    return createElement("p", {}, "Nothing is waiting. ", link, ".");
  }
  const rows = jobs.map((job) => [
    job.kind === "scoring" ? job.id : renderPageLink(getJobPath(job), job.id), // It has no page.
    job.kind,
    job.owner,
    renderProgress(job),
    renderWrappedText(job.waiting),
  ]);
  return renderTable(["Job", "Kind", "Owner", "Progress", "Waiting because"], rows);
}

/** Render the workers and the active jobs, and poll until `signal` aborts. */
export function renderQueuePage(root, signal) {
  const workerContainer = createElement("div");
  const jobContainer = createElement("div");

  function updateTables({ workers, jobs }) {
    renderIfChanged(workerContainer, workers, () => renderWorkers(workers));
    renderIfChanged(jobContainer, jobs, () => renderJobs(jobs));
    return true;
  }

  setChildren(
    root,
    createElement("h1", {}, "Queue and workers"),
    renderCard("Workers", workerContainer),
    renderCard("Unfinished jobs", jobContainer),
  );
  return pollResource("queue", signal, updateTables, QUEUE_POLL_INTERVAL_MS);
}
