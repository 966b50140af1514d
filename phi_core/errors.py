"""Exceptions whose messages are shown to the user."""

from collections.abc import Iterable, Mapping
from typing import Any

MAX_FORMATTED_ERRORS = 10


class InputError(ValueError):
    """The input is invalid, so a retry would fail too."""


class TooLargeError(InputError):
    """The input exceeds a documented limit."""


class HubUnavailableError(ConnectionError):
    """A request to the Hugging Face Hub failed, and a later retry may succeed.

    `retry_after_seconds` is the delay that the Hub requested, or None if it requested none.
    """

    def __init__(self, message: str, retry_after_seconds: float | None = None) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds


def format_validation_errors(errors: Iterable[Mapping[str, Any]]) -> str:
    """Format pydantic's `ValidationError.errors()` as one line of `field.path: message` items."""
    descriptions = []
    for error in errors:
        field_path = ".".join(str(segment) for segment in error["loc"] if segment != "body")
        message = error["msg"].removeprefix("Value error, ")
        descriptions.append(f"{field_path}: {message}" if field_path else message)
    return "; ".join(descriptions[:MAX_FORMATTED_ERRORS])
