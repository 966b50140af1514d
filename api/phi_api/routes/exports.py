"""Downloads: results as CSV, a sweep's report, and instruments."""

from collections.abc import Iterable
from typing import Any

from fastapi import APIRouter
from fastapi.responses import StreamingResponse

from phi_api.dashboard import render_report
from phi_api.dependencies import AppContextDep, PathId
from phi_api.services import exports, jobs
from phi_common.resources import JOB_KINDS, JobKind

router = APIRouter(tags=["exports"])


def _describe_download(media_type: str) -> dict[str, Any]:
    """Return the route arguments that declare a download of `media_type` to OpenAPI."""
    return {"response_class": StreamingResponse, "responses": {200: {"content": {media_type: {}}}}}


def _make_download_response(
    chunks: Iterable[str | bytes], media_type: str, filename: str
) -> StreamingResponse:
    headers = {"Content-Disposition": f'attachment; filename="{filename}"'}
    return StreamingResponse(chunks, media_type=media_type, headers=headers)


@router.get("/sweeps/{job_id}/layers.csv", **_describe_download("text/csv"))
def export_layers(context: AppContextDep, job_id: PathId) -> StreamingResponse:
    """Download one row for each layer."""
    chunks = exports.stream_layers_csv(context, job_id)
    return _make_download_response(chunks, "text/csv", f"sweep-{job_id}.csv")


@router.get("/sweeps/{job_id}/report.html", **_describe_download("text/html"))
def export_report(context: AppContextDep, job_id: PathId) -> StreamingResponse:
    """Download the sweep's page as a self-contained HTML file."""
    html = render_report(jobs.get_sweep(context, job_id))
    return _make_download_response([html], "text/html", f"sweep-{job_id}.html")


@router.get(
    "/sweeps/{job_id}/layers/{layer}/instrument.zip", **_describe_download("application/zip")
)
def export_instrument(context: AppContextDep, job_id: PathId, layer: int) -> StreamingResponse:
    """Download an archive that extracts to a directory for `phi_core.Instrument.load`."""
    chunks = exports.stream_instrument_zip(context, job_id, layer)
    return _make_download_response(chunks, "application/zip", f"instrument-{job_id}-{layer}.zip")


def _add_results_route(kind: JobKind) -> None:
    path = f"/{kind.plural}/{{job_id}}/results.csv"

    @router.get(path, name=f"export_{kind.name}", **_describe_download("text/csv"))
    def export_results(context: AppContextDep, job_id: PathId) -> StreamingResponse:
        """Download one row for each text or answer."""
        chunks = exports.stream_results_csv(context, kind.name, job_id)
        return _make_download_response(chunks, "text/csv", f"{kind.name}-{job_id}.csv")


for _kind in JOB_KINDS.values():
    if _kind.name != "sweep":  # A sweep has no results file; `export_layers` is its CSV.
        _add_results_route(_kind)
