"""Serialization of job rows as REST resources."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session, selectinload

from phi_common.resources import (
    JOB_KINDS,
    AnyJob,
    JobState,
    Queue,
    ScoringSummary,
    Sweep,
    WorkerState,
)
from phi_core.schemas.sweep_specs import SweepSpec
from phi_store.artifacts import get_output_directory
from phi_store.db.json_columns import get_payload
from phi_store.db.tables import ACTIVE_STATUSES, Job, Task
from phi_store.queue.kinds import get_planner
from phi_store.repositories import workers

MAX_QUEUE_ITEMS = 200
MAX_REPORTED_BUSY_JOBS = 5
MIN_PROGRESS_FOR_ESTIMATE = 0.15
"""The progress, summed over a job's tasks, from which its remaining time is extrapolated."""

_STATE_COLUMNS = (
    "id", "kind", "owner", "status", "progress", "error", "created_at", "started_at", "finished_at"
)  # fmt: skip

_Fields = dict[str, Any]
"""Keyword arguments for a resource model, which validates them."""


def _get_waiting_reason(job: Job, live_workers: Sequence[WorkerState]) -> str | None:
    """Explain why the unfinished `job` has no running task. Returns None if it has one."""
    if any(task.status == "running" for task in job.tasks):
        return None
    if not live_workers:
        return "No worker is running. Start one with `phisweep worker`."
    for task in job.tasks:
        if task.status == "queued" and task.error:
            return f"It will be retried after this error: {task.error}"
    if all(worker.job for worker in live_workers):
        job_ids = sorted({worker.job for worker in live_workers if worker.job})
        return f"All workers are busy, with {', '.join(job_ids[:MAX_REPORTED_BUSY_JOBS])}."
    return "An idle worker is about to claim it. If none does, check the broker."


def _estimate_remaining_seconds(job: Job) -> float | None:
    """Extrapolate from the worker time so far. Later rounds of a band search are not counted."""
    planner = get_planner(job)
    tasks = [task for task in planner.get_main_tasks() if task.status != "failed"]
    if sum(task.progress for task in tasks) < MIN_PROGRESS_FOR_ESTIMATE:
        return None
    costs = planner.estimate_costs(tasks)
    completed_cost = sum(cost * task.progress for cost, task in zip(costs, tasks, strict=True))
    remaining_cost = sum(costs) - completed_cost
    seconds_per_cost = sum(task.seconds for task in tasks) / completed_cost
    worker_count = max(1, len({task.worker for task in tasks if task.status == "running"}))
    return round(seconds_per_cost * remaining_cost / worker_count, 1)


def _get_state_fields(job: Job) -> _Fields:
    return {column: getattr(job, column) for column in _STATE_COLUMNS}


def _get_queue_fields(job: Job, live_workers: Sequence[WorkerState]) -> _Fields:
    return {
        "waiting": _get_waiting_reason(job, live_workers),
        "seconds_left": _estimate_remaining_seconds(job),
    }


def _get_summary_fields(job: Job) -> _Fields:
    """Return the fields that need no query beyond the job's row."""
    payload = get_payload(job)
    spec = payload if isinstance(payload, SweepSpec) else payload.options
    return _get_state_fields(job) | job.summary | {"spec": spec}


def _get_live_fields(session: Session, job: Job) -> _Fields:
    """Return the summary fields, with the queue status if the job is unfinished."""
    fields = _get_summary_fields(job)
    if job.status in ACTIVE_STATUSES:
        fields |= _get_queue_fields(job, workers.list_live_workers(session))
    return fields


def _get_resource_fields(session: Session, job: Job) -> _Fields:
    return _get_live_fields(session, job) | get_planner(job).get_result_fields()


def serialize_job(session: Session, job: Job) -> AnyJob:
    """Return the job as the `resource_model` of its kind.

    A scoring's `results` is None, because they are in the artifact store.
    """
    return JOB_KINDS[job.kind].resource_model(**_get_resource_fields(session, job))


def summarize_job(session: Session, job: Job) -> JobState:
    """Return the job as the `summary_model` of its kind.

    Only a scoring's summary has the queue status, `waiting` and `seconds_left`.
    """
    summary_model = JOB_KINDS[job.kind].summary_model
    if summary_model is ScoringSummary:
        return serialize_scoring(session, job)
    return summary_model(**_get_summary_fields(job))


def serialize_scoring(session: Session, job: Job) -> ScoringSummary:
    """Return every field of a scoring except `results`."""
    return ScoringSummary(**_get_live_fields(session, job))


def serialize_sweep(session: Session, job: Job) -> Sweep:
    return Sweep(**_get_resource_fields(session, job))


def list_jobs(
    session: Session, kind: str, before: int | None, limit: int, status: str | None
) -> list[Job]:
    """Return at most `limit` jobs of `kind`, newest first.

    `before` is an exclusive upper bound of `Job.number`, and `status` is the status to match.
    None disables either filter.
    """
    query = select(Job).where(Job.kind == kind).order_by(Job.number.desc()).limit(limit)
    if before is not None:
        query = query.where(Job.number < before)
    if status:
        query = query.where(Job.status == status)
    return list(session.scalars(query))


def get_queue(session: Session) -> Queue:
    """Return the live workers, and the oldest `MAX_QUEUE_ITEMS` unfinished jobs."""
    live_workers = workers.list_live_workers(session)
    active_jobs = session.scalars(
        select(Job)
        .where(Job.status.in_(ACTIVE_STATUSES))
        .order_by(Job.number)
        .limit(MAX_QUEUE_ITEMS)
        .options(selectinload(Job.tasks).defer(Task.result))
    )
    job_states = [
        JobState(**_get_state_fields(job), **_get_queue_fields(job, live_workers))
        for job in active_jobs
    ]
    return Queue(workers=live_workers, jobs=job_states)


def get_task_output_directory(task: Task) -> str:
    """Return the artifact directory of the task's latest attempt."""
    return get_output_directory(task.job_id, task.name, task.attempt)
