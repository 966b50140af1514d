"""The state transitions of a job: create, cancel, retry and delete.

Every transition locks the job's row first, so transitions of one job never interleave.
"""

import hashlib
import secrets
from typing import Any

from pydantic import BaseModel
from sqlalchemy import func, select
from sqlalchemy.orm import Session, selectinload

from phi_common.resources import JOB_KINDS
from phi_store.db.engine import get_database_time
from phi_store.db.tables import ACTIVE_STATUSES, Job, Task
from phi_store.errors import ConflictError, NotFoundError, QueueFullError
from phi_store.queue.kinds import get_planner
from phi_store.repositories import bands

MAX_UNFINISHED_PROGRESS = 0.99
"""Only a job that has succeeded reports a progress of 1."""


def generate_job_id() -> str:
    return secrets.token_hex(6)


def get_job(session: Session, kind: str, job_id: str, *, lock: bool = False) -> Job:
    """Return the job, with its row locked if `lock`.

    Raises `NotFoundError` if no job of `kind` has the id `job_id`.
    """
    query = select(Job).where(Job.id == job_id, Job.kind == kind)
    job = session.scalar(query.with_for_update(key_share=True) if lock else query)
    if job is None:
        raise NotFoundError(f"There is no {kind} with the id {job_id}.")
    return job


def lock_job(session: Session, job_id: str, *, wait: bool = True) -> Job | None:
    """Lock the job and load its tasks. Returns None if it is deleted, or locked and not `wait`."""
    return session.scalar(
        select(Job)
        .where(Job.id == job_id)
        .with_for_update(key_share=True, skip_locked=not wait)
        .options(selectinload(Job.tasks))
    )


def hash_request(request: BaseModel) -> str:
    """Return a digest that detects the reuse of an idempotency key with a different request."""
    return hashlib.sha256(request.model_dump_json().encode()).hexdigest()


def find_idempotent_job(
    session: Session, owner: str, key: str | None, request_hash: str
) -> Job | None:
    """Return the job that `owner` created with the idempotency `key`, if there is one.

    Raises `ConflictError` if that job's request does not have the hash `request_hash`.
    """
    if key is None:
        return None
    job = session.scalar(select(Job).where(Job.owner == owner, Job.idempotency_key == key))
    if job and job.request_hash != request_hash:
        raise ConflictError(
            f"Idempotency-Key {key!r} created job {job.id} from a different request. Use a new key."
        )
    return job


def check_queue_capacity(session: Session, limit: int) -> None:
    """Raise `QueueFullError` if there are `limit` or more unfinished jobs."""
    active_count = session.scalar(select(func.count()).where(Job.status.in_(ACTIVE_STATUSES))) or 0
    if active_count >= limit:
        raise QueueFullError(
            f"The queue is at its limit of {limit} unfinished jobs (PHISWEEP_MAX_QUEUED_JOBS). "
            "Retry later."
        )


def create_job(session: Session, kind: str, **columns: Any) -> Job:
    """Insert a queued job with its first task. `columns` are the other column values of `Job`."""
    job = Job(kind=kind, status="queued", created_at=get_database_time(session), **columns)
    job.tasks = [Task(name=JOB_KINDS[kind].first_task)]
    session.add(job)
    session.flush()
    return job


def update_progress(job: Job) -> None:
    """Derive `job.progress` from the job's tasks. It never decreases."""
    # The estimate can decrease: a band search adds tasks, and a retried task starts again.
    estimate = min(get_planner(job).estimate_progress(), MAX_UNFINISHED_PROGRESS)
    job.progress = max(job.progress, estimate)


def _format_job_error(failed_tasks: list[Task]) -> str | None:
    """Return the first task's error, prefixed with the indices of any failed layers."""
    first_task = failed_tasks[0]
    if first_task.layer is None:
        return first_task.error
    noun = "Layer" if len(failed_tasks) == 1 else "Layers"
    layer_indices = ", ".join(str(task.layer) for task in failed_tasks)
    return f"{noun} {layer_indices} failed: {first_task.error}"


def update_job_status(session: Session, job: Job) -> None:
    """Add the tasks that are due, and derive the locked job's state. Call it after a task ends."""
    get_planner(job).advance_job(session)
    update_progress(job)
    statuses = {task.status for task in job.tasks}
    if statuses & set(ACTIVE_STATUSES):
        return
    failed_tasks = [task for task in job.tasks if task.status == "failed"]
    job.finished_at = get_database_time(session)
    if "cancelled" in statuses:
        job.status = "cancelled"
    elif failed_tasks:
        job.status, job.error = "failed", _format_job_error(failed_tasks)
    else:
        job.status, job.progress = "succeeded", 1.0


def cancel_job(session: Session, job: Job) -> None:
    """Cancel the unfinished tasks of the locked `job`. A worker stops at its next lease renewal.

    Raises `ConflictError` if the job has succeeded or failed.
    """
    if job.status == "cancelled":
        return
    if job.status not in ACTIVE_STATUSES:
        raise ConflictError(f"Cannot cancel {job.kind} {job.id}: it has already {job.status}.")
    for task in job.tasks:
        if task.status in ACTIVE_STATUSES:
            task.status = "cancelled"
    update_job_status(session, job)


def retry_job(session: Session, job: Job) -> None:
    """Requeue the failed and cancelled tasks of the locked `job`, and reset their failure counts.

    Raises `ConflictError` if there are none.
    """
    retryable_tasks = [task for task in job.tasks if task.status in ("failed", "cancelled")]
    if not retryable_tasks:
        raise ConflictError(
            f"Cannot retry {job.kind} {job.id}: it has no failed or cancelled task."
        )
    for task in retryable_tasks:
        task.status, task.error = "queued", None
        task.failures, task.not_before = 0, 0.0
    if job.status not in ACTIVE_STATUSES:
        job.status, job.error, job.finished_at = "queued", None, None
    update_job_status(session, job)


def delete_job(session: Session, job: Job) -> None:
    """Delete the locked `job` and its tasks. The caller removes its files after the commit.

    Raises `ConflictError` if the job is unfinished, or an unfinished job uses its instruments.
    """
    if job.status in ACTIVE_STATUSES:
        raise ConflictError(f"The {job.kind} {job.id} is {job.status}. Cancel it first.")
    dependent_job_id = session.scalar(
        select(Job.id).where(Job.parent_id == job.id, Job.status.in_(ACTIVE_STATUSES))
    )
    if dependent_job_id:
        raise ConflictError(
            f"The unfinished job {dependent_job_id} uses an instrument of sweep {job.id}."
        )
    session.delete(job)
    session.flush()
    if job.band_key:
        bands.refresh_band(session, job.band_key)
