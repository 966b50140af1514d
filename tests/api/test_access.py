"""Authentication, authorization and request limits."""

import gzip
import os
import re
import stat

import pytest

from phi_common.logs import redact
from phi_common.owner_token import TOKEN_PATTERN, ensure_owner_token, read_owner_token
from phi_core.errors import InputError
from phi_store.repositories import tokens
from tests.support.servers import Service

SWEEP_SPEC = {"model": "owner/model"}


def make_auth_headers(token):
    return {"authorization": f"Bearer {token}"}


@pytest.mark.parametrize("root_path", ["", "/prefix", "/static"])
def test_all_non_public_routes_require_token(make_test_client, root_path):
    http = make_test_client(root_path)
    http.app.get("/added-later")(lambda: "private")
    routes = {
        (method, re.sub(r"{\w+}", "1", path))
        for path, operations in http.app.openapi()["paths"].items()
        for method in operations
    } | {("post", "/v1/session"), ("get", "/missing")}
    assert {("get", "/metrics"), ("delete", "/v1/sweeps/1"), ("get", "/added-later")} <= routes
    public_routes = {route for route in routes if http.request(*route).status_code != 401}
    assert public_routes == {("get", "/healthz")}
    for path in ("/", "/static/app.js", "/docs", "/static-offline-docs/swagger-ui.css"):
        assert http.get(path).status_code == 200, path


def test_only_bearer_header_with_exact_token_authenticates(make_test_client, tmp_path):
    http = make_test_client()
    token = read_owner_token(tmp_path)
    for value in (b"Bearer ", b"Bearer \xe9", f"Bearer {token[:-1]}", f"Basic {token}", token):
        assert http.get("/v1/sweeps", headers={"authorization": value}).status_code == 401
    assert http.get("/v1/sweeps", params={"token": token}).status_code == 401
    assert http.get("/v1/sweeps", headers=make_auth_headers(token)).status_code == 200


def test_session_token_is_invalid_after_restart(make_test_client):
    http = make_test_client(as_owner=True)
    headers = make_auth_headers(http.post("/v1/session").json()["token"])
    assert http.post("/v1/sweeps", json=SWEEP_SPEC, headers=headers).json()["owner"] == "local"
    assert make_test_client().get("/v1/sweeps", headers=headers).status_code == 401


def test_session_token_is_issued_only_to_owner(make_test_client):
    http = make_test_client()
    with http.app.state.context.database.write() as session:
        headers = make_auth_headers(tokens.create_token(session, "member", admin=True))
    assert http.post("/v1/session", headers=headers).json() == {"token": None}


@pytest.mark.parametrize("fault", ["deleted", "empty", "group-readable", "symbolic link"])
def test_invalid_token_file_is_replaced(tmp_path, fault):
    path = tmp_path / "token"
    old_token = ensure_owner_token(tmp_path)
    assert ensure_owner_token(tmp_path) == old_token
    fault_injectors = {
        "deleted": path.unlink,
        "empty": lambda: path.write_text(""),
        "group-readable": lambda: path.chmod(0o640),
        "symbolic link": lambda: path.symlink_to(path.rename(tmp_path / "target")),
    }
    fault_injectors[fault]()
    new_token = ensure_owner_token(tmp_path)
    assert new_token != old_token
    assert re.fullmatch(TOKEN_PATTERN, new_token)
    assert path.lstat().st_mode == stat.S_IFREG | 0o600
    assert [file for file in tmp_path.iterdir() if new_token in file.read_text()] == [path]


def test_token_is_not_written_if_file_system_ignores_modes(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fstat", lambda _: os.stat_result([stat.S_IFREG | 0o755, *[0] * 9]))
    with pytest.raises(InputError, match="has mode 0755; expected 0600"):
        ensure_owner_token(tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_any_user_can_read_but_only_owner_or_admin_can_modify(make_test_client):
    http = make_test_client()
    with http.app.state.context.database.write() as session:
        owner_headers, other_headers, admin_headers = (
            make_auth_headers(tokens.create_token(session, name, admin=name == "admin"))
            for name in ("owner", "other", "admin")
        )
    for path in ("/v1/bands", "/metrics"):
        assert http.get(path).status_code == 401
        assert http.get(path, headers={"authorization": "Bearer wrong"}).status_code == 401
    assert http.get("/healthz").status_code == http.get("/").status_code == 200
    job_id = http.post("/v1/sweeps", json=SWEEP_SPEC, headers=owner_headers).json()["id"]
    path = f"/v1/sweeps/{job_id}"
    assert "No worker" in http.get(path, headers=other_headers).json()["waiting"]
    assert http.post(f"{path}/cancel", headers=other_headers).status_code == 403
    assert http.post(f"{path}/cancel", headers=owner_headers).status_code == 200
    assert http.post(f"{path}/retry", headers=other_headers).status_code == 403
    assert http.delete(path, headers=other_headers).status_code == 403
    assert http.delete(path, headers=admin_headers).status_code == 204


def test_token_commands_create_and_revoke_without_storing_or_logging_secret(tmp_path):
    with Service(tmp_path) as service, service.make_http_client() as http:
        service.serve(workers=0)
        secret = service.run("token", "create", "member").stdout.strip()
        headers = make_auth_headers(secret)
        assert http.post("/v1/sweeps", json=SWEEP_SPEC, headers=headers).json()["owner"] == "member"
        service.run("token", "revoke", "member")
        assert http.get("/v1/sweeps", headers=headers).status_code == 401
        assert service.run("token", "list").stdout == "member member revoked\n"
    assert not any(
        secret.encode() in path.read_bytes() for path in tmp_path.iterdir() if path.is_file()
    )


@pytest.mark.parametrize("root_path", ["", "/prefix"])
def test_request_over_limit_is_rejected(make_test_client, root_path):
    http = make_test_client(
        root_path,
        as_owner=True,
        max_upload_bytes=5000,
        max_corpus_chars=9000,
        max_request_bytes=500_000,
        max_queued_jobs=1,
    )

    oversized_upload = http.post("/v1/corpora", files={"file": ("a.txt", b"x" * 6000)})
    assert oversized_upload.status_code == 413
    expected_detail = "The request is larger than the limit of 5,000 bytes."
    assert oversized_upload.json()["detail"] == expected_detail

    compressed_text = gzip.compress(b"line\n" * 10_000)
    oversized_corpus = http.post("/v1/corpora", files={"file": ("a.txt.gz", compressed_text)})
    assert oversized_corpus.status_code == 413
    assert oversized_corpus.json()["detail"] != expected_detail

    chunked_body = iter([b" " * 600_000])  # An iterator is sent without Content-Length.
    assert http.post("/v1/sweeps", content=chunked_body).status_code == 413

    scoring_spec = {"sweep": "a", "texts": [{"text": "a"}] * 10_001}
    assert "10000" in http.post("/v1/scorings", json=scoring_spec).json()["detail"]
    assert [http.post("/v1/sweeps", json=SWEEP_SPEC).status_code for _ in range(2)] == [202, 429]


def test_secrets_are_redacted(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "plain-secret")
    text = f"redis://:p@ss@host/0 postgresql://u@h/d?password=sesame hf_{'a' * 34} plain-secret"
    assert redact(text) == "redis://***@host/0 postgresql://u@h/d?password=*** *** ***"
