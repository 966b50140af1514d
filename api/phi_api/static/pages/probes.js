import { createElement, setChildren } from "../dom.js";
import { renderFindingList } from "../findings.js";
import {
  createChoiceField,
  createNumberField,
  createTextField,
  createTextsUpload,
  renderJobForm,
} from "../forms.js";
import { getProbeTitle } from "./probe.js";

/** Render the form that submits a probe, and the list of probes. */
export async function renderProbeListPage(root) {
  const basicFields = [
    createTextField(
      "Model",
      "model",
      "HuggingFaceTB/SmolLM2-135M-Instruct",
      "A Hugging Face name, or a directory that the service allows.",
    ),
    createTextField("Depths", "depths", "1,2", "Steps in a task's function, from 1 to 3."),
    createChoiceField(
      "Budget",
      "budget",
      ["quick", "standard", "thorough", "original"],
      "quick is only a first look.",
    ),
    createTextField("Name", "name"),
    createTextField("Label column", "label", "label", "Of your own texts."),
  ];
  const advancedFields = [
    createNumberField("Training tasks", "train_tasks", "from the budget"),
    createNumberField("Test tasks", "test_tasks", "from the budget"),
    createNumberField("Answered tasks", "answered_tasks", "from the budget"),
    createNumberField("Tokens in an answer", "max_tokens", "from the budget"),
    createNumberField("Seeds", "seeds", "1"),
    createNumberField("First seed", "seed", "0"),
    createTextField("Revision", "revision", "main"),
  ];
  const upload = createTextsUpload(
    "Or your own labelled texts",
    "They replace the generated tasks.",
  );
  const form = renderJobForm("probes", "Start probe", { basicFields, advancedFields, upload });
  const probeList = await renderFindingList("probes", getProbeTitle);
  setChildren(root, createElement("h1", {}, "Probes"), form, probeList);
}
