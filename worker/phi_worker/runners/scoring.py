"""Run a scoring job."""

from phi_common.payloads import ScoringPayload
from phi_store.queue.leases import Lease
from phi_worker.messages import TaskResults
from phi_worker.monitors import GroupContext
from phi_worker.runtime import Runtime
from phi_worker.task_files import read_input_texts, write_result_rows


def run_task(
    runtime: Runtime, lease: Lease, payload: ScoringPayload, context: GroupContext
) -> TaskResults:
    """Stream the scores to the results file. The result stored in the database is empty."""
    monitor = context.create_monitor(lease)
    scores = runtime.load_instrument(payload.instrument).stream(
        read_input_texts(runtime.artifacts, lease),
        allow_flagged=payload.options.allow_flagged,
        tokens=payload.options.tokens,
        report=lambda scored_count: monitor.report_progress(scored_count / payload.texts),
    )
    write_result_rows(runtime.artifacts, lease, scores)
    return {lease.task_id: {}}
