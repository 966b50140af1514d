"""The `phisweep` command with faults injected into its training processes.

A fault is active while a file of its name exists in `$PHISWEEP_HOME/faults`. Spawned processes
import the main module again, which is how the patches reach them.
"""

import multiprocessing
import os
import sys
import threading
import time
from pathlib import Path

SLOW_COMPUTATION_SECONDS = 5
SLOW_SAVE_SECONDS = 10


def is_active(fault):
    return (Path(os.environ["PHISWEEP_HOME"]) / "faults" / fault).exists()


def is_training_process():
    """Under `serve`, a training process is a grandchild, with a name like SpawnProcess-1:1."""
    return "serve" not in sys.argv or ":" in multiprocessing.current_process().name


def patch_method(owner, name, run_before):
    """Make the method `name` of `owner` first call `run_before` with the same arguments."""
    original = getattr(owner, name)

    def call_with_hook(*arguments, **options):
        run_before(*arguments, **options)
        return original(*arguments, **options)

    setattr(owner, name, call_with_hook)


def install_faults():
    import torch

    from phi_core.errors import InputError
    from phi_core.models.loading import ModelLoader
    from phi_core.sweeps.runner import SweepRunner
    from phi_store.artifacts import ArtifactStore

    def on_loader_init(*_):
        if is_active("device_unavailable"):
            raise InputError("There is no cuda:0: PyTorch sees 0 GPUs.")

    def on_model_load(*_, **__):
        if is_active("device_unavailable"):
            raise RuntimeError("CUDA error: unspecified launch failure")
        if is_active("rate_limit"):
            error = ConnectionError("The Hub limits the request rate.")
            error.retry_after_seconds = 240
            raise error
        if is_active("deadlock"):
            threading.Event().wait()
        deadline = time.monotonic() + SLOW_COMPUTATION_SECONDS
        while is_active("slow_computation") and time.monotonic() < deadline:
            pass

    def on_prepare(_sweep_runner, monitor=None):
        while monitor and is_active("endless_preparation"):
            monitor.report_progress(0.5)
            time.sleep(0.05)

    def on_progress(_fraction):
        if is_active("slow_steps"):
            time.sleep(0.1)

    def on_train_group(_sweep_runner, monitors):
        if is_active("out_of_memory") and len(monitors) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        for monitor in monitors.values():
            patch_method(monitor, "report_progress", on_progress)

    def on_artifact_create(_artifacts, name):
        if is_active("slow_save") and "/checkpoints/" in name:
            deadline = time.monotonic() + SLOW_SAVE_SECONDS
            with open(os.devnull, "wb") as sink:
                while time.monotonic() < deadline:
                    sink.write(bytes(2**20))
                    time.sleep(0.1)

    patch_method(ModelLoader, "__init__", on_loader_init)
    patch_method(ModelLoader, "load", on_model_load)
    patch_method(SweepRunner, "prepare", on_prepare)
    patch_method(SweepRunner, "train_group", on_train_group)
    patch_method(ArtifactStore, "create", on_artifact_create)


if __name__ == "__main__":
    from phisweep.main import main

    main()
elif __name__ == "__mp_main__" and is_training_process():
    install_faults()
