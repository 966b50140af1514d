"""The registry of workers and their heartbeats."""

from itertools import groupby

from sqlalchemy import and_, delete, select
from sqlalchemy.orm import Session

from phi_common.resources import WorkerState
from phi_store.db.engine import get_database_time
from phi_store.db.tables import Task, Worker

RETENTION_SECONDS = 86_400
"""A worker's row is deleted this long after its last heartbeat expired."""


def record_heartbeat(
    session: Session, name: str, device: str, memory_gb: float, ttl_seconds: float
) -> None:
    """Register the worker `name` as live for the next `ttl_seconds`."""
    now = get_database_time(session)
    session.merge(
        Worker(name=name, device=device, memory_gb=memory_gb, alive_until=now + ttl_seconds)
    )
    session.execute(delete(Worker).where(Worker.alive_until < now - RETENTION_SECONDS))


def deregister_worker(session: Session, name: str) -> None:
    session.execute(delete(Worker).where(Worker.name == name))


def list_live_workers(session: Session) -> list[WorkerState]:
    """Return each live worker once. `task` lists the names of all the tasks that it runs."""
    rows = session.execute(
        select(Worker, Task.job_id, Task.name)
        .outerjoin(Task, and_(Task.worker == Worker.name, Task.status == "running"))
        .where(Worker.alive_until > get_database_time(session))
        .order_by(Worker.name, Task.layer)
    )
    worker_states = []
    for worker, worker_rows in groupby(rows, key=lambda row: row.Worker):
        _, job_ids, task_names = zip(*worker_rows, strict=True)
        worker_states.append(
            WorkerState(
                name=worker.name,
                device=worker.device,
                memory_gb=worker.memory_gb,
                job=job_ids[0],
                task=", ".join(task_names) if job_ids[0] else None,
            )
        )
    return worker_states
