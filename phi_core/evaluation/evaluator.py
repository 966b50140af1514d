"""Summarise a trained layer's metrics on held-out text and on the controls as `Measurements`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from phi_core.data.batches import Batch
from phi_core.evaluation.evaluation_set import EvaluationSet
from phi_core.evaluation.layer_passes import LayerPasses
from phi_core.evaluation.metrics import HeldoutMetrics, Metrics, PhiMetrics, concatenate_metrics
from phi_core.evaluation.verdict import is_inconclusive
from phi_core.intervals import (
    Array,
    compute_partial_correlation,
    compute_ratio,
    estimate_bootstrap_interval,
)
from phi_core.layers.base import NOISE_SEED, PhiLayer
from phi_core.layers.objective import compute_objective
from phi_core.schemas.sweep_results import Control, CurvePoint, Measurements
from phi_core.schemas.sweep_specs import Limits

STILL_IMPROVING_THRESHOLD = 0.02
"""The fall of the objective, in nats, over the second half of training."""


class LayerEvaluator:
    """Measures one layer at one depth, with its latents sampled from `NOISE_SEED`.

    `check_cancelled` is called before each batch, and may raise.
    """

    def __init__(
        self,
        evaluation_set: EvaluationSet,
        layer: PhiLayer,
        layer_index: int,
        kl_weight: float,
        check_cancelled: Callable[[], None] = lambda: None,
    ) -> None:
        self._evaluation_set, self._layer, self._kl_weight = evaluation_set, layer, kl_weight
        self._passes = LayerPasses(evaluation_set, layer, layer_index)
        self._check_cancelled = check_cancelled
        self._generator = torch.Generator(evaluation_set.model.device)

    def _compute_metrics(
        self, batches: Sequence[Batch], measure: Callable[[Batch, Tensor, slice], Metrics]
    ) -> Metrics:
        def prepare_batch(batch: Batch) -> Callable[[slice], Metrics]:
            self._check_cancelled()
            # Drawn for the whole batch, so that splitting the batch does not change it.
            return partial(measure, batch, self._layer.draw_noise(batch.ids, self._generator))

        return self._evaluation_set.compute_metrics(batches, prepare_batch)

    def _compute_objective(self, loss_delta: float, mean_kl: float) -> float:
        width = self._evaluation_set.model.width
        return compute_objective(loss_delta, mean_kl, self._kl_weight, width)

    @torch.no_grad()
    def compute_curve_point(self, step: int) -> CurvePoint:
        """The objective on the diagnostic batch."""
        self._generator.manual_seed(NOISE_SEED)
        batches = [self._evaluation_set.diagnostic_batch]
        metrics = self._compute_metrics(batches, self._passes.measure_objective)
        loss_delta = metrics.mean_loss.mean() - self._evaluation_set.diagnostic_baseline_loss
        mean_kl = metrics.mean_phi.mean()
        objective = self._compute_objective(loss_delta, mean_kl)
        return CurvePoint(step=step, loss_delta=loss_delta, mean_kl=mean_kl, objective=objective)

    @torch.no_grad()
    def measure(self, curve: list[CurvePoint], limits: Limits) -> tuple[Measurements, list[Array]]:
        """Return all measurements, and the PHi of each token of each held-out window.

        Further shards are read while a confidence interval contains one of `limits`.
        """
        self._generator.manual_seed(NOISE_SEED)
        heldout_summary, heldout = self._measure_heldout(limits)
        parts = (
            heldout_summary,
            self._measure_generated_controls(heldout_summary),
            self._measure_interventions(),
            Measurements(curve=curve, still_improving=_is_still_improving(curve)),
        )
        measurements = Measurements(
            **{name: getattr(part, name) for part in parts for name in part.model_fields_set}
        )
        window_phi = (
            token_phi[: int(token_count)]
            for token_phi, token_count in zip(heldout.token_phi, heldout.token_count, strict=True)
        )
        return measurements, [phi for phi in window_phi if np.isfinite(phi).all()]

    def _measure_heldout(self, limits: Limits) -> tuple[Measurements, HeldoutMetrics]:
        heldout_parts: list[HeldoutMetrics] = []
        paired_phi_parts: list[Array] = []
        control_parts: dict[str, list[PhiMetrics]] = defaultdict(list)
        for shard in self._evaluation_set.shards:
            heldout_parts.append(self._compute_metrics(shard.heldout, self._passes.measure_heldout))
            paired_phi_parts.append(heldout_parts[-1].phi_sum[: shard.paired_count])
            for kind, batches in shard.controls.items():
                control_parts[kind].append(self._compute_metrics(batches, self._passes.measure_phi))
            heldout, paired_phi = (
                concatenate_metrics(heldout_parts),
                np.concatenate(paired_phi_parts),
            )
            controls = {
                kind: _summarize_paired_control(paired_phi, concatenate_metrics(parts))
                for kind, parts in control_parts.items()
            }
            summary = self._summarize_heldout(heldout, controls)
            if not is_inconclusive(summary, limits):
                break
        return summary, heldout

    def _summarize_heldout(
        self, heldout: HeldoutMetrics, controls: dict[str, Control]
    ) -> Measurements:
        loss_delta, loss_delta_ci = estimate_bootstrap_interval(
            compute_ratio, heldout.loss_delta_sum, heldout.target_count
        )
        mean_kl, mean_kl_ci = estimate_bootstrap_interval(
            compute_ratio, heldout.phi_sum, heldout.token_count
        )
        return Measurements(
            loss_delta=loss_delta,
            loss_delta_ci=loss_delta_ci,
            mean_kl=mean_kl,
            mean_kl_ci=mean_kl_ci,
            objective=self._compute_objective(loss_delta, mean_kl),
            output_kl=compute_ratio(heldout.output_kl_sum, heldout.target_count),
            spike_share=compute_ratio(heldout.outlier_count, heldout.token_count),
            heldout_windows=len(heldout.phi_sum),
            controls=controls,
        )

    def _measure_generated_controls(self, heldout_summary: Measurements) -> Measurements:
        """The automata correlation, and `heldout_summary.controls` with the generated kinds."""
        metrics_by_kind = {
            kind: self._compute_metrics(batches, self._passes.measure_phi)
            for kind, batches in self._evaluation_set.generated_controls.items()
        }
        controls, heldout_phi = dict(heldout_summary.controls), heldout_summary.mean_kl
        for kind, metrics in metrics_by_kind.items():
            phi = _compute_mean_phi(metrics)
            ratio = heldout_phi / phi if phi and heldout_phi is not None else None
            controls[kind] = Control(phi=phi, ratio=ratio)
        automata = metrics_by_kind["automata"]
        partial_r, partial_r_ci = estimate_bootstrap_interval(
            compute_partial_correlation,
            automata.phi_sum / automata.token_count,
            self._evaluation_set.automata_bits,
            self._evaluation_set.automata_baseline_loss,
        )
        return Measurements(
            controls=controls, automata_partial_r=partial_r, automata_partial_r_ci=partial_r_ci
        )

    def _measure_interventions(self) -> Measurements:
        batches = [self._evaluation_set.diagnostic_batch]
        metrics = self._compute_metrics(batches, self._passes.measure_interventions)
        loss, constant_loss = metrics.mean_loss.mean(), metrics.constant_loss.mean()
        baseline_loss = self._evaluation_set.diagnostic_baseline_loss
        with np.errstate(divide="ignore", invalid="ignore"):
            return Measurements(
                swap_loss_delta=metrics.swapped_loss.mean() - loss,
                loss_recovered=(constant_loss - loss) / (constant_loss - baseline_loss),
                leak=metrics.leak.max(),
                history_ratio=compute_ratio(metrics.other_history_phi, metrics.mean_phi),
                latent_dims=self._layer.latent,
                active_dims=int(metrics.active_dims[0]),
            )


def _compute_mean_phi(metrics: PhiMetrics) -> float:
    return float(compute_ratio(metrics.phi_sum, metrics.token_count))


def _summarize_paired_control(heldout_phi_sums: Array, control: PhiMetrics) -> Control:
    ratio, ratio_ci = estimate_bootstrap_interval(compute_ratio, heldout_phi_sums, control.phi_sum)
    return Control(phi=_compute_mean_phi(control), ratio=ratio, ratio_ci=ratio_ci)


def _is_still_improving(curve: list[CurvePoint]) -> bool:
    middle, last = curve[len(curve) // 2].objective, curve[-1].objective
    return middle is not None and last is not None and middle - last > STILL_IMPROVING_THRESHOLD
