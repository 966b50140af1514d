"""Submit and read scorings."""

from fastapi import APIRouter
from fastapi.responses import StreamingResponse

from phi_api.dependencies import AppContextDep, CurrentUser, IdempotencyKey, PathId
from phi_api.services import results
from phi_api.services.submission import Submission, submit_job
from phi_common.resources import JobState, Scoring
from phi_core.schemas.scoring_specs import ScoringSpec

router = APIRouter()


@router.post("", status_code=202, response_model=Scoring)
def submit_scoring(
    context: AppContextDep, user: CurrentUser, spec: ScoringSpec, idempotency_key: IdempotencyKey
) -> JobState:
    return submit_job(context, Submission("scoring", spec, user.name, idempotency_key))


@router.get("/{job_id}", response_model=Scoring)
def get_scoring(context: AppContextDep, job_id: PathId) -> StreamingResponse:
    """Return the scoring, with its `results` once it has succeeded."""
    chunks = results.stream_scoring_json(context, job_id)
    return StreamingResponse(chunks, media_type="application/json")
