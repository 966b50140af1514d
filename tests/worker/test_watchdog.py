"""Hang detection, on real processes."""

import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
from huggingface_hub import constants

from phi_common.settings import Settings
from phi_worker.watchdog import Watchdog
from tests.support.servers import wait_until

SLOW_WRITE_SCRIPT = """
import sys, time
with open(sys.argv[1], "wb") as file:
    while file.write(bytes(2**17)):
        time.sleep(0.05)
"""
SLEEP_SCRIPT = "import time; time.sleep(600)"


@contextmanager
def start_python(script, *arguments):
    with subprocess.Popen([sys.executable, "-c", script, *arguments]) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    return Settings(home=tmp_path, idle_timeout_seconds=1.5, progress_timeout_seconds=2.5)


def assert_no_hang(watchdog, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert watchdog.detect_hang() is None
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("script", "expected_message"),
    [(SLEEP_SCRIPT, "idle for 1.5 s"), ("while True: pass", "no progress for 2.5 s")],
)
def test_a_blocked_or_spinning_process_is_detected(settings, script, expected_message):
    with start_python(script) as process:
        assert expected_message in wait_until(Watchdog(process.pid, settings).detect_hang)


def test_io_resets_both_timeouts(settings, tmp_path):
    with start_python(SLOW_WRITE_SCRIPT, tmp_path / "file") as process:
        assert_no_hang(Watchdog(process.pid, settings), seconds=3.5)


def test_a_download_by_another_process_resets_both_timeouts(settings, tmp_path):
    blobs = tmp_path / "models--name" / "blobs"
    blobs.mkdir(parents=True)
    with (
        start_python(SLEEP_SCRIPT) as waiting_process,
        start_python(SLOW_WRITE_SCRIPT, blobs / "a.incomplete"),
    ):
        assert_no_hang(Watchdog(waiting_process.pid, settings), seconds=3.5)
