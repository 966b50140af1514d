"""Redis, PostgreSQL and phisweep servers on loopback, and helpers for their processes."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import psycopg
import pytest

from phi_common.owner_token import ensure_owner_token
from phisweep import Client


def require_executable(name):
    """Return the path of executable `name`. If it is missing, skip the test, or fail it in CI."""
    postgres_executables = Path("/usr/lib/postgresql").glob(f"*/bin/{name}")
    path = shutil.which(name) or max(postgres_executables, default=None)
    if not path:
        message = f"Executable {name!r} is not installed."
        if os.environ.get("CI"):
            pytest.fail(message)
        pytest.skip(message)
    return str(path)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout_seconds=90):
    """Poll `condition()` and return its first truthy value, or fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"The condition timed out after {timeout_seconds} s."
        time.sleep(0.05)
    return value


def is_port_open(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


class Redis:
    """A Redis server without persistence. As a context manager, it starts and stops."""

    def __init__(self):
        self.executable = require_executable("redis-server")
        self.port = find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.process = subprocess.Popen([self.executable, *options], stdout=subprocess.DEVNULL)
        wait_until(lambda: is_port_open(self.port))

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()


class Postgres:
    """A temporary PostgreSQL cluster. As a context manager, it starts and is then deleted."""

    def __init__(self):
        self.pg_ctl = require_executable("pg_ctl")
        self.port = find_free_port()
        self.directory = tempfile.mkdtemp(prefix="phisweep-postgres-")
        self.user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
        if self.user:
            shutil.chown(self.directory, self.user)
        self.url = f"postgresql://phisweep@127.0.0.1:{self.port}"

    def _run_pg_ctl(self, *arguments):
        command = [self.pg_ctl, "-s", "-D", f"{self.directory}/data", *arguments]
        subprocess.run(command, check=True, user=self.user, cwd=self.directory)

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k {self.directory}"
        self._run_pg_ctl("-l", f"{self.directory}/log", "-o", options, "-w", "start")

    def crash(self):
        """Stop without a checkpoint, so that the next start runs crash recovery."""
        self._run_pg_ctl("-m", "immediate", "stop")

    def create_database(self):
        """Create an empty database, and return its URL."""
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(f"{self.url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{self.url}/{name}"

    def __enter__(self):
        self._run_pg_ctl("-o", "-U phisweep -A trust -E UTF8 --no-sync", "initdb")
        self.start()
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self.directory)


def get_process_tree(process):
    """Return `process` followed by its descendants, or an empty list if it has exited."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(process.pid)
        return [root, *root.children(recursive=True)]
    return []


def send_signal(processes, signal_number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


def have_processes_exited(processes):
    def is_running(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    return not any(map(is_running, processes))


class Service:
    """Runs phisweep processes that share the directory `home`, and kills them on context exit.

    Each of `settings` becomes a PHISWEEP_* environment variable.
    """

    def __init__(self, home, **settings):
        self.home = Path(home)
        self.home.mkdir(exist_ok=True)
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log_path = self.home / "test.log"
        self.processes = []
        settings = {"home": home, **settings}
        variables = {f"PHISWEEP_{name.upper()}": str(value) for name, value in settings.items()}
        self.env = os.environ | variables

    def build_command(self, *arguments):
        return [sys.executable, "-m", "phisweep", *map(str, arguments)]

    def run(self, *arguments):
        """Run `phisweep ARGUMENTS` to completion, and capture its output."""
        return subprocess.run(
            self.build_command(*arguments), env=self.env, capture_output=True, text=True
        )

    def start(self, *arguments):
        """Start `phisweep ARGUMENTS` in the background, appending its output to the log file."""
        with self.log_path.open("ab") as log_file:
            process = subprocess.Popen(
                self.build_command(*arguments), env=self.env, stdout=log_file, stderr=log_file
            )
        self.processes.append(process)
        return process

    def serve(self, workers=1, options=()):
        """Start `phisweep serve`, and return its process once the health check passes."""
        process = self.start("serve", "--port", self.port, "--workers", workers, *options)

        def is_healthy():
            assert process.poll() is None, self.log_path.read_text()
            with suppress(httpx.TransportError):
                return httpx.get(f"{self.url}/healthz", trust_env=False).is_success
            return False

        wait_until(is_healthy)
        return process

    @property
    def token(self):
        """The owner's token, which is available before the service starts."""
        return ensure_owner_token(self.home)

    @property
    def sign_in_url(self):
        return f"{self.url}/?token={self.token}"

    def make_client(self, token=None):
        return Client(self.url, token or self.token)

    def make_http_client(self):
        headers = {"Authorization": f"Bearer {self.token}"}
        return httpx.Client(base_url=self.url, headers=headers, trust_env=False, timeout=60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            if process.poll() is None:
                send_signal(get_process_tree(process), signal.SIGKILL)
            process.wait()
