"""Find the service on the home directory, or start one that runs while it has clients.

Each client of an on-demand service locks its own file in `clients/`. A client reads the address
and creates that file under the start lock. The service finds `clients/` empty and removes its
address under the same lock. So no client attaches to a service that is stopping.

Every lock is an exclusive `FileLock`, which works on NFS and is released when its process dies.
filelock's shared locks do not fit: `ReadWriteLock` must be released by the thread that acquired
it, and `SoftReadWriteLock` evicts a suspended client.
"""

import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from phi_core.errors import InputError
from phisweep.address import ServiceAddress, read_address, remove_address

SERVICE_LOCK, START_LOCK, CLIENTS_DIRECTORY = "service.lock", "start.lock", "clients"
LOG_FILE = "service.log"
START_TIMEOUT_SECONDS = 120
_POLL_INTERVAL_SECONDS = 0.02


def create_lock(path: Path, timeout_seconds: float = -1) -> BaseFileLock:
    """Return an unacquired lock on `path` that any thread may release.

    Acquiring it raises `filelock.Timeout` after `timeout_seconds`, or never if that is negative.
    """
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    return FileLock(path, timeout=timeout_seconds, thread_local=False)


def _is_service_running(home: Path) -> bool:
    try:
        with create_lock(home / SERVICE_LOCK, timeout_seconds=0):
            return False
    except Timeout:
        return True


def _start_service(home: Path) -> subprocess.Popen[bytes]:
    remove_address(home)
    with (home / LOG_FILE).open("wb") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "phisweep", "serve", "--port", "0", "--on-demand"],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def _find_or_start_service(home: Path) -> tuple[ServiceAddress, subprocess.Popen[bytes] | None]:
    """Return the service's address, and its process if this call started it."""
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    process = None
    while time.monotonic() < deadline:
        address = read_address(home)
        if address and address.is_listening():
            return address, process
        if process:
            if process.poll() is not None:
                break
        elif not _is_service_running(home):
            process = _start_service(home)
        elif address and address.hostname != socket.gethostname():
            raise InputError(
                f"The service on {home} runs on the host {address.hostname}. Set PHISWEEP_URL and "
                "PHISWEEP_TOKEN to use it from here, or set another PHISWEEP_HOME."
            )
        time.sleep(_POLL_INTERVAL_SECONDS)
    if process is None:
        raise InputError(
            f"A process holds {home / SERVICE_LOCK}, but no service of this account listened "
            f"within {START_TIMEOUT_SECONDS} s. Restart it, or set PHISWEEP_URL and PHISWEEP_TOKEN."
        )
    log_tail = (home / LOG_FILE).read_text(errors="replace").strip()[-600:]
    raise InputError(f"The service on {home} did not start. {log_tail}")


def _list_client_locks(home: Path) -> list[Path]:
    return list((home / CLIENTS_DIRECTORY).glob("*.lock"))


def _wait_for_exit_if_unused(home: Path, process: subprocess.Popen[bytes]) -> None:
    """Wait for the on-demand service `process` to exit, unless another client still uses it."""
    while process.poll() is None:
        address = read_address(home)
        if address and address.pid == process.pid and _list_client_locks(home):
            return
        time.sleep(_POLL_INTERVAL_SECONDS)


@contextmanager
def connect_to_home_service(home: Path) -> Iterator[ServiceAddress]:
    """Yield the address of the service on `home`. An on-demand one runs until the block ends.

    Raises `InputError` if the service does not start, or runs on another host.
    """
    with ExitStack() as stack:
        with create_lock(home / START_LOCK):
            address, process = _find_or_start_service(home)
            if process:
                stack.callback(_wait_for_exit_if_unused, home, process)
            if address.on_demand:
                lock_path = home / CLIENTS_DIRECTORY / f"{uuid.uuid4().hex}.lock"
                stack.enter_context(create_lock(lock_path))
                stack.callback(lock_path.unlink, missing_ok=True)
        yield address


def remove_address_after_last_client(home: Path) -> None:
    """Block until the service on `home` has no client, then remove its address."""
    while True:
        with create_lock(home / START_LOCK):
            lock_paths = _list_client_locks(home)
            if not lock_paths:
                remove_address(home)
                return
        for lock_path in lock_paths:
            with create_lock(lock_path):  # Acquired when that client closes or dies.
                lock_path.unlink(missing_ok=True)
