"""Serve the dashboard's files, and bundle its sweep page as a report."""

import re
from importlib.resources import files
from pathlib import Path

from fastapi import APIRouter, FastAPI
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles

from phi_api.dependencies import AppContextDep, CurrentUser
from phi_common.resources import Sweep
from phi_store.repositories.tokens import LOCAL_USER

STATIC_DIRECTORY = Path(__file__).parent / "static"
PLOTLY_PATH = Path(str(files("plotly") / "package_data" / "plotly.min.js"))
CONTENT_SECURITY_POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "frame-ancestors 'none'; base-uri 'none'"
)
# The page's URL may contain a token, which must reach neither a Referer header nor a cache.
_INDEX_HEADERS = {
    "Content-Security-Policy": CONTENT_SECURITY_POLICY,
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
# In dependency order: the report concatenates them and removes their import and export syntax.
_REPORT_MODULES = ("dom.js", "verdicts.js", "charts.js", "sweep-charts.js", "sweep-view.js")
_MODULE_SYNTAX = re.compile(r"^import .*;$|^export ", re.MULTILINE)

_router = APIRouter(include_in_schema=False)


@_router.get("/")
def get_index_page() -> FileResponse:
    return FileResponse(STATIC_DIRECTORY / "index.html", headers=_INDEX_HEADERS)


@_router.post("/v1/session")
def create_session(context: AppContextDep, user: CurrentUser) -> JSONResponse:
    """Return the token that a browser stores instead of the owner's, or null for other users.

    Any server that later binds this port can read the browser's storage. By then this process
    has exited, and its session token is invalid.
    """
    token = context.owner_session_token if user == LOCAL_USER else None
    return JSONResponse({"token": token}, headers={"Cache-Control": "no-store"})


@_router.get("/static/plotly.min.js")
def get_plotly_script() -> FileResponse:
    return FileResponse(PLOTLY_PATH, headers={"Cache-Control": "max-age=86400"})


def mount_dashboard(app: FastAPI) -> None:
    app.include_router(_router)
    app.mount("/static", StaticFiles(directory=STATIC_DIRECTORY))


def _read_static_file(filename: str) -> str:
    return (STATIC_DIRECTORY / filename).read_text(encoding="utf-8")


def render_report(sweep: Sweep) -> str:
    """Return the dashboard's page for `sweep` as one self-contained HTML document."""
    module_code = _MODULE_SYNTAX.sub("", "\n".join(map(_read_static_file, _REPORT_MODULES)))
    # Escaping "<" prevents a string in the sweep from closing the script element.
    sweep_json = sweep.model_dump_json().replace("<", "\\u003c")
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>phisweep report {sweep.id}</title><link rel="icon" href="data:,">
<style>{_read_static_file("style.css")}</style>
<main></main>
<script type="application/json" id="sweep">{sweep_json}</script>
<script>{PLOTLY_PATH.read_text(encoding="utf-8")}</script>
<script type="module">{module_code}
const view = createSweepView();
document.querySelector("main").append(view.element);
view.update(JSON.parse(document.getElementById("sweep").textContent));
</script></html>"""
