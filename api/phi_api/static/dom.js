// DOM construction and value formatting. A string child is always inserted as text, never as HTML.

/**
 * Create an element with `children`, as in `setChildren`.
 * @param {string} tag
 * @param {object} attributes A key such as `onclick` adds an event listener. `true` sets a boolean
 *   attribute; `false`, `null` and `undefined` omit the attribute.
 */
export function createElement(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) {
      element.addEventListener(name.slice("on".length), value);
    } else if (value !== false && value != null) {
      element.setAttribute(name, value === true ? "" : value);
    }
  }
  return setChildren(element, children);
}

/**
 * Replace the children of `element`, and return it. Nested arrays are flattened. Falsy children
 * other than 0 are skipped, so `condition && child` renders a child conditionally.
 */
export function setChildren(element, ...children) {
  const fragment = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) {
    if (child || child === 0) fragment.append(child);
  }
  element.replaceChildren(fragment);
  return element;
}

/**
 * Replace the children of `element` with `renderChildren()` if the JSON of `state` has changed.
 * Skipping unchanged content preserves the focus and the text selection during polling.
 */
export function renderIfChanged(element, state, renderChildren) {
  const stateKey = JSON.stringify(state);
  if (element.renderedStateKey !== stateKey) setChildren(element, renderChildren());
  element.renderedStateKey = stateKey;
}

/** Render a horizontally scrollable table. Each of `rows` is an array of cell contents. */
export function renderTable(headers, rows) {
  const headerCells = headers.map((header) => createElement("th", { scope: "col" }, header));
  const renderCell = (content) => createElement("td", {}, content);
  const bodyRows = rows.map((row) => createElement("tr", {}, row.map(renderCell)));
  const head = createElement("thead", {}, createElement("tr", {}, headerCells));
  const table = createElement("table", {}, head, createElement("tbody", {}, bodyRows));
  return createElement("div", { class: "scroll", tabindex: 0 }, table);
}

/** Render text that wraps inside a table cell, where other text does not. */
export function renderWrappedText(...content) {
  return createElement("span", { class: "wrap" }, content);
}

/** Render a bordered section under `heading`. */
export function renderCard(heading, ...content) {
  return createElement("section", { class: "card" }, createElement("h2", {}, heading), content);
}

/** Render a `<dl>` from an object that maps each term to its description. */
export function renderDescriptionList(descriptionsByTerm) {
  const entries = Object.entries(descriptionsByTerm).map(([term, description]) => [
    createElement("dt", {}, term),
    createElement("dd", {}, description),
  ]);
  return createElement("dl", {}, entries);
}

/** Render an informational message. */
export function renderNotice(...content) {
  return createElement("p", { class: "notice" }, content);
}

/** Render an error message, which screen readers announce. */
export function renderError(...content) {
  return createElement("p", { class: "notice error", role: "alert" }, content);
}

/** Render a link to a dashboard page. `route` is the part of the URL after "#/". */
export function renderPageLink(route, content) {
  return createElement("a", { href: `#/${route}` }, content);
}

/** Format `value` with `digits` decimals, or as a dash if it is null or undefined. */
export function formatNumber(value, digits) {
  return value == null ? "–" : value.toFixed(digits);
}

/** Format `value` with three decimals, and a plus sign if it is positive. */
export function formatSignedNumber(value) {
  return (value > 0 ? "+" : "") + formatNumber(value, 3);
}

/** Format a duration in whole seconds below 100 s, and otherwise in whole minutes. */
export function formatDuration(seconds) {
  return seconds < 100 ? `${Math.round(seconds)} s` : `${Math.round(seconds / 60)} min`;
}

/** Format `job.created_at` in the browser's locale and time zone. */
export function formatCreationTime(job) {
  return new Date(job.created_at).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
}

/** Describe a model's adapter. A null or undefined `adapter` is returned unchanged. */
export function describeAdapter(adapter) {
  if (!adapter) return adapter;
  return `${adapter.type} adapter on ${adapter.base_model} @${adapter.base_revision.slice(0, 7)}`;
}

/** List descriptions of a model's quantization and adapter, omitting those that it lacks. */
export function listWeightDetails({ quantization, adapter }) {
  return [quantization && `quantization ${quantization}`, describeAdapter(adapter)].filter(Boolean);
}

/** Render `record[fieldName]`, followed by the confidence interval in its `_ci` field, if any. */
export function renderWithInterval(record, fieldName, digits = 2) {
  const bounds = record?.[`${fieldName}_ci`];
  const interval = bounds?.map((bound) => formatNumber(bound, digits)).join(" to ");
  return [
    formatNumber(record?.[fieldName], digits),
    interval && createElement("small", {}, ` ${interval}`),
  ];
}

/** Create a `<select>` from `[value, label]` pairs. */
export function createSelect(options, attributes = {}) {
  const optionElements = options.map(([value, label]) => createElement("option", { value }, label));
  return createElement("select", attributes, optionElements);
}

let fieldCount = 0;

/**
 * Render a form control with its label, an optional hint, and an error message.
 * Adds the method `control.setError(message)`; an empty message clears the error.
 */
export function renderField(label, control, hint) {
  fieldCount += 1;
  control.id = `field-${fieldCount}`;
  const descriptionId = `${control.id}-note`;
  control.setAttribute("aria-describedby", descriptionId);
  const errorElement = createElement("span", { class: "error", role: "alert" });
  control.setError = (message) => {
    errorElement.textContent = message;
    control.setAttribute("aria-invalid", Boolean(message));
  };
  const hintElement = hint && createElement("small", {}, hint);
  const description = createElement("div", { id: descriptionId }, errorElement, " ", hintElement);
  const labelElement = createElement("label", { for: control.id }, label);
  return createElement("div", { class: "field" }, labelElement, control, description);
}

/** Return whether `job` is queued or running. */
export function isJobActive(job) {
  return job.status === "queued" || job.status === "running";
}

/** Render a job's status, with a progress bar and the remaining time while it is active. */
export function renderProgress(job) {
  if (!isJobActive(job)) return job.status;
  return [
    createElement("progress", { value: job.progress, "aria-label": "Progress" }),
    ` ${job.status}`,
    job.seconds_left != null && `, about ${formatDuration(job.seconds_left)} left`,
  ];
}

/** Render a job's progress, the reason that it is waiting, and its error. */
export function renderJobStatus(job) {
  return [
    createElement("p", { id: "status" }, renderProgress(job)),
    job.waiting && renderNotice(job.waiting),
    job.error && renderError(job.error),
  ];
}
