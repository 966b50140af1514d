"""The routes that all job kinds share: list, cancel, retry and delete."""

from fastapi import APIRouter

from phi_api.dependencies import AppContextDep, CurrentUser, Cursor, Limit, PathId
from phi_api.pagination import PageRequest
from phi_api.services import jobs
from phi_common.resources import JobKind, JobState, Page
from phi_core.schemas.records import Status


def build_job_router(kind: JobKind) -> APIRouter:
    """Return the shared routes of `kind`, with paths relative to its collection."""
    router = APIRouter()
    page_model = Page[kind.summary_model]  # type: ignore[name-defined]

    @router.get("", response_model=page_model, name=f"list_{kind.plural}")
    def list_jobs(
        context: AppContextDep,
        cursor: Cursor = None,
        limit: Limit = 20,
        status: Status | None = None,
    ) -> Page[JobState]:
        """List jobs, newest first."""
        return jobs.list_jobs(context, kind.name, PageRequest(cursor, limit), status)

    @router.post("/{job_id}/cancel", response_model=kind.resource_model, name=f"cancel_{kind.name}")
    def cancel_job(context: AppContextDep, user: CurrentUser, job_id: PathId) -> JobState:
        """Cancel the job's unfinished tasks, and keep the results of finished ones."""
        return jobs.cancel_job(context, user, kind.name, job_id)

    @router.post(
        "/{job_id}/retry",
        status_code=202,
        response_model=kind.resource_model,
        name=f"retry_{kind.name}",
    )
    def retry_job(context: AppContextDep, user: CurrentUser, job_id: PathId) -> JobState:
        """Requeue the job's failed and cancelled tasks."""
        return jobs.retry_job(context, user, kind.name, job_id)

    @router.delete("/{job_id}", status_code=204, name=f"delete_{kind.name}")
    def delete_job(context: AppContextDep, user: CurrentUser, job_id: PathId) -> None:
        """Delete a finished job and its files."""
        jobs.delete_job(context, user, kind.name, job_id)

    return router
