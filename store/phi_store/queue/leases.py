"""The state transitions of a task: claim, renew, and then finish, fail or release.

After the claim, each transition takes the leases of one group (see `groups`) and applies to all of
its tasks or to none. A task that is not a layer is a group of one. A lease is lost once its task is
cancelled, requeued or claimed again.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session

from phi_common.logs import redact
from phi_store.db.engine import get_database_time
from phi_store.db.tables import Job, Json, Task
from phi_store.queue import groups
from phi_store.queue.scheduling import ReadyJob, sort_ready_jobs
from phi_store.repositories import jobs

MAX_BACKOFF_SECONDS = 60
FIRST_OUTAGE_BACKOFF_SECONDS = 10
MAX_OUTAGE_BACKOFF_SECONDS = 900
MAX_ERROR_LENGTH = 2000
RESERVED_NOT_BEFORE = math.inf
"""`not_before` of a queued task that is a candidate for a group. No other worker claims it."""


@dataclass(frozen=True)
class Lease:
    """One attempt at one task, with the inputs that the worker needs to run it."""

    task_id: int
    attempt: int
    job_id: str
    kind: str
    name: str
    """The task's name, which is unique within its job."""
    layer: int | None
    spec: Json
    """The job's serialized payload, which the worker validates."""
    prepared: Json | None
    """The result of the job's first task. For a sweep, it is a serialized `Preparation`."""
    candidate_layers: tuple[int, ...] = ()
    """Set by `claim_task`: this layer and the ones reserved with it, ascending."""


def list_ready_jobs(session: Session, last_job: str | None = None) -> list[str]:
    """Return the ids of the jobs that have a task to claim, in scheduling order.

    `last_job` is the id of the job that the calling worker ran last.
    """
    rows = session.execute(
        select(Job.id, Job.kind, Job.owner, Job.number, func.count())
        .join(Task)
        .where(Task.status == "queued", Task.not_before <= get_database_time(session))
        .group_by(Job.id, Job.kind, Job.owner, Job.number)
    )
    ready_jobs = [ReadyJob(*row) for row in rows]
    return [job.id for job in sort_ready_jobs(session, ready_jobs, last_job)]


def _start_task(task: Task, now: float) -> None:
    task.status = "running"
    task.attempt += 1
    task.renewed_at, task.not_before = now, 0.0


def _create_lease(task: Task, candidates: Sequence[Task] = ()) -> Lease:
    return Lease(
        task_id=task.id,
        attempt=task.attempt,
        job_id=task.job.id,
        kind=task.job.kind,
        name=task.name,
        layer=task.layer,
        spec=task.job.spec,
        prepared=task.job.tasks[0].result,
        candidate_layers=tuple(
            candidate.layer for candidate in candidates if candidate.layer is not None
        ),
    )


def claim_task(
    session: Session, job_id: str, worker: str, lease_seconds: float, max_group_size: int | None = 1
) -> Lease | None:
    """Lease the job's next task to `worker`. Returns None if the job has no due task left.

    With a layer, it reserves the other candidates for a group of at most `max_group_size` (None
    for no limit). Once the worker knows how many of them fit its device, it calls `start_group`.
    """
    job = jobs.lock_job(session, job_id)
    if job is None:
        return None
    now = get_database_time(session)
    due_tasks = [task for task in job.tasks if task.status == "queued" and task.not_before <= now]
    if not due_tasks:
        return None
    candidates = groups.select_candidates(session, due_tasks, worker)[:max_group_size]
    groups.assign_members(candidates, worker, now + lease_seconds)
    claimed_task, *reserved_tasks = candidates
    _start_task(claimed_task, now)
    for task in reserved_tasks:
        task.not_before = RESERVED_NOT_BEFORE
    job.status, job.started_at = "running", job.started_at or now
    return _create_lease(claimed_task, candidates)


def _record_worker_time(running_tasks: Sequence[Task], now: float) -> None:
    """Divide the time since the last renewal equally among a group's `running_tasks`."""
    for task in running_tasks:
        elapsed_seconds = now - (task.renewed_at or now)
        task.seconds += elapsed_seconds / len(running_tasks)
        task.renewed_at = now


def _lock_group(session: Session, group: Sequence[Lease]) -> list[Task]:
    """Lock the group's job, and record the worker time since the last call.

    Returns the group's running and reserved tasks, or an empty list if any lease is lost.
    """
    job = jobs.lock_job(session, group[0].job_id)
    if job is None:
        return []
    running_tasks = {
        (task.id, task.attempt): task for task in job.tasks if task.status == "running"
    }
    if any((lease.task_id, lease.attempt) not in running_tasks for lease in group):
        return []
    leased_tasks = [running_tasks[lease.task_id, lease.attempt] for lease in group]
    _record_worker_time(leased_tasks, get_database_time(session))
    return groups.get_members(leased_tasks[0])


