"""Cover a text's scored tokens with overlapping windows."""

from collections.abc import Iterator
from typing import NamedTuple

OVERLAP_FRACTION = 0.125
"""The fraction of a window that repeats the end of the previous window, as context."""


class WindowSpan(NamedTuple):
    """One window, as indices into a text's token ids."""

    start: int
    scored_start: int
    """The first scored token. The tokens from `start` up to it are context."""
    end: int
    """Exclusive."""

    @property
    def scored_positions(self) -> slice:
        """The positions of the scored tokens within the window."""
        return slice(self.scored_start - self.start, self.end - self.start)


def iterate_spans(token_count: int, prompt_length: int, window_size: int) -> Iterator[WindowSpan]:
    """Yield windows of at most `window_size` tokens that score each non-prompt token once.

    `token_count` includes the `prompt_length` tokens of the prompt.
    """
    overlap = max(1, int(window_size * OVERLAP_FRACTION))
    scored_start = prompt_length
    # The first window includes as much of the prompt as fits, and at least half a window of it.
    start = max(0, min(token_count - window_size, scored_start - window_size // 2))
    while scored_start < token_count:
        end = min(token_count, start + window_size)
        yield WindowSpan(start, scored_start, end)
        start, scored_start = end - overlap, end
