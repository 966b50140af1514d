"""A frozen model that has passed the load-time checks, and runs for one layer or a group."""

from collections.abc import Sequence

import torch
from torch import Tensor

from phi_core.models import checks
from phi_core.models.block_runner import BlockRunner, SequenceModel, StartState
from phi_core.models.replay import BlockReplay

__all__ = ["HookedModel", "SequenceModel"]


class HookedModel(BlockRunner):
    """A `BlockRunner` with a head. It skips and replays blocks if that is exact for `model`.

    Raises:
        InputError: `model` does not follow `SequenceModel`, fails logit parity or is not causal.
    """

    def __init__(self, model: SequenceModel, device: torch.device) -> None:
        super().__init__(model, device)
        self._replay: BlockReplay | None = None
        ids = checks.make_random_ids(model, device)
        with torch.no_grad():
            logits, output_templates = checks.trace_forward(self, ids)
            self.width = self.compute_hidden_states(ids, 0).shape[-1]
            self.head = checks.fit_head(model, ids, vocabulary_size=logits.shape[-1])
            checks.check_logit_parity(self, self.head, ids, logits)
            checks.check_causality(self, ids, logits)
            if checks.is_skipping_exact(self, ids, output_templates):
                self._output_templates = output_templates
                self._replay = checks.build_verified_replay(self, ids)

    @property
    def supports_groups(self) -> bool:
        """Whether rows can join the batch between blocks, so that layers can train together."""
        return self._replay is not None

    @property
    def spans_devices(self) -> bool:
        """Whether the blocks and the head are on more than one device."""
        modules = [*self.blocks, self.model.head]
        return len({weight.device for module in modules for weight in module.parameters()}) > 1

    @torch.no_grad()
    def compute_group_states(
        self,
        ids: Tensor,
        layer_indices: Sequence[int],
        start: StartState | None = None,
    ) -> Tensor:
        """Return the outputs [layers, batch, time, width] of several blocks, in one pass.

        Args:
            ids: Token ids [batch, time].
            layer_indices: Ascending block indices. More than one requires `supports_groups`.
            start: A known hidden state at or below the first index.
        """
        if self._replay is None:
            [layer_index] = layer_indices
            return self.compute_hidden_states(ids, layer_index, start)[None]
        start = start or (0, self.compute_hidden_states(ids, 0))
        states = self._replay.compute_states(start, layer_indices)
        return torch.stack([state.to(self.device) for state in states])

    def compute_group_features(
        self,
        ids: Tensor,
        layer_indices: Sequence[int],
        states: Tensor,
    ) -> Tensor:
        """Run `states[i]` through the blocks above `layer_indices[i]`, for each i.

        `states` is [layers, batch, time, width]. Returns the head's input [layers, batch, time,
        features]. The other parameters are those of `compute_group_states`.
        """
        if self._replay is None:
            [layer_index] = layer_indices
            return self.compute_final_hidden_states(ids, (layer_index, states[0]))[None]
        states_by_index = dict(zip(layer_indices, states.unbind(), strict=True))
        features = self._replay.compute_features(states_by_index)
        return torch.unflatten(features.to(self.device), 0, states.shape[:2])
