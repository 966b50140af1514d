"""Authenticate each request before its body is read, and limit the size of the body."""

from fastapi import HTTPException, Request, Response
from fastapi.security.utils import get_authorization_scheme_param
from starlette._utils import get_route_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from phi_api.context import AppContext
from phi_api.errors import (
    DATABASE_UNAVAILABLE_ERRORS,
    make_error_response,
    make_unavailable_response,
)
from phi_api.services.authentication import authenticate_token

# The health check, and files that are the same in every installation. All else needs a token.
_PUBLIC_PATHS = ("", "/", "/healthz", "/docs", "/openapi.json")
_PUBLIC_PREFIXES = ("/static/", "/static-offline-docs/")
_UPLOAD_PATH = "/v1/corpora"
_UNAUTHORIZED_MESSAGE = (
    "A valid token is required, as `Authorization: Bearer TOKEN` or PHISWEEP_TOKEN. The owner's is "
    "in the file `token` in the service's PHISWEEP_HOME, and `phisweep token create` makes others."
)


def _format_too_large_error(max_bytes: int) -> str:
    return f"The request is larger than the limit of {max_bytes:,} bytes."


def _limit_body_size(receive: Receive, max_bytes: int) -> Receive:
    """Wrap `receive` to raise a 413 after `max_bytes`: a chunked body has no Content-Length."""
    received_bytes = 0

    async def receive_with_limit() -> Message:
        nonlocal received_bytes
        message = await receive()
        received_bytes += len(message.get("body", b""))
        if received_bytes > max_bytes:
            raise HTTPException(413, _format_too_large_error(max_bytes))
        return message

    return receive_with_limit


class AccessControlMiddleware:
    """Checks the bearer token and the size of the body.

    No cookie or address authenticates a request, so a page of another origin cannot forge one,
    and Host and Origin need no check.
    """

    def __init__(self, app: ASGIApp, context: AppContext) -> None:
        self.app = app
        self.context = context

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        if scope["type"] == "websocket":
            return await WebSocketClose()(scope, receive, send)

        request = Request(scope)
        route_path = get_route_path(scope)  # What the router matches: the path after `root_path`.
        is_public = route_path in _PUBLIC_PATHS or route_path.startswith(_PUBLIC_PREFIXES)
        if not is_public and (error_response := await self._authenticate_request(request)):
            return await error_response(scope, receive, send)

        max_bytes = self._get_max_body_bytes(route_path)
        if int(request.headers.get("content-length", 0)) > max_bytes:
            error_response = make_error_response(413, _format_too_large_error(max_bytes))
            return await error_response(scope, receive, send)
        return await self.app(scope, _limit_body_size(receive, max_bytes), send)

    def _get_max_body_bytes(self, route_path: str) -> int:
        if route_path == _UPLOAD_PATH:
            return self.context.settings.max_upload_bytes
        return self.context.settings.max_request_bytes

    async def _authenticate_request(self, request: Request) -> Response | None:
        """Set `request.state.user`, or return the error response."""
        scheme, token = get_authorization_scheme_param(request.headers.get("authorization"))
        is_bearer = scheme.lower() == "bearer"
        try:
            user = await authenticate_token(self.context, token) if is_bearer else None
        except DATABASE_UNAVAILABLE_ERRORS as error:
            return make_unavailable_response(error)
        if user is None:
            return make_error_response(401, _UNAUTHORIZED_MESSAGE)
        request.state.user = user
        return None
