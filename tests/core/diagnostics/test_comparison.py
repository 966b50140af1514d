import pytest

from phi_core.diagnostics.comparison import compare_sweeps
from phi_core.schemas.sweep_results import LayerResult, SweepResult


def make_sweep(baseline_loss=4.8, **changes):
    layer = LayerResult(**{"layer": 1, "objective": 0.1, "output_kl": 0.02, "mean_kl": 5} | changes)
    return SweepResult(spec={"model": "any"}, baseline_loss=baseline_loss, layers=[layer])


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"objective": 0.101, "mean_kl": 5.2}, []),
        ({"baseline_loss": 4.9}, ["baseline_loss"]),
        ({"objective": 0.12, "mean_kl": 6.6}, ["layer 1 objective", "layer 1 mean_kl"]),
        ({"output_kl": float("nan")}, ["layer 1 output_kl"]),
    ],
)
def test_only_quantities_beyond_their_tolerance_differ(changes, expected):
    comparisons = compare_sweeps(make_sweep(**changes), make_sweep())
    assert [each.quantity for each in comparisons if not each.agrees] == expected
