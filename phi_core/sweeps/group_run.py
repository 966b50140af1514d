"""Train and evaluate one seed of a group of layers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from phi_core.data.batches import Batch
from phi_core.data.micro_batches import BatchSplitter
from phi_core.evaluation.evaluation_set import EvaluationSet
from phi_core.evaluation.evaluator import LayerEvaluator
from phi_core.evaluation.verdict import has_excess_output_drift
from phi_core.intervals import Array
from phi_core.layers.base import PhiLayer
from phi_core.layers.stack import LayerStack
from phi_core.progress import Monitor, ProgressCallback, scale_progress
from phi_core.schemas.sweep_results import CurvePoint, Measurements
from phi_core.schemas.sweep_specs import Limits
from phi_core.training.context import GroupContext
from phi_core.training.phase import Phase
from phi_core.training.recipes import Recipe
from phi_core.training.trainer import Trainer, make_epoch_batch_provider

TRAINING_END, DISTILLATION_END = 0.9, 0.98
"""A seed's progress at the end of each stage."""


@dataclass(frozen=True)
class TrainedLayer:
    layer: PhiLayer
    """On the CPU, so that the next seed or group has the device's memory."""
    measurements: Measurements
    heldout_phi: list[Array]
    """The PHi of each token of each held-out window."""


@dataclass(frozen=True)
class GroupRun:
    context: GroupContext
    recipe: Recipe
    batches: Sequence[Batch]
    splitter: BatchSplitter
    evaluation_set: EvaluationSet
    limits: Limits
    monitors: dict[int, Monitor]
    """By layer index."""

    def train_seed(self, seed: int, report: ProgressCallback) -> dict[int, TrainedLayer]:
        """Train every layer, and distil those whose only fault is a high `output_kl`."""
        stack, phases = self.recipe.build_group(self.context, seed)
        curves = self._run_phases(stack, phases, seed, scale_progress(report, 0, TRAINING_END))
        trained = self._measure_layers(
            stack, curves, scale_progress(report, TRAINING_END, TRAINING_END)
        )
        del stack, phases
        drifted = {
            index: each
            for index, each in trained.items()
            if has_excess_output_drift(each.measurements, self.limits)
        }
        if drifted:
            subgroup = replace(self, context=replace(self.context, layer_indices=list(drifted)))
            trained |= subgroup._distil_layers(list(drifted.values()), seed, report)
        return trained

    def _distil_layers(
        self, trained: list[TrainedLayer], seed: int, report: ProgressCallback
    ) -> dict[int, TrainedLayer]:
        stack = LayerStack([each.layer for each in trained], self.context.model.device)
        phases = self.recipe.build_distillation_phases(self.context, stack)
        if not phases:
            return {}
        new_curves = self._run_phases(
            stack, phases, f"{seed}-anchor", scale_progress(report, TRAINING_END, DISTILLATION_END)
        )
        curves = []
        for each, new_curve in zip(trained, new_curves, strict=True):
            curve, last_point = each.measurements.curve, new_curve[-1]
            total_steps = curve[-1].step + last_point.step
            curves.append([*curve, last_point.model_copy(update={"step": total_steps})])
        measure_report = scale_progress(report, DISTILLATION_END, DISTILLATION_END)
        return {
            index: replace(
                each, measurements=each.measurements.model_copy(update={"anchored": True})
            )
            for index, each in self._measure_layers(stack, curves, measure_report).items()
        }

    def _run_phases(
        self, stack: LayerStack, phases: list[Phase], seed: int | str, report: ProgressCallback
    ) -> list[list[CurvePoint]]:
        layer_indices = self.context.layer_indices

        def evaluate_member(position: int, step: int) -> CurvePoint:
            evaluator = LayerEvaluator(
                self.evaluation_set,
                stack.export_layer(position),
                layer_indices[position],
                self.context.kl_weight,
            )
            return evaluator.compute_curve_point(step)

        get_batch = make_epoch_batch_provider(self.batches)
        monitors = [self.monitors[index] for index in layer_indices]
        trainer = Trainer(stack, get_batch, seed, evaluate_member, monitors, self.splitter)
        return trainer.run(phases, report)

    def _measure_layers(
        self, stack: LayerStack, curves: list[list[CurvePoint]], report: ProgressCallback
    ) -> dict[int, TrainedLayer]:
        trained = {}
        for position, layer_index in enumerate(self.context.layer_indices):
            layer = stack.export_layer(position)
            evaluator = LayerEvaluator(
                self.evaluation_set, layer, layer_index, self.context.kl_weight, lambda: report(0)
            )
            measurements, heldout_phi = evaluator.measure(curves[position], self.limits)
            trained[layer_index] = TrainedLayer(layer.cpu(), measurements, heldout_phi)
        return trained
