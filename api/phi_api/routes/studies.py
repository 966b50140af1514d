"""Submit and read studies."""

from fastapi import APIRouter

from phi_api.dependencies import AppContextDep, CurrentUser, IdempotencyKey, PathId
from phi_api.services import jobs
from phi_api.services.submission import Submission, submit_job
from phi_common.resources import JobState, Study
from phi_core.schemas.study_specs import StudySpec

router = APIRouter()


@router.post("", status_code=202, response_model=Study)
def submit_study(
    context: AppContextDep, user: CurrentUser, spec: StudySpec, idempotency_key: IdempotencyKey
) -> JobState:
    return submit_job(context, Submission("study", spec, user.name, idempotency_key))


@router.get("/{job_id}", response_model=Study)
def get_study(context: AppContextDep, job_id: PathId) -> JobState:
    return jobs.get_job(context, "study", job_id)
