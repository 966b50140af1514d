"""Read, list, cancel, retry and delete jobs of every kind.

`kind` is a key of `JOB_KINDS`. A function that takes a `job_id` raises `NotFoundError` if no job
of that kind has it. One that takes a `user` raises `ForbiddenError` unless the user is the job's
owner or an admin.
"""

from sqlalchemy.orm import Session

from phi_api.context import AppContext
from phi_api.pagination import PageRequest, paginate
from phi_common.resources import JobState, Page, Sweep
from phi_core.schemas.records import Status
from phi_store.artifacts import get_job_directory
from phi_store.db.tables import Job
from phi_store.repositories import jobs, prepared, views
from phi_store.repositories.tokens import User


def _lock_job_for_user(session: Session, user: User, kind: str, job_id: str) -> Job:
    job = jobs.get_job(session, kind, job_id, lock=True)
    user.check_ownership(job.owner)
    return job


def get_job(context: AppContext, kind: str, job_id: str) -> JobState:
    with context.database.read() as session:
        return views.serialize_job(session, jobs.get_job(session, kind, job_id))


def get_sweep(context: AppContext, job_id: str) -> Sweep:
    with context.database.read() as session:
        return views.serialize_sweep(session, jobs.get_job(session, "sweep", job_id))


def list_jobs(
    context: AppContext, kind: str, page_request: PageRequest, status: Status | None
) -> Page[JobState]:
    """Return a page of job summaries, newest first, optionally only those with `status`.

    The cursor is the `Job.number` of the previous page's last job, so that new jobs do not shift
    the pages.
    """
    before_number = page_request.position if page_request.cursor else None
    with context.database.read() as session:
        job_rows = views.list_jobs(session, kind, before_number, page_request.fetch_limit, status)
        previous_numbers = [page_request.position, *(job.number for job in job_rows)]
        summaries = [views.summarize_job(session, job) for job in job_rows]
    return paginate(zip(previous_numbers, summaries, strict=False), page_request)


def cancel_job(context: AppContext, user: User, kind: str, job_id: str) -> JobState:
    """Cancel the job's active tasks. Raises `ConflictError` if it has succeeded or failed."""
    with context.database.write() as session:
        job = _lock_job_for_user(session, user, kind, job_id)
        jobs.cancel_job(session, job)
        return views.serialize_job(session, job)


def retry_job(context: AppContext, user: User, kind: str, job_id: str) -> JobState:
    """Requeue the job's failed and cancelled tasks. Raises `ConflictError` if it has none."""
    with context.database.write() as session:
        job = _lock_job_for_user(session, user, kind, job_id)
        jobs.retry_job(session, job)
        resource = views.serialize_job(session, job)
    context.reconciler.request_reconcile()
    return resource


def delete_job(context: AppContext, user: User, kind: str, job_id: str) -> None:
    """Delete the job's rows and files, and its prepared data unless another sweep uses that.

    Raises:
        ConflictError: The job is active, or an active job uses one of its instruments.
    """
    context.artifacts.check_available()  # Once the rows are deleted, the request cannot be retried.
    with context.database.write() as session:
        job = _lock_job_for_user(session, user, kind, job_id)
        prepared_keys = [job.prepared_key] if job.prepared_key else []
        jobs.delete_job(session, job)
    context.artifacts.remove(get_job_directory(job_id))
    with context.database.read() as session:
        unused_directories = prepared.find_unused_directories(session, prepared_keys)
    for directory in unused_directories:
        context.artifacts.remove(directory)
