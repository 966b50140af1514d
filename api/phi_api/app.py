"""Assemble the application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import import_module
from importlib.metadata import version

from fastapi import APIRouter, Depends, FastAPI
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline

from phi_api.context import AppContext
from phi_api.dashboard import mount_dashboard
from phi_api.errors import ErrorResponse, register_exception_handlers
from phi_api.middleware.access_control import AccessControlMiddleware
from phi_api.routes import bands, corpora, exports, jobs, operations, queue, texts
from phi_common.owner_token import ensure_owner_token, generate_token
from phi_common.resources import JOB_KINDS
from phi_common.settings import Settings
from phi_store.artifacts import ArtifactStore
from phi_store.db import migration
from phi_store.db.engine import Database
from phi_store.queue.broker import Reconciler


def _create_context(settings: Settings) -> AppContext:
    database = Database(settings)
    migration.require_current_schema(database)
    return AppContext(
        settings=settings,
        database=database,
        artifacts=ArtifactStore(settings.artifact_url),
        reconciler=Reconciler(settings, database),
        owner_token=ensure_owner_token(settings.home),
        owner_session_token=generate_token(),
    )


def _build_v1_router() -> APIRouter:
    # `AccessControlMiddleware` checks tokens. This dependency only declares them to OpenAPI.
    router = APIRouter(prefix="/v1", dependencies=[Depends(HTTPBearer(auto_error=False))])
    router.include_router(corpora.router)
    router.include_router(texts.router)
    for kind in JOB_KINDS.values():
        kind_module = import_module(f"phi_api.routes.{kind.plural}")
        for kind_router in (kind_module.router, jobs.build_job_router(kind)):
            router.include_router(kind_router, prefix=f"/{kind.plural}", tags=[kind.plural])
    router.include_router(exports.router)
    router.include_router(bands.router)
    router.include_router(queue.router)
    return router


def create_app(settings: Settings) -> FastAPI:
    """Build the application, and write the owner's token to `settings.home` if it is missing.

    Raises:
        ConflictError: The database's schema is not current.
    """
    context = _create_context(settings)

    @asynccontextmanager
    async def run_reconciler(_app: FastAPI) -> AsyncIterator[None]:
        context.reconciler.start()
        yield
        context.reconciler.stop()

    app: FastAPI = FastAPIOffline(
        title="phisweep",
        summary="Find the depths at which a PHi layer can be trusted, and score text with it.",
        version=version("phisweep"),
        lifespan=run_reconciler,
        redoc_url=None,
        responses={"4XX": {"model": ErrorResponse}, "5XX": {"model": ErrorResponse}},
    )
    app.state.context = context
    app.include_router(_build_v1_router())
    app.include_router(operations.router)
    mount_dashboard(app)
    register_exception_handlers(app)
    app.add_middleware(AccessControlMiddleware, context=context)
    return app
