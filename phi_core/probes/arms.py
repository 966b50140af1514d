"""Each arm's success rates, and their paired comparison with `no_hint`."""

from collections import Counter
from collections.abc import Sequence
from math import hypot
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from scipy import stats
from statsmodels.stats.multitest import multipletests

from phi_core.intervals import (
    Array,
    compute_mean,
    estimate_bootstrap_interval,
    estimate_wilson_interval,
    to_result_fields,
)
from phi_core.probes.answers import Trial
from phi_core.schemas.probe_results import ARMS, Answer, Arm, ArmName, Comparison, Rates

Metric = Literal["greedy", "coverage"]
SIGNIFICANCE_LEVEL = 0.05
COMPARISON_KEYS: list[tuple[ArmName, Metric]] = [
    (arm, metric) for arm in ARMS if arm != "no_hint" for metric in get_args(Metric)
]
MIN_DISCORDANT_TASK_COUNT = int(np.ceil(np.log2(2 * len(COMPARISON_KEYS) / SIGNIFICANCE_LEVEL)))
"""With fewer tasks whose outcome differs from `no_hint`, no corrected p-value is significant."""


class Conclusion(NamedTuple):
    has_power: bool
    """Whether enough tasks were solved for any comparison to be able to reach significance."""
    finding: str


def _get_arm_answers(trial: Trial, arm: ArmName) -> list[Answer]:
    """The greedy answer, followed by the sampled answers."""
    return [answer for answer in trial.answers if answer.arm == arm]


def _compute_solved_mask(trials: Sequence[Trial], arm: ArmName, metric: Metric) -> Array:
    """[trials]: whether the greedy answer passed, or for `coverage`, any sampled answer."""
    selected = slice(0, 1) if metric == "greedy" else slice(1, None)
    is_solved = [
        any(answer.grade == "passed" for answer in _get_arm_answers(trial, arm)[selected])
        for trial in trials
    ]
    return np.array(is_solved, bool)


def compute_rates(trials: Sequence[Trial], arm: ArmName) -> Rates:
    """The fractions of `trials` that `arm` solves, with Wilson intervals."""
    greedy = estimate_wilson_interval(_compute_solved_mask(trials, arm, "greedy"))
    coverage = estimate_wilson_interval(_compute_solved_mask(trials, arm, "coverage"))
    return Rates(
        tasks=len(trials),
        **to_result_fields("greedy", greedy),
        **to_result_fields("coverage", coverage),
    )


def _compare_paired_outcomes(hinted_solved: Array, unhinted_solved: Array) -> Comparison:
    """The difference in success rate, with the uncorrected p-value of McNemar's exact test.

    The interval combines the Wilson intervals of the gain rate and the loss rate, so its width is
    positive even if no task is gained or lost.
    """
    is_gained, is_lost = hinted_solved & ~unhinted_solved, unhinted_solved & ~hinted_solved
    gain_rate, (gain_low, gain_high) = estimate_wilson_interval(is_gained)
    loss_rate, (loss_low, loss_high) = estimate_wilson_interval(is_lost)
    # Gains and losses are mutually exclusive. Their negative correlation widens the interval.
    anticorrelation = 0.0
    if gain_rate and loss_rate:
        anticorrelation = np.sqrt(gain_rate * loss_rate / ((1 - gain_rate) * (1 - loss_rate)))

    def combine_margins(gain_margin: float, loss_margin: float) -> float:
        cross_term = max(0, 2 * anticorrelation * gain_margin * loss_margin)
        return hypot(gain_margin, loss_margin, np.sqrt(cross_term))

    difference = gain_rate - loss_rate
    gained_count, lost_count = int(is_gained.sum()), int(is_lost.sum())
    discordant_count = gained_count + lost_count
    return Comparison(
        difference=difference,
        difference_ci=(
            difference - combine_margins(gain_rate - gain_low, loss_high - loss_rate),
            difference + combine_margins(gain_high - gain_rate, loss_rate - loss_low),
        ),
        gained=gained_count,
        lost=lost_count,
        p=stats.binomtest(gained_count, discordant_count).pvalue if discordant_count else 1,
    )


