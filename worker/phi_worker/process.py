"""Start, monitor and kill the child process. This module must not import torch."""

import gc
import multiprocessing
import os
import signal
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from phi_common.logs import configure_logging
from phi_common.settings import Settings
from phi_core.errors import InputError
from phi_worker.messages import Cause, ChildMessage, Failed, ParentMessage, Ready
from phi_worker.watchdog import Watchdog

# CUDA fails in a forked child.
SPAWN_CONTEXT = multiprocessing.get_context("spawn")
POLL_INTERVAL_SECONDS = 0.1
KILL_TIMEOUT_SECONDS = 5
"""A process that is blocked in a device driver or on a network mount can outlive SIGKILL."""


def signal_on_parent_exit(signal_number: signal.Signals) -> None:
    """Send `signal_number` to this process when its parent exits, even by SIGKILL."""

    def wait_for_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), signal_number)

    threading.Thread(target=wait_for_parent, name="parent watch", daemon=True).start()


def _run_child(pipe: Connection, settings: Settings, device: str | None) -> None:
    signal_on_parent_exit(signal.SIGKILL)
    # These reach the whole process group, and the parent coordinates the shutdown.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    # OpenMP's long default spin makes two jobs on the same cores tens of times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    configure_logging()
    gc.disable()  # During imports, collections rescan the libraries' objects and free nothing.
    from phi_worker.child import serve_tasks

    gc.freeze()
    gc.enable()
    with suppress(EOFError, BrokenPipeError, ConnectionResetError):
        serve_tasks(pipe, settings, device)


class ChildProcess:
    """The parent's handle on the process that runs tasks. Creating it starts the process."""

    def __init__(self, settings: Settings, device: str | None) -> None:
        self.pipe, child_pipe = SPAWN_CONTEXT.Pipe()
        self.process = SPAWN_CONTEXT.Process(target=_run_child, args=(child_pipe, settings, device))
        self.process.start()
        child_pipe.close()
        assert self.process.pid is not None
        self.watchdog = Watchdog(self.process.pid, settings)
        self._is_killed = False

    def wait_until_ready(self) -> Ready:
        """Return the child's device. Raises `InputError` if the child fails to start."""
        while (message := self.receive(POLL_INTERVAL_SECONDS)) is None:
            pass
        if isinstance(message, Failed):
            raise InputError(message.error)
        assert isinstance(message, Ready)
        return message

    def send(self, message: ParentMessage) -> None:
        self.watchdog.reset()
        with suppress(OSError):  # The next `receive` reports that the child has exited.
            self.pipe.send(message)

    def receive(self, timeout_seconds: float) -> ChildMessage | None:
        """Return the next message, or None after `timeout_seconds`.

        Returns `Failed` if the child has exited, or has hung and is now killed.
        """
        try:
            if self.pipe.poll(timeout_seconds):
                self.watchdog.reset()
                message: ChildMessage = self.pipe.recv()
                return message
        except (EOFError, OSError):
            self.kill()
            return Failed(self._describe_exit(), Cause.CRASH)
        if error := self.watchdog.detect_hang():
            self.kill()
            return Failed(error, Cause.CRASH)
        return None

    def _describe_exit(self) -> str:
        exit_code = self.process.exitcode or 0
        if exit_code == -signal.SIGKILL:
            return "The training process was killed (SIGKILL), possibly because memory ran out."
        cause = signal.Signals(-exit_code).name if exit_code < 0 else f"exit code {exit_code}"
        return f"The training process crashed ({cause})."

    def is_running(self) -> bool:
        return not self._is_killed and self.process.is_alive()

    def kill(self) -> None:
        self._is_killed = True
        self.process.kill()
        self.process.join(KILL_TIMEOUT_SECONDS)
