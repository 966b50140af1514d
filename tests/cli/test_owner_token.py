"""The owner's token: who can read it, and which servers receive it."""

import json
import os
import pty
import signal
import socket
import stat
import subprocess

import httpx
import pytest

from phisweep import Client, ServiceError
from tests.support.http_servers import run_unrelated_server
from tests.support.servers import Service, is_port_open, wait_until


@pytest.fixture(scope="module")
def idle_service(tmp_path_factory):
    """A service with no worker, on a home directory and token file that were world-readable."""
    home = tmp_path_factory.mktemp("home")
    home.chmod(0o755)
    (home / "token").write_text(f"phi_{'0' * 64}")
    (home / "token").chmod(0o644)
    with Service(home) as service:
        service.serve(workers=0)
        yield service


@pytest.fixture
def owner_environment(idle_service, monkeypatch):
    monkeypatch.setenv("PHISWEEP_HOME", str(idle_service.home))


def read_token(service):
    return (service.home / "token").read_text().strip()


def get_status_code(service, token):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.get(f"{service.url}/v1/sweeps", headers=headers, trust_env=False).status_code


def list_authorization_headers(server):
    return [request.headers["Authorization"] for request in server.requests]


def test_loopback_requires_the_token(idle_service):
    assert get_status_code(idle_service, None) == 401
    assert get_status_code(idle_service, read_token(idle_service)) == 200


def test_a_world_readable_token_is_replaced(idle_service):
    assert stat.S_IMODE((idle_service.home / "token").stat().st_mode) == 0o600
    assert get_status_code(idle_service, f"phi_{'0' * 64}") == 401


@pytest.mark.parametrize("host", [None, "127.0.0.1", "localhost"])
def test_the_client_sends_the_token_to_the_home_service(idle_service, owner_environment, host):
    with Client(host and f"http://{host}:{idle_service.port}") as client:
        assert client.submit("owner/model").owner == "local"


def test_another_server_receives_only_an_explicit_token(owner_environment, monkeypatch):
    with run_unrelated_server() as server:
        monkeypatch.setenv("PHISWEEP_URL", server.url)
        for arguments in ((), (server.url,), (server.url, "explicit")):
            with Client(*arguments) as client, pytest.raises(ServiceError, match="401"):
                client.queue()
    assert list_authorization_headers(server) == [None, None, "Bearer explicit"]


def test_localhost_is_pinned_to_the_address_of_the_service(idle_service, owner_environment):
    original_getaddrinfo = socket.getaddrinfo
    with (
        run_unrelated_server("127.0.0.2", idle_service.port) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        # Substitutes for ::1, which resolvers prefer and which not every test machine has.
        patch.setattr(
            socket,
            "getaddrinfo",
            lambda host, *arguments: original_getaddrinfo(
                "127.0.0.2" if host == "localhost" else host, *arguments
            ),
        )
        with Client(f"http://localhost:{idle_service.port}") as client:
            assert client.queue().workers == []
    assert server.requests == []


def test_the_token_does_not_pass_through_an_http_proxy(owner_environment, monkeypatch):
    with run_unrelated_server() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        with Client() as client:
            assert client.queue().workers == []
    assert proxy.requests == []


def test_a_service_on_another_host_of_a_shared_home_is_rejected(owner_environment, monkeypatch):
    hostname = socket.gethostname()
    monkeypatch.setattr(socket, "gethostname", lambda: f"not-{hostname}")
    with pytest.raises(ValueError, match=f"runs on the host {hostname}"):
        Client()


def test_the_token_is_not_sent_to_a_server_that_reuses_the_port(tmp_path, monkeypatch):
    monkeypatch.setenv("PHISWEEP_HOME", str(tmp_path))
    with Service(tmp_path) as service:
        process = service.serve(workers=0)
        with Client(service.url) as attached_client:
            sweep = attached_client.submit("owner/model")
            process.kill()
            process.wait()
            assert json.loads((tmp_path / "service.json").read_text())["url"] == service.url
            with run_unrelated_server(port=service.port) as server:
                with pytest.raises(ServiceError, match="no longer listens"):
                    attached_client.queue()
                with Client(service.url) as client, pytest.raises(ServiceError, match="401"):
                    client.queue()
            assert list_authorization_headers(server) == [None]

            token = read_token(service)
            service.serve(workers=0)
            assert read_token(service) == token
            assert attached_client.cancel(sweep).status == "cancelled"


def test_the_sign_in_url_is_printed_to_the_terminal_and_not_logged(tmp_path):
    controller, terminal = pty.openpty()
    with Service(tmp_path) as service, open(controller) as terminal_output:
        process = subprocess.Popen(
            service.build_command("serve", "--port", service.port, "--workers", 0),
            env=service.env,
            stdout=terminal,
            stderr=subprocess.PIPE,
            text=True,
        )
        service.processes.append(process)
        os.close(terminal)
        wait_until(lambda: is_port_open(service.port))
        token = read_token(service)
        sign_in_url = terminal_output.readline().split()[-1]
        assert sign_in_url == f"{service.url}/?token={token}"
        response = httpx.get(sign_in_url, trust_env=False)
        assert response.is_success and "set-cookie" not in response.headers
        process.send_signal(signal.SIGTERM)
        log = process.communicate()[1]
    assert "The dashboard is at" in log and token not in log


def test_only_the_token_file_contains_the_token(idle_service):
    token = read_token(idle_service).encode()
    files = [path for path in idle_service.home.rglob("*") if path.is_file()]
    assert idle_service.log_path in files
    assert [path.name for path in files if token in path.read_bytes()] == ["token"]


def test_an_invalid_token_is_rejected_without_being_echoed(idle_service):
    with pytest.raises(ServiceError, match="printable ASCII") as raised:
        Client(idle_service.url, "first\nsecond")
    assert "second" not in str(raised.value)
