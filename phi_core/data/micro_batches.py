"""Split batches into micro-batches, and into smaller ones after an out-of-memory error."""

import logging
import sys
from collections.abc import Callable
from typing import TypeVar

import torch

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_OUT_OF_MEMORY_ADVICE = (
    "Set `precision` to bf16, shorten `context`, or use a larger device or `--device spread`."
)


class BatchSplitter:
    """Holds the micro-batch size of one stage of work.

    Args:
        stage: The stage's name, for messages.
        max_tokens: The initial limit on the tokens of a micro-batch. One row is always allowed.
        release_memory: Frees optional memory, such as a cache, and returns whether there was any.
    """

    def __init__(
        self,
        stage: str,
        max_tokens: int = sys.maxsize,
        release_memory: Callable[[], bool] = lambda: False,
    ) -> None:
        self.stage, self.max_tokens, self._release_memory = stage, max_tokens, release_memory
        self._last_row_count, self._last_length = 1, 0

    def split_rows(self, row_count: int, length: int) -> list[slice]:
        """Return the row slice of each micro-batch, for `row_count` rows of `length` tokens."""
        micro_batch_size = min(row_count, max(1, self.max_tokens // length))
        self._last_row_count, self._last_length = micro_batch_size, length
        return [
            slice(start, min(start + micro_batch_size, row_count))
            for start in range(0, row_count, micro_batch_size)
        ]

    def run_with_retry(self, operation: Callable[[], Result]) -> Result:
        """Call `operation`, and halve the micro-batch size after each out-of-memory error.

        `operation` must get its micro-batches from `split_rows`, and must be idempotent.

        Raises:
            torch.OutOfMemoryError: With a note for the user, if a single row does not fit.
        """
        while True:
            try:
                return operation()
            except torch.OutOfMemoryError as error:
                if not self._release_memory() and self._last_row_count == 1:
                    error.add_note(
                        f"The device ran out of memory in {self.stage}, with the batch split into "
                        f"single windows. {_OUT_OF_MEMORY_ADVICE}"
                    )
                    raise
            if self._last_row_count > 1:
                self.max_tokens = self._last_row_count // 2 * self._last_length
                log.info("Out of memory in %s; max_tokens is now %d", self.stage, self.max_tokens)
