"""Queries for the service's Prometheus metrics."""

from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from phi_core.schemas.records import Status
from phi_store.db.engine import get_database_time
from phi_store.db.tables import ACTIVE_STATUSES, Job, Task
from phi_store.repositories import workers


class JobCount(NamedTuple):
    kind: str
    status: Status
    job_count: int


@dataclass(frozen=True)
class QueueMetrics:
    job_counts: list[JobCount]
    """One entry for each combination of kind and status that has a job."""
    active_task_counts: dict[Status, int]
    """One entry for each of `ACTIVE_STATUSES`, even if its count is 0."""
    oldest_queued_seconds: float
    """The age of the oldest queued job, or 0 if no job is queued."""
    live_worker_count: int


def _count_jobs(session: Session) -> list[JobCount]:
    query = select(Job.kind, Job.status, func.count()).group_by(Job.kind, Job.status)
    return [JobCount(*row) for row in session.execute(query)]


def _count_tasks(session: Session, status: Status) -> int:
    return session.execute(select(func.count()).where(Task.status == status)).scalar_one()


def _get_oldest_queued_seconds(session: Session) -> float:
    created_time = session.scalar(select(func.min(Job.created_at)).where(Job.status == "queued"))
    return 0.0 if created_time is None else get_database_time(session) - created_time


def get_queue_metrics(session: Session) -> QueueMetrics:
    return QueueMetrics(
        job_counts=_count_jobs(session),
        active_task_counts={status: _count_tasks(session, status) for status in ACTIVE_STATUSES},
        oldest_queued_seconds=_get_oldest_queued_seconds(session),
        live_worker_count=len(workers.list_live_workers(session)),
    )
