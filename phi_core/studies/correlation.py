"""The correlation of PHi with a numeric label. Every array argument has shape [texts]."""

from collections.abc import Iterator

import numpy as np

from phi_core.intervals import (
    Array,
    Estimate,
    compute_mean,
    compute_partial_correlation,
    estimate_bootstrap_interval,
    to_result_fields,
)
from phi_core.schemas.records import Interval
from phi_core.schemas.study_results import Complexity, Correlation, Level, LossBin, Scores

LOSS_BIN_COUNT = 4
COMPLEXITY_BIN_COUNT = 3
MAX_LABEL_BIN_COUNT = 10


def compute_mean_scores(phi: Array, loss: Array) -> Scores:
    """The means of `phi` and `loss`, with bootstrap intervals."""
    return Scores(
        texts=len(phi),
        **to_result_fields("phi", estimate_bootstrap_interval(compute_mean, phi)),
        **to_result_fields("loss", estimate_bootstrap_interval(compute_mean, loss)),
    )


def _iterate_bin_masks(values: Array, max_bin_count: int) -> Iterator[Array]:
    """Boolean masks of at most `max_bin_count` quantile bins. Equal values share a bin."""
    edges = np.unique(values)
    if len(edges) > max_bin_count:
        edges = np.quantile(values, np.arange(max_bin_count) / max_bin_count)
    bin_indices = np.searchsorted(edges, values, side="right")
    return (bin_indices == bin_index for bin_index in np.unique(bin_indices))


def compute_levels(
    phi: Array, loss: Array, labels: Array, max_bin_count: int = MAX_LABEL_BIN_COUNT
) -> list[Level]:
    """The mean `phi` and `loss` in each quantile bin of `labels`, in ascending order."""
    return [
        Level(
            low=labels[bin_mask].min(),
            high=labels[bin_mask].max(),
            **dict(compute_mean_scores(phi[bin_mask], loss[bin_mask])),
        )
        for bin_mask in _iterate_bin_masks(labels, max_bin_count)
    ]


def compute_correlations(
    phi: Array, loss: Array, token_counts: Array, labels: Array
) -> Correlation:
    """Pearson's r of `phi` with `labels`: raw, and controlling for `loss` and for length."""

    def estimate_r(values: Array, *covariates: Array) -> Estimate:
        return estimate_bootstrap_interval(compute_partial_correlation, values, labels, *covariates)

    length_covariates = token_counts, np.log(token_counts)
    return Correlation(
        texts=len(phi),
        **to_result_fields("r", estimate_r(phi)),
        **to_result_fields("partial_r", estimate_r(phi, loss)),
        **to_result_fields("partial_r_given_length", estimate_r(phi, loss, *length_covariates)),
        **to_result_fields("loss_r", estimate_r(loss)),
    )


def compute_complexity_statistics(
    phi: Array, loss: Array, token_counts: Array, description_bits: Array
) -> Complexity:
    """The correlations of `phi` with `description_bits`, and its means within bins of `loss`."""
    loss_bins = [
        LossBin(
            low=loss[bin_mask].min(),
            high=loss[bin_mask].max(),
            levels=compute_levels(
                phi[bin_mask], loss[bin_mask], description_bits[bin_mask], COMPLEXITY_BIN_COUNT
            ),
        )
        for bin_mask in _iterate_bin_masks(loss, LOSS_BIN_COUNT)
    ]
    return Complexity(
        **dict(compute_correlations(phi, loss, token_counts, description_bits)), bins=loss_bins
    )


def get_interval_sign(interval: Interval) -> int:
    """1 if `interval` is above zero, -1 if it is below, and 0 if it contains zero or is None."""
    if interval is None:
        return 0
    low, high = interval
    return (low > 0) - (high < 0)


def describe_trend(interval: Interval, subject: str, *, include_interval: bool = True) -> str:
    """A clause on how PHi varies with `subject`, from the `interval` of their correlation."""
    verbs = {1: "rises with", 0: "shows no clear link with", -1: "falls with"}
    clause = f"PHi {verbs[get_interval_sign(interval)]} {subject}"
    if interval and include_interval:
        low, high = interval
        clause += f" (r from {low:+.2f} to {high:+.2f})"
    return clause
