"""Download a model's files from the Hugging Face Hub, or use the cache if the request fails."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, RepoFile, constants, errors, get_session, snapshot_download
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    hf_raise_for_status,
    parse_ratelimit_headers,
)

from phi_core.data.hub_timeouts import MAX_TIMEOUT_SECONDS, cap_hub_timeouts
from phi_core.errors import HubUnavailableError, InputError

log = logging.getLogger(__name__)
_IGNORED_PATTERNS = ["*/*", "consolidated*"]
"""Duplicates of the weights in other formats."""


def _set_request_timeouts(request: Any) -> None:
    """The library lists a repository with no timeout, so an unresponsive server would hang it."""
    request.extensions["timeout"] = {
        phase: min(seconds or constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
        for phase, seconds in request.extensions["timeout"].items()
    }


def _parse_retry_after(response: Any) -> float | None:
    """Return the delay in seconds that a 429 or 503 response requests, or None."""
    if response.status_code not in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE):
        return None
    header = response.headers.get("Retry-After", "")
    if header.isdecimal():
        return float(header)
    if date := parsedate_tz(header):
        return max(0.0, mktime_tz(date) - time.time())
    rate_limit = parse_ratelimit_headers(response.headers)
    return float(rate_limit.reset_in_seconds) if rate_limit and not rate_limit.remaining else None


def _raise_on_retry_after(response: Any) -> None:
    """Raise immediately. The library would sleep for the delay five times, blocking the worker."""
    if _parse_retry_after(response) is not None:
        response.read()
        hf_raise_for_status(response)


@contextmanager
def _install_client_hooks() -> Iterator[None]:
    cap_hub_timeouts()
    hooks = get_session().event_hooks
    hooks["request"].append(_set_request_timeouts)
    hooks["response"].append(_raise_on_retry_after)
    try:
        yield
    finally:
        hooks["request"].remove(_set_request_timeouts)
        hooks["response"].remove(_raise_on_retry_after)


def _translate_hub_error(name: str, revision: str | None, error: BaseException) -> Exception:
    """Return `InputError` for a permanent failure, and `HubUnavailableError` otherwise."""
    if isinstance(error, errors.OfflineModeIsEnabled):
        return InputError(f"{name} is not completely cached, and HF_HUB_OFFLINE is set.")
    if isinstance(error, errors.GatedRepoError):
        return InputError(
            f"{name} is gated. Accept its terms on huggingface.co and set HF_TOKEN on the worker."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(f"The model {name} has no revision {revision!r}.")
    retry_after_seconds = None
    if isinstance(error, errors.HfHubHTTPError):
        retry_after_seconds = _parse_retry_after(error.response)
        status = error.response.status_code
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.NOT_FOUND):
            return InputError(
                f"The model {name} was not found on the Hugging Face Hub. Check the name; "
                "a private model needs HF_TOKEN on the worker."
            )
        if status in (HTTPStatus.PAYMENT_REQUIRED, HTTPStatus.FORBIDDEN):
            reason = error.server_message or HTTPStatus(status).phrase
            return InputError(f"The Hugging Face Hub refuses to serve {name}: {reason}")
    return HubUnavailableError(
        f"The Hugging Face Hub did not serve {name}: {error}", retry_after_seconds
    )


def download_snapshot(name: str, revision: str | None, patterns: list[str]) -> Path:
    """Download the top-level files of the model `name` that match the glob `patterns`.

    `revision` is a branch, tag or commit, or None for the default branch. Returns the snapshot
    directory, whose name is the commit hash.

    Raises:
        InputError: The model or revision does not exist, access is denied, or offline mode is on.
        HubUnavailableError: The request failed, and the files are not cached.
    """
    try:
        with _install_client_hooks():
            return Path(
                snapshot_download(
                    name,
                    revision=revision,
                    allow_patterns=patterns,
                    ignore_patterns=_IGNORED_PATTERNS,
                )
            )
    except errors.HfHubHTTPError as error:
        raise _translate_hub_error(name, revision, error) from error
    except errors.LocalEntryNotFoundError as error:
        # The library reports any failed request as a cache miss, chained to the original error.
        raise _translate_hub_error(name, revision, error.__cause__ or error) from error


def list_weight_digests(name: str, commit: str) -> set[str]:
    """Return the SHA-256 digests of a commit's top-level safetensors files, without a download.

    The set is empty if the request fails.
    """
    try:
        with _install_client_hooks():
            entries = list(HfApi().list_repo_tree(name, revision=commit))
    except Exception as error:  # The library raises HTTP, transport and offline-mode errors.
        log.info("Cannot list the files of %s at %s: %r", name, commit, error)
        return set()
    return {
        entry.lfs.sha256
        for entry in entries
        if isinstance(entry, RepoFile) and entry.lfs and entry.path.endswith(".safetensors")
    }
