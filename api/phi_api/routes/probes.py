"""Submit and read probes."""

from typing import Annotated

from fastapi import APIRouter, Query

from phi_api.dependencies import AppContextDep, CurrentUser, Cursor, IdempotencyKey, Limit, PathId
from phi_api.pagination import PageRequest
from phi_api.services import jobs, results
from phi_api.services.submission import Submission, submit_job
from phi_common.resources import JobState, Page, Probe
from phi_core.models.names import check_model_name
from phi_core.schemas.probe_results import Answer, ArmName, Grade
from phi_core.schemas.probe_specs import ProbeSpec

router = APIRouter()

NonNegativeFilter = Annotated[int | None, Query(ge=0)]


@router.post("", status_code=202, response_model=Probe)
def submit_probe(
    context: AppContextDep, user: CurrentUser, spec: ProbeSpec, idempotency_key: IdempotencyKey
) -> JobState:
    check_model_name(spec.model, context.settings.model_dirs)
    return submit_job(context, Submission("probe", spec, user.name, idempotency_key))


@router.get("/{job_id}", response_model=Probe)
def get_probe(context: AppContextDep, job_id: PathId) -> JobState:
    return jobs.get_job(context, "probe", job_id)


@router.get("/{job_id}/answers")
def list_answers(
    context: AppContextDep,
    job_id: PathId,
    depth: NonNegativeFilter = None,
    task: NonNegativeFilter = None,
    arm: ArmName | None = None,
    grade: Grade | None = None,
    cursor: Cursor = None,
    limit: Limit = 50,
) -> Page[Answer]:
    """List each prompt with its answer and grade, ordered by depth, seed, task, arm and sample."""
    answer_filter = results.AnswerFilter(depth=depth, task=task, arm=arm, grade=grade)
    return results.list_answers(context, job_id, answer_filter, PageRequest(cursor, limit))
