"""Load-time checks that hooks, the chunked head and block replay reproduce a model's own logits.

Each check runs the model on a small batch `ids` [2, time] from `make_random_ids`.
"""

import logging
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from phi_core.errors import InputError
from phi_core.models.block_runner import (
    BlockRunner,
    SequenceModel,
    override_forward,
    replace_hidden_state,
)
from phi_core.models.head import Head
from phi_core.models.replay import BlockReplay, get_hidden_state

log = logging.getLogger(__name__)

MAX_LOG_PROB_ERROR = 2e-3
"""The error in a log-probability, in nats, that logit parity allows in addition to rounding."""
MAX_CHECK_TOKEN_ID = 1000
"""Exclusive. Higher ids may be special tokens that change the forward pass, as for images."""


class ForwardTrace(NamedTuple):
    """The result of an unmodified forward pass."""

    logits: Tensor
    """[batch, time, vocab]."""
    output_templates: list[Any]
    """Each block's output, with None for every element other than the hidden state."""


def get_relative_tolerance(dtype: torch.dtype) -> float:
    """Return the rounding error allowed in `dtype`, relative to the effect of other tokens."""
    return 1e-3 if dtype == torch.float32 else 0.1


def make_random_ids(model: SequenceModel, device: torch.device) -> Tensor:
    """Return token ids [2, 12] from a fixed seed."""
    id_limit = min(len(model.head.get_parameter("weight")), MAX_CHECK_TOKEN_ID)
    return torch.randint(id_limit, (2, 12), generator=torch.Generator().manual_seed(0)).to(device)


def trace_forward(runner: BlockRunner, ids: Tensor) -> ForwardTrace:
    """Run the unmodified model, and record each block's output.

    Raises:
        InputError: The blocks do not run once each and in order, a block does not return one
            vector per token, or the logits are not finite.
    """
    call_order, output_templates = [], []

    def record_output(block_index: int, _block: nn.Module, _args: Any, output: Any) -> None:
        state = get_hidden_state(output)
        if state.shape[:-1] != ids.shape:
            raise InputError(
                f"Block {block_index} returns a hidden state of shape {tuple(state.shape)} for "
                f"token ids of shape {tuple(ids.shape)}; expected [batch, time, width]."
            )
        empty_output = output if isinstance(output, Tensor) else type(output)([None] * len(output))
        call_order.append(block_index)
        output_templates.append(replace_hidden_state(empty_output, state))

    with ExitStack() as hooks:
        for index, block in enumerate(runner.blocks):
            hooks.enter_context(block.register_forward_hook(partial(record_output, index)))
        logits = runner.model(ids)
    if call_order != list(range(len(runner.blocks))):
        raise InputError(
            f"The model calls its blocks in the order {call_order}; expected each of the "
            f"{len(runner.blocks)} blocks once, in ascending order."
        )
    if not logits.isfinite().all():
        raise InputError(f"The unmodified model's logits are not finite in {runner.dtype}.")
    return ForwardTrace(logits, output_templates)


def fit_head(model: SequenceModel, ids: Tensor, vocabulary_size: int) -> Head:
    """Return the model's head, with the scale and soft cap that it applies to the logits.

    Both are inferred by replacing the head's output: a small value is only scaled, and a large
    value saturates at the cap. Rows of the weight beyond `vocabulary_size` are padding.
    """
    weight = model.head.get_parameter("weight")[:vocabulary_size].detach()
    small_value, large_value = 2.0**-10, 2.0**20
    head_output = torch.full((*ids.shape, len(weight)), small_value, device=weight.device)
    head_output[..., 1] = large_value
    with override_forward(model.head, head_output):
        small_logit, large_logit = model(ids)[0, 0, :2].tolist()
    scale = small_logit / small_value
    soft_cap = large_logit if large_logit < scale * large_value / 2 else None
    bias = getattr(model.head, "bias", None)
    return Head(weight, None if bias is None else bias[: len(weight)].detach(), scale, soft_cap)


def _compute_log_prob_error(actual_logits: Tensor, expected_logits: Tensor) -> Tensor:
    """Return the absolute difference of each log-probability, in nats."""
    actual = actual_logits.float().log_softmax(-1)
    return (actual - expected_logits.float().log_softmax(-1).to(actual.device)).abs()


