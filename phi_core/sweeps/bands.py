"""Summarise the verdicts of layers as bands, and choose the next layers of a band search."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise
from typing import Protocol

from phi_core.schemas.records import Status, Verdict
from phi_core.schemas.sweep_results import Findings
from phi_core.schemas.sweep_specs import SweepSpec

GRIDS = (3, 9)
"""The sizes of a band search's evenly spaced grids. The finer grid contains the coarser."""

_ADVICE: dict[Verdict, str] = {
    "diverged": "set `precision` to fp32",
    "collapsed": "lower `kl_weight`",
    "degraded": "raise the budget, lower `kl_weight`, or try other depths",
    "bypassed": "cut where no state or token reaches the upper blocks by another route",
    "uninformative": "raise the budget, try deeper layers, or use a corpus of longer natural text",
}


class HasVerdict(Protocol):
    @property
    def layer(self) -> int: ...
    @property
    def status(self) -> Status: ...
    @property
    def verdict(self) -> Verdict | None: ...
    @property
    def separation(self) -> float | None: ...


def summarize_layers(layers: Sequence[HasVerdict]) -> Findings:
    """The bands among the layers that have a verdict. A layer that failed to train ends a band."""
    tested = [result for result in layers if result.verdict or result.status == "failed"]
    tested.sort(key=lambda result: result.layer)
    runs = groupby(tested, key=lambda result: result.verdict == "usable")
    usable_runs = [list(run) for is_usable, run in runs if is_usable]
    separations = {result.layer: result.separation or 0 for run in usable_runs for result in run}
    bands = [(run[0].layer, run[-1].layer) for run in usable_runs]
    return Findings(
        bands=bands,
        untested_in_bands=[
            index
            for first, last in bands
            for index in range(first, last)
            if index not in separations
        ],
        recommended_layer=max(separations, key=separations.__getitem__, default=None),
        advice=None if bands else _format_advice(tested),
    )


def _format_advice(layers: Sequence[HasVerdict]) -> str | None:
    counts = Counter(result.verdict for result in layers if result.verdict).most_common()
    sentences = [f"{count} {verdict}: {_ADVICE[verdict]}." for verdict, count in counts]
    return " ".join(["No layer is usable.", *sentences]) if sentences else None


def _get_grid(block_count: int, count: int) -> set[int]:
    return {int((step + 0.5) * block_count / count) for step in range(count)}


def _find_band_edges(
    block_count: int, verdicts: Mapping[int, Verdict | None]
) -> list[tuple[int, int]]:
    """Return the pairs of adjacent tested depths, or model ends, of which just one is usable."""
    return [
        (low, high)
        for low, high in pairwise([-1, *sorted(verdicts), block_count])
        if (verdicts.get(low) == "usable") != (verdicts.get(high) == "usable")
    ]


def _count_bisections(distance: float) -> int:
    """Return how often `distance`, in layers, is halved until at most one layer lies within it."""
    return max(0, math.ceil(math.log2(distance / 2)))


def _select_search_round(block_count: int, verdicts: Mapping[int, Verdict | None]) -> list[int]:
    """The next round of a band search; empty when it is over.

    Coarse depths come first, and a second grid if none is usable. Then each gap between a usable
    layer and a flagged one, or an end of the model, is halved until at most one layer is left.
    """
    if "usable" not in verdicts.values():
        for count in GRIDS:
            if untested := sorted(_get_grid(block_count, count) - set(verdicts)):
                return untested
        return []
    edges = _find_band_edges(block_count, verdicts)
    return [(low + high) // 2 for low, high in edges if _count_bisections(high - low)]


def estimate_remaining_depth_count(block_count: int, verdicts: Mapping[int, Verdict | None]) -> int:
    """Estimate how many more depths a band search over `block_count` layers will add.

    `verdicts` has each depth added so far, with None where it is unfinished or failed. Until a
    layer is usable, the estimate assumes that the finest grid is needed and finds one band.
    """
    if "usable" not in verdicts.values():
        untested = _get_grid(block_count, GRIDS[-1]) - set(verdicts)
        return len(untested) + 2 * _count_bisections(block_count / GRIDS[-1])
    return sum(
        _count_bisections(high - low) for low, high in _find_band_edges(block_count, verdicts)
    )


def select_next_layers(
    spec: SweepSpec, block_count: int, layers: Sequence[HasVerdict]
) -> list[int]:
    """The layer indices to train next, given the `layers` that have been started."""
    if spec.layers != "auto":
        return [] if layers else spec.layers or list(range(block_count))
    if any(result.status not in ("succeeded", "failed") for result in layers):
        return []
    return _select_search_round(block_count, {result.layer: result.verdict for result in layers})
