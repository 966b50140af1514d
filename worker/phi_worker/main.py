"""Run one worker until it receives SIGINT or SIGTERM."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable
from typing import Any

from celery import signals

from phi_common.logs import configure_logging
from phi_common.settings import Settings
from phi_store.db import migration
from phi_store.db.engine import Database
from phi_store.queue.broker import WAKE_TASK_NAME, Reconciler, create_celery_app
from phi_worker.process import signal_on_parent_exit
from phi_worker.supervisor import Supervisor

log = logging.getLogger(__name__)

HEARTBEAT_INTERVAL_SECONDS = 3.0


def _run_heartbeat_loop(supervisor: Supervisor) -> None:
    """Record heartbeats until the worker is stopping, then wait for its task's release and exit."""
    while not supervisor.stopping.wait(HEARTBEAT_INTERVAL_SECONDS):
        supervisor.send_heartbeat()
    with supervisor.task_lock:
        supervisor.child.kill()
        supervisor.deregister_worker()
        log.info("Worker stopped", extra={"fields": {"worker": supervisor.name}})
        # Celery's shutdown would block on an unavailable broker, and has no state to save.
        os._exit(0)


def run_worker(
    settings: Settings,
    device: str | None = None,
    name: str | None = None,
    on_saving: Callable[[], None] = lambda: None,
) -> None:
    """Run a worker in this process. After a clean stop, the process exits with status 0.

    Args:
        device: `cpu`, `cuda:N` or `spread`. None selects CUDA if it is available.
        name: Unique among live workers; by default HOSTNAME:PID. Tasks still leased under this
            name are requeued at startup.
        on_saving: Called several times a second while a checkpoint is written.

    Raises:
        InputError: If the database schema is outdated or the device is unavailable.
    """
    signal_on_parent_exit(signal.SIGTERM)
    configure_logging()
    database = Database(settings)
    migration.require_current_schema(database)
    name = name or f"{socket.gethostname()}:{os.getpid()}"
    supervisor = Supervisor(settings, database, name, device, on_saving)

    def request_stop(*_args: Any, **_kwargs: Any) -> None:
        supervisor.stopping.set()

    try:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, request_stop)
        supervisor.requeue_orphaned_tasks()
        supervisor.send_heartbeat()
        heartbeat_thread = threading.Thread(
            target=_run_heartbeat_loop, args=(supervisor,), name="heartbeat", daemon=True
        )
        heartbeat_thread.start()
        app, reconciler = create_celery_app(settings), Reconciler(settings, database)

        def on_wake() -> None:
            # A finished task may have queued tasks for other workers.
            supervisor.drain_queue(on_queue_change=reconciler.request_reconcile)

        app.task(name=WAKE_TASK_NAME, shared=False)(on_wake)
        signals.setup_logging.connect(lambda **_: None, weak=False)  # Keeps the JSON log.
        signals.worker_shutting_down.connect(request_stop, weak=False)
        signals.worker_ready.connect(lambda **_: reconciler.start(), weak=False)
        supervisor.hardware = supervisor.child.wait_until_ready()
        supervisor.send_heartbeat()
        log.info("Worker ready", extra={"fields": {"worker": supervisor.name}})
        # The solo pool leaves a message unacknowledged during a task, and Redis resends it.
        app.Worker(
            pool="threads",
            concurrency=1,
            quiet=True,
            redirect_stdouts=False,
            without_mingle=True,
            without_gossip=True,
            without_heartbeat=True,
        ).start()
    except BaseException:
        if not supervisor.stopping.is_set():
            supervisor.child.kill()
            supervisor.deregister_worker()
            raise
    request_stop()
    heartbeat_thread.join()
