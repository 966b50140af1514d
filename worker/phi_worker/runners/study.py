"""Run a study."""

from phi_common.payloads import StudyPayload
from phi_core.progress import Monitor
from phi_core.schemas.records import AnalysisResult
from phi_core.schemas.study_specs import AutomataSpec, ComplexitySpec, DifficultyOptions
from phi_core.studies.automata import run_automata
from phi_core.studies.selection import selection_study
from phi_core.studies.text_studies import complexity_study, difficulty_study
from phi_store.queue.leases import Lease
from phi_worker.messages import TaskResults
from phi_worker.monitors import GroupContext
from phi_worker.runtime import Runtime
from phi_worker.task_files import read_input_texts, write_result_rows


def _run_study(
    runtime: Runtime, lease: Lease, payload: StudyPayload, monitor: Monitor
) -> AnalysisResult:
    options = payload.options
    if isinstance(options, AutomataSpec):
        runtime.model_loader.release()  # This study trains models from scratch.
        return run_automata(options, runtime.model_loader.device, monitor)
    instruments = [runtime.load_instrument(directory) for directory in payload.instruments]
    if isinstance(options, ComplexitySpec):
        return complexity_study(
            instruments,
            automata=options.automata,
            seed=options.seed,
            allow_flagged=options.allow_flagged,
            report=monitor.report_progress,
        )
    texts = read_input_texts(runtime.artifacts, lease)
    if isinstance(options, DifficultyOptions):
        return difficulty_study(
            instruments,
            texts,
            label=options.label,
            allow_flagged=options.allow_flagged,
            report=monitor.report_progress,
        )
    return selection_study(
        instruments[0],
        texts,
        samples=options.samples,
        max_tokens=options.max_tokens,
        seed=options.seed,
        allow_flagged=options.allow_flagged,
        report=monitor.report_progress,
    )


def run_task(
    runtime: Runtime, lease: Lease, payload: StudyPayload, context: GroupContext
) -> TaskResults:
    """Run the study, and write its per-text rows to the results file."""
    runtime.release_sweep_runner()  # The study needs the memory of its activation cache.
    result = _run_study(runtime, lease, payload, context.create_monitor(lease))
    write_result_rows(runtime.artifacts, lease, result.rows)
    return {lease.task_id: result.model_dump(mode="json")}
