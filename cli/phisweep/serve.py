"""Run the API server and its worker pool."""

import gc
import logging
import re
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType

import uvicorn
from filelock import Timeout

from phi_api.app import create_app
from phi_common.owner_token import TOKEN_FILE, read_owner_token
from phi_common.settings import Settings
from phi_core.errors import InputError
from phi_store.db import migration
from phi_store.db.engine import Database
from phi_worker.pool import WorkerPool
from phisweep.address import format_sign_in_url, format_url, remove_address, write_address
from phisweep.discovery import SERVICE_LOCK, create_lock, remove_address_after_last_client

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    """Removes the address file of `home` when shutdown begins, so that no client attaches."""

    def __init__(self, config: uvicorn.Config, home: Path) -> None:
        super().__init__(config)
        self._home = home

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The signal handler while uvicorn runs."""
        remove_address(self._home)
        super().handle_exit(sig, frame)

    def request_exit(self, *_signal: object) -> None:
        """The signal handler before and after uvicorn runs."""
        remove_address(self._home)
        self.should_exit = True

    def exit_after_last_client(self) -> None:
        remove_address_after_last_client(self._home)
        self.should_exit = True


@contextmanager
def _lock_home(home: Path) -> Iterator[None]:
    """Hold the service lock of `home`, with no address file left before or after."""
    # A client that checks for a service holds this lock briefly.
    lock = create_lock(home / SERVICE_LOCK, timeout_seconds=0.5)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"A service is already running on {home}.") from None
    with ExitStack() as stack:
        stack.callback(lock.release)
        stack.callback(remove_address, home)
        remove_address(home)
        yield


def _open_listener(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _normalize_root_path(root_path: str) -> str:
    normalized = root_path.rstrip("/")
    if not re.fullmatch(r"(/[\w.~@-]+)*", normalized, re.ASCII):
        raise InputError(
            f"--root-path is {root_path!r}; expected a URL path such as /phisweep, "
            "of letters, digits and ._~@-"
        )
    return normalized


def run_service(
    settings: Settings,
    host: str,
    port: int,
    worker_count: int,
    device: str | None,
    *,
    on_demand: bool,
    root_path: str = "",
    print_token: bool = False,
) -> None:
    """Serve on `host` and `port`, with `worker_count` workers on `device`, until a signal arrives.

    With `on_demand`, the service stops after its last client and never migrates an existing
    schema, since a read-only command may have started it. `root_path` is the path prefix that a
    reverse proxy strips. `print_token` prints the owner's sign-in URL on standard output.
    Raises `InputError` if the service or its workers cannot start.
    """
    home, root_path = settings.home, _normalize_root_path(root_path)
    with _lock_home(home):
        if on_demand:
            migration.create_if_empty(Database(settings))
        else:
            migration.upgrade_schema(Database(settings))
        config = uvicorn.Config(
            create_app(settings),
            root_path=root_path,
            log_config=None,
            access_log=False,  # The sign-in URL holds a token.
            timeout_graceful_shutdown=3,
        )
        server = _Server(config, home)
        # uvicorn raises the signal again once it has stopped, and the workers must stop too.
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(signal_number, server.request_exit)
        with _open_listener(host, port) as listener:
            url = format_url(*listener.getsockname()[:2])
            write_address(home, url, on_demand=on_demand)
            pool = WorkerPool(settings, worker_count, device, lazy=on_demand)
            pool.start()
            if on_demand:
                threading.Thread(target=server.exit_after_last_client, daemon=True).start()
            log.info("The dashboard is at %s. The owner's token is in %s.", url, home / TOKEN_FILE)
            if print_token:
                print(f"Sign in at {format_sign_in_url(url, read_owner_token(home))}", flush=True)
            # Otherwise each full collection scans all imports, and stalls every request.
            gc.freeze()
            try:
                server.run([listener])
            finally:
                pool.stop_workers()
    if pool.is_misconfigured:
        raise InputError("The service stopped because its worker cannot start, as logged above.")
