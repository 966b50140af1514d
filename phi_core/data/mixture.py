"""Interleave the windows of several sources, in proportion to their sizes or their weights."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from phi_core.data.batches import Window
from phi_core.data.corpus.split import Passage
from phi_core.schemas.corpora import CorpusInfo

MIN_EXPECTED_SPLIT_KEYS = 5
"""A source that expects fewer distinct `Passage.split_key`s in a split is often absent from it."""


class SourceWindow(NamedTuple):
    """A window and the source that it came from."""

    window: Window
    source_index: int
    """Index into `CorpusInfo.sources`."""


def _group_by_source(windows: Iterable[SourceWindow]) -> dict[int, list[Window]]:
    windows_by_source = defaultdict(list)
    for window, source_index in windows:
        windows_by_source[source_index].append(window)
    return windows_by_source


def _merge_sources(
    windows_by_source: Mapping[int, Sequence[Window]],
    info: CorpusInfo,
    end_positions: Mapping[int, float],
    max_position: float = math.inf,
) -> list[SourceWindow]:
    """Sort windows by position, and drop those after `max_position`.

    Each source's tokens are spaced evenly from 0 to its entry in `end_positions`.
    """
    positioned_windows = []
    for source_index, windows in windows_by_source.items():
        token_count, preceding_tokens = sum(map(len, windows)), 0
        # A pseudo-random offset in [0, 1) keeps the sources' first windows from all sorting first.
        offset = int(info.sources[source_index].hash[:4], 16) / 2**16
        for window in windows:
            fraction = (preceding_tokens + offset * len(window)) / token_count
            position = fraction * end_positions[source_index]
            positioned_windows.append((position, SourceWindow(window, source_index)))
            preceding_tokens += len(window)
    return [window for position, window in sorted(positioned_windows) if position <= max_position]


def interleave_by_size(windows: Iterable[SourceWindow], info: CorpusInfo) -> list[SourceWindow]:
    """Reorder `windows` so that every prefix has the same source proportions as the whole list.

    The order within each source is preserved.
    """
    windows_by_source = _group_by_source(windows)
    return _merge_sources(windows_by_source, info, dict.fromkeys(windows_by_source, 1.0))


def interleave_by_weight(
    windows: Iterable[SourceWindow],
    passages: Sequence[Passage],
    info: CorpusInfo,
    sampling_rates: Sequence[float],
    split_fraction: float,
) -> list[SourceWindow]:
    """Reorder `windows` so that each source's fraction of a prefix's tokens follows its weight.

    Once a source is exhausted the others continue, by their weights. The result is truncated where
    a partly sampled source ends, since only a larger sample can keep the weights after that.

    Args:
        windows: The windows of `passages`.
        passages: The training or the held-out split of a sample.
        info: The corpus description. Every source must have a weight.
        sampling_rates: The fraction of each source that was sampled.
        split_fraction: The fraction of the sample that was assigned to `passages`.
    """
    windows_by_source = _group_by_source(windows)
    passages_by_source = defaultdict(list)
    for passage in passages:
        passages_by_source[passage.source_index].append(passage)

    end_positions, max_position = {}, math.inf
    for source_index, source_windows in windows_by_source.items():
        source, sampling_rate = info.sources[source_index], sampling_rates[source_index]
        source_passages = passages_by_source[source_index]
        assert source.weight is not None
        end_position = sum(map(len, source_windows)) / source.weight
        sampled_characters = sum(len(passage.document.text) for passage in source_passages)
        expected_ratio = split_fraction * sampling_rate * source.characters / sampled_characters
        split_key_count = len({passage.split_key for passage in source_passages})
        if expected_ratio * split_key_count < MIN_EXPECTED_SPLIT_KEYS:
            # A small file that was sampled also represents the similar files that were not, so
            # that a directory of small files keeps its total weight.
            end_positions[source_index] = end_position * expected_ratio
        else:
            end_positions[source_index] = end_position
            if sampling_rate < 1:
                max_position = min(max_position, end_position)
    return _merge_sources(windows_by_source, info, end_positions, max_position)
