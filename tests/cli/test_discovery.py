"""The lifetime of an on-demand service, with the lock semantics of NFSv4."""

import json
import os
import subprocess
import sys
from contextlib import suppress

import httpx
import psutil
import pytest

from tests.support.servers import Service, have_processes_exited, wait_until

# NFSv4 implements flock as a whole-file POSIX lock, which checks the descriptor's access mode.
NFS_SHIM = "import fcntl\nfcntl.flock = fcntl.lockf\n"
CLIENT_SCRIPT = """
import sys
from phisweep import Client

with Client() as client:
    while True:
        client.queue()
        print(client.url, flush=True)
        if not sys.stdin.readline():
            break
"""


@pytest.fixture
def nfs_service(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(NFS_SHIM)
    with Service(tmp_path / "home") as service:
        search_path = [str(tmp_path), service.env.get("PYTHONPATH")]
        service.env["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
        yield service


def start_client(service):
    process = subprocess.Popen(
        [sys.executable, "-c", CLIENT_SCRIPT],
        env=service.env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    service.processes.append(process)
    return process


def get_service_process(service):
    return psutil.Process(json.loads((service.home / "service.json").read_text())["pid"])


def test_a_shared_service_stops_after_its_last_client_is_killed(nfs_service):
    first_client = start_client(nfs_service)
    url = first_client.stdout.readline()
    assert url.startswith("http://127.0.0.1:")
    service_process = get_service_process(nfs_service)
    second_client = start_client(nfs_service)
    assert second_client.stdout.readline() == url

    first_client.communicate()
    assert first_client.returncode == 0
    print(file=second_client.stdin, flush=True)
    assert second_client.stdout.readline() == url

    second_client.kill()
    wait_until(lambda: have_processes_exited([service_process]))
    assert not (nfs_service.home / "service.json").exists()
    assert list((nfs_service.home / "clients").iterdir()) == []


def test_a_client_waits_for_a_stopping_service_and_starts_another(nfs_service):
    stopping_process = nfs_service.serve(workers=0)
    with nfs_service.make_http_client() as http:
        # An unfinished request keeps the service in its graceful shutdown.
        def stream_body():
            yield b"{"
            http.get("/healthz")
            stopping_process.terminate()
            wait_until(lambda: not (nfs_service.home / "service.json").exists())
            clients.append(start_client(nfs_service))
            wait_until(lambda: (nfs_service.home / "start.lock").exists() or clients[0].poll())

        clients = []
        with suppress(httpx.TransportError):
            http.post("/v1/sweeps", content=stream_body())
    url = clients[0].stdout.readline().strip()
    assert url.startswith("http://127.0.0.1:") and url != nfs_service.url
    assert stopping_process.wait() == 0
    service_process = get_service_process(nfs_service)
    clients[0].communicate()
    assert clients[0].returncode == 0 and have_processes_exited([service_process])
