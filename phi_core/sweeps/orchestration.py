"""Train the layers of a sweep in this process, group by group."""

import logging
from collections.abc import Iterator, Sequence

from phi_core.instruments.instrument import Instrument
from phi_core.progress import Monitor
from phi_core.schemas.sweep_results import LayerResult
from phi_core.sweeps.runner import SweepRunner

log = logging.getLogger(__name__)


def train_layers(
    runner: SweepRunner, layer_indices: Sequence[int]
) -> Iterator[tuple[LayerResult, Instrument | None]]:
    """Train the ascending `layer_indices` in groups, and yield each layer's result.

    A group that fails is halved, so that only a layer that fails alone is reported as failed.
    """
    remaining, max_size = list(layer_indices), len(layer_indices)
    while remaining:
        group = runner.select_group(remaining[:max_size])
        try:
            yield from runner.train_group({index: Monitor() for index in group}).values()
        except (RuntimeError, MemoryError) as error:
            if len(group) > 1:
                log.warning("Layers %s failed as a group, which is now halved: %r", group, error)
                max_size = len(group) // 2
                continue
            message = " ".join(getattr(error, "__notes__", [])) or repr(error)
            yield LayerResult(layer=group[0], status="failed", error=message), None
        remaining = remaining[len(group) :]
