import math

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from phi_core.evaluation.verdict import combine_seeds, compute_verdict
from phi_core.schemas.sweep_results import LayerResult, Measurements, SeedResult
from phi_core.schemas.sweep_specs import Limits, SweepSpec
from phi_core.sweeps.bands import select_next_layers, summarize_layers
from phi_core.sweeps.budgets import estimate_layer_cost


def make_control(low):
    return {"phi": 50, "ratio": low + 0.1, "ratio_ci": (low, low + 0.2)}


GOOD = {
    "loss_delta": 0.02,
    "loss_delta_ci": (0.0, 0.05),
    "mean_kl": 100,
    "output_kl": 0.3,
    "swap_loss_delta": 6,
    "leak": 0,
    "history_ratio": 1.5,
    "controls": {
        "shuffled": make_control(1.5),
        "repeated": make_control(1.3),
        "random": make_control(0.2),
    },
}


@pytest.mark.parametrize(
    ("change", "verdict", "expected_phrase"),
    [
        ({}, "usable", "below these controls: random"),
        ({"mean_kl": math.nan}, "diverged", "not finite"),
        ({"loss_delta": math.inf, "mean_kl": 0.1}, "diverged", "not finite"),
        ({"loss_delta_ci": (2, 3), "mean_kl": 9}, "collapsed", "kl_weight"),
        ({"mean_kl": 9}, "usable", "intact"),
        ({"loss_delta_ci": (0, 0.11)}, "degraded", "0.110"),
        ({"output_kl": 0.6, "leak": 1}, "degraded", "predictions move"),
        ({"loss_delta_ci": (0, 1), "still_improving": True}, "degraded", "raise the budget"),
        ({"output_kl": 0.6, "still_improving": True}, "degraded", "adapts the model"),
        ({"leak": 0.1}, "bypassed", "other input tokens"),
        ({"swap_loss_delta": 0.05}, "bypassed", "another text's latents"),
        (
            {"controls": GOOD["controls"] | {"shuffled": make_control(1.04)}},
            "uninformative",
            "shuffled",
        ),
        (
            {"controls": GOOD["controls"] | {"repeated": make_control(0.9)}},
            "uninformative",
            "repeated",
        ),
        ({"automata_partial_r": math.nan}, "usable", "intact"),
    ],
)
def test_worst_applicable_verdict_is_returned(change, verdict, expected_phrase):
    actual, reason = compute_verdict(Measurements(**GOOD | change), Limits(), width=500)
    assert actual == verdict and expected_phrase in reason


@pytest.mark.parametrize(
    ("change", "certain"),
    [({}, False), ({"loss_delta": 0.11}, True), ({"output_kl": 0.6}, True)],
)
def test_reason_distinguishes_degradation_from_a_wide_interval(change, certain):
    wide = GOOD | {"loss_delta_ci": (0, 0.2), "heldout_windows": 32}
    verdict, reason = compute_verdict(Measurements(**wide | change), Limits(), width=500)
    assert verdict == "degraded"
    assert ("disturbs" in reason) == certain != ("32 held-out windows" in reason)


@pytest.mark.parametrize(("low", "narrow"), [(1.06, True), (1.2, False)])
def test_reason_warns_of_a_narrow_control_margin(low, narrow):
    controls = GOOD["controls"] | {"shuffled": make_control(low)}
    verdict, reason = compute_verdict(
        Measurements(**GOOD | {"controls": controls}), Limits(), width=500
    )
    assert (verdict, "narrowly" in reason) == ("usable", narrow)


def test_layer_takes_the_worst_verdict_of_its_seeds():
    verdicts = ["usable", "degraded", "uninformative"]
    seeds = [SeedResult(**GOOD, seed=n, verdict=v, reason="Why.") for n, v in enumerate(verdicts)]
    result = combine_seeds(4, seeds)
    assert (result.verdict, result.seed, result.seeds_agree) == ("degraded", 1, False)
    assert "disagree" in result.reason and result.separation == 1.3


def make_layer_result(index, verdict="usable", **fields):
    return LayerResult(layer=index, verdict=verdict, **fields)


def test_a_band_spans_untested_layers_but_no_flagged_or_failed_one():
    actual = summarize_layers(
        [
            make_layer_result(0, "degraded", separation=9),
            make_layer_result(2, separation=1.2),
            make_layer_result(3, None, status="queued"),
            make_layer_result(5, separation=1.4),
            make_layer_result(6, "uninformative"),
            make_layer_result(7, separation=1.3),
            make_layer_result(8, None, status="failed"),
            make_layer_result(9, separation=1.1),
        ]
    )
    assert actual.bands == [(2, 5), (7, 7), (9, 9)]
    assert (actual.untested_in_bands, actual.recommended_layer, actual.advice) == ([3, 4], 5, None)


def test_without_a_usable_layer_there_is_advice_and_no_recommendation():
    actual = summarize_layers(
        [make_layer_result(0, "collapsed"), make_layer_result(1, "collapsed")]
    )
    assert (actual.bands, actual.recommended_layer) == ([], None) and "kl_weight" in actual.advice


@given(st.integers(24, 80), st.floats(0, 1), st.floats(1 / 9, 1))
@example(24, 0.0, 1 / 9)
def test_the_search_finds_a_band_within_one_layer_at_half_the_cost(blocks, position, share):
    size = math.ceil(share * blocks)
    first = round(position * (blocks - size))
    spec, layers = SweepSpec(model="any", layers="auto"), []
    while depths := select_next_layers(spec, blocks, layers):
        layers += [
            make_layer_result(k, "usable" if first <= k < first + size else "degraded")
            for k in depths
        ]
    [(low, high)] = summarize_layers(layers).bands
    assert 0 <= low - first <= 1 and 0 <= first + size - 1 - high <= 1
    costs = [estimate_layer_cost(k, blocks) for k in range(blocks)]
    assert sum(costs[tried.layer] for tried in layers) <= sum(costs) / 2
