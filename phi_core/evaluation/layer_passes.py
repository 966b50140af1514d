"""Forward passes through one PHi layer, each of which gives the metrics of a micro-batch."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from phi_core.data.batches import Batch
from phi_core.evaluation.evaluation_set import EvaluationSet
from phi_core.evaluation.metrics import (
    HeldoutMetrics,
    InterventionMetrics,
    ObjectiveMetrics,
    PhiMetrics,
)
from phi_core.layers.base import PhiLayer
from phi_core.layers.gaussian import compute_kl_divergence

OUTLIER_NORM_MULTIPLE = 10
"""A hidden state is an outlier if its norm exceeds this multiple of its window's median."""
LEAK_POSITION_COUNT = 16
"""About this many positions of a window have their logits compared."""


@dataclass(frozen=True)
class LayerPasses:
    """Each method measures the `rows` of `batch`, given `noise` for the whole batch."""

    evaluation_set: EvaluationSet
    layer: PhiLayer
    layer_index: int

    def _get_states(self, batch: Batch, rows: slice) -> Tensor:
        return self.evaluation_set.cache.get_hidden_states(batch, rows, [self.layer_index])[0]

    def _run_upper_blocks(self, ids: Tensor, states: Tensor) -> Tensor:
        model = self.evaluation_set.model
        return model.compute_final_hidden_states(ids, (self.layer_index, states))

    def _compute_loss(self, batch: Batch, rows: slice, states: Tensor) -> Tensor:
        features = self._run_upper_blocks(batch.ids[rows], states)
        return self.evaluation_set.compute_row_loss(batch, rows, features)

    def measure_phi(self, batch: Batch, noise: Tensor, rows: slice) -> PhiMetrics:
        """PHi alone, which needs no upper block."""
        _, phi = self.layer.compute_latents_and_phi(self._get_states(batch, rows), noise[rows])
        return PhiMetrics((phi * batch.mask[rows]).sum(1), batch.mask[rows].sum(1))

    def measure_objective(self, batch: Batch, noise: Tensor, rows: slice) -> ObjectiveMetrics:
        """The loss and PHi of a batch that has no padding."""
        states = self._get_states(batch, rows)
        latents, phi = self.layer.compute_latents_and_phi(states, noise[rows])
        loss = self._compute_loss(batch, rows, self.layer.reconstruct_states(states, latents))
        return ObjectiveMetrics(loss, phi.mean(1))

    def measure_heldout(self, batch: Batch, noise: Tensor, rows: slice) -> HeldoutMetrics:
        """PHi, and the change of the predictions from the unmodified model's."""
        states, mask = self._get_states(batch, rows), batch.mask[rows]
        latents, phi = self.layer.compute_latents_and_phi(states, noise[rows])
        baseline = self.evaluation_set.cache.get_features(batch, rows)
        modified = self._run_upper_blocks(
            batch.ids[rows], self.layer.reconstruct_states(states, latents)
        )
        token_metrics = self.evaluation_set.model.head.compare_predictions(
            baseline[:, 1:-1], modified[:, 1:-1], batch.targets[rows]
        )
        baseline_loss, loss, output_kl = (token_metrics * batch.target_mask[rows]).sum(2)
        norms = states[:, 1:].float().norm(dim=-1).masked_fill(mask == 0, torch.nan)
        median_norms = norms.nanmedian(1, keepdim=True).values
        return HeldoutMetrics(
            phi_sum=(phi * mask).sum(1),
            token_count=mask.sum(1),
            token_phi=F.pad(phi, (0, self.evaluation_set.window_length - phi.shape[1])),
            loss_delta_sum=loss - baseline_loss,
            output_kl_sum=output_kl,
            target_count=batch.target_mask[rows].sum(1),
            outlier_count=(norms > OUTLIER_NORM_MULTIPLE * median_norms).sum(1),
        )

    def measure_interventions(
        self, batch: Batch, noise: Tensor, rows: slice
    ) -> InterventionMetrics:
        """Replace the latents, the tokens or the prior's input by those of the preceding row."""
        states = self._get_states(batch, slice(0, len(batch.ids)))
        posterior, latents = self.layer.encode(states, noise)
        restored = self.layer.reconstruct_states(states, latents)
        constant = restored.clone()
        constant[:, 1:] = states[:, 1:].mean((0, 1))
        features, features_with_other_tokens = (
            self._run_upper_blocks(ids[rows], restored[rows])
            for ids in (batch.ids, batch.ids.roll(1, 0))
        )
        positions = slice(1, None, max(1, states.shape[1] // LEAK_POSITION_COUNT))
        logits, logits_with_other_tokens = (
            self.evaluation_set.model.head.compute_logits(each[:, positions])
            for each in (features, features_with_other_tokens)
        )
        with self.layer.select_precision(states):
            phi, other_history_phi = (
                compute_kl_divergence(posterior, self.layer.prior(history)).mean(1)
                for history in (latents, latents.roll(1, 0))
            )
        is_active = posterior.mean.var((0, 1)) > posterior.log_var.exp().mean((0, 1))
        return InterventionMetrics(
            mean_loss=self.evaluation_set.compute_row_loss(batch, rows, features),
            mean_phi=phi[rows],
            swapped_loss=self._compute_loss(batch, rows, restored.roll(1, 0)[rows]),
            constant_loss=self._compute_loss(batch, rows, constant[rows]),
            leak=(logits - logits_with_other_tokens).abs().amax((1, 2)),
            other_history_phi=other_history_phi[rows],
            active_dims=is_active.sum().expand(len(states))[rows],
        )
