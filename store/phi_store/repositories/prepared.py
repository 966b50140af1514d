"""References from sweeps to prepared data, which is deleted when no sweep refers to it."""

from collections.abc import Iterable

from sqlalchemy import select
from sqlalchemy.orm import Session

from phi_store.artifacts import get_prepared_directory
from phi_store.db.tables import Job
from phi_store.queue.leases import Lease
from phi_store.repositories import jobs


def record_key(session: Session, lease: Lease, key: str) -> set[str]:
    """Store the `key` under which a sweep's preparation writes, even if it has been cancelled.

    Only the latest attempt of an unfinished preparation stores it. Returns the keys that may now
    be unused: `key`, and the one that it replaced.
    """
    job = jobs.lock_job(session, lease.job_id)
    if job is None:
        return {key}
    task, previous_key = job.tasks[0], job.prepared_key
    is_latest_attempt = (task.id, task.attempt) == (lease.task_id, lease.attempt)
    if is_latest_attempt and task.status != "succeeded":
        job.prepared_key = key
    return {key, previous_key or key}


def find_unused_directories(session: Session, keys: Iterable[str]) -> list[str]:
    """Return the artifact directories of the `keys` to which no sweep refers."""
    return [
        get_prepared_directory(key)
        for key in keys
        if not session.scalar(select(Job.id).where(Job.prepared_key == key).limit(1))
    ]
