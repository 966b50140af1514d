"""Interfaces through which long-running work reports progress, is cancelled and is resumed."""

from collections.abc import Callable

ProgressCallback = Callable[[float], None]
"""Receives the completed fraction of the work, from 0 to 1. It may raise to cancel the work."""


def ignore_progress(_fraction: float) -> None:
    """The default `ProgressCallback`, which does nothing."""


def scale_progress(report_progress: ProgressCallback, start: float, end: float) -> ProgressCallback:
    """Return a callback that maps one stage's progress, 0 to 1, onto `start` to `end`."""
    return lambda fraction: report_progress(start + (end - start) * fraction)


class ProgressReporter:
    """Receives progress and can cancel the work. This base class does neither."""

    def report_progress(self, fraction: float) -> None:
        """Record that `fraction` of the work, from 0 to 1, is complete.

        Each call is a cancellation point: an exception raised here propagates out of the work.
        """


class CheckpointStore:
    """Stores named checkpoints from which interrupted work resumes. This base class stores none."""

    def should_checkpoint(self) -> bool:
        """Return whether the caller should serialize its state and call `save_checkpoint` now."""
        return False

    def save_checkpoint(self, name: str, state: bytes) -> None:
        """Store `state` under `name`, replacing any earlier checkpoint with that name."""

    def load_checkpoint(self, name: str) -> bytes | None:
        """Return the last state that was saved under `name`, or None if there is none."""
        return None


class Monitor(ProgressReporter, CheckpointStore):
    """The progress reporter and checkpoint store of one resumable task.

    This base class ignores progress and stores no checkpoints. The worker subclasses it.
    """