def check_logit_parity(runner: BlockRunner, head: Head, ids: Tensor, logits: Tensor) -> None:
    """Raise InputError unless `head` reproduces the model's own `logits` for `ids`."""
    head_logits = head.compute_logits(runner.compute_final_hidden_states(ids))
    error = _compute_log_prob_error(head_logits, logits).max()
    max_error = MAX_LOG_PROB_ERROR + 4 * torch.finfo(runner.dtype).eps * logits.abs().max()
    if not error <= max_error:  # Also true for NaN.
        raise InputError(
            "Logit parity failed: the model's logits are not a scaled or soft-capped linear map "
            f"of its final hidden state. A log-probability differs by {error:.3g} nats, and at "
            f"most {max_error:.3g} is allowed."
        )


def check_causality(runner: BlockRunner, ids: Tensor, logits: Tensor) -> None:
    """Raise InputError if swapping the rows' second halves changes the first half of `logits`."""
    midpoint = ids.shape[1] // 2
    swapped_ids = torch.cat([ids[:, :midpoint], ids[:, midpoint:].flip(0)], 1)
    change = _compute_log_prob_error(runner.model(swapped_ids), logits)
    prefix_change = change[:, :midpoint].mean()
    # Not zero: in a mixture of experts, later tokens change the shapes of the matrix products.
    max_change = get_relative_tolerance(runner.dtype) * change[:, midpoint:].mean()
    if prefix_change > max_change:
        raise InputError(
            "The model is not causal: later tokens change earlier log-probabilities by "
            f"{prefix_change:.3g} nats on average, and at most {max_change:.3g} is allowed."
        )


def is_skipping_exact(runner: BlockRunner, ids: Tensor, output_templates: list[Any]) -> bool:
    """Return whether skipping the blocks up to each index gives the result of a full pass."""
    expected = runner.compute_final_hidden_states(ids)
    states_by_index: dict[int, Tensor] = {}
    runner.compute_final_hidden_states(
        ids, edit=lambda index, state: states_by_index.setdefault(index, state.clone())
    )
    skipping_runner = BlockRunner(runner.model, runner.device, output_templates)
    try:
        return all(
            skipping_runner.compute_final_hidden_states(ids, start).allclose(expected, atol=1e-6)
            for start in states_by_index.items()
        )
    except Exception as error:  # Any error that the model raises when a block has not run.
        log.info("Lower blocks cannot be skipped: %r", error)
        return False


def build_verified_replay(runner: BlockRunner, ids: Tensor) -> BlockReplay | None:
    """Return a replay of the blocks, or None if it does not reproduce the model's forward pass."""
    try:
        replay = BlockReplay(runner.blocks, runner.compute_final_hidden_states, runner.device)
        if _matches_single_row(runner, replay, ids[:1]) and _matches_group(runner, replay, ids):
            return replay
        cause = "the replayed blocks give different final hidden states"
    except Exception as error:  # Any error that a block raises for an unexpected batch size.
        cause = repr(error)
    log.info("This model's layers train one at a time: %s", cause)
    return None


def _matches_single_row(runner: BlockRunner, replay: BlockReplay, ids: Tensor) -> bool:
    """Detect block arguments that depend on `ids`. Both passes use the same kernels."""
    actual = replay.compute_features({0: runner.compute_hidden_states(ids, 0)})
    return actual.to(runner.device).allclose(runner.compute_final_hidden_states(ids), atol=1e-4)


def _matches_group(runner: BlockRunner, replay: BlockReplay, ids: Tensor) -> bool:
    """Check rows that join between blocks, up to rounding: kernels depend on the batch size."""
    layer_indices = sorted({0, len(runner.blocks) // 2, len(runner.blocks) - 1})
    # Different tokens for each layer index reveal rows that are mixed or out of order.
    ids_by_index = {index: ids.roll(shift, 1) for shift, index in enumerate(layer_indices)}
    states_by_index = {
        index: runner.compute_hidden_states(layer_ids, index)
        for index, layer_ids in ids_by_index.items()
    }
    actual = replay.compute_features(states_by_index).to(runner.device).float()
    expected = torch.cat(
        [runner.compute_final_hidden_states(layer_ids) for layer_ids in ids_by_index.values()]
    ).float()
    row_difference = (expected - expected.roll(1, 0)).abs().mean()
    max_error = get_relative_tolerance(runner.dtype) * row_difference
    return bool((actual - expected).abs().mean() <= max_error)
