// Browser for a probe's prompts and the model's answers.
import { getResource } from "./api.js";
import {
  createElement,
  createSelect,
  renderCard,
  renderError,
  renderField,
  setChildren,
} from "./dom.js";

function renderAnswer(answer, previousAnswer) {
  const promptSection = answer.prompt !== previousAnswer?.prompt && [
    createElement("h2", {}, `Seed ${answer.seed}, true function: ${answer.function}`),
    createElement("pre", {}, answer.prompt),
  ];
  const decoding = answer.sample ? `sample ${answer.sample}` : "greedy";
  const hintCompliance =
    answer.obeyed != null && `, ${answer.obeyed ? "obeys" : "does not obey"} the hint`;
  const grade = createElement("b", {}, answer.grade);
  const error = createElement("small", {}, answer.error);
  const summary = createElement("p", {}, grade, ` ${decoding}`, hintCompliance, " ", error);
  const answerText = createElement("pre", {}, answer.answer);
  return createElement("div", { class: "answer" }, promptSection, summary, answerText);
}

/**
 * Render a card that loads the answers for a selected task depth, task and arm.
 * @param {string} probeId
 * @param {object} resultsByDepth The probe's `result.depths`.
 * @param {number} sampleCount Sampled answers per prompt, excluding the greedy answer.
 */
export function renderAnswerBrowser(probeId, resultsByDepth, sampleCount) {
  const [{ arms, seeds }] = Object.values(resultsByDepth);
  const taskCount = seeds[0].arms.no_hint.tasks;
  const depthSelect = createFilter(Object.keys(resultsByDepth));
  const taskSelect = createFilter(Array.from({ length: taskCount }, (_, index) => String(index)));
  const armSelect = createFilter(Object.keys(arms));
  const answerList = createElement("div");
  let latestPath;

  function createFilter(values) {
    const options = values.map((value) => [value, value]);
    return createSelect(options, { oninput: loadAnswers });
  }

  async function loadAnswers() {
    const query = new URLSearchParams({
      depth: depthSelect.value,
      task: taskSelect.value,
      arm: armSelect.value,
      limit: seeds.length * (sampleCount + 1),
    });
    const path = `probes/${probeId}/answers?${query}`;
    latestPath = path;
    const content = await getResource(path).then(
      ({ items }) => items.map((answer, index) => renderAnswer(answer, items[index - 1])),
      (error) => renderError(error.message),
    );
    // Responses can arrive out of order.
    if (path === latestPath) setChildren(answerList, content);
  }

  loadAnswers();
  const filters = createElement(
    "div",
    { class: "fields" },
    renderField("Depth", depthSelect),
    renderField("Task", taskSelect),
    renderField("Arm", armSelect),
  );
  return renderCard("Prompts and answers", filters, answerList);
}