def _compare_with_no_hint(trials: Sequence[Trial]) -> dict[tuple[ArmName, Metric], Comparison]:
    """A comparison for each of `COMPARISON_KEYS`, with Holm-corrected p-values."""
    comparisons = [
        _compare_paired_outcomes(
            _compute_solved_mask(trials, arm, metric),
            _compute_solved_mask(trials, "no_hint", metric),
        )
        for arm, metric in COMPARISON_KEYS
    ]
    p_values = multipletests([comparison.p for comparison in comparisons], method="holm")[1]
    return {
        key: comparison.model_copy(update={"p": float(p_value)})
        for key, comparison, p_value in zip(COMPARISON_KEYS, comparisons, p_values, strict=True)
    }


def _compute_hint_compliance_fields(trials: Sequence[Trial], arm: ArmName) -> dict[str, Any]:
    """The `obeyed` fields of `Arm`. They are omitted for an arm that hints at no step."""
    if arm not in trials[0].unhinted_obedience:
        return {}
    matches = [[answer.obeyed for answer in _get_arm_answers(trial, arm)] for trial in trials]
    compliance = estimate_bootstrap_interval(compute_mean, np.array(matches).mean(1))
    unhinted_compliance = np.mean([trial.unhinted_obedience[arm] for trial in trials])
    return {**to_result_fields("obeyed", compliance), "obeyed_unhinted": unhinted_compliance}


def summarize_arms(trials: Sequence[Trial]) -> dict[ArmName, Arm]:
    """The statistics of every arm, or an empty dictionary if there are no `trials`."""
    if not trials:
        return {}
    comparisons = _compare_with_no_hint(trials)
    correct_probe_trials = [trial for trial in trials if trial.probe_right]
    incorrect_probe_trials = [trial for trial in trials if not trial.probe_right]
    return {
        arm: Arm(
            **dict(compute_rates(trials, arm)),
            **_compute_hint_compliance_fields(trials, arm),
            greedy_against_no_hint=comparisons.get((arm, "greedy")),
            coverage_against_no_hint=comparisons.get((arm, "coverage")),
            probe_right=compute_rates(correct_probe_trials, arm),
            probe_wrong=compute_rates(incorrect_probe_trials, arm),
            grades=Counter(
                answer.grade for trial in trials for answer in _get_arm_answers(trial, arm)
            ),
        )
        for arm in ARMS
    }


def draw_conclusion(trials: Sequence[Trial], arms: dict[ArmName, Arm]) -> Conclusion:
    """Report the significant comparisons in `arms`, which is `summarize_arms(trials)`."""
    if not trials:
        return Conclusion(has_power=False, finding="No task was answered.")
    solved_count = sum(
        any(answer.grade == "passed" for answer in trial.answers) for trial in trials
    )
    if solved_count < MIN_DISCORDANT_TASK_COUNT:
        finding = (
            f"Some arm solves {solved_count} of {len(trials)} tasks, and a difference needs "
            f"{MIN_DISCORDANT_TASK_COUNT}: the comparison has no power, and no effect is claimed."
        )
        return Conclusion(has_power=False, finding=finding)
    effects = []
    for arm, metric in COMPARISON_KEYS:
        comparison = getattr(arms[arm], f"{metric}_against_no_hint")
        if comparison.p < SIGNIFICANCE_LEVEL:
            effects.append(f"`{arm}` changes {metric} by {comparison.difference:+.2f}")
    if effects:
        finding = f"Against `no_hint`, {', '.join(effects)}. No other difference is significant."
    else:
        finding = (
            "No arm differs significantly from `no_hint`; the intervals show what could be missed."
        )
    return Conclusion(has_power=True, finding=finding)
