"""The fixed held-out and control batches of a sweep."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from torch import Tensor

from phi_core.data import controls
from phi_core.data.batches import Batch, Batcher, Window
from phi_core.data.micro_batches import BatchSplitter
from phi_core.data.tokenizer import TextTokenizer
from phi_core.evaluation.metrics import BaselineMetrics, Metrics, collect_metrics
from phi_core.intervals import Array
from phi_core.schemas.provenance import Plan
from phi_core.training.activation_cache import ActivationCache

DIAGNOSTIC_TOKENS = 1024
MIN_PAIRED_WINDOWS = 32
MIN_AUTOMATA = 16


@dataclass(frozen=True)
class EvaluationShard:
    """Held-out windows, and control versions of the first `paired_count` of them."""

    heldout: list[Batch]
    paired_count: int
    controls: dict[str, list[Batch]]


def _build_shards(
    windows: list[Window], shard_size: int, batcher: Batcher
) -> list[EvaluationShard]:
    rng, shards = random.Random(0), []
    for start in range(0, len(windows), shard_size):
        shard_windows = windows[start : start + shard_size]
        paired = shard_windows[: max(MIN_PAIRED_WINDOWS, shard_size // 2)]
        control_batches = {
            "shuffled": batcher([controls.shuffle_window(window, rng) for window in paired]),
            "repeated": batcher([controls.repeat_window_prefix(window) for window in paired]),
        }
        shards.append(EvaluationShard(batcher(shard_windows), len(paired), control_batches))
    return shards


def _build_diagnostic_batch(windows: list[Window], batcher: Batcher) -> Batch:
    """The longest windows, truncated to one length so that any two can exchange their latents."""
    row_count = max(2, DIAGNOSTIC_TOKENS // batcher.context)
    longest = sorted(windows, key=len, reverse=True)[:row_count]
    length = len(longest[-1])
    rows = [window[:length] for window in longest]
    indices = list(range(len(rows)))
    return Batch.from_windows(rows, indices, length + 1, batcher.start_token_id, batcher.device)


class EvaluationSet:
    """The fixed batches on which every layer of a sweep is measured."""

    def __init__(
        self,
        windows: list[Window],
        plan: Plan,
        tokenizer: TextTokenizer,
        batcher: Batcher,
        cache: ActivationCache,
        splitter: BatchSplitter,
    ) -> None:
        self.windows, self.cache, self.model, self.splitter = windows, cache, cache.model, splitter
        self.window_length = plan.context - 1
        self.shards = _build_shards(windows, plan.heldout_windows, batcher)
        automaton_count = max(MIN_AUTOMATA, plan.heldout_windows - MIN_AUTOMATA)
        automata, bits = controls.generate_automaton_windows(
            tokenizer, self.window_length, automaton_count
        )
        generated = controls.generate_ood_controls(tokenizer, self.window_length)
        generated["automata"] = automata
        self.generated_controls = {kind: batcher(each) for kind, each in generated.items()}
        self.automata_bits = np.array(bits)
        self.diagnostic_batch = _build_diagnostic_batch(windows, batcher)

    def count_tokens(self) -> int:
        """The tokens of all batches, with padding."""
        batch_lists = [[self.diagnostic_batch], *self.generated_controls.values()]
        for shard in self.shards:
            batch_lists += [shard.heldout, *shard.controls.values()]
        return sum(batch.ids.numel() for batches in batch_lists for batch in batches)

    def compute_metrics(
        self, batches: Sequence[Batch], prepare: Callable[[Batch], Callable[[slice], Metrics]]
    ) -> Metrics:
        """Metrics in window order. `prepare(batch)` gives the function that measures its rows."""

        def run_batch(batch: Batch, measure_rows: Callable[[slice], Metrics]) -> list[Metrics]:
            return [measure_rows(rows) for rows in self.splitter.split_rows(*batch.ids.shape)]

        parts: list[Metrics] = []
        for batch in batches:
            parts += self.splitter.run_with_retry(partial(run_batch, batch, prepare(batch)))
        order = np.argsort([index for batch in batches for index in batch.window_indices])
        return collect_metrics(parts, order)

    def compute_row_loss(self, batch: Batch, rows: slice, features: Tensor) -> Tensor:
        """The mean next-token loss of each row, given the head's input."""
        mask = batch.target_mask[rows]
        losses = self.model.head.compute_loss(features[:, 1:-1], batch.targets[rows])
        return (losses * mask).sum(1) / mask.sum(1)

    def _compute_baseline_metrics(self, batches: Sequence[Batch]) -> BaselineMetrics:
        def measure_rows(batch: Batch, rows: slice) -> BaselineMetrics:
            loss = self.compute_row_loss(batch, rows, self.cache.get_features(batch, rows))
            return BaselineMetrics(loss, batch.target_mask[rows].sum(1))

        return self.compute_metrics(batches, lambda batch: partial(measure_rows, batch))

    @cached_property
    def baseline_loss(self) -> float:
        """The unmodified model's loss on the first shard, in nats per token."""
        metrics = self._compute_baseline_metrics(self.shards[0].heldout)
        return float(np.average(metrics.mean_loss, weights=metrics.target_count))

    @cached_property
    def automata_baseline_loss(self) -> Array:
        return np.asarray(
            self._compute_baseline_metrics(self.generated_controls["automata"]).mean_loss
        )

    @cached_property
    def diagnostic_baseline_loss(self) -> float:
        return float(self._compute_baseline_metrics([self.diagnostic_batch]).mean_loss.mean())
