"""The child process, which runs tasks and keeps its model loaded between them."""

import logging
from multiprocessing.connection import Connection

import huggingface_hub.utils
import psutil
import torch
import transformers

from phi_common.settings import Settings
from phi_core.errors import InputError
from phi_core.models.devices import describe_device
from phi_store.queue.leases import Lease
from phi_worker.failures import classify_error
from phi_worker.messages import Cause, Done, Failed, Outcome, PreparedDataUsed, Ready, Stopped
from phi_worker.monitors import GroupContext, StopRequestedError
from phi_worker.runners import dispatch_task
from phi_worker.runtime import Runtime

log = logging.getLogger(__name__)


def _check_device(device: torch.device) -> Ready:
    """Describe `device` after running a kernel on it: a driver can still list a failed GPU."""
    torch.ones(1, device=device).sum().item()
    memory_bytes = psutil.virtual_memory().total
    if device.type == "cuda":
        memory_bytes = torch.cuda.get_device_properties(device).total_memory
    return Ready(describe_device(device), round(memory_bytes / 2**30, 1))


def _run_task(runtime: Runtime, lease: Lease, context: GroupContext) -> Outcome:
    try:
        return Done(dispatch_task(runtime, lease, context))
    except StopRequestedError:
        return Stopped()
    except Exception as error:
        if not isinstance(error, InputError):
            log.exception("Task failed", extra={"fields": {"job": lease.job_id}})
        return classify_error(error)


def serve_tasks(pipe: Connection, settings: Settings, device: str | None) -> None:
    """Send `Ready` or `Failed` on `pipe`, then reply to each `Lease` with its `Outcome`."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    huggingface_hub.utils.disable_progress_bars()  # type: ignore[attr-defined]
    try:
        runtime = Runtime(settings, device, lambda key: pipe.send(PreparedDataUsed(key)))
        ready = _check_device(runtime.model_loader.device)
    except Exception as error:
        pipe.send(classify_error(error))
        return
    pipe.send(ready)
    while True:
        lease = pipe.recv()
        if not isinstance(lease, Lease):  # A late message for the previous task.
            continue
        context = GroupContext(pipe, runtime.artifacts, settings.checkpoint_seconds)
        outcome = _run_task(runtime, lease, context)
        if isinstance(outcome, Failed) and outcome.cause is Cause.MEMORY:
            runtime.free_memory()
        pipe.send(outcome)
