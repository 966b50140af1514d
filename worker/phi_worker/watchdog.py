"""Distinguish a hung child process from a slow one by its CPU time and I/O counters."""

import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from huggingface_hub import constants

from phi_common.settings import Settings

SAMPLE_INTERVAL_SECONDS = 0.5
MIN_CPU_FRACTION = 0.05
"""The fraction of one core above which a process is busy. Background threads use less."""
MIN_IO_BYTES = 2**18
"""The I/O volume that counts as progress. A blocked process logs less than this."""


class _Usage(NamedTuple):
    cpu_seconds: float
    io_bytes: int


def _measure_usage(pid: int) -> _Usage:
    """Return the CPU seconds and I/O bytes of a process and its descendants, such as compilers."""
    cpu_seconds, io_bytes = 0.0, 0
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                times = process.cpu_times()
                cpu_seconds += sum(times[:4])  # User and system time, with exited children's.
                if psutil.LINUX:
                    counters = process.io_counters()
                    io_bytes += counters.read_bytes + counters.write_chars
    return _Usage(cpu_seconds, io_bytes)


def _measure_download_bytes() -> int:
    """Return the size of unfinished Hub downloads: the child may be waiting for another's lock."""
    byte_count = 0
    for path in Path(constants.HF_HUB_CACHE).glob("*/blobs/*.incomplete"):
        with suppress(OSError):
            byte_count += path.stat().st_size
    return byte_count


class Watchdog:
    """Applies `idle_timeout_seconds` and `progress_timeout_seconds` to the process `pid`.

    A deadlock or a blocked read uses no CPU, and reaches the idle timeout. A busy wait on a hung
    GPU looks like a compilation or a slow step, so only the progress timeout ends it. I/O resets
    both timeouts.
    """

    def __init__(self, pid: int, settings: Settings) -> None:
        self.pid, self.settings = pid, settings
        self._cpu_seconds, self._io_bytes = 0.0, 0
        self.reset()

    def reset(self) -> None:
        """Restart both timeouts, because the process has made progress."""
        self._last_sample_time = time.monotonic()
        self._idle_seconds = self._seconds_without_progress = 0.0

    def _sample_usage(self) -> None:
        # The cap excludes time during which both this process and the child were suspended.
        elapsed_seconds = min(
            time.monotonic() - self._last_sample_time, 4 * SAMPLE_INTERVAL_SECONDS
        )
        self._last_sample_time = time.monotonic()
        cpu_seconds, io_bytes = _measure_usage(self.pid)
        io_bytes += _measure_download_bytes()
        is_busy = cpu_seconds - self._cpu_seconds >= MIN_CPU_FRACTION * elapsed_seconds
        self._cpu_seconds = cpu_seconds
        self._idle_seconds = 0.0 if is_busy else self._idle_seconds + elapsed_seconds
        self._seconds_without_progress += elapsed_seconds
        if abs(io_bytes - self._io_bytes) >= MIN_IO_BYTES:
            self._io_bytes = io_bytes
            self.reset()

    def detect_hang(self) -> str | None:
        """Return an error message if the process has hung. Call this several times a second."""
        if time.monotonic() - self._last_sample_time >= SAMPLE_INTERVAL_SECONDS:
            self._sample_usage()
        if self._idle_seconds >= (timeout := self.settings.idle_timeout_seconds):
            return (
                f"The training process hung: it was idle for {timeout:g} s "
                "(PHISWEEP_IDLE_TIMEOUT_SECONDS)."
            )
        if self._seconds_without_progress >= (timeout := self.settings.progress_timeout_seconds):
            return (
                f"The training process hung: it made no progress for {timeout:g} s "
                "(PHISWEEP_PROGRESS_TIMEOUT_SECONDS)."
            )
        return None
