"""Start the workers of `phisweep serve`, and restart those that exit."""

import ctypes
import hashlib
import logging
import os
import signal
import socket
import sys
import threading
import time
from multiprocessing.process import BaseProcess

from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError

from phi_common.settings import Settings
from phi_core.errors import InputError
from phi_store.db.engine import Database
from phi_store.db.tables import ACTIVE_STATUSES, Job
from phi_worker.main import run_worker
from phi_worker.process import POLL_INTERVAL_SECONDS, SPAWN_CONTEXT

log = logging.getLogger(__name__)

RESTART_INTERVAL_SECONDS = 2.0
STOP_TIMEOUT_SECONDS = 8.0
"""Workers are killed this long after the stop request, or after the last one's checkpoint."""
MISCONFIGURED_EXIT_CODE = 78
"""A worker's exit code when a restart would fail too (EX_CONFIG)."""


def _run_worker_process(
    settings: Settings, device: str | None, name: str, last_saving_time: ctypes.c_double
) -> None:
    def record_saving_time() -> None:
        last_saving_time.value = time.monotonic()

    try:
        run_worker(settings, device, name, record_saving_time)
    except InputError as error:
        log.error("The worker cannot start: %s", error)
        sys.exit(MISCONFIGURED_EXIT_CODE)


class WorkerPool(threading.Thread):
    """Keeps `worker_count` workers running. With `lazy`, none starts before a job is queued."""

    def __init__(
        self, settings: Settings, worker_count: int, device: str | None, *, lazy: bool
    ) -> None:
        super().__init__(name="workers", daemon=True)
        self.settings, self.device = settings, device
        self.worker_count, self.lazy = worker_count, lazy
        self.stopping = threading.Event()
        self.is_misconfigured = False
        self.processes: dict[int, BaseProcess] = {}
        self._last_saving_time = SPAWN_CONTEXT.RawValue(
            ctypes.c_double, 0.0
        )  # Shared with the workers.
        if worker_count > 1:
            thread_count = max(1, (os.cpu_count() or 1) // worker_count)
            os.environ.setdefault("OMP_NUM_THREADS", str(thread_count))

    def _wait_for_active_job(self) -> None:
        database = Database(self.settings)
        active_job_query = select(Job.id).where(Job.status.in_(ACTIVE_STATUSES)).limit(1)
        while not self.stopping.wait(0.05):
            try:
                with database.read() as session:
                    if session.scalar(active_job_query):
                        return
            except SQLAlchemyError:
                self.stopping.wait(1)

    def _start_worker(self, worker_index: int) -> BaseProcess:
        # The name is stable across restarts, so a worker requeues its predecessor's task at once.
        home_hash = hashlib.sha256(bytes(self.settings.home)).hexdigest()[:6]
        name = f"{socket.gethostname()}:{home_hash}-{worker_index}"
        arguments = self.settings, self.device, name, self._last_saving_time
        process = SPAWN_CONTEXT.Process(target=_run_worker_process, args=arguments)
        process.start()
        return process

    def run(self) -> None:
        if self.lazy:
            self._wait_for_active_job()
        while not self.stopping.is_set():
            if any(
                process.exitcode == MISCONFIGURED_EXIT_CODE for process in self.processes.values()
            ):
                self.is_misconfigured = True
                os.kill(os.getpid(), signal.SIGTERM)
                return
            for worker_index in range(self.worker_count):
                process = self.processes.get(worker_index)
                if process is None or not process.is_alive():
                    self.processes[worker_index] = self._start_worker(worker_index)
            self.stopping.wait(RESTART_INTERVAL_SECONDS)

    def stop_workers(self) -> None:
        """Send SIGTERM to each worker and wait for it, killing it after the stop timeout."""
        self.stopping.set()
        self.join()
        for process in self.processes.values():
            process.terminate()
        request_time = time.monotonic()
        for process in self.processes.values():
            while process.is_alive():
                process.join(POLL_INTERVAL_SECONDS)
                deadline = max(request_time, self._last_saving_time.value) + STOP_TIMEOUT_SECONDS
                if time.monotonic() > deadline:
                    process.kill()
                    break
