"""A PostgreSQL connection with a client-side timeout."""

from typing import Any, TypeVar

import psycopg
from psycopg.abc import PQGen

RESPONSE_TIMEOUT_SECONDS = 20.0

Result = TypeVar("Result")


class TimeoutConnection(psycopg.Connection[Any]):
    """Closes itself and raises `OperationalError` if the server does not respond in time.

    A frozen server enforces no `statement_timeout`, and its kernel still answers TCP keepalives.
    """

    def wait(
        self, gen: PQGen[Result], interval: float = 0.1, timeout: float | None = None
    ) -> Result:
        try:
            return super().wait(gen, interval, timeout or RESPONSE_TIMEOUT_SECONDS)
        except psycopg.errors._WaitTimeout:
            self.close()
            raise psycopg.OperationalError(
                f"PostgreSQL did not respond within {RESPONSE_TIMEOUT_SECONDS:g} s."
            ) from None
