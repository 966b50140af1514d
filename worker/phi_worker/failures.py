"""Map a task's exception to an error message for the user and a retry policy."""

import torch

from phi_core.errors import InputError
from phi_store.artifacts import DISK_FULL_ERRNOS
from phi_worker.messages import Cause, Failed

_OUT_OF_MEMORY_MESSAGE = (
    "The worker ran out of memory. Lower PHISWEEP_CACHE_BYTES, set `precision` to bf16, shorten "
    "`context`, or start the worker with `--device spread` to use several GPUs."
)


def classify_error(error: Exception) -> Failed:
    """Return the outcome of a task that raised `error`."""
    if isinstance(error, InputError):
        return Failed(str(error), Cause.INPUT)
    if isinstance(error, torch.OutOfMemoryError) and (notes := getattr(error, "__notes__", None)):
        return Failed(" ".join(notes), Cause.MEMORY)  # The memory plan's more specific advice.
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(error):
        return Failed(_OUT_OF_MEMORY_MESSAGE, Cause.MEMORY)
    if isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS:
        return Failed("The worker's disk is full. Free some space, then retry.", Cause.OUTAGE, 0)
    if isinstance(error, ConnectionError | TimeoutError):
        retry_after_seconds = getattr(error, "retry_after_seconds", None) or 0
        return Failed(str(error) or type(error).__name__, Cause.OUTAGE, retry_after_seconds)
    return Failed(f"{type(error).__name__}: {error}", Cause.CRASH)
