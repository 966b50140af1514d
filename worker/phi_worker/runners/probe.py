"""Run a probe sweep."""

from phi_common.payloads import ProbePayload
from phi_core.probes.runner import run_probe
from phi_store.queue.leases import Lease
from phi_worker.messages import TaskResults
from phi_worker.monitors import GroupContext
from phi_worker.runtime import Runtime
from phi_worker.task_files import read_input_texts, write_result_rows


def run_task(
    runtime: Runtime, lease: Lease, payload: ProbePayload, context: GroupContext
) -> TaskResults:
    """Fit the probes, and write the answers or per-text rows to the results file."""
    runtime.release_sweep_runner()  # The probe needs the memory of its activation cache.
    options = payload.options
    model = runtime.model_loader.load(options.model, options.revision, options.precision)
    texts = list(read_input_texts(runtime.artifacts, lease)) if payload.texts else []
    result = run_probe(model, options, texts, context.create_monitor(lease))
    write_result_rows(runtime.artifacts, lease, result.rows)
    return {lease.task_id: result.model_dump(mode="json")}
