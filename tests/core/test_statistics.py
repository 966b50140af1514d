"""Each statistic detects a simulated label effect, and none due only to loss or length."""

import numpy as np
import pytest
from scipy import stats

from phi_core.intervals import compute_partial_correlation, estimate_bootstrap_interval
from phi_core.studies.correlation import (
    compute_complexity_statistics,
    compute_correlations,
    compute_levels,
    get_interval_sign,
)
from phi_core.studies.pairs import compare_rules

CAUSES = ["label", "loss", "length"]
SEEDS = range(10)


@pytest.fixture(autouse=True)
def reduced_resample_count(monkeypatch):
    """Bootstrap time is linear in the resample count, and these tests need only coarse bounds."""
    monkeypatch.setattr("phi_core.intervals.RESAMPLE_COUNT", 300)


def simulate_scores(cause, label, seed):
    """Return PHi, loss and token counts. The last two depend on `label`, and PHi on `cause`."""
    rng = np.random.default_rng(seed)
    loss = 2 - 0.5 * label + rng.normal(0, 0.6, len(label))
    token_counts = np.exp(4 - 0.5 * label + rng.normal(0, 0.6, len(label)))
    effects = {"label": 2 * label + loss, "loss": -2 * loss, "length": -2 * np.log(token_counts)}
    return 100 + effects[cause] + rng.normal(size=len(label)), loss, token_counts


def assert_only_label_effect_is_detected(cause, intervals):
    """A 95% interval excludes a true zero one time in twenty, so two such errors are allowed."""
    signs = [get_interval_sign(interval) for interval in intervals]
    if cause == "label":
        assert signs.count(1) == len(SEEDS)
    else:
        assert signs.count(0) >= len(SEEDS) - 2


@pytest.mark.parametrize("cause", CAUSES)
def test_partial_correlation_controls_for_loss_and_length(cause):
    label = np.tile(np.arange(5.0), 30)
    results = [compute_correlations(*simulate_scores(cause, label, seed), label) for seed in SEEDS]
    assert all(get_interval_sign(result.r_ci) == 1 for result in results)
    intervals = [result.partial_r_given_length_ci for result in results]
    assert_only_label_effect_is_detected(cause, intervals)
    # `partial_r` controls for loss only, so it still detects an effect of length.
    assert get_interval_sign(results[0].partial_r_ci) == (cause != "loss")


@pytest.mark.parametrize("cause", CAUSES)
def test_selection_gain_is_positive_only_for_label_effect(cause):
    is_correct = np.tile([True, False, False], 120)
    groups = np.arange(360).reshape(-1, 3).tolist()
    results = [
        compare_rules(groups, is_correct, *simulate_scores(cause, is_correct * 1.0, seed))
        for seed in SEEDS
    ]
    intervals = [result.partial_r_given_length_ci for result in results]
    assert_only_label_effect_is_detected(cause, intervals)
    assert (np.mean([result.phi_gain for result in results]) > 0.02) == (cause == "label")
    rules = results[0].rules
    assert rules["chance"].accuracy == 0.5 and rules["lower_loss"].where_loss_is_wrong == 0
    assert min(rules[rule].accuracy for rule in ("lower_loss", "shorter", "higher_phi")) > 0.55


@pytest.mark.parametrize("cause", ["label", "loss"])
def test_phi_increases_within_loss_bins_only_for_label_effect(cause):
    bits = np.random.default_rng(0).uniform(0, 2, 900)
    result = compute_complexity_statistics(*simulate_scores(cause, bits, 1), bits)
    assert sum(level.texts for loss_bin in result.bins for level in loss_bin.levels) == 900
    is_increasing = [
        loss_bin.levels[2].phi_ci[0] > loss_bin.levels[0].phi_ci[1] for loss_bin in result.bins
    ]
    assert all(is_increasing) if cause == "label" else not any(is_increasing[1:3])
    assert get_interval_sign(result.partial_r_ci) == (cause == "label")


def test_duplicates_within_group_do_not_narrow_interval():
    is_correct = np.tile([True, False], 40)
    columns = simulate_scores("label", is_correct * 1.0, 0)
    original = compare_rules(np.arange(80).reshape(-1, 2).tolist(), is_correct, *columns)
    duplicated_columns = (column.repeat(5) for column in (is_correct, *columns))
    duplicated = compare_rules(np.arange(400).reshape(-1, 10).tolist(), *duplicated_columns)
    assert duplicated.pairs == 25 * original.pairs
    assert duplicated.rules["higher_phi"].accuracy_ci == original.rules["higher_phi"].accuracy_ci
    assert duplicated.partial_r_ci == pytest.approx(original.partial_r_ci)


def test_partial_correlation_matches_formula_and_is_nan_without_residual():
    first, second, covariate = np.random.default_rng(0).normal(size=(3, 50)).cumsum(0)
    pair_r = stats.pearsonr(first, second).statistic
    first_r, second_r = (stats.pearsonr(values, covariate).statistic for values in (first, second))
    expected = (pair_r - first_r * second_r) / np.sqrt((1 - first_r**2) * (1 - second_r**2))

    def estimate_partial_r(values):
        return estimate_bootstrap_interval(compute_partial_correlation, values, second, covariate)[
            0
        ]

    assert estimate_partial_r(first) == pytest.approx(expected)
    assert np.isnan(estimate_partial_r(3 * covariate + 1))
    assert np.isnan(estimate_partial_r(np.append(first[1:], np.nan)))


def test_label_with_many_values_is_binned():
    values = np.arange(100.0)
    assert [(level.low, level.texts) for level in compute_levels(values, values, values // 50)] == [
        (0, 50),
        (1, 50),
    ]
    assert [level.texts for level in compute_levels(values, values, values)] == [10] * 10
