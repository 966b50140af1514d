// Job submission forms. A control's `name` is the request field that it sets.
import { getJobPath, postResource } from "./api.js";
import { createElement, createSelect, renderError, renderField, setChildren } from "./dom.js";
import { storeSkippedRows } from "./skipped-rows.js";

/** @typedef {{label: string, control: HTMLElement, hint?: string}} FormField */

/**
 * @typedef {object} FileUpload
 * @property {HTMLInputElement} fileInput
 * @property {HTMLElement[]} fieldElements The file, text column and encoding fields.
 * @property {function(): Promise<{jobFields: object, response: object}|undefined>} uploadFiles
 *   Resolves to undefined if no file is selected.
 */

const FILE_FORMATS_HINT = "Text, JSON Lines, JSON, CSV or Parquet; gzipped or zipped if you like.";

/** Create a FormField that selects one of `values`. The first is the default. */
export function createChoiceField(label, name, values, hint) {
  const options = values.map((value) => [value, value]);
  return { label, control: createSelect(options, { name }), hint };
}

/** Create a FormField for a string. If it is left empty, the request omits it. */
export function createTextField(label, name, placeholder, hint) {
  return { label, control: createElement("input", { name, placeholder }), hint };
}

/** Create a FormField for a number. Other text is sent as a string, for the API to reject. */
export function createNumberField(label, name, placeholder, hint) {
  const control = createElement("input", { name, placeholder, inputmode: "decimal" });
  return { label, control, hint };
}

/** Create a FormField for a boolean. */
export function createCheckboxField(label, name) {
  return { label, control: createElement("input", { name, type: "checkbox" }) };
}

function renderFormField({ label, control, hint }) {
  return renderField(label, control, hint);
}

/**
 * Create the fields for files that are uploaded before the job is submitted.
 * @param {string} uploadPath The API path that receives the files.
 * @param {function(object): object} getJobFields Maps the upload response to job request fields.
 * @param {object} attributes Attributes of the file input.
 * @returns {FileUpload}
 */
export function createFileUpload(label, uploadPath, getJobFields, attributes = {}, hint = "") {
  const fileInput = createElement("input", { type: "file", ...attributes });
  const fileField = { label, control: fileInput, hint: `${hint} ${FILE_FORMATS_HINT}` };
  const readOptionFields = [
    createTextField("Text column", "text_column", "text"),
    createTextField("Encoding", "encoding", "utf-8"),
  ];

  async function uploadFiles() {
    if (!fileInput.files.length) return undefined;
    const formData = new FormData();
    for (const file of fileInput.files) formData.append("file", file);
    for (const { control } of readOptionFields) formData.append(control.name, control.value);
    try {
      const response = await postResource(uploadPath, formData);
      return { jobFields: getJobFields(response), response };
    } catch (error) {
      error.fields = { file: error.message }; // Show every upload error at the file input.
      throw error;
    }
  }

  const fieldElements = [fileField, ...readOptionFields].map(renderFormField);
  return { fileInput, fieldElements, uploadFiles };
}

/** Create a FileUpload whose rows become the `texts` of the job request. */
export function createTextsUpload(label, hint, attributes) {
  return createFileUpload(label, "texts", ({ texts }) => ({ texts }), attributes, hint);
}

function getControlValue(control) {
  if (control.type === "checkbox") return control.checked;
  const isNumber = control.inputMode === "decimal" && isFinite(control.value);
  return isNumber ? Number(control.value) : control.value.trim();
}

function getFormValues(controls) {
  const nonEmptyControls = controls.filter((control) => control.value.trim());
  const entries = nonEmptyControls.map((control) => [control.name, getControlValue(control)]);
  return Object.fromEntries(entries);
}

/** Show each of `error.fields` at its control, or the message in `errorContainer` if none has one. */
function showSubmitError(error, controlsByName, errorContainer) {
  const invalidEntries = [...controlsByName].filter(([name]) => error.fields?.[name]);
  if (!invalidEntries.length) {
    setChildren(errorContainer, renderError(error.message));
    return;
  }
  for (const [name, control] of invalidEntries) {
    control.setError(error.fields[name]);
    control.closest("details")?.setAttribute("open", "");
  }
  const [, firstInvalidControl] = invalidEntries[0];
  firstInvalidControl.focus();
}

function renderFieldGrid(fields, extraElements) {
  return createElement("div", { class: "fields" }, fields.map(renderFormField), extraElements);
}

/**
 * Render a form that posts a job to `collectionPath`, and then opens the job's page.
 * @param {object} options
 * @param {FormField[]} options.basicFields
 * @param {FormField[]} [options.advancedFields] Collapsed under "More settings".
 * @param {FileUpload} [options.upload]
 * @param {object} [options.constantValues] Request fields that have no control.
 */
export function renderJobForm(collectionPath, submitLabel, options) {
  const { basicFields, advancedFields = [], upload, constantValues = {} } = options;
  const controls = [...basicFields, ...advancedFields].map((field) => field.control);
  const controlsByName = new Map(controls.map((control) => [control.name, control]));
  if (upload) controlsByName.set("file", upload.fileInput).set("texts", upload.fileInput);
  const errorContainer = createElement("div");
  const submitButton = createElement("button", { class: "primary" }, submitLabel);

  async function submitJob(event) {
    event.preventDefault();
    for (const control of controlsByName.values()) control.setError("");
    setChildren(errorContainer);
    submitButton.disabled = true;
    try {
      const formValues = getFormValues(controls);
      const uploadResult = await upload?.uploadFiles();
      const requestBody = { ...constantValues, ...formValues, ...uploadResult?.jobFields };
      const jobPath = getJobPath(await postResource(collectionPath, requestBody));
      if (uploadResult) storeSkippedRows(jobPath, uploadResult.response);
      location.hash = `#/${jobPath}`;
    } catch (error) {
      showSubmitError(error, controlsByName, errorContainer);
    }
    submitButton.disabled = false;
  }

  const basicSection = renderFieldGrid(basicFields, upload?.fieldElements);
  const advancedSection =
    advancedFields.length > 0 &&
    createElement(
      "details",
      {},
      createElement("summary", {}, "More settings"),
      renderFieldGrid(advancedFields),
    );
  return createElement(
    "form",
    { class: "card", onsubmit: submitJob },
    basicSection,
    advancedSection,
    errorContainer,
    createElement("p", {}, submitButton),
  );
}