def start_group(session: Session, lease: Lease, layers: Sequence[int]) -> list[Lease]:
    """Lease `layers`, a prefix of `lease.candidate_layers`, and release the other candidates.

    Returns a lease for each of `layers`, or an empty list if `lease` is lost. It is idempotent.
    """
    members = _lock_group(session, [lease])
    for task in members:
        if task.layer not in layers:
            task.worker, task.lease_until, task.not_before = None, None, 0.0
        elif task.status == "queued":
            _start_task(task, get_database_time(session))
    return [_create_lease(task) for task in members if task.layer in layers]


def renew_lease(
    session: Session, group: Sequence[Lease], lease_seconds: float, progress: Mapping[int, float]
) -> bool:
    """Make the leases expire in `lease_seconds`, and store `progress`, a fraction per task id.

    Returns False if the leases are lost.
    """
    members = _lock_group(session, group)
    if not members:
        return False
    assert members[0].worker is not None
    groups.assign_members(members, members[0].worker, get_database_time(session) + lease_seconds)
    for task in members:
        task.progress = progress.get(task.id, task.progress)
    jobs.update_progress(members[0].job)
    return True


def finish_task(session: Session, group: Sequence[Lease], results: Mapping[int, Json]) -> bool:
    """Mark the tasks as succeeded, and store `results`, which has one entry per task id.

    Returns False if the leases are lost. It is idempotent, because a worker repeats a commit whose
    acknowledgement it did not receive.
    """
    members = _lock_group(session, group)
    if not members:
        return _has_attempt_succeeded(session, group[0])
    for task in members:
        task.status, task.progress, task.error = "succeeded", 1.0, None
        task.result = results[task.id]
    jobs.update_job_status(session, members[0].job)
    return True


def _has_attempt_succeeded(session: Session, lease: Lease) -> bool:
    task = session.get(Task, lease.task_id)
    return task is not None and task.status == "succeeded" and task.attempt == lease.attempt


def _compute_backoff_seconds(failure_count: int, retry_after_seconds: float | None) -> float:
    """Return 0, 1, 3, 7... seconds, or 10, 40, 160... if `retry_after_seconds` marks an outage."""
    if retry_after_seconds is None:
        return float(min(MAX_BACKOFF_SECONDS, 2 ** (failure_count - 1) - 1))
    backoff_seconds = FIRST_OUTAGE_BACKOFF_SECONDS * 4 ** (failure_count - 1)
    return float(max(retry_after_seconds, min(MAX_OUTAGE_BACKOFF_SECONDS, backoff_seconds)))


def _sanitize_error(error: str) -> str:
    """Redact and truncate `error`, and remove NULs and surrogates, which the database rejects."""
    storable_text = redact(error).replace("\0", "").encode(errors="replace").decode()
    return storable_text[:MAX_ERROR_LENGTH]


def _record_failure(
    session: Session,
    members: Sequence[Task],
    error: str,
    max_attempts: int,
    retry_after_seconds: float | None = None,
) -> None:
    error = _sanitize_error(error)
    failure_count = 1 + max(task.failures for task in members)
    backoff_seconds = _compute_backoff_seconds(failure_count, retry_after_seconds)
    not_before = get_database_time(session) + backoff_seconds
    for task in members:
        task.failures += 1
        task.not_before, task.error = not_before, error
        task.status = "queued" if task.failures < max_attempts else "failed"
        if task.status == "failed" and max_attempts > 1:
            task.error = f"{error} It was tried {task.failures} times."
    jobs.update_job_status(session, members[0].job)


def fail_task(
    session: Session,
    group: Sequence[Lease],
    error: str,
    max_attempts: int,
    retry_after_seconds: float | None = None,
) -> None:
    """Requeue each task with a backoff, or mark it as failed at `max_attempts` failures.

    A `retry_after_seconds` other than None marks an outage of an external service. The backoff is
    then minutes rather than seconds, and never shorter than that value. Lost leases are ignored.
    """
    if members := _lock_group(session, group):
        _record_failure(session, members, error, max_attempts, retry_after_seconds)


def release_lease(session: Session, group: Sequence[Lease]) -> None:
    """Requeue the tasks without a backoff or a failure count. Lost leases are ignored."""
    for task in _lock_group(session, group):
        task.status, task.not_before = "queued", 0.0


def requeue_one_group(session: Session, condition: ColumnElement[bool], max_attempts: int) -> bool:
    """Record a failure, as `fail_task` does, for one group with a running task in `condition`.

    `condition` is a SQL predicate on `Task`. Jobs that another transaction has locked are skipped.
    Returns False if no group matches.
    """
    query = select(Task.job_id, Task.id).where(Task.status == "running", condition)
    for job_id, task_id in session.execute(query).all():
        job = jobs.lock_job(session, job_id, wait=False)
        # The worker may have renewed the lease between the query and the lock.
        if job and session.execute(query.where(Task.id == task_id)).first():
            task = next(task for task in job.tasks if task.id == task_id)
            error = f"Worker {task.worker} stopped renewing its lease."
            _record_failure(session, groups.get_members(task), error, max_attempts)
            return True
    return False
