// Reports an upload's skipped rows on the page of the job that it started.
// The job receives only the rows that have text, so the browser stores the report.
import { renderNotice } from "./dom.js";

const MAX_DESCRIBED_ROWS = 5;
const getStorageKey = (jobPath) => `skipped-rows:${jobPath}`;

/** Store, for this browser tab, a message about the rows that `uploadResponse` reports skipped. */
export function storeSkippedRows(jobPath, uploadResponse) {
  const { skipped_empty: rowCount, skipped_rows: rows = [] } = uploadResponse;
  if (!rowCount) return;
  const descriptions = rows
    .slice(0, MAX_DESCRIBED_ROWS)
    .map((row) => `${row.source_file}, ${row.location} (row_index ${row.row_index})`);
  const omittedCount = rowCount - descriptions.length;
  if (descriptions.length && omittedCount > 0) descriptions.push(`and ${omittedCount} more`);
  const summary = `Skipped ${rowCount} ${rowCount === 1 ? "row" : "rows"} with no text`;
  const message = descriptions.length ? `${summary}: ${descriptions.join("; ")}.` : `${summary}.`;
  sessionStorage.setItem(getStorageKey(jobPath), message);
}

/** Render the message that `storeSkippedRows` stored for a job, or return null. */
export function renderSkippedRows(jobPath) {
  const message = sessionStorage.getItem(getStorageKey(jobPath));
  return message && renderNotice(message);
}
