"""Claim tasks while the child's device works, and record their outcomes."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from sqlalchemy.orm import Session

from phi_common.settings import Settings
from phi_store.artifacts import ArtifactStore, get_checkpoint_directory, get_job_directory
from phi_store.db.engine import Database
from phi_store.db.tables import Task
from phi_store.queue import leases
from phi_store.queue.leases import Lease
from phi_store.repositories import prepared, workers
from phi_worker.attempt import Attempt, WorkerContext
from phi_worker.messages import Cause, Done, Failed, Outcome, Ready, Stopped
from phi_worker.process import POLL_INTERVAL_SECONDS, ChildProcess
from phi_worker.task_files import get_attempt_directory

log = logging.getLogger(__name__)

MAX_DEVICE_CHECK_INTERVAL_SECONDS = 60
MIN_HEARTBEAT_TTL_SECONDS = 15
RECORD_RETRY_INTERVAL_SECONDS = 0.5


class Supervisor:
    """Owns one child process, and runs queued tasks on it. See `run_worker` for the arguments."""

    def __init__(
        self,
        settings: Settings,
        database: Database,
        name: str,
        device: str | None,
        on_saving: Callable[[], None],
    ) -> None:
        self.settings, self.name, self.device = settings, name, device
        self.artifacts = ArtifactStore(settings.artifact_url)
        self.stopping = threading.Event()
        self.task_lock = threading.Lock()
        """Held while tasks run, so that shutdown waits until their leases are released."""
        self.context = WorkerContext(name, settings, database, self.stopping, on_saving)
        self._try_transaction = self.context.try_transaction
        self.child = ChildProcess(settings, device)
        self.hardware = Ready("starting", 0)
        self.has_device = True
        self.last_job_id: str | None = None
        self._group_size_limits: dict[str, int] = {}
        """The reduced group size for each job id in which a group ran out of memory."""

    def send_heartbeat(self) -> None:
        """Register this worker as live, or deregister it while its device is unavailable."""

        def record_heartbeat(session: Session) -> bool:
            ttl_seconds = max(MIN_HEARTBEAT_TTL_SECONDS, self.settings.lease_seconds)
            workers.record_heartbeat(
                session, self.name, self.hardware.device, self.hardware.memory_gb, ttl_seconds
            )
            return True

        if not self.has_device:
            self.deregister_worker()
        elif self._try_transaction(record_heartbeat):
            with suppress(OSError):  # For a container's health check.
                (self.settings.home / "worker.alive").touch()

    def deregister_worker(self) -> None:
        self._try_transaction(lambda session: workers.deregister_worker(session, self.name))

    def requeue_orphaned_tasks(self) -> None:
        """Requeue the tasks still leased to an earlier worker of this name, before they expire."""
        is_orphaned = Task.worker == self.name
        max_attempts = self.settings.max_attempts
        while self._try_transaction(
            lambda session: leases.requeue_one_group(session, is_orphaned, max_attempts)
        ):
            pass

    def drain_queue(self, on_queue_change: Callable[[], None]) -> None:
        """Run tasks until none is due. `on_queue_change` is called if the queue changes."""
        with self.task_lock:
            while not self.stopping.is_set():
                if not self.has_device:
                    self._wait_for_device()
                    continue
                ready_job_ids = self._try_transaction(
                    lambda session: leases.list_ready_jobs(session, self.last_job_id)
                )
                if not ready_job_ids:
                    return
                if self.child.is_running():
                    self._run_attempt(ready_job_ids[0], on_queue_change)
                    on_queue_change()
                else:
                    self._restart_child()

    def _restart_child(self, while_waiting: Callable[[], None] = lambda: None) -> None:
        """Replace the child, and set `has_device` by whether it starts on the same device."""
        self.child.kill()
        self.child = ChildProcess(self.settings, self.device)
        while (message := self.child.receive(POLL_INTERVAL_SECONDS)) is None:
            if self.stopping.is_set():
                return
            while_waiting()
        # Without `--device`, a child whose GPU is unavailable would start on the CPU.
        self.has_device = isinstance(message, Ready) and message.device == self.hardware.device
        if not self.has_device:
            self.child.kill()
            cause = (
                message.error
                if isinstance(message, Failed)
                else f"The child process reported {message}."
            )
            log.error(
                "The device %s is unavailable, so this worker takes no tasks. %s",
                self.hardware.device,
                cause,
                extra={"fields": {"worker": self.name}},
            )
        self.send_heartbeat()

    def _wait_for_device(self) -> None:
        """Block until the device works, leaving the broker's wake messages to other workers."""
        interval_seconds = 1
        while not self.has_device and not self.stopping.wait(interval_seconds):
            self._restart_child()
            interval_seconds = min(2 * interval_seconds, MAX_DEVICE_CHECK_INTERVAL_SECONDS)

    def _run_attempt(self, job_id: str, on_queue_change: Callable[[], None]) -> None:
        lease_seconds = self.settings.lease_seconds
        max_group_size = self._group_size_limits.get(job_id, self.settings.max_group_size)
        lease = self._try_transaction(
            lambda session: leases.claim_task(
                session, job_id, self.name, lease_seconds, max_group_size
            )
        )
        if lease is None:
            return
        self.last_job_id = job_id
        self._log_task("Task started", lease)

        def on_group_started() -> None:
            for member in attempt.leases[1:]:
                self._log_task("Task started", member)
            on_queue_change()

        attempt = Attempt(self.context, lease, on_group_started)
        outcome = attempt.run(self.child)
        if isinstance(outcome, Failed):
            outcome = self._recover_from_failure(attempt, outcome)
        recorded = self._record_outcome(attempt.leases, outcome)
        attempt.record_prepared_key()
        outcome_name = type(outcome).__name__.lower()
        task_names = [member.name for member in attempt.leases]
        for member in attempt.leases:
            self._log_task(
                "Task ended", member, outcome=outcome_name, recorded=recorded, group=task_names
            )
        with suppress(OSError):
            self._remove_unused_files(attempt, recorded)

    def _log_task(self, message: str, lease: Lease, **fields: object) -> None:
        task_fields = {"job": lease.job_id, "task": lease.name, "attempt": lease.attempt}
        log.info(message, extra={"fields": task_fields | {"worker": self.name} | fields})

    def _recover_from_failure(self, attempt: Attempt, failure: Failed) -> Failed | Stopped:
        """Prepare for the next attempt. Returns `Stopped` if the task did not cause the failure."""
        if failure.cause is Cause.MEMORY and len(attempt.leases) > 1:
            self._group_size_limits[attempt.leases[0].job_id] = len(attempt.leases) // 2
            return Stopped()
        if failure.cause in (Cause.MEMORY, Cause.CRASH):
            # After a CUDA fault, only a new process can use the device or check that it works.
            self._restart_child(while_waiting=attempt.renew_if_due)
        return failure if self.has_device else Stopped()

    def _record_outcome(self, group: list[Lease], outcome: Outcome) -> bool | None:
        """Store `outcome`, retrying while the database is down.

        Returns whether results were accepted, or None if the worker stopped before the database
        became available.
        """

        def write_outcome(session: Session) -> bool:
            if isinstance(outcome, Done):
                return leases.finish_task(session, group, outcome.results)
            if isinstance(outcome, Failed):
                is_permanent = outcome.cause is Cause.INPUT
                max_attempts = 1 if is_permanent else self.settings.max_attempts
                leases.fail_task(
                    session, group, outcome.error, max_attempts, outcome.retry_after_seconds
                )
            else:
                leases.release_lease(session, group)
            return False

        recorded = self._try_transaction(write_outcome)
        while recorded is None and not self.stopping.wait(RECORD_RETRY_INTERVAL_SECONDS):
            recorded = self._try_transaction(write_outcome)
        return recorded

    def _remove_unused_files(self, attempt: Attempt, recorded: bool | None) -> None:
        """Delete checkpoints after success, a deleted job's files, or else the partial output."""
        group, prepared_keys = attempt.leases, attempt.prepared_keys
        if recorded is None:
            return
        if recorded:
            directories = [get_checkpoint_directory(lease.job_id, lease.name) for lease in group]
        elif self._try_transaction(lambda session: session.get(Task, group[0].task_id) is None):
            directories = [get_job_directory(group[0].job_id)]
        else:
            directories = [get_attempt_directory(lease) for lease in group]
        if prepared_keys:
            unused_directories = self._try_transaction(
                lambda session: prepared.find_unused_directories(session, prepared_keys)
            )
            directories += unused_directories or []
        for directory in directories:
            self.artifacts.remove(directory)
