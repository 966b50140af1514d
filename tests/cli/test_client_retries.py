"""The client's retry policy, against a local server that returns a fixed list of responses."""

from contextlib import contextmanager

import httpx
import pytest

import phisweep.client
from phi_common.resources import JobState
from phisweep import Client, ServiceError
from tests.support.http_servers import run_http_server

QUEUED_SWEEP = {
    "id": "abc",
    "kind": "sweep",
    "owner": "local",
    "status": "queued",
    "progress": 0,
    "error": None,
    "created_at": "2026-01-01T00:00:00Z",
    "started_at": None,
    "finished_at": None,
    "spec": {"model": "owner/model"},
}


@contextmanager
def serve_status_codes(*status_codes):
    """Yield a client, and the requests that its server receives. A 200 holds a finished sweep."""
    remaining_codes = iter(status_codes)

    def create_response(request):
        request.rfile.read(int(request.headers.get("Content-Length", 0)))
        return httpx.Response(next(remaining_codes), json=QUEUED_SWEEP | {"status": "succeeded"})

    with run_http_server(create_response) as server, Client(server.url, "token") as client:
        yield client, server.requests


@pytest.fixture(autouse=True)
def no_retry_delay(monkeypatch):
    monkeypatch.setattr(phisweep.client._RETRY_POLICY, "sleep", lambda _seconds: None)


def test_submit_retries_with_the_same_idempotency_key():
    with serve_status_codes(503, 502, 200) as (client, requests):
        assert client.submit("owner/model").id == "abc"
    first_key, *retry_keys = (request.headers["Idempotency-Key"] for request in requests)
    assert first_key and retry_keys == [first_key, first_key]


@pytest.mark.parametrize(("status_code", "expected_request_count"), [(503, 3), (422, 1)])
def test_submit_raises_after_three_attempts_or_a_permanent_error(
    status_code, expected_request_count
):
    with (
        serve_status_codes(*[status_code] * 4) as (client, requests),
        pytest.raises(ServiceError) as raised,
    ):
        client.submit("owner/model")
    assert (raised.value.status, len(requests)) == (status_code, expected_request_count)


def test_wait_retries_until_the_reconnect_timeout(monkeypatch):
    queued_job = JobState.model_validate(QUEUED_SWEEP)
    with serve_status_codes(503, 503, 503, 503, 200, 503, 200) as (client, _):
        assert client.wait(queued_job).status == "succeeded"
        monkeypatch.setattr(phisweep.client, "RECONNECT_TIMEOUT_SECONDS", 0)
        with pytest.raises(ServiceError, match="503"):
            client.wait(queued_job)
