"""Selection of the trained layers of a sweep, for a scoring, a study or a download."""

from collections.abc import Sequence

from phi_core.evaluation.verdict import check_layer_is_usable
from phi_store.db.json_columns import get_layer_result, get_sweep_summary
from phi_store.db.tables import Job, Task
from phi_store.errors import ConflictError, NotFoundError


def get_trained_layer(sweep: Job, layer: int) -> Task:
    """Return the task that trained `layer`.

    Raises `NotFoundError` if the sweep has no such task, and `ConflictError` unless it succeeded.
    """
    task = next((task for task in sweep.tasks if task.layer == layer), None)
    if task is None:
        raise NotFoundError(f"Sweep {sweep.id} has no layer {layer}.")
    if task.status != "succeeded":
        raise ConflictError(
            f"Layer {layer} of sweep {sweep.id} is not trained: its status is {task.status}."
        )
    return task


def list_usable_layers(sweep: Job) -> list[int]:
    layer_summaries = get_sweep_summary(sweep).layers
    return [summary.layer for summary in layer_summaries if summary.verdict == "usable"]


def resolve_layers(sweep: Job, layer: int | None) -> list[int]:
    """Return `[layer]`. If it is None, return the recommended layer, or [] if there is none."""
    if layer is None:
        layer = get_sweep_summary(sweep).recommended_layer
    return [] if layer is None else [layer]


def select_layer_tasks(sweep: Job, layers: Sequence[int], *, allow_flagged: bool) -> list[Task]:
    """Return the task that trained each of `layers`.

    Raises the errors of `get_trained_layer`, and `ConflictError` if `layers` is empty, or if a
    verdict is not `usable` and `allow_flagged` is false.
    """
    if not layers:
        explanation = sweep.error or "To score with a flagged one, set `layer` and `allow_flagged`."
        raise ConflictError(f"Sweep {sweep.id} has no usable layer. {explanation}")
    tasks = [get_trained_layer(sweep, layer) for layer in layers]
    for result in map(get_layer_result, tasks):
        check_layer_is_usable(result, allow_flagged=allow_flagged, error_class=ConflictError)
    return tasks
