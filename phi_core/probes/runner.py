"""Run a probe sweep: on generated tasks, with every arm, or on the caller's labelled texts."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np

from phi_core.intervals import estimate_wilson_interval, to_result_fields
from phi_core.models.devices import describe_device
from phi_core.models.generation.generator import TextGenerator
from phi_core.models.loading import LoadedModel
from phi_core.probes.answers import FUNCTION_END_PATTERN, Trial, build_prompt, run_trial
from phi_core.probes.arms import compute_rates, draw_conclusion, summarize_arms
from phi_core.probes.functions import OPERATIONS, STEPS, Step
from phi_core.probes.labelled_texts import probe_texts
from phi_core.probes.linear import (
    LayerProbes,
    Split,
    compute_readout,
    describe_readout,
    fit_layer_probes,
    predict_probabilities,
)
from phi_core.probes.sandbox import open_sandbox
from phi_core.probes.tasks import Task, TaskSplits, draw_tasks
from phi_core.progress import Monitor, ProgressCallback, scale_progress
from phi_core.schemas.probe_results import DepthResult, ProbeResult, Readout, SeedSummary
from phi_core.schemas.probe_specs import ProbeOptions
from phi_core.schemas.records import Record
from phi_core.schemas.texts import Text, iterate_texts

CHECKPOINT_NAME = "probe"
OPERATION_NAMES = list(OPERATIONS)
"""A probe's class index is an index into this list."""
ANSWER_TOKENS_PER_PROBED_TASK = 10
"""This many tokens of `max_tokens` take about as long as probing one task, for progress reports."""


def _decode_first_steps(probes: LayerProbes, tasks: list[Task], layer_index: int) -> list[Step]:
    """For each test task, the predicted first operation with its most probable parameter."""
    step_labels = np.array([STEPS.index(task.pipeline[0]) for task in tasks])
    step_probabilities = predict_probabilities(
        probes.reduced_features[layer_index], step_labels, probes.split.train
    )
    decoded_steps = []
    for task_index in probes.split.test:
        operation = OPERATION_NAMES[probes.probabilities[layer_index, task_index].argmax()]
        # Steps beyond the largest label have no column, and get probability 0.
        probabilities = defaultdict(float, zip(STEPS, step_probabilities[task_index], strict=False))
        candidate_steps = [step for step in STEPS if step.operation == operation]
        decoded_steps.append(max(candidate_steps, key=probabilities.__getitem__))
    return decoded_steps


class DepthState(Record):
    """The completed work for one task depth. The field names are keys in stored checkpoints."""

    readout: Readout
    decoded: list[list[Step]]
    """The probe's prediction of the first step, for each seed and test task."""
    trials: list[Trial] = []


class Checkpoint(Record):
    fingerprint: str
    """The model's fingerprint. A checkpoint of another model is ignored."""
    depths: dict[int, DepthState] = {}


