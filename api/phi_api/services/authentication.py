"""Map a bearer token to its user."""

import secrets

from starlette.concurrency import run_in_threadpool

from phi_api.context import AppContext
from phi_store.repositories import tokens


def _find_stored_user(context: AppContext, token: str) -> tokens.User | None:
    with context.database.read() as session:
        return tokens.identify_user(session, token)


async def authenticate_token(context: AppContext, token: str) -> tokens.User | None:
    """Return the user of `token`, or None if it is unknown or revoked.

    The owner's tokens are checked without a database query.
    """
    for expected_token in (context.owner_token, context.owner_session_token):
        if secrets.compare_digest(token.encode(), expected_token.encode()):
            return tokens.LOCAL_USER
    return await run_in_threadpool(_find_stored_user, context, token)
