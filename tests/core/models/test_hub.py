"""Hub downloads and their errors, against a mock server on loopback."""

import hashlib
import json
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from phi_core.errors import InputError
from phi_core.models.hub import download_snapshot
from phi_core.models.loading import ModelLoader
from phi_core.schemas.sweep_specs import SweepSpec
from phi_core.sweeps.dry_run import plan_dry_run

COMMIT = "a" * 40


class MockHubHandler(BaseHTTPRequestHandler):
    """Serves `server.files`. `server.error_response` replaces all responses but the listing."""

    def do_GET(self):
        files, error_response = self.server.files, self.server.error_response
        if files and self.path.startswith("/api/"):
            entries = [describe_file(name, content) for name, content in files.items()]
            body = entries if "/tree/" in self.path else {"id": "owner/model", "sha": COMMIT}
            self.write_response(200, {}, json.dumps(body).encode())
        elif error_response:
            self.write_response(*error_response, b"")
        elif files:
            content = files[self.path.rpartition("/")[2]]
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(content).hexdigest()}
            self.write_response(200, headers, content)
        else:
            self.server.shutdown_event.wait()

    do_HEAD = do_GET

    def write_response(self, status, headers, body):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def describe_file(name, content):
    digest, size = hashlib.sha256(content).hexdigest(), len(content)
    lfs = {"oid": digest, "size": size, "pointerSize": 134}
    return {"type": "file", "path": name, "size": size, "oid": digest[:40], "lfs": lfs}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.error_response, server.files, server.shutdown_event = None, {}, threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        file_url = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", file_url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1)
        yield server
        server.shutdown_event.set()
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "headers", "error_class", "cause"),
    [
        (401, {}, InputError, "not found"),
        (403, {"X-Error-Code": "GatedRepo"}, InputError, "is gated"),
        (404, {"X-Error-Code": "RevisionNotFound"}, InputError, "no revision 'v2'"),
        (403, {"X-Error-Message": "Access to this resource is disabled."}, InputError, "disabled"),
        (402, {"X-Error-Message": "Allowance spent"}, InputError, "Allowance spent"),
        (503, {}, ConnectionError, "503"),
    ],
)
def test_http_error_names_its_cause_and_only_server_errors_are_retryable(
    hub, status, headers, error_class, cause
):
    hub.error_response = status, headers
    with pytest.raises(error_class, match=cause):
        download_snapshot("owner/model", "v2", ["*.json"])


def test_request_timeout_falls_back_to_the_cache(hub, tmp_path):
    with pytest.raises(ConnectionError, match="timed out"):
        download_snapshot("owner/model", None, ["*.json"])
    cache_directory = tmp_path / "models--owner--model"
    (cache_directory / "snapshots" / COMMIT).mkdir(parents=True)
    (cache_directory / "refs").mkdir()
    (cache_directory / "refs" / "main").write_text(COMMIT)
    assert download_snapshot("owner/model", None, ["*.json"]).name == COMMIT


def test_error_names_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        download_snapshot("owner/model", None, ["*.json"])


def test_large_timeouts_are_capped(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 10**12)
    hub.files = {"config.json": b"{}"}
    assert (
        download_snapshot("owner/model", None, ["*.json"]) / "config.json"
    ).read_bytes() == b"{}"


@pytest.mark.parametrize(
    ("status", "headers", "expected_seconds"),
    [
        (429, {"Retry-After": "240"}, 240),
        (503, {"Retry-After": "7"}, 7),
        (429, {"RateLimit": '"api";r=0;t=55'}, 55),
        (503, {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        (429, {"Retry-After": "soon"}, None),
        (503, {}, None),
    ],
)
def test_connection_error_carries_the_retry_delay(hub, status, headers, expected_seconds):
    hub.error_response = status, headers
    with pytest.raises(ConnectionError) as raised:
        download_snapshot("owner/model", None, ["*.json"])
    assert raised.value.retry_after_seconds == expected_seconds


def test_rate_limited_file_download_raises_with_the_retry_delay(hub):
    hub.files = {"config.json": b"{}"}
    hub.error_response = 429, {"Retry-After": formatdate(time.time() + 3600, usegmt=True)}
    with pytest.raises(ConnectionError) as raised:
        download_snapshot("owner/model", None, ["*.json"])
    assert raised.value.retry_after_seconds == pytest.approx(3600, abs=120)


def test_fingerprint_is_independent_of_unused_weights_in_the_cache(hub, tmp_path, model_directory):
    hub.files = {path.name: path.read_bytes() for path in model_directory.iterdir()}
    hub.files["consolidated.safetensors"] = b"unused"
    digests = sorted(
        hashlib.sha256(hub.files[name]).hexdigest()
        for name in ("model.safetensors", "consolidated.safetensors")
    )
    released_fingerprint = hashlib.sha256("".join(digests).encode()).hexdigest()[:40]
    loaded = ModelLoader("cpu").load("owner/model")
    assert loaded.has_fingerprint(released_fingerprint) and not loaded.has_fingerprint("0" * 40)
    snapshot = tmp_path / "models--owner--model" / "snapshots" / COMMIT
    (snapshot / "consolidated.safetensors").write_bytes(b"unused")
    assert ModelLoader("cpu").load("owner/model").info == loaded.info


def test_dry_run_downloads_no_weights(hub, tmp_path, model_directory):
    hub.files = {path.name: path.read_bytes() for path in model_directory.iterdir()}
    assert plan_dry_run(SweepSpec(model="owner/model"), []).plan.context == 128
    assert not list(tmp_path.rglob("*.safetensors"))
