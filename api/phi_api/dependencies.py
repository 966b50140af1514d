"""FastAPI dependencies and parameter types that the routes share."""

from typing import Annotated

from fastapi import Depends, Header, Path, Query, Request

from phi_api.context import AppContext
from phi_store.repositories.tokens import User


# These are coroutines so that FastAPI does not dispatch them to its thread pool.
async def _get_app_context(request: Request) -> AppContext:
    context: AppContext = request.app.state.context
    return context


async def _get_current_user(request: Request) -> User:
    user: User = request.state.user  # Set by `AccessControlMiddleware`.
    return user


async def _get_idempotency_key(
    key: Annotated[
        str | None,
        Header(
            alias="Idempotency-Key",
            pattern=r"^[ -~]{0,200}$",
            description="Repeating a request with the same key returns the job that it created.",
        ),
    ] = None,
) -> str | None:
    return key or None  # An empty header is equivalent to no header.


AppContextDep = Annotated[AppContext, Depends(_get_app_context)]
CurrentUser = Annotated[User, Depends(_get_current_user)]
PathId = Annotated[str, Path(pattern=r"^[0-9a-z]{1,64}$")]
Cursor = Annotated[
    str | None, Query(pattern=r"^[0-9]{1,9}$", description="The `next` field of the previous page.")
]
Limit = Annotated[int, Query(ge=1, le=200)]
IdempotencyKey = Annotated[str | None, Depends(_get_idempotency_key)]
