"""Submit and read sweeps."""

from fastapi import APIRouter

from phi_api.dependencies import AppContextDep, CurrentUser, IdempotencyKey, PathId
from phi_api.services import jobs
from phi_api.services.submission import Submission, submit_job
from phi_common.resources import JobState, Sweep
from phi_core.models.names import check_model_name
from phi_core.schemas.sweep_specs import SweepSpec

router = APIRouter()


@router.post("", status_code=202, response_model=Sweep)
def submit_sweep(
    context: AppContextDep, user: CurrentUser, spec: SweepSpec, idempotency_key: IdempotencyKey
) -> JobState:
    check_model_name(spec.model, context.settings.model_dirs)
    return submit_job(context, Submission("sweep", spec, user.name, idempotency_key))


@router.get("/{job_id}")
def get_sweep(context: AppContextDep, job_id: PathId) -> Sweep:
    """Return the sweep, with the results of the layers that have finished."""
    return jobs.get_sweep(context, job_id)
