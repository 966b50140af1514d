"""Padded batches of token windows.

Documents are never packed into one row, since recurrent and hybrid models would carry state from
one to the next. Windows are bucketed by length, which keeps padding low.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

Window = list[int]
"""Consecutive token ids of one document, without the start token."""

LENGTH_STEP = 32


@dataclass(frozen=True, eq=False)
class Batch:
    """Right-padded windows, one per row."""

    ids: Tensor
    """[rows, time]: the start token, a window, then padding."""
    mask: Tensor
    """[rows, time - 1]: 1.0 where `ids[:, 1:]` is a token of the window, 0.0 for padding."""
    window_indices: list[int]
    """For each row, the index of its window in the sequence that was batched."""

    @classmethod
    def from_windows(
        cls,
        windows: Sequence[Window],
        window_indices: list[int],
        padded_length: int,
        start_token_id: int,
        device: torch.device,
    ) -> Self:
        """Prepend `start_token_id` to each window, and pad with that id to `padded_length`."""
        max_window_length = padded_length - 1
        rows = [
            [start_token_id, *window] + [start_token_id] * (max_window_length - len(window))
            for window in windows
        ]
        window_lengths = torch.tensor([len(window) for window in windows])
        mask = torch.arange(max_window_length) < window_lengths[:, None]
        return cls(torch.tensor(rows).to(device), mask.float().to(device), window_indices)

    @property
    def targets(self) -> Tensor:
        """[rows, time - 2]: next-token targets from position 1. Position 0 bypasses the layer."""
        return self.ids[:, 2:]

    @property
    def target_mask(self) -> Tensor:
        """[rows, time - 2]: 1.0 where `targets` is not padding."""
        return self.mask[:, 1:]


class BatchLayout(NamedTuple):
    """The shape and the windows of one batch."""

    max_row_count: int
    """The row count of a full batch. The last batch of each length can have fewer windows."""
    padded_length: int
    window_indices: list[int]


def group_by_length(
    windows: Sequence[Window], batch_tokens: int, context: int, length_step: int = LENGTH_STEP
) -> Iterator[BatchLayout]:
    """Assign `windows` to batches of about `batch_tokens` tokens, in order of padded length.

    A window and its start token are padded to a multiple of `length_step`, at most `context`. So
    the padded length and `max_row_count` depend only on that window, and not on the others.
    """
    buckets = defaultdict(list)
    for window_index, window in enumerate(windows):
        padded_length = min(context, (len(window) // length_step + 1) * length_step)
        buckets[padded_length].append(window_index)
    for padded_length, window_indices in sorted(buckets.items()):
        row_count = max(1, round(batch_tokens / padded_length))
        for start in range(0, len(window_indices), row_count):
            yield BatchLayout(row_count, padded_length, window_indices[start : start + row_count])


@dataclass(frozen=True)
class Batcher:
    """Converts windows to the batches that `group_by_length` lays out."""

    batch_tokens: int
    """The target token count of a batch, padding included."""
    context: int
    """The maximum row length in tokens, start token included."""
    start_token_id: int
    device: torch.device
    length_step: int = LENGTH_STEP
    """Rows are padded to a multiple of this, up to `context`."""

    def __call__(self, windows: Sequence[Window]) -> list[Batch]:
        return [
            Batch.from_windows(
                [windows[window_index] for window_index in layout.window_indices],
                layout.window_indices,
                layout.padded_length,
                self.start_token_id,
                self.device,
            )
            for layout in group_by_length(
                windows, self.batch_tokens, self.context, self.length_step
            )
        ]
