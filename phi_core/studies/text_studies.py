"""The difficulty and complexity studies, which correlate a sweep's PHi with a numeric label."""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from phi_core.data.automata import Automaton
from phi_core.progress import ProgressCallback, ignore_progress
from phi_core.schemas.records import Interval
from phi_core.schemas.study_results import (
    ComplexityResult,
    DifficultyResult,
    LayerComplexity,
    LayerDifficulty,
    LayerReference,
)
from phi_core.schemas.study_specs import read_difficulty_labels
from phi_core.schemas.texts import TextLike, iterate_texts
from phi_core.studies import correlation
from phi_core.studies.score_table import Instruments, compute_score_table, format_layer_reference


def _describe_trends(
    layers: Sequence[LayerReference], intervals: Sequence[Interval], subject: str
) -> str:
    """One clause for each sign of correlation, with the layers whose interval has that sign."""
    indices_by_sign = defaultdict(list)
    for index, interval in enumerate(intervals):
        indices_by_sign[correlation.get_interval_sign(interval)].append(index)
    clauses = []
    for indices in indices_by_sign.values():
        trend = correlation.describe_trend(
            intervals[indices[0]], subject, include_interval=len(indices) == 1
        )
        layer_names = ", ".join(format_layer_reference(layers[index]) for index in indices)
        clauses.append(f"{trend} at {layer_names}")
    return "; ".join(clauses)


def _format_finding(layers: Sequence[LayerComplexity | LayerDifficulty], subject: str) -> str:
    loss_intervals = [layer.partial_r_ci for layer in layers]
    length_intervals = [layer.partial_r_given_length_ci for layer in layers]
    return (
        f"Given loss, {_describe_trends(layers, loss_intervals, subject)}. "
        f"Given loss and length, {_describe_trends(layers, length_intervals, subject)}."
    )


def difficulty_study(
    instruments: Instruments,
    texts: Iterable[TextLike],
    *,
    label: str = "level",
    allow_flagged: bool = False,
    report: ProgressCallback = ignore_progress,
) -> DifficultyResult:
    """Measure the partial correlation of PHi with each text's numeric field `label`.

    `instruments` must share one model and context. `report` receives the completed fraction.
    Raises `InputError` if there are too few texts, the labels are not numbers or are all equal, or
    an instrument is not `usable` and `allow_flagged` is false.
    """
    labelled_texts = list(iterate_texts(texts))
    labels = np.array(read_difficulty_labels(labelled_texts, label))
    table = compute_score_table(instruments, labelled_texts, allow_flagged, report)
    layers = [
        LayerDifficulty(
            **dict(scores.reference),
            **dict(
                correlation.compute_correlations(scores.phi, table.loss, table.token_counts, labels)
            ),
            levels=correlation.compute_levels(scores.phi, table.loss, labels),
        )
        for scores in table.layer_scores
    ]
    outcome = table.build_outcome(_format_finding(layers, repr(label)))
    return DifficultyResult(layers=layers, **dict(outcome))


def complexity_study(
    instruments: Instruments,
    *,
    automata: int = 200,
    seed: int = 0,
    allow_flagged: bool = False,
    report: ProgressCallback = ignore_progress,
) -> ComplexityResult:
    """Measure the partial correlation of PHi with the description length of random automata.

    `automata` is the number to draw, with `seed`; each generates one text. `instruments` must
    share one model and context. `report` receives the completed fraction. Raises `InputError` if
    an instrument is not `usable` and `allow_flagged` is false.
    """
    rng = random.Random(f"complexity {seed}")
    random_automata = [Automaton.draw(rng) for _ in range(automata)]
    bits = np.array([automaton.description_bits for automaton in random_automata])
    records = (
        {"text": automaton.sample_text(rng), "bits": automaton.description_bits}
        for automaton in random_automata
    )
    table = compute_score_table(instruments, list(iterate_texts(records)), allow_flagged, report)
    layers = [
        LayerComplexity(
            **dict(scores.reference),
            **dict(
                correlation.compute_complexity_statistics(
                    scores.phi, table.loss, table.token_counts, bits
                )
            ),
        )
        for scores in table.layer_scores
    ]
    outcome = table.build_outcome(_format_finding(layers, "description length"))
    return ComplexityResult(layers=layers, **dict(outcome))
