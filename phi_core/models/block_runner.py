"""Run a range of a sequence model's blocks through hooks, with no architecture-specific code.

The model's own forward pass always runs, on the real token ids. To start from a hidden state, the
blocks below it are made to return that state. To stop early, a hook raises an exception.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from phi_core.models.replay import get_hidden_state

StateHook = Callable[[int, Tensor], Tensor]
"""Maps a block's index and output [batch, time, width] to the next block's input."""
StartState = tuple[int, Tensor]
"""A block's index, and the hidden state [batch, time, width] that replaces its output."""


class SequenceModel(Protocol):
    """The interface that a model needs for a sweep."""

    @property
    def blocks(self) -> Sequence[nn.Module] | nn.ModuleList:
        """Run in order. Each returns [batch, time, width], or a tuple that starts with it."""

    @property
    def head(self) -> nn.Module:
        """The linear map to the vocabulary, with `weight` [vocab, features]."""

    def __call__(self, ids: Tensor, /) -> Tensor:
        """Map token ids [batch, time] to next-token logits [batch, time, vocab]."""


class _StopForward(Exception):
    """Raised by a hook to abort the forward pass."""


def replace_hidden_state(output: Any, state: Tensor) -> Any:
    """Return a copy of a block's `output`, a tensor or a tuple, whose hidden state is `state`."""
    return state if isinstance(output, Tensor) else type(output)((state, *output[1:]))


@contextmanager
def override_forward(module: nn.Module, output: Any) -> Iterator[None]:
    """Make `module` return `output` without computing anything, within this context."""
    # accelerate also sets `forward` on the instance, so that value must be restored.
    previous_forward = vars(module).pop("forward", None)
    vars(module)["forward"] = lambda *_, **__: output
    try:
        yield
    finally:
        del vars(module)["forward"]
        if previous_forward:
            vars(module)["forward"] = previous_forward


class BlockRunner:
    """Computes the hidden states of `model`, optionally from a start state.

    Args:
        model: The model. Its weights may be on several devices.
        device: The device of the token ids and of all results.
        output_templates: An example of each block's output. With these, the blocks up to a start
            state are skipped. With None, they run and their result is discarded.
    """

    def __init__(
        self,
        model: SequenceModel,
        device: torch.device,
        output_templates: Sequence[Any] | None = None,
    ) -> None:
        self.model, self.device = model, device
        self.blocks = list(model.blocks)
        self.dtype = model.head.get_parameter("weight").dtype
        self._output_templates = output_templates

    @property
    def skips_blocks(self) -> bool:
        """Whether the blocks up to a start state are skipped."""
        return self._output_templates is not None

    def compute_hidden_states(
        self, ids: Tensor, layer_index: int, start: StartState | None = None
    ) -> Tensor:
        """Return the output [batch, time, width] of block `layer_index` for `ids` [batch, time].

        `start` must be at or below `layer_index`.
        """
        captured_states = []

        def stop_at_layer(block_index: int, state: Tensor) -> Tensor:
            if block_index == layer_index:
                captured_states.append(state)
                raise _StopForward
            return state

        self._run_forward(ids, start, stop_at_layer)
        return captured_states[0].to(self.device)

    def compute_final_hidden_states(
        self, ids: Tensor, start: StartState | None = None, edit: StateHook | None = None
    ) -> Tensor:
        """Return the head's input [batch, time, features] for `ids` [batch, time].

        `edit` is called after each block from that of `start` onwards, or after every block.
        """
        return self._run_forward(ids, start, edit)[0].to(self.device)

    def _run_forward(
        self, ids: Tensor, start: StartState | None, edit: StateHook | None
    ) -> list[Tensor]:
        """Run the model up to the head. Return [the head's input], or [] if `edit` stops it."""
        head_inputs = []
        start_index, start_state = start or (-1, None)

        def edit_output(block_index: int, _block: nn.Module, _args: Any, output: Any) -> Any:
            state = get_hidden_state(output)
            if start_state is not None and block_index == start_index:
                state = start_state.to(state)
            return replace_hidden_state(output, edit(block_index, state) if edit else state)

        def stop_at_head(_head: nn.Module, args: tuple[Tensor, ...]) -> None:
            head_inputs.append(args[0])
            raise _StopForward

        with ExitStack() as hooks, suppress(_StopForward):
            hooks.enter_context(self.model.head.register_forward_pre_hook(stop_at_head))
            for index, block in enumerate(self.blocks):
                if start_state is not None and index <= start_index and self._output_templates:
                    template = self._output_templates[index]
                    state = start_state.to(get_hidden_state(template))
                    output = replace_hidden_state(template, state)
                    hooks.enter_context(override_forward(block, output))
                if index == start_index or (edit and index > start_index):
                    hooks.enter_context(block.register_forward_hook(partial(edit_output, index)))
            self.model(ids)
        return head_inputs
