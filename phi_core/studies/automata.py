"""The automata study: is PHi highest for in-context learning, and does it rise with complexity?"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from phi_core.evaluation.verdict import compute_verdict_against_baseline
from phi_core.intervals import Array, compute_mean, estimate_bootstrap_interval, to_result_fields
from phi_core.layers.base import NOISE_SEED
from phi_core.layers.objective import compute_objective
from phi_core.models.devices import describe_device
from phi_core.progress import Monitor, ProgressCallback, scale_progress
from phi_core.schemas.automata_presets import PRESETS
from phi_core.schemas.study_results import TASKS, AutomataResult, JointModel, TaskName, TaskScores
from phi_core.schemas.study_specs import AutomataSpec
from phi_core.schemas.sweep_results import CurvePoint, Measurements
from phi_core.studies import correlation
from phi_core.studies.joint import (
    ForwardOutput,
    JointlyTrainedModel,
    build_batch,
    make_online_batch_provider,
)
from phi_core.studies.languages import Sample, TaskSampler
from phi_core.training.members import SingleModule
from phi_core.training.phase import StepInputs
from phi_core.training.trainer import Trainer

CURVE_SAMPLES_PER_TASK = 8
BASELINE_RELATIVE_COST = 0.4
"""The baseline model's run time relative to a model with a PHi layer, for progress reports."""
TRAINING_PROGRESS_FRACTION = 0.95
"""The fraction of a model's progress that is training. The remainder is evaluation."""
BASELINE_RUN_NAME = "twin"
"""Seeds the baseline model's training and names its checkpoint, so the value must not change."""


def _to_array(values: Tensor) -> Array:
    return values.cpu().double().numpy()


@dataclass(frozen=True)
class SampleMetrics:
    """Arrays of shape [samples]. `loss` and `phi` are means in nats per token."""

    loss: Array
    phi: Array
    token_counts: Array

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        names = [field.name for field in fields(cls)]
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in names))


@dataclass(frozen=True)
class PairedMetrics(SampleMetrics):
    """`SampleMetrics` with a comparison against the baseline model on the same samples."""

    baseline_loss: Array
    output_kl: Array
    """KL(baseline model's prediction || this model's prediction), in nats per token."""

    @property
    def loss_delta(self) -> Array:
        return np.asarray(self.loss - self.baseline_loss)


def _compute_sample_metrics(output: ForwardOutput, mask: Tensor) -> SampleMetrics:
    token_counts = mask.sum(1)
    return SampleMetrics(
        loss=_to_array(output.loss.sum(1) / (token_counts - 1)),
        phi=_to_array(output.phi.sum(1) / token_counts),
        token_counts=_to_array(token_counts),
    )


def _compute_paired_metrics(
    output: ForwardOutput, baseline_output: ForwardOutput, mask: Tensor
) -> PairedMetrics:
    metrics = _compute_sample_metrics(output, mask)
    log_ratios = baseline_output.log_probs - output.log_probs
    token_kl = (baseline_output.log_probs.exp() * log_ratios).sum(-1) * mask[:, 1:]
    return PairedMetrics(
        loss=metrics.loss,
        phi=metrics.phi,
        token_counts=metrics.token_counts,
        baseline_loss=_compute_sample_metrics(baseline_output, mask).loss,
        output_kl=_to_array(token_kl.sum(1) / (mask.sum(1) - 1)),
    )


