"""Run a task with phi_core. Each kind in `JOB_KINDS` has a module of its name in this package."""

from importlib import import_module
from typing import Any, Protocol, cast

from phi_common.resources import JOB_KINDS
from phi_store.queue.leases import Lease
from phi_worker.messages import TaskResults
from phi_worker.monitors import GroupContext
from phi_worker.runtime import Runtime


class Runner(Protocol):
    """The interface of a job kind's module."""

    def run_task(
        self, runtime: Runtime, lease: Lease, payload: Any, context: GroupContext
    ) -> TaskResults:
        """Run the leased task. `payload` is an instance of the kind's `payload_model`."""


def import_runner(kind_name: str) -> Runner:
    """Import a kind's module on first use: some depend on scikit-learn, which loads slowly."""
    return cast(Runner, import_module(f"{__name__}.{kind_name}"))


def dispatch_task(runtime: Runtime, lease: Lease, context: GroupContext) -> TaskResults:
    """Validate the job's stored payload, and run the task with the runner of its kind."""
    kind = JOB_KINDS[lease.kind]
    payload = kind.payload_model.model_validate(lease.spec)
    return import_runner(kind.name).run_task(runtime, lease, payload, context)