class TaskSweep:
    """A probe sweep on generated tasks. It resumes from the checkpoint that `monitor` holds.

    In the methods, `seed_tasks` has the tasks of one depth for each of `seeds`.
    """

    def __init__(self, model: LoadedModel, options: ProbeOptions, monitor: Monitor) -> None:
        self.model, self.options, self.monitor = model, options, monitor
        self.sizes = options.get_sizes()
        self.seeds = range(options.seed, options.seed + options.seeds)
        self.generator = TextGenerator(model, self.sizes.max_tokens, FUNCTION_END_PATTERN)
        self.checkpoint = self._load_checkpoint()

    def _load_checkpoint(self) -> Checkpoint:
        if serialized := self.monitor.load_checkpoint(CHECKPOINT_NAME):
            checkpoint = Checkpoint.model_validate_json(serialized)
            if self.model.has_fingerprint(checkpoint.fingerprint):
                return checkpoint
        return Checkpoint(fingerprint=self.model.info.fingerprint)

    def _save_checkpoint(self) -> None:
        self.monitor.save_checkpoint(CHECKPOINT_NAME, self.checkpoint.model_dump_json().encode())

    def _fit_probes(self, task_splits: TaskSplits, report: ProgressCallback) -> LayerProbes:
        tokenizer, tasks = self.model.tokenizer, task_splits.all_tasks
        prompts = [tokenizer.encode_prompt(build_prompt(tokenizer, task)) for task in tasks]
        if self.sizes.answered_tasks:
            self.generator.check_context_length(max(prompts, key=len))
        labels = np.array([OPERATION_NAMES.index(task.pipeline[0].operation) for task in tasks])
        boundaries = np.cumsum([len(task_splits.train), len(task_splits.validation)])
        split = Split(*np.split(np.arange(len(tasks)), boundaries))
        return fit_layer_probes(self.model, prompts, labels, split, report)

    def _probe_depth(self, seed_tasks: list[TaskSplits], report: ProgressCallback) -> DepthState:
        report_seeds = scale_progress(report, 0, 1 / len(seed_tasks))
        runs = [
            self._fit_probes(task_splits, scale_progress(report_seeds, index, index + 1))
            for index, task_splits in enumerate(seed_tasks)
        ]
        readout = compute_readout(runs)
        decoded_steps = [
            _decode_first_steps(probes, task_splits.all_tasks, readout.layer)
            for probes, task_splits in zip(runs, seed_tasks, strict=True)
        ]
        return DepthState(readout=readout, decoded=decoded_steps)

    def _run_remaining_trials(
        self, state: DepthState, seed_tasks: list[TaskSplits], report: ProgressCallback
    ) -> None:
        trial_count = self.sizes.answered_tasks * len(seed_tasks)
        with open_sandbox() as sandbox:
            for trial_index in range(len(state.trials), trial_count):
                seed_index, task_index = divmod(trial_index, self.sizes.answered_tasks)
                trial = run_trial(
                    self.generator,
                    sandbox,
                    seed_tasks[seed_index].test[task_index],
                    state.decoded[seed_index][task_index],
                    seed=self.seeds[seed_index],
                    task_index=task_index,
                    sample_count=self.options.samples,
                    check_cancelled=partial(report, trial_index / trial_count),
                )
                state.trials.append(trial)
                if self.monitor.should_checkpoint():
                    self._save_checkpoint()

    def _summarize_depth(self, state: DepthState, seed_tasks: list[TaskSplits]) -> DepthResult:
        arms = summarize_arms(state.trials)
        conclusion = draw_conclusion(state.trials, arms)
        seed_summaries, is_step_correct = [], []
        for seed, decoded_steps, tasks in zip(self.seeds, state.decoded, seed_tasks, strict=True):
            is_operation_correct = []
            for decoded_step, task in zip(decoded_steps, tasks.test, strict=True):
                is_step_correct.append(decoded_step == task.pipeline[0])
                is_operation_correct.append(decoded_step.operation == task.pipeline[0].operation)
            seed_trials = [trial for trial in state.trials if trial.answers[0].seed == seed]
            seed_summary = SeedSummary(
                seed=seed,
                accuracy=float(np.mean(is_operation_correct)),
                arms={arm: compute_rates(seed_trials, arm) for arm in arms},
            )
            seed_summaries.append(seed_summary)
        full_accuracy = estimate_wilson_interval(np.array(is_step_correct))
        return DepthResult(
            **dict(state.readout),
            **to_result_fields("full_accuracy", full_accuracy),
            arms=arms,
            has_power=conclusion.has_power,
            finding=f"{describe_readout(state.readout)} {conclusion.finding}",
            seeds=seed_summaries,
        )

    def _run_depth(self, depth: int, report: ProgressCallback) -> DepthResult:
        sizes = self.sizes
        probing_cost = sizes.train_tasks + sizes.validation_tasks + sizes.test_tasks
        answering_cost = sizes.answered_tasks * sizes.max_tokens / ANSWER_TOKENS_PER_PROBED_TASK
        probing_fraction = probing_cost / (probing_cost + answering_cost)

        seed_tasks = [draw_tasks(depth, sizes, seed) for seed in self.seeds]
        if depth not in self.checkpoint.depths:
            report_probing = scale_progress(report, 0, probing_fraction)
            self.checkpoint.depths[depth] = self._probe_depth(seed_tasks, report_probing)
            self._save_checkpoint()
        state = self.checkpoint.depths[depth]
        self._run_remaining_trials(state, seed_tasks, scale_progress(report, probing_fraction, 1))
        return self._summarize_depth(state, seed_tasks)

    def run(self) -> ProbeResult:
        report_depths = scale_progress(self.monitor.report_progress, 0, 1 / len(self.sizes.depths))
        results = {
            str(depth): self._run_depth(depth, scale_progress(report_depths, index, index + 1))
            for index, depth in enumerate(self.sizes.depths)
        }
        findings = [f"Depth {depth}: {result.finding}" for depth, result in results.items()]
        trials = [trial for state in self.checkpoint.depths.values() for trial in state.trials]
        return ProbeResult(
            model=self.model.info,
            device=describe_device(self.model.hooked_model.device),
            depths=results,
            finding=" ".join(findings),
            rows=[answer.model_dump() for trial in trials for answer in trial.answers],
        )


def run_probe(
    model: LoadedModel, options: ProbeOptions, texts: Sequence[Text], monitor: Monitor
) -> ProbeResult:
    """Probe the labelled `texts`, or generated tasks if `texts` is empty.

    Raises `InputError` if the labels are invalid, a prompt exceeds the model's context limit, or
    the hidden states are not finite.
    """
    if texts:
        return probe_texts(model, list(iterate_texts(texts)), options, monitor.report_progress)
    return TaskSweep(model, options, monitor).run()
