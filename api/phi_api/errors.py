"""Convert exceptions to JSON error responses."""

import logging

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from sqlalchemy import exc

from phi_core.errors import InputError, TooLargeError, format_validation_errors
from phi_store.artifacts import DISK_FULL_ERRNOS
from phi_store.errors import (
    ConflictError,
    ForbiddenError,
    MissingArtifactError,
    NotFoundError,
    QueueFullError,
)

log = logging.getLogger(__name__)

DATABASE_UNAVAILABLE_ERRORS = (exc.OperationalError, exc.InternalError, exc.TimeoutError)
MAX_VALIDATION_ERRORS = 10
_STATUS_CODES: dict[type[Exception], int] = {
    ForbiddenError: 403,
    NotFoundError: 404,
    ConflictError: 409,
    MissingArtifactError: 410,
    TooLargeError: 413,
    QueueFullError: 429,
}
_HEADERS_BY_STATUS_CODE = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "60"}}

ErrorLocation = tuple[str | int, ...]
"""The part of the request, such as "body" or "query", followed by the path to a field."""


class ErrorResponse(BaseModel):
    detail: str
    fields: dict[str, str] = {}
    """The first validation error of each invalid request field, by field name."""


def _escape_surrogates(text: str) -> str:
    """A message can quote input with lone surrogates, which UTF-8 cannot encode."""
    return text.encode(errors="backslashreplace").decode()


def make_error_response(
    status_code: int, detail: str, field_errors: dict[str, str] | None = None
) -> JSONResponse:
    """Return an `ErrorResponse`, with the headers that `status_code` requires."""
    body = ErrorResponse(
        detail=_escape_surrogates(detail),
        fields={
            _escape_surrogates(field_name): _escape_surrogates(message)
            for field_name, message in (field_errors or {}).items()
        },
    )
    return JSONResponse(body.model_dump(), status_code, _HEADERS_BY_STATUS_CODE.get(status_code))


def make_unavailable_response(error: Exception) -> JSONResponse:
    """Log a storage error and return a 5xx response that does not quote it.

    Args:
        error: An `OSError` from the artifact store, or one of `DATABASE_UNAVAILABLE_ERRORS`.
    """
    log.warning("Storage is unavailable: %r", error)
    if not isinstance(error, OSError):
        return make_error_response(503, "The database is not answering. Try again shortly.")
    if error.errno in DISK_FULL_ERRNOS:
        return make_error_response(507, "The service's disk is full.")
    if isinstance(error, PermissionError):
        return make_error_response(
            500, "The service has no permission to use its files. Its log names the cause."
        )
    return make_error_response(503, "The artifact store is not answering. Try again shortly.")


def _remove_union_tag(location: ErrorLocation, body: object) -> ErrorLocation:
    """Remove the study's `kind`, which pydantic inserts before the field name."""
    has_tag = isinstance(body, dict) and location[1:2] == (body.get("kind"),)
    return (location[0], *location[2:]) if has_tag else location


async def _handle_validation_error(_request: Request, error: Exception) -> JSONResponse:
    # FastAPI's default handler echoes the input, and fails on NaN.
    assert isinstance(error, RequestValidationError)
    validation_errors = [
        entry | {"loc": _remove_union_tag(entry["loc"], error.body)}
        for entry in error.errors()[:MAX_VALIDATION_ERRORS]
    ]
    field_errors = {}
    for entry in reversed(validation_errors):  # A field's first error overwrites its later ones.
        if field_path := entry["loc"][1:]:
            field_errors[str(field_path[0])] = format_validation_errors([entry | {"loc": ()}])
    return make_error_response(422, format_validation_errors(validation_errors), field_errors)


async def _handle_input_error(_request: Request, error: Exception) -> JSONResponse:
    return make_error_response(_STATUS_CODES.get(type(error), 422), str(error))


async def _handle_storage_error(_request: Request, error: Exception) -> JSONResponse:
    return make_unavailable_response(error)


def register_exception_handlers(app: FastAPI) -> None:
    app.add_exception_handler(InputError, _handle_input_error)
    app.add_exception_handler(RequestValidationError, _handle_validation_error)
    for error_class in (*DATABASE_UNAVAILABLE_ERRORS, OSError):
        app.add_exception_handler(error_class, _handle_storage_error)