class AutomataStudy:
    """Trains a baseline model and one model for each of `spec.layers`, and compares them."""

    def __init__(self, spec: AutomataSpec, device: torch.device, monitor: Monitor) -> None:
        self.spec, self.device, self.monitor = spec, device, monitor
        overrides = spec.model_dump(
            include={"steps", "kl_weight", "contrastive", "automata"}, exclude_none=True
        )
        self.preset = replace(PRESETS[spec.preset][spec.architecture], **overrides)
        self.sampler = TaskSampler(spec.seed)
        rng = random.Random(f"held out {spec.seed}")
        self.heldout_samples = {
            task: [self.sampler.draw_sample(task, rng) for _ in range(self.preset.automata // 5)]
            for task in TASKS
        }
        self.complexity_samples = [
            self.sampler.draw_sample("in_context", rng) for _ in range(self.preset.automata)
        ]
        self.baseline_model = self._build_model(None)

    def _build_model(self, layer_index: int | None) -> JointlyTrainedModel:
        spec = self.spec
        model = JointlyTrainedModel(spec.architecture, self.preset, layer_index, spec.seed)
        return model.to(self.device)

    def _iterate_inputs(
        self,
        model: JointlyTrainedModel,
        samples: Sequence[Sample],
        check_cancelled: Callable[[], None],
    ) -> Iterator[StepInputs]:
        """Yield `model`'s inputs for each batch of `samples`, with fixed-seed latent noise."""
        generator = torch.Generator(self.device).manual_seed(NOISE_SEED)
        for start in range(0, len(samples), self.preset.batch_size):
            check_cancelled()
            batch_samples = samples[start : start + self.preset.batch_size]
            batch = build_batch(batch_samples, self.preset.context, self.device)
            yield model.prepare_inputs(batch, slice(None), generator)

    @torch.no_grad()
    def _measure_samples(
        self,
        model: JointlyTrainedModel,
        samples: Sequence[Sample],
        check_cancelled: Callable[[], None],
    ) -> SampleMetrics:
        batch_metrics = [
            _compute_sample_metrics(model(inputs), inputs["mask"])
            for inputs in self._iterate_inputs(model, samples, check_cancelled)
        ]
        return SampleMetrics.concatenate(batch_metrics)

    @torch.no_grad()
    def _measure_against_baseline(
        self,
        model: JointlyTrainedModel,
        samples: Sequence[Sample],
        check_cancelled: Callable[[], None],
    ) -> PairedMetrics:
        batch_metrics = [
            _compute_paired_metrics(model(inputs), self.baseline_model(inputs), inputs["mask"])
            for inputs in self._iterate_inputs(model, samples, check_cancelled)
        ]
        return PairedMetrics.concatenate(batch_metrics)

    def _train_model(
        self, model: JointlyTrainedModel, run_name: str, report: ProgressCallback
    ) -> list[CurvePoint]:
        """Train `model` in place and return its learning curve. `run_name` is part of the seed."""
        preset = self.preset
        curve_samples = [
            sample
            for samples in self.heldout_samples.values()
            for sample in samples[:CURVE_SAMPLES_PER_TASK]
        ]

        def evaluate_member(_position: int, step: int) -> CurvePoint:
            metrics = self._measure_against_baseline(model, curve_samples, lambda: None)
            loss_delta, mean_kl = float(metrics.loss_delta.mean()), float(metrics.phi.mean())
            objective = compute_objective(loss_delta, mean_kl, preset.kl_weight, preset.width)
            return CurvePoint(
                step=step, loss_delta=loss_delta, mean_kl=mean_kl, objective=objective
            )

        get_batch = make_online_batch_provider(self.sampler, preset, self.device)
        seed = f"{self.spec.seed}-{run_name}"
        trainer = Trainer(SingleModule(model), get_batch, seed, evaluate_member, [self.monitor])
        return trainer.run(model.build_phases(), report)[0]

    def _summarize_model(
        self,
        layer_index: int,
        task_metrics: dict[TaskName, PairedMetrics],
        complexity_metrics: SampleMetrics,
        curve: list[CurvePoint],
    ) -> JointModel:
        pooled_metrics = PairedMetrics.concatenate(list(task_metrics.values()))
        loss_delta = estimate_bootstrap_interval(compute_mean, pooled_metrics.loss_delta)
        measurements = Measurements(
            **to_result_fields("loss_delta", loss_delta),
            output_kl=pooled_metrics.output_kl.mean(),
            mean_kl=pooled_metrics.phi.mean(),
        )
        verdict, reason = compute_verdict_against_baseline(
            measurements, self.spec.limits, self.preset.width
        )
        task_scores = {
            task: _compute_task_scores(metrics, task_metrics["in_context"])
            for task, metrics in task_metrics.items()
        }
        in_context_highest = all(
            correlation.get_interval_sign(scores.in_context_lead_ci) > 0
            for task, scores in task_scores.items()
            if task != "in_context"
        )
        complexity_correlation = correlation.compute_complexity_statistics(
            complexity_metrics.phi,
            complexity_metrics.loss,
            complexity_metrics.token_counts,
            np.array([sample.description_bits for sample in self.complexity_samples]),
        )
        return JointModel(
            layer=layer_index,
            verdict=verdict,
            reason=reason,
            loss_delta=measurements.loss_delta,
            loss_delta_ci=measurements.loss_delta_ci,
            output_kl=measurements.output_kl,
            mean_kl=measurements.mean_kl,
            tasks=task_scores,
            complexity=complexity_correlation,
            in_context_highest=in_context_highest,
            follows_complexity=correlation.get_interval_sign(complexity_correlation.partial_r_ci)
            > 0,
            curve=curve,
        )

    def _run_layer(
        self, layer_index: int, report: ProgressCallback
    ) -> tuple[JointModel, list[dict[str, Any]]]:
        """Train and evaluate one model. Return its summary and one result row per sample."""
        model = self._build_model(layer_index)
        report_training = scale_progress(report, 0, TRAINING_PROGRESS_FRACTION)
        curve = self._train_model(model, str(layer_index), report_training)

        check_cancelled = partial(report, TRAINING_PROGRESS_FRACTION)
        task_metrics = {
            task: self._measure_against_baseline(model, samples, check_cancelled)
            for task, samples in self.heldout_samples.items()
        }
        complexity_metrics = self._measure_samples(model, self.complexity_samples, check_cancelled)

        summary = self._summarize_model(layer_index, task_metrics, complexity_metrics, curve)
        rows = []
        for task, samples in self.heldout_samples.items():
            rows += _build_rows(summary, task, samples, task_metrics[task])
        rows += _build_rows(summary, "complexity", self.complexity_samples, complexity_metrics)
        return summary, rows

    def run(self) -> AutomataResult:
        layer_indices = self.spec.layers or [self.preset.default_layer_index]
        total_cost = BASELINE_RELATIVE_COST + len(layer_indices)
        report_cost = scale_progress(self.monitor.report_progress, 0, 1 / total_cost)
        report_baseline = scale_progress(report_cost, 0, BASELINE_RELATIVE_COST)
        self._train_model(self.baseline_model, BASELINE_RUN_NAME, report_baseline)

        summaries, rows = [], []
        for finished_count, layer_index in enumerate(layer_indices):
            spent_cost = BASELINE_RELATIVE_COST + finished_count
            report_layer = scale_progress(report_cost, spent_cost, spent_cost + 1)
            summary, layer_rows = self._run_layer(layer_index, report_layer)
            summaries.append(summary)
            rows += layer_rows
        return AutomataResult(
            **dict(min(summaries, key=_get_ranking_key)),
            layers=summaries,
            steps=self.preset.steps,
            kl_weight=self.preset.kl_weight,
            contrastive=self.preset.contrastive,
            device=describe_device(self.device),
            finding=" ".join(map(_format_finding, summaries)),
            rows=rows,
        )


def _get_ranking_key(summary: JointModel) -> tuple[bool, bool, float]:
    """Sorts usable models first, then by `loss_delta`, with non-finite values last."""
    return summary.verdict != "usable", summary.loss_delta is None, summary.loss_delta or 0


def _compute_task_scores(metrics: PairedMetrics, in_context_metrics: PairedMetrics) -> TaskScores:
    baseline_loss = estimate_bootstrap_interval(compute_mean, metrics.baseline_loss)
    phi_difference = estimate_bootstrap_interval(compute_mean, in_context_metrics.phi - metrics.phi)
    return TaskScores(
        **dict(correlation.compute_mean_scores(metrics.phi, metrics.loss)),
        **to_result_fields("twin_loss", baseline_loss),
        **to_result_fields("in_context_lead", phi_difference),
    )


def _build_rows(
    summary: JointModel, task: str, samples: Sequence[Sample], metrics: SampleMetrics
) -> list[dict[str, Any]]:
    rows = []
    for index, sample in enumerate(samples):
        row = {
            "layer": summary.layer,
            "verdict": summary.verdict,
            "task": task,
            "bits": sample.description_bits or None,
            "phi": metrics.phi[index],
            "loss": metrics.loss[index],
        }
        if isinstance(metrics, PairedMetrics):
            row["twin_loss"] = metrics.baseline_loss[index]
        rows.append(row)
    return rows


def _format_finding(summary: JointModel) -> str:
    outcomes = {True: "reproduces", False: "does not reproduce"}
    trend = correlation.describe_trend(summary.complexity.partial_r_ci, "description length")
    return (
        f"Layer {summary.layer} is {summary.verdict}. That `in_context` has the highest PHi "
        f"{outcomes[summary.in_context_highest]}. Given the loss, {trend}, so the claim about "
        f"complexity {outcomes[summary.follows_complexity]}."
    )


def run_automata(spec: AutomataSpec, device: torch.device, monitor: Monitor) -> AutomataResult:
    """Run the automata study. Training resumes from the checkpoints that `monitor` holds."""
    return AutomataStudy(spec, device, monitor).run()
