"""Typed access to the JSON columns `jobs.spec`, `jobs.summary` and `tasks.result`."""

from phi_common.payloads import JobPayload
from phi_common.resources import JOB_KINDS, LayerSummary
from phi_core.schemas.provenance import Preparation
from phi_core.schemas.records import FiniteFloatOrNone
from phi_core.schemas.sweep_results import Findings, LayerResult
from phi_core.schemas.sweep_specs import SweepSpec
from phi_store.db.tables import Job, Task


class StoredSweepSummary(Findings):
    """The `jobs.summary` of a sweep. The defaults apply until the sweep is prepared."""

    baseline_loss: FiniteFloatOrNone = None
    layers: list[LayerSummary] = []


def get_payload(job: Job) -> JobPayload:
    """Return `job.spec` as the payload model that is registered for the job's kind."""
    return JOB_KINDS[job.kind].payload_model.model_validate(job.spec)


def get_sweep_spec(sweep: Job) -> SweepSpec:
    payload = get_payload(sweep)
    assert isinstance(payload, SweepSpec)
    return payload


def get_sweep_summary(sweep: Job) -> StoredSweepSummary:
    return StoredSweepSummary.model_validate(sweep.summary)


def get_preparation(sweep: Job) -> Preparation | None:
    """Return the result of the sweep's first task, or None until that task has succeeded."""
    result = sweep.tasks[0].result
    return Preparation.model_validate(result) if result else None


def get_layer_result(task: Task) -> LayerResult:
    """Return the result of a layer's task. Until it succeeds, that has only the task's state."""
    if task.result:
        return LayerResult.model_validate(task.result)
    assert task.layer is not None
    return LayerResult(
        layer=task.layer, status=task.status, progress=task.progress, error=task.error
    )


def get_layer_results(sweep: Job) -> list[LayerResult]:
    """Return a result for each layer that has a task, by layer index."""
    results = [get_layer_result(task) for task in sweep.tasks if task.layer is not None]
    return sorted(results, key=lambda result: result.layer)
