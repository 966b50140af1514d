"""Backends that compute next-token logits for a set of sequences that can fork and end."""

import logging
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.cache_utils import DynamicLayer

from phi_core.models.checks import MAX_CHECK_TOKEN_ID, get_relative_tolerance
from phi_core.models.hooked_model import HookedModel
from phi_core.models.pretrained import get_transformers_model

log = logging.getLogger(__name__)

_CHECK_STEPS = (([0], 6), ([0, 0], 3), ([1, 0, 1], 1), ([2, 1], 1))
"""(parent rows, new token count) of steps that prefill, fork, reorder and drop rows."""


class DecodingBackend(Protocol):
    """Holds rows of tokens, all of the same length. Initially it has one empty row."""

    def extend_rows(self, parent_rows: Tensor, ids: Tensor) -> Tensor:
        """Replace the rows: row i becomes row `parent_rows[i]` followed by `ids[i]`.

        `parent_rows` is [rows] and `ids` is [rows, new tokens]. Returns logits [rows, vocab].
        """


class PackedCacheBackend:
    """Packs all rows into one sequence with one KV cache, so a shared prefix is never copied.

    An attention mask restricts each token to its own row. Only plain full attention supports this.
    """

    def __init__(self, hooked_model: HookedModel) -> None:
        self._model, self._dtype = get_transformers_model(hooked_model), hooked_model.dtype
        self._cache: Any = None
        self._row_mask = torch.zeros(1, 0, dtype=torch.bool, device=hooked_model.device)
        """[rows, packed tokens]: True where the token belongs to the row."""
        self._row_length = 0

    def extend_rows(self, parent_rows: Tensor, ids: Tensor) -> Tensor:
        row_count, new_token_count = ids.shape
        cached_token_count = self._row_mask.shape[1]
        identity = torch.eye(row_count, dtype=torch.bool, device=ids.device)
        new_token_mask = identity.repeat_interleave(new_token_count, 1)
        self._row_mask = torch.cat([self._row_mask[parent_rows], new_token_mask], 1)
        is_visible = self._row_mask.repeat_interleave(new_token_count, 0).tril(cached_token_count)
        attention_bias = (~is_visible).to(self._dtype) * torch.finfo(self._dtype).min
        packed_indices = torch.arange(ids.numel(), device=ids.device)
        output = self._model(
            input_ids=ids.reshape(1, -1),
            attention_mask=attention_bias[None, None],
            position_ids=self._row_length + packed_indices[None] % new_token_count,
            cache=self._cache,
            use_cache=True,
            logits_to_keep=packed_indices[new_token_count - 1 :: new_token_count],
        )
        self._cache = output.cache
        self._row_length += new_token_count
        # A sliding window or a recurrence depends on the index in the packed sequence. The check
        # in `select_decoding_backend` is too short to detect that.
        has_full_attention = all(type(layer) is DynamicLayer for layer in self._cache.layers)
        if not (has_full_attention and self._model._supports_attention_backend):
            raise NotImplementedError("`attention_mask` does not fully determine the attention")
        logits: Tensor = output.logits[0]
        return logits


class BatchedCacheBackend:
    """Copies the cache for each row, as in beam search. Supports sliding windows and hybrids."""

    def __init__(self, hooked_model: HookedModel) -> None:
        self._model = get_transformers_model(hooked_model)
        self._cache: Any = None

    def extend_rows(self, parent_rows: Tensor, ids: Tensor) -> Tensor:
        if self._cache is not None:
            self._cache.reorder_cache(parent_rows)
        output = self._model(input_ids=ids, cache=self._cache, use_cache=True, logits_to_keep=1)
        self._cache = output.cache
        logits: Tensor = output.logits[:, -1]
        return logits


class UncachedBackend:
    """Runs a full forward pass at every step. Supports every model, and is the reference."""

    def __init__(self, hooked_model: HookedModel) -> None:
        self._model = hooked_model
        self._ids = torch.zeros(1, 0, dtype=torch.long, device=hooked_model.device)

    def extend_rows(self, parent_rows: Tensor, ids: Tensor) -> Tensor:
        self._ids = torch.cat([self._ids[parent_rows], ids], 1)
        features = self._model.compute_final_hidden_states(self._ids)
        return self._model.head.compute_logits(features[:, -1])


BackendClass = Callable[[HookedModel], DecodingBackend]


def _run_check_steps(backend_class: BackendClass, model: HookedModel) -> Tensor:
    """Return the log-probabilities [2, vocab] after `_CHECK_STEPS` on fixed random tokens."""
    backend, generator = backend_class(model), torch.Generator().manual_seed(0)
    id_limit = min(model.head.vocabulary_size, MAX_CHECK_TOKEN_ID)
    for parent_rows, new_token_count in _CHECK_STEPS:
        ids = torch.randint(id_limit, (len(parent_rows), new_token_count), generator=generator)
        logits = backend.extend_rows(
            torch.tensor(parent_rows, device=model.device), ids.to(model.device)
        )
    return F.log_softmax(logits.float().to(model.device), -1)


@torch.no_grad()
def select_decoding_backend(model: HookedModel) -> BackendClass:
    """Return the fastest backend whose logits match those of `UncachedBackend` on `model`."""
    expected = _run_check_steps(UncachedBackend, model)
    row_difference = (expected[0] - expected[1]).abs().mean()
    max_error = get_relative_tolerance(model.dtype) * row_difference
    for backend_class in (PackedCacheBackend, BatchedCacheBackend):
        try:
            if (_run_check_steps(backend_class, model) - expected).abs().mean() < max_error:
                return backend_class
        except Exception as error:  # Any error that the model raises for this mask or cache.
            log.info("The model does not support %s: %r", backend_class.__name__, error)
    return UncachedBackend
