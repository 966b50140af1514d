"""Hidden states of fixed batches, so that the lower blocks run once and not at every step."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from phi_core.data.batches import Batch
from phi_core.models.hooked_model import HookedModel

_Key = tuple[Batch, int, int, str]


@dataclass(frozen=True)
class _CachedStates:
    layer_indices: list[int]
    states: Tensor
    """[layers, rows, time, width]."""


class ActivationCache:
    """Keeps the states of the last requested layers, and continues from them to deeper layers.

    Beyond `max_bytes`, states are recomputed, which gives the same numbers. Every method takes the
    `rows` of `batch` that it applies to, since a batch may be split into micro-batches.
    """

    def __init__(self, model: HookedModel, max_bytes: int) -> None:
        self.model, self.max_bytes = model, max_bytes
        self.used_bytes = 0
        self._reserved_bytes: dict[_Key, int] = {}
        self._states: dict[_Key, _CachedStates] = {}
        self._features: dict[_Key, Tensor] = {}

    def resize(self, max_bytes: int) -> None:
        """Set the capacity. If the contents exceed it, they are dropped."""
        self.max_bytes = max_bytes
        if self.used_bytes > max_bytes:
            self.used_bytes = 0
            self._reserved_bytes, self._states, self._features = {}, {}, {}

    def reserve(self, batch: Batch, rows: slice, kind: str, vector_count: int) -> bool:
        """Reserve `vector_count` hidden vectors per token, and return whether they fit.

        `kind` is "states" or "features". A reservation lasts until it is changed or dropped.
        """
        key = batch, rows.start, rows.stop, kind
        vector_bytes = self.model.width * self.model.dtype.itemsize
        required_bytes = batch.ids[rows].numel() * vector_count * vector_bytes
        used_bytes = self.used_bytes - self._reserved_bytes.get(key, 0) + required_bytes
        if used_bytes > self.max_bytes:
            return False
        self.used_bytes, self._reserved_bytes[key] = used_bytes, required_bytes
        return True

    def holds_states(self, batch: Batch, rows: slice, layer_indices: Sequence[int]) -> bool:
        """Whether `get_hidden_states` has these states stored, or will store them."""
        cached = self._states.get((batch, rows.start, rows.stop, "states"))
        if cached and set(layer_indices) <= set(cached.layer_indices):
            return True
        return self.reserve(batch, rows, "states", len(layer_indices))

    @torch.no_grad()
    def get_hidden_states(self, batch: Batch, rows: slice, layer_indices: Sequence[int]) -> Tensor:
        """The states [layers, rows, time, width] after each of the ascending `layer_indices`."""
        key, start = (batch, rows.start, rows.stop, "states"), None
        if cached := self._states.get(key):
            if cached.layer_indices == list(layer_indices):
                return cached.states
            by_index = dict(zip(cached.layer_indices, cached.states, strict=True))
            if set(layer_indices) <= set(by_index):
                return torch.stack([by_index[index] for index in layer_indices])
            if lower_indices := [index for index in by_index if index <= layer_indices[0]]:
                start = lower_indices[-1], by_index[lower_indices[-1]]
        states = self.model.compute_group_states(batch.ids[rows], layer_indices, start)
        if self.reserve(batch, rows, "states", len(layer_indices)):
            self._states[key] = _CachedStates(list(layer_indices), states)
        return states

    @torch.no_grad()
    def get_features(self, batch: Batch, rows: slice) -> Tensor:
        """The input [rows, time, features] of the unmodified model's head."""
        key = batch, rows.start, rows.stop, "features"
        if key in self._features:
            return self._features[key]
        cached = self._states.get((batch, rows.start, rows.stop, "states"))
        start = (cached.layer_indices[-1], cached.states[-1]) if cached else None
        features = self.model.compute_final_hidden_states(batch.ids[rows], start)
        if self.reserve(batch, rows, "features", 1):
            self._features[key] = features
        return features
