"""The child's side of a task: progress reports, checkpoints and stop requests."""

import math
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection

from phi_core.progress import Monitor
from phi_store.artifacts import ArtifactStore, get_checkpoint_directory
from phi_store.queue.leases import Lease
from phi_worker.messages import GroupSelected, Progress, Saving, Stop

REPORT_INTERVAL_SECONDS = 0.2
MAX_CHECKPOINT_TIME_FRACTION = 0.05
CHECKPOINT_CHUNK_BYTES = 2**24


class StopRequestedError(Exception):
    """Raised from a progress report once the task should stop."""


class GroupContext:
    """The state that the monitors of one group share, so that they save and stop together.

    `checkpoint_seconds` is the minimum interval between checkpoints. It is extended so that
    saving takes at most `MAX_CHECKPOINT_TIME_FRACTION` of the time.
    """

    def __init__(
        self, pipe: Connection, artifacts: ArtifactStore, checkpoint_seconds: float
    ) -> None:
        self.pipe, self.artifacts, self.checkpoint_seconds = pipe, artifacts, checkpoint_seconds
        self._fractions: dict[int, float] = {}
        self._last_report_time = time.monotonic()
        self._next_checkpoint_time = time.monotonic() + checkpoint_seconds
        self._save_start_time: float | None = None
        self._stop_deadline = math.inf

    def lease_group(self, lease: Lease, layer_indices: Sequence[int]) -> list[Lease]:
        """Return a lease for each of `layer_indices`, a prefix of `lease.candidate_layers`.

        Raises `StopRequestedError` if the parent stops the task instead.
        """
        if len(lease.candidate_layers) == 1:
            return [lease]
        self.pipe.send(GroupSelected(list(layer_indices)))
        reply = self.pipe.recv()
        if isinstance(reply, Stop):
            raise StopRequestedError
        return list(reply.leases)

    def create_monitor(self, lease: Lease) -> Monitor:
        """Return the monitor that reports progress and stores checkpoints for one task."""
        return _TaskMonitor(self, lease)

    def _poll_stop_request(self) -> bool:
        """Read pending `Stop` messages, and return whether any has been received."""
        while self.pipe.poll():
            deadline = time.monotonic() + self.pipe.recv().checkpoint_timeout_seconds
            self._stop_deadline = min(self._stop_deadline, deadline)
        return self._stop_deadline < math.inf

    def report_progress(self, task_id: int, fraction: float) -> None:
        """Send progress to the parent. Raises `StopRequestedError` if the task must stop."""
        has_saved = self._save_start_time is not None
        self._save_start_time = None
        self._fractions[task_id] = fraction
        if has_saved or time.monotonic() - self._last_report_time > REPORT_INTERVAL_SECONDS:
            self._last_report_time = time.monotonic()
            self.pipe.send(Progress(self._fractions))
        if self._poll_stop_request() and (has_saved or time.monotonic() > self._stop_deadline):
            raise StopRequestedError

    def _mark_saving(self) -> float:
        """Tell the parent that a checkpoint is being saved, and return the save's start time."""
        if self._save_start_time is None:
            self._save_start_time = time.monotonic()
        self.pipe.send(Saving())
        return self._save_start_time

    def request_checkpoint_if_due(self) -> bool:
        """Return whether to save now. The save is timed from here, to include serialization."""
        is_due = self._poll_stop_request() or time.monotonic() >= self._next_checkpoint_time
        if is_due:
            self._mark_saving()
        return is_due

    def write_checkpoint(self, name: str, state: bytes) -> None:
        """Write `state` to the artifact `name`, and schedule the next checkpoint."""
        start_time = self._mark_saving()
        with self.artifacts.create(name) as file:
            for offset in range(0, len(state), CHECKPOINT_CHUNK_BYTES):
                file.write(memoryview(state)[offset : offset + CHECKPOINT_CHUNK_BYTES])
                self._mark_saving()
        save_seconds = time.monotonic() - start_time
        interval_seconds = max(self.checkpoint_seconds, save_seconds / MAX_CHECKPOINT_TIME_FRACTION)
        self._next_checkpoint_time = time.monotonic() + interval_seconds


class _TaskMonitor(Monitor):
    def __init__(self, context: GroupContext, lease: Lease) -> None:
        self.context, self.task_id = context, lease.task_id
        self.checkpoint_directory = get_checkpoint_directory(lease.job_id, lease.name)

    def report_progress(self, fraction: float) -> None:
        self.context.report_progress(self.task_id, fraction)

    def should_checkpoint(self) -> bool:
        return self.context.request_checkpoint_if_due()

    def save_checkpoint(self, name: str, state: bytes) -> None:
        self.context.write_checkpoint(f"{self.checkpoint_directory}/{name}", state)

    def load_checkpoint(self, name: str) -> bytes | None:
        return self.context.artifacts.get(f"{self.checkpoint_directory}/{name}")
