"""The losses of a group of layers: the sum of each layer's, in nats per token of a full batch.

All layers of a group receive the same noise and the same sample of the vocabulary. Neither depends
on the group, so a layer sees the same random numbers as it would alone.
"""

from collections.abc import Hashable

import torch
from torch import Tensor

from phi_core.data.batches import Batch
from phi_core.layers.base import PhiLayer
from phi_core.layers.fast import FastLayer
from phi_core.layers.gaussian import compute_kl_divergence
from phi_core.layers.objective import compute_objective
from phi_core.models.head import Candidates, draw_candidates
from phi_core.training.context import GroupContext
from phi_core.training.phase import Loss, StepInputs

MIN_CANDIDATE_COUNT = 4096


def get_candidate_count(batch_tokens: int, vocabulary_size: int) -> int:
    """The number of vocabulary rows from which a step estimates the softmax."""
    return min(vocabulary_size, max(MIN_CANDIDATE_COUNT, 2 * batch_tokens))


class _GroupLoss(Loss):
    """Provides the tokens, the noise and the unmodified model's hidden states."""

    def __init__(self, context: GroupContext, layers: PhiLayer) -> None:
        self.context, self.layers = context, layers

    def get_signature(self, batch: Batch, rows: slice) -> Hashable:
        is_cached = self.context.cache.holds_states(batch, rows, self.context.layer_indices)
        return batch.ids[rows].shape, is_cached

    def prepare_inputs(self, batch: Batch, rows: slice, generator: torch.Generator) -> StepInputs:
        cache, layer_indices = self.context.cache, self.context.layer_indices
        noise_shape = *batch.mask.shape, self.context.model.width
        noise = torch.randn(noise_shape, generator=generator, device=batch.ids.device)
        inputs = {
            "ids": batch.ids[rows],
            "mask": batch.mask[rows],
            "noise": noise[rows, :, : self.layers.latent].contiguous(),
        }
        if cache.holds_states(batch, rows, layer_indices):
            inputs["states"] = cache.get_hidden_states(batch, rows, layer_indices)
        else:
            # Only the model's own forward pass gives this state. transformers reads the device
            # there, so it cannot be part of `compute`.
            inputs["first_state"] = self.context.model.compute_hidden_states(batch.ids[rows], 0)
        return inputs

    def _get_states(self, inputs: StepInputs) -> Tensor:
        """[layers, rows, time, width], from the cache or from one pass of the unmodified model."""
        if "states" in inputs:
            return inputs["states"]
        return self.context.model.compute_group_states(
            inputs["ids"], self.context.layer_indices, (0, inputs["first_state"])
        )


class EndToEndLoss(_GroupLoss):
    """Next-token loss through the upper blocks, plus `kl_coefficient` times the KL.

    Args:
        proposal: [vocab]: the distribution from which the softmax is sampled. If None, it is exact.
        distillation_weight: The share of each target that is the unmodified model's prediction.
            It needs a `proposal`.
    """

    def __init__(
        self,
        context: GroupContext,
        layers: PhiLayer,
        proposal: Tensor | None,
        distillation_weight: float = 0.0,
    ) -> None:
        super().__init__(context, layers)
        self._proposal, self._distillation_weight = proposal, distillation_weight

    def prepare_inputs(self, batch: Batch, rows: slice, generator: torch.Generator) -> StepInputs:
        inputs = super().prepare_inputs(batch, rows, generator)
        if self._proposal is not None:
            count = get_candidate_count(self.context.plan.batch_tokens, len(self._proposal))
            inputs |= draw_candidates(self._proposal, batch.targets, count, generator)._asdict()
        return inputs

    def compute(self, inputs: StepInputs) -> Tensor:
        context, model = self.context, self.context.model
        ids, mask = inputs["ids"], inputs["mask"]
        states = self._get_states(inputs)
        latents, phi = self.layers.compute_latents_and_phi(states, inputs["noise"])
        restored = self.layers.reconstruct_states(states, latents)
        features = model.compute_group_features(ids, context.layer_indices, restored)
        features = features[:, :, 1:-1]
        targets = ids[:, 2:].expand(features.shape[:-1])
        if self._proposal is None:
            losses = model.head.compute_exact_loss(features, targets)
        else:
            teacher = None
            if self._distillation_weight:
                with torch.no_grad():
                    top_index = context.layer_indices[-1:]
                    unmodified = model.compute_group_features(ids, top_index, states[-1:])
                teacher = unmodified[0, :, 1:-1], self._distillation_weight
            candidates = Candidates(*(inputs[name] for name in Candidates._fields))
            losses = model.head.estimate_sampled_loss(features, targets, candidates, teacher)
        total_loss, total_kl = (losses * mask[:, 1:]).sum(), (phi * mask).sum()
        total = compute_objective(total_loss, total_kl, context.kl_weight, model.width)
        return total / context.plan.batch_tokens


class SurrogateLoss(_GroupLoss):
    """The objective with next-token loss replaced by `error_cost` * error**2 / 2.

    It needs no pass through the upper blocks. `error_cost` is [layers, width], and applies to the
    error of the whitened state.
    """

    def __init__(self, context: GroupContext, layers: FastLayer, error_cost: Tensor) -> None:
        super().__init__(context, layers)
        self._error_cost = error_cost[:, None, None]

    def compute(self, inputs: StepInputs) -> Tensor:
        layers, states = self.layers, self._get_states(inputs)
        assert isinstance(layers, FastLayer)
        with layers.select_precision(states):
            whitened = layers.whiten_states(states[..., 1:, :])
            # The gain trains on the end-to-end loss only, which shows which tokens matter.
            posterior = layers.compute_whitened_posterior(whitened, gain=False)
            posterior, latents = layers.sample_latents(posterior, inputs["noise"])
            error, prior = layers.decode_to_whitened(latents) - whitened, layers.prior(latents)
        loss_delta = (error.square() * self._error_cost).sum(-1) / 2
        phi = compute_kl_divergence(posterior, prior)
        objective = compute_objective(loss_delta, phi, self.context.kl_weight, states.shape[-1])
        return (objective * inputs["mask"]).sum() / self.context.plan.batch_tokens
