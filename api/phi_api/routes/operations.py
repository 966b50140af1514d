"""The health check for load balancers, and the metrics for Prometheus."""

import asyncio

from fastapi import APIRouter, HTTPException
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from phi_api.dependencies import AppContextDep
from phi_api.services import monitoring

router = APIRouter(tags=["operations"])

HEALTH_TIMEOUT_SECONDS = 3


@router.get("/healthz")
async def get_health(context: AppContextDep) -> dict[str, str | int]:
    """Return 200 if the database responds within 3 seconds, and 503 otherwise."""
    try:
        # Not in the routes' thread pool, which requests that wait for the database can exhaust.
        async with asyncio.timeout(HEALTH_TIMEOUT_SECONDS):
            worker_count = await asyncio.to_thread(monitoring.count_live_workers, context)
    except TimeoutError:
        detail = f"The database did not answer within {HEALTH_TIMEOUT_SECONDS} s."
        raise HTTPException(503, detail) from None
    return {"status": "ok", "workers": worker_count}


@router.get("/metrics", response_class=PlainTextResponse)
def get_metrics(context: AppContextDep) -> PlainTextResponse:
    """Return job, task and worker counts in the Prometheus text format."""
    return PlainTextResponse(monitoring.render_metrics(context), media_type=CONTENT_TYPE_LATEST)
