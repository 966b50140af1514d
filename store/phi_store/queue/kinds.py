"""Task planners: which tasks follow a job's first task, and how their results are aggregated.

Kinds of job are registered in `phi_common.resources.JOB_KINDS`. A kind with one task needs no code
here.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from sqlalchemy.orm import Session

from phi_common.resources import LayerSummary
from phi_core.sweeps.bands import (
    estimate_remaining_depth_count,
    select_next_layers,
    summarize_layers,
)
from phi_core.sweeps.budgets import estimate_layer_cost
from phi_store.db.json_columns import (
    StoredSweepSummary,
    get_layer_results,
    get_preparation,
    get_sweep_spec,
)
from phi_store.db.tables import Job, Task
from phi_store.repositories import bands

PREPARATION_WEIGHT = 0.05
"""The fraction of a sweep's progress that its preparation accounts for."""


class TaskPlanner(Protocol):
    """The operations on one job that depend on the structure of its tasks."""

    def advance_job(self, session: Session) -> None:
        """Add the tasks that are now due, and update `job.summary`."""

    def get_main_tasks(self) -> list[Task]:
        """Return the job's tasks, except for a preparation."""

    def estimate_costs(self, tasks: Sequence[Task]) -> list[int]:
        """Return the relative duration of each of `tasks`, which are main tasks."""

    def estimate_progress(self) -> float:
        """Return the completed fraction of the job, counting tasks that it has yet to add."""

    def get_result_fields(self) -> dict[str, Any]:
        """Return the fields of the job's REST resource that come from its tasks' results."""


@dataclass(frozen=True)
class SingleTaskPlanner(TaskPlanner):
    """A job whose first task is its only task."""

    job: Job

    def advance_job(self, session: Session) -> None:
        if result := self.job.tasks[0].result:
            self.job.summary = self.job.summary | {"finding": result["finding"]}

    def get_main_tasks(self) -> list[Task]:
        return self.job.tasks

    def estimate_costs(self, tasks: Sequence[Task]) -> list[int]:
        return [1] * len(tasks)

    def estimate_progress(self) -> float:
        return self.job.tasks[0].progress

    def get_result_fields(self) -> dict[str, Any]:
        return {"result": self.job.tasks[0].result}


@dataclass(frozen=True)
class SweepPlanner(TaskPlanner):
    """A preparation, followed by one task for each layer. A band search adds them in rounds."""

    job: Job

    def advance_job(self, session: Session) -> None:
        job, preparation = self.job, get_preparation(self.job)
        if preparation is None:
            return
        spec, provenance = get_sweep_spec(job), preparation.provenance
        layer_results = get_layer_results(job)
        if next_layers := select_next_layers(spec, provenance.model.blocks, layer_results):
            job.tasks += [Task(name=f"layer-{layer}", layer=layer) for layer in next_layers]
            session.flush()  # This sets the column defaults of the new tasks.
            layer_results = get_layer_results(job)
        summary = StoredSweepSummary(
            **summarize_layers(layer_results).model_dump(),
            baseline_loss=preparation.baseline_loss,
            layers=[
                LayerSummary.model_validate(result, from_attributes=True)
                for result in layer_results
            ],
        )
        job.spec = provenance.resolve_spec(spec).model_dump(mode="json")
        job.summary = summary.model_dump(mode="json")
        job.prepared_key = preparation.key
        job.band_key = bands.compute_band_key(spec, provenance)
        bands.refresh_band(session, job.band_key)

    def get_main_tasks(self) -> list[Task]:
        return self.job.tasks[1:]

    def estimate_costs(self, tasks: Sequence[Task]) -> list[int]:
        preparation = get_preparation(self.job)
        assert preparation is not None
        block_count = preparation.provenance.model.blocks
        return [estimate_layer_cost(task.layer or 0, block_count) for task in tasks]

    def estimate_progress(self) -> float:
        preparation_task, *layer_tasks = self.job.tasks
        layer_count = len(layer_tasks) + self._estimate_unplanned_layer_count()
        training_progress = sum(task.progress for task in layer_tasks) / max(1, layer_count)
        return (
            PREPARATION_WEIGHT * preparation_task.progress
            + (1 - PREPARATION_WEIGHT) * training_progress
        )

    def _estimate_unplanned_layer_count(self) -> int:
        """Estimate how many layers the later rounds of a band search will add."""
        preparation = get_preparation(self.job)
        if preparation is None or get_sweep_spec(self.job).layers != "auto":
            return 0
        verdicts = {result.layer: result.verdict for result in get_layer_results(self.job)}
        return estimate_remaining_depth_count(preparation.provenance.model.blocks, verdicts)

    def get_result_fields(self) -> dict[str, Any]:
        preparation = get_preparation(self.job)
        return {
            "layers": get_layer_results(self.job),
            "provenance": preparation.provenance if preparation else None,
        }


def get_planner(job: Job) -> TaskPlanner:
    return SweepPlanner(job) if job.kind == "sweep" else SingleTaskPlanner(job)
