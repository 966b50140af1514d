"""Measure the memory and FLOPs per token of a model's blocks and of a PHi layer.

The measurements read only shapes, so they also work on tensors that hold no data.
"""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from phi_core.models.hooked_model import SequenceModel
from phi_core.models.replay import get_hidden_state
from phi_core.training.recipes import Recipe

MAX_PROFILE_TOKENS = 256


@dataclass(frozen=True)
class ModelProfile:
    block_count: int
    width: int
    vocabulary_size: int
    element_bytes: int
    """The size of one element of a hidden state."""
    weight_bytes: int
    """Of the blocks, the embedding, the head and the head's centred copy."""
    block_activation_bytes: float
    """What one block saves for the backward pass, per token."""
    block_flops: float
    """Of one block's forward pass, per token."""


@dataclass(frozen=True)
class LayerProfile:
    parameter_count: int
    buffer_count: int
    activation_bytes: float
    """What the layer saves for the backward pass in fp32, per token."""
    flops: float
    """Of the forward and backward pass, per token."""


class _SavedBytesCounter(torch.autograd.graph.saved_tensors_hooks):
    """Sums the storages that autograd saves, other than those of `excluded_tensors`."""

    def __init__(self, excluded_tensors: Iterable[Tensor]) -> None:
        super().__init__(self._count_tensor, lambda _: torch.empty(0))
        self.total_bytes = 0
        self._excluded = {tensor.untyped_storage() for tensor in excluded_tensors}
        self._counted: set[torch.UntypedStorage] = set()

    def _count_tensor(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage not in self._excluded and storage not in self._counted:
            self._counted.add(storage)
            self.total_bytes += storage.nbytes()

    def release_storages(self) -> None:
        self._counted.clear()


def _count_attention_flops(
    query_shape: torch.Size, key_shape: torch.Size, *_: Any, **__: Any
) -> int:
    return 4 * query_shape.numel() * key_shape[-2]


_ATTENTION_FORMULAS: dict[Any, Any] = dict.fromkeys(
    (
        torch.ops.aten._scaled_dot_product_flash_attention,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu,
        torch.ops.aten._scaled_dot_product_efficient_attention,
        torch.ops.aten._scaled_dot_product_cudnn_attention,
    ),
    _count_attention_flops,
)
"""PyTorch's own formulas omit the CPU kernel, and some versions reject grouped queries."""


class _LastBlockFinished(Exception):
    pass


@torch.enable_grad()
def profile_model(model: SequenceModel, context: int, device: torch.device) -> ModelProfile:
    """Run one row of up to `context` tokens through the blocks of `model`."""
    blocks, head_weight = list(model.blocks), model.head.get_parameter("weight")
    block_weights = {weight for block in blocks for weight in block.parameters()}
    counter, final_states = _SavedBytesCounter(block_weights), []

    def track_output(block: torch.nn.Module, _args: Any, output: Any) -> None:
        state = get_hidden_state(output)
        if not state.requires_grad:
            state.requires_grad_()
        counter.release_storages()
        if block is blocks[-1]:
            final_states.append(state)
            raise _LastBlockFinished

    token_count = min(context, MAX_PROFILE_TOKENS)
    with ExitStack() as stack, suppress(_LastBlockFinished):
        for block in blocks:
            stack.enter_context(block.register_forward_hook(track_output))
        stack.enter_context(counter)
        flop_counter = stack.enter_context(
            FlopCounterMode(display=False, custom_mapping=_ATTENTION_FORMULAS)
        )
        model(torch.zeros(1, token_count, dtype=torch.long, device=device))
    return ModelProfile(
        block_count=len(blocks),
        width=final_states[0].shape[-1],
        vocabulary_size=len(head_weight),
        element_bytes=head_weight.element_size(),
        weight_bytes=sum(weight.nbytes for weight in block_weights)
        + head_weight.nbytes * (2 if _has_tied_embedding(model) else 3),
        # No gradient passes through block 0, so it saves nothing.
        block_activation_bytes=counter.total_bytes / token_count / max(1, len(blocks) - 1),
        block_flops=flop_counter.get_total_flops() / token_count / len(blocks),
    )


def _has_tied_embedding(model: SequenceModel) -> bool:
    module = getattr(model, "model", model)
    weights = [weight for _, weight in module.named_parameters(remove_duplicate=False)]  # type: ignore[union-attr]
    return sum(weight is model.head.get_parameter("weight") for weight in weights) > 1


@cache
@torch.enable_grad()
def profile_layer(recipe: Recipe, width: int, latent_size: int, context: int) -> LayerProfile:
    """Run one row of `context` tokens through a layer of `recipe`, on the meta device."""
    with torch.device("meta"):
        layer = recipe.create_layer(width, latent_size)
        states, noise = torch.empty(1, context, width), torch.empty(1, context - 1, layer.latent)

    counter = _SavedBytesCounter(layer.state_dict().values())
    with counter, FlopCounterMode(display=False) as flop_counter:
        layer.reconstruct_states(states, layer.compute_latents_and_phi(states, noise)[0])
    # Each product is repeated twice in the backward pass. The fixed whitening matrices are the
    # exception: the input's needs no gradient, and the output's needs one.
    buffer_count = sum(buffer.numel() for buffer in layer.buffers())
    flops_per_token = 3 * flop_counter.get_total_flops() / context - 3 * buffer_count
    return LayerProfile(
        parameter_count=sum(parameter.numel() for parameter in layer.parameters()),
        buffer_count=buffer_count,
        activation_bytes=counter.total_bytes / context,
        flops=flops_per_token,
    )
