"""The scheduling policy: the order in which workers serve the jobs that have a task to claim."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from phi_common.resources import JOB_KINDS
from phi_store.db.engine import get_database_time
from phi_store.db.tables import Job, Task

FAIRNESS_WINDOW_SECONDS = 3600
"""A task counts toward its owner's usage for this long after its last lease renewal."""
LAST_JOB_USAGE_FACTOR = 0.5
"""Scales the usage of the owner of a worker's last job, since changing jobs reloads the model."""


@dataclass(frozen=True)
class ReadyJob:
    """A job with at least one task that can be claimed now."""

    id: str
    kind: str
    owner: str
    number: int
    due_task_count: int


def _get_recent_usage(session: Session) -> dict[str, float]:
    """Return each owner's worker time, in seconds, over tasks that ran in the fairness window."""
    window_start = get_database_time(session) - FAIRNESS_WINDOW_SECONDS
    rows = session.execute(
        select(Job.owner, func.sum(Task.seconds).label("seconds"))
        .join(Task)
        .where(Task.renewed_at > window_start)
        .group_by(Job.owner)
    )
    return {row.owner: row.seconds for row in rows}


def sort_ready_jobs(
    session: Session, ready_jobs: Sequence[ReadyJob], last_job_id: str | None
) -> list[ReadyJob]:
    """Return `ready_jobs` in scheduling order, for a worker whose last job was `last_job_id`.

    High-priority kinds come first. Ties are broken by the owner's recent worker time, then by the
    number of due tasks, then by the submission order, each ascending.
    """
    usage_by_owner: defaultdict[str, float] = defaultdict(float)
    if len({job.owner for job in ready_jobs}) > 1:
        usage_by_owner.update(_get_recent_usage(session))
    for job in ready_jobs:
        if job.id == last_job_id:
            usage_by_owner[job.owner] *= LAST_JOB_USAGE_FACTOR

    def get_sort_key(job: ReadyJob) -> tuple[bool, float, int, int]:
        is_normal_priority = not JOB_KINDS[job.kind].high_priority
        return is_normal_priority, usage_by_owner[job.owner], job.due_task_count, job.number

    return sorted(ready_jobs, key=get_sort_key)
