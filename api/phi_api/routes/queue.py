"""Read the queue."""

from fastapi import APIRouter

from phi_api.dependencies import AppContextDep
from phi_api.services import monitoring
from phi_common.resources import Queue

router = APIRouter(tags=["queue"])


@router.get("/queue")
def get_queue(context: AppContextDep) -> Queue:
    """Return the live workers and the unfinished jobs."""
    return monitoring.get_queue(context)
