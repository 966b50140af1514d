import { getResource } from "../api.js";
import {
  createElement,
  createSelect,
  renderField,
  renderNotice,
  renderPageLink,
  setChildren,
} from "../dom.js";
import { renderFindingList } from "../findings.js";
import {
  createCheckboxField,
  createChoiceField,
  createNumberField,
  createTextField,
  createTextsUpload,
  renderJobForm,
} from "../forms.js";
import { hasEvaluatedLayers } from "../verdicts.js";
import { getStudyTitle } from "./study.js";

const STUDY_KIND_OPTIONS = [
  ["automata", "Automata: train a model with its PHi layer from scratch"],
  ["complexity", "Complexity: a sweep's PHi against description length"],
  ["difficulty", "Difficulty: a sweep's PHi against a numeric label"],
  ["selection", "Selection: picking the right answer of a pair"],
];

/** Return the `renderJobForm` options of a study kind. `sweepOptions` are `[id, label]` pairs. */
function createStudyFields(kind, sweepOptions) {
  const nameField = createTextField("Name", "name");
  const seedField = createNumberField("Seed", "seed", "0");
  const sweepField = { label: "Sweep", control: createSelect(sweepOptions, { name: "sweep" }) };
  const layersField = createTextField("Layers", "layers", "every usable one", "Such as 0-5,9.");
  const allowFlaggedField = createCheckboxField("Allow a flagged layer", "allow_flagged");
  if (kind === "complexity") {
    return {
      basicFields: [sweepField, layersField, nameField],
      advancedFields: [
        createNumberField("Automata", "automata", "200"),
        seedField,
        allowFlaggedField,
      ],
    };
  }
  if (kind === "difficulty") {
    const labelField = createTextField("Label column", "label", "level");
    return {
      basicFields: [sweepField, layersField, labelField, nameField],
      advancedFields: [allowFlaggedField],
      upload: createTextsUpload("Texts", "Each with a number, and perhaps a prompt.", {
        required: true,
      }),
    };
  }
  if (kind === "selection") {
    const samplesHint = "Answers to sample for each prompt. The file's are then references.";
    const samplesField = createNumberField("Samples", "samples", "0", samplesHint);
    return {
      basicFields: [sweepField, createNumberField("Layer", "layer", "recommended"), nameField],
      advancedFields: [samplesField, seedField, allowFlaggedField],
      upload: createTextsUpload("Answers", "With the columns group and correct.", {
        required: true,
      }),
    };
  }
  return {
    basicFields: [
      createChoiceField("Architecture", "architecture", ["transformer", "lstm"]),
      createChoiceField("Preset", "preset", ["cpu", "paper"], "paper needs a GPU."),
      seedField,
      nameField,
    ],
    advancedFields: [
      createTextField("Layers", "layers", "from the preset"),
      createNumberField("Steps", "steps", "from the preset"),
      createNumberField("KL weight", "kl_weight", "from the preset"),
      createNumberField("Contrastive weight", "contrastive", "from the preset"),
    ],
  };
}

function renderStudyForm(kind, sweepOptions) {
  const needsSweep = kind !== "automata";
  if (needsSweep && !sweepOptions.length) {
    const link = renderPageLink("new", "Start a sweep");
    return renderNotice("This study needs a trained layer. ", link, ".");
  }
  const formOptions = { ...createStudyFields(kind, sweepOptions), constantValues: { kind } };
  return renderJobForm("studies", "Start study", formOptions);
}

/** Render the form that submits a study, and the list of studies. */
export async function renderStudyListPage(root) {
  const [studyList, recentSweeps] = await Promise.all([
    renderFindingList("studies", getStudyTitle),
    getResource("sweeps?limit=100"),
  ]);
  const sweepOptions = recentSweeps.items
    .filter(hasEvaluatedLayers)
    .map(({ id, spec }) => [id, `${id.slice(0, 4)} · ${spec.name ?? spec.model}`]);
  const formContainer = createElement("div");
  const kindSelect = createSelect(STUDY_KIND_OPTIONS, { oninput: updateForm });

  function updateForm() {
    setChildren(formContainer, renderStudyForm(kindSelect.value, sweepOptions));
  }

  updateForm();
  const kindField = renderField("New study", kindSelect);
  setChildren(root, createElement("h1", {}, "Studies"), kindField, formContainer, studyList);
}
