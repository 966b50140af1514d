"""The probes' features: the last token's hidden state at every layer, from one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from phi_core.errors import InputError
from phi_core.instruments.scoring import BATCH_TOKENS
from phi_core.intervals import Array
from phi_core.models.loading import LoadedModel
from phi_core.models.pretrained import get_transformers_model
from phi_core.progress import ProgressCallback


@dataclass(frozen=True)
class ProbeFeatures:
    hidden_states: Array
    """[layers, texts, width]: each block's output at the last token."""
    last_embedding: Array
    """[texts, width]: the last token's input embedding."""
    mean_embedding: Array
    """[texts, width]: the mean of the input embeddings."""


def _group_into_batches(prompts: Sequence[list[int]], batch_tokens: int) -> list[list[int]]:
    """The prompt indices of each batch. Prompts are sorted by length, to minimize padding."""
    batches: list[list[int]] = []
    padded_length = 0
    for index in sorted(range(len(prompts)), key=lambda index: -len(prompts[index])):
        if not batches or len(batches[-1]) * padded_length >= batch_tokens:
            batches.append([])
            padded_length = len(prompts[index])
        batches[-1].append(index)
    return batches


def check_prompt_length(model: LoadedModel, ids: Sequence[int]) -> None:
    """Raise `InputError` if `ids` has more tokens than the model's context limit."""
    if model.context_limit and len(ids) > model.context_limit:
        raise InputError(
            f"The text has {len(ids)} tokens; the context limit of {model.info.name} is "
            f"{model.context_limit}."
        )


@torch.no_grad()
def extract_features(
    model: LoadedModel, prompts: Sequence[list[int]], report: ProgressCallback
) -> ProbeFeatures:
    """Run `model` on `prompts`, which are token ids.

    Raises `InputError` if a prompt exceeds the context limit or a hidden state is not finite.
    """
    check_prompt_length(model, max(prompts, key=len))
    hooked_model = model.hooked_model
    shape = len(hooked_model.blocks), len(prompts), hooked_model.width
    hidden_states = np.empty(shape, np.float32)

    def run_batch(indices: list[int]) -> None:
        ids = pad_sequence([torch.tensor(prompts[index]) for index in indices], batch_first=True)
        rows = list(range(len(indices)))
        last_positions = [len(prompts[index]) - 1 for index in indices]

        def record_state(layer_index: int, state: Tensor) -> Tensor:
            hidden_states[layer_index, indices] = state[rows, last_positions].float().cpu().numpy()
            return state

        hooked_model.compute_final_hidden_states(ids.to(hooked_model.device), edit=record_state)

    batch_tokens = BATCH_TOKENS.get(hooked_model.device.type, BATCH_TOKENS["cpu"])
    batches = _group_into_batches(prompts, batch_tokens)
    for finished_count, indices in enumerate(batches, 1):
        run_batch(indices)
        report(finished_count / len(batches))
    if not np.isfinite(hidden_states).all():
        raise InputError(
            f"The hidden states of {model.info.name} are not finite. Set `precision` to fp32."
        )

    embedding_layer = get_transformers_model(hooked_model).get_input_embeddings()
    last_embeddings, mean_embeddings = [], []
    for ids in prompts:
        embeddings = embedding_layer(torch.tensor(ids, device=embedding_layer.weight.device))
        embeddings = embeddings.float()
        last_embeddings.append(embeddings[-1].clone())  # A view would retain every token's.
        mean_embeddings.append(embeddings.mean(0))
    return ProbeFeatures(
        hidden_states,
        last_embedding=torch.stack(last_embeddings).cpu().numpy(),
        mean_embedding=torch.stack(mean_embeddings).cpu().numpy(),
    )
