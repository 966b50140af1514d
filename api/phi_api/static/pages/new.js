import { getResource } from "../api.js";
import { createElement, createSelect, setChildren } from "../dom.js";
import {
  createChoiceField,
  createFileUpload,
  createNumberField,
  createTextField,
  renderJobForm,
} from "../forms.js";

/** Render the form that submits a sweep. */
export async function renderNewSweepPage(root) {
  const { items: corpora } = await getResource("corpora?limit=200");
  const corpusOptions = corpora.map((corpus) => [
    corpus.id,
    `${corpus.label} (${corpus.documents} documents)`,
  ]);
  const corpusSelect = createSelect([["", "Built in"], ...corpusOptions], { name: "corpus" });
  const upload = createFileUpload(
    "Or upload files",
    "corpora",
    (corpus) => ({ corpus: corpus.id }),
    { multiple: true },
  );
  const basicFields = [
    createTextField(
      "Model",
      "model",
      "openai-community/gpt2",
      "A Hugging Face name, or a directory that the service allows.",
    ),
    createTextField(
      "Layers",
      "layers",
      "every block",
      "Such as 0-5,9, or auto to search for the band.",
    ),
    createChoiceField(
      "Budget",
      "budget",
      ["standard", "quick", "thorough"],
      "quick is only a first look.",
    ),
    createTextField("Name", "name"),
    { label: "Corpus", control: corpusSelect },
  ];
  const advancedFields = [
    createChoiceField("Recipe", "recipe", ["fast", "paper"]),
    createNumberField("Steps", "steps", "from the budget"),
    createNumberField("KL weight", "kl_weight", "1"),
    createNumberField("Seeds", "seeds", "1", "The verdict must hold for all of them."),
    createNumberField("First seed", "seed", "0"),
    createNumberField("Context", "context", "256", "Tokens in a window."),
    createTextField("Revision", "revision", "main"),
  ];
  const form = renderJobForm("sweeps", "Start sweep", { basicFields, advancedFields, upload });
  setChildren(root, createElement("h1", {}, "New sweep"), form);
}
