"""Call a model's blocks directly, with the arguments that its own forward pass gave them.

A transformers forward pass synchronises with the host to build its attention mask, and builds it
for one batch size. Arguments recorded on a batch of one row broadcast over any number of rows, so
a replay needs no synchronisation, and rows can join the batch between blocks. That is valid only
if the arguments do not depend on the tokens, which `HookedModel` checks when a model is loaded.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from phi_core.models.attention import CpuAttention


@dataclass(frozen=True)
class BlockArguments:
    """The arguments of one block call, apart from the hidden state."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def get_hidden_state(output: Any) -> Tensor:
    """The hidden state in a block's output, which is a tensor or a tuple that starts with one."""
    state: Tensor = output if isinstance(output, Tensor) else output[0]
    return state


def _call_block(block: nn.Module, state: Tensor, arguments: BlockArguments) -> Tensor:
    return get_hidden_state(block(state, *arguments.args, **arguments.kwargs))


class BlockReplay:
    """`run_forward` is the model's own forward pass on token ids, up to the head's input."""

    def __init__(
        self,
        blocks: Sequence[nn.Module],
        run_forward: Callable[[Tensor], object],
        device: torch.device,
    ) -> None:
        self._blocks, self._run_forward, self._device = blocks, run_forward, device
        self._arguments_by_length: dict[int, list[BlockArguments]] = {}
        self._final_modules = self._record_final_modules()

    @torch.no_grad()
    def _run_placeholder_row(self, length: int) -> None:
        self._run_forward(torch.zeros(1, length, dtype=torch.long, device=self._device))

    def _record_final_modules(self) -> list[nn.Module]:
        """The outermost modules that run between the last block and the head, such as a norm."""
        final_modules: list[nn.Module] = []
        open_calls: list[nn.Module] = []
        blocks_finished = False

        def enter_module(module: nn.Module, _args: Any) -> None:
            if blocks_finished:
                open_calls.append(module)

        def exit_module(module: nn.Module, _args: Any, _output: Any) -> None:
            nonlocal blocks_finished
            if open_calls and open_calls.pop() is module and not open_calls:
                final_modules.append(module)
            blocks_finished |= module is self._blocks[-1]

        with (
            nn.modules.module.register_module_forward_pre_hook(enter_module),
            nn.modules.module.register_module_forward_hook(exit_module),
        ):
            self._run_placeholder_row(2)
        return final_modules

    def record_arguments(self, length: int) -> list[BlockArguments]:
        """Each block's arguments for sequences of `length` tokens. They are recorded once."""
        if length not in self._arguments_by_length:
            recorded: list[BlockArguments] = []

            def record_call(_block: nn.Module, args: Any, kwargs: Any) -> None:
                recorded.append(BlockArguments(args[1:], dict(kwargs)))

            with ExitStack() as stack:
                for block in self._blocks:
                    stack.enter_context(
                        block.register_forward_pre_hook(record_call, with_kwargs=True)
                    )
                self._run_placeholder_row(length)
            self._arguments_by_length[length] = recorded
        return self._arguments_by_length[length]

    def _select_kernels(self) -> AbstractContextManager[Any]:
        return CpuAttention() if self._device.type == "cpu" else nullcontext()

    def compute_states(
        self, start: tuple[int, Tensor], layer_indices: Sequence[int]
    ) -> list[Tensor]:
        """The hidden states after each of the ascending `layer_indices`.

        `start` is a block index, at most the first of them, and the state after that block.
        """
        start_index, state = start
        arguments = self.record_arguments(state.shape[1])
        states = [state] if start_index in layer_indices else []
        with self._select_kernels():
            for index in range(start_index + 1, layer_indices[-1] + 1):
                state = _call_block(self._blocks[index], state, arguments[index])
                if index in layer_indices:
                    states.append(state)
        return states

    def compute_features(self, states: Mapping[int, Tensor]) -> Tensor:
        """Run each of `states`, keyed by block index, through the blocks above it in one batch.

        Each value is [rows, time, width]. Returns the head's input [len(states) * rows, time,
        features], in ascending order of block index.
        """
        first_index = min(states)
        state = states[first_index]
        arguments = self.record_arguments(state.shape[1])
        with self._select_kernels():
            for index in range(first_index + 1, len(self._blocks)):
                state = _call_block(self._blocks[index], state, arguments[index])
                if index in states:
                    state = torch.cat([state, states[index].to(state.device)])
        for module in self._final_modules:
            state = module(state)
        return state
