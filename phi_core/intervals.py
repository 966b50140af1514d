"""Statistics with 95% confidence intervals.

The resampling unit is a window, a text or a group, never a token, since tokens are not independent.
"""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Array = NDArray[Any]
Estimate = tuple[float, tuple[float, float]]
"""A point estimate and its confidence interval: `(value, (lower bound, upper bound))`."""
UNDEFINED_ESTIMATE: Estimate = np.nan, (np.nan, np.nan)
RESAMPLE_COUNT = 2000
MAX_RESAMPLED_VALUES = 2**20
"""Limit on the resampled values of one column that are in memory at a time."""
_MIN_RESIDUAL_STD_RATIO = 1e-7
"""A residual below this fraction of its variable's standard deviation is rounding error."""


def estimate_bootstrap_interval(statistic: Callable[..., Array], *columns: Array) -> Estimate:
    """Compute `statistic` and its percentile bootstrap interval, with a fixed seed.

    Args:
        statistic: Maps arrays of shape [resamples, units, ...], one per column, to [resamples].
        columns: Arrays of shape [units, ...], which are resampled with the same indices.

    Returns:
        NaN where the statistic is undefined, as for non-finite data. The bounds are also NaN for
        fewer than two units.
    """

    def compute_statistic(unit_indices: Array, axis: int = -1) -> Array:
        # SciPy vectorizes the calls only if the function has an `axis` parameter.
        return statistic(*(column[unit_indices] for column in columns))

    all_indices = np.arange(len(columns[0]))
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        value = float(compute_statistic(all_indices[None])[0])
        if len(all_indices) < 2:
            return value, (np.nan, np.nan)
        low, high = stats.bootstrap(
            (all_indices,),
            compute_statistic,
            n_resamples=RESAMPLE_COUNT,
            batch=max(1, MAX_RESAMPLED_VALUES // columns[0].size),
            method="percentile",
            rng=np.random.default_rng(0),
        ).confidence_interval
    return value, (float(low), float(high))


def estimate_wilson_interval(is_success: Array) -> Estimate:
    """Return the proportion of true values and its Wilson interval, or NaN for an empty array.

    Unlike a bootstrap interval, this has nonzero width at proportions of 0 and 1.
    """
    if not len(is_success):
        return UNDEFINED_ESTIMATE
    binomial_test = stats.binomtest(int(is_success.sum()), len(is_success))
    low, high = binomial_test.proportion_ci(method="wilson")
    return float(binomial_test.statistic), (float(low), float(high))


def to_result_fields(name: str, estimate: Estimate) -> dict[str, Any]:
    """Return `estimate` as the result fields `{name}` and `{name}_ci`."""
    value, interval = estimate
    return {name: value, f"{name}_ci": interval}


def compute_mean(values: Array) -> Array:
    """Return the mean over the last axis."""
    return np.asarray(values.mean(-1))


def compute_ratio(numerators: Array, denominators: Array) -> Array:
    """Return the ratio of the sums over the last axis."""
    return np.asarray(numerators.sum(-1) / denominators.sum(-1))


def compute_partial_correlation(first: Array, second: Array, *covariates: Array) -> Array:
    """Return Pearson's r between the residuals of `first` and `second`, regressed on `covariates`.

    Each argument has the shape [resamples, ...], and its other axes are flattened. The result has
    the shape [resamples]. It is NaN where a residual has no variance or its variable is not finite.
    """
    stacked = np.stack([first, second, *covariates], -1).astype(float)
    columns = stacked.reshape(len(first), -1, 2 + len(covariates))
    centered = np.nan_to_num(columns - columns.mean(1, keepdims=True), nan=0, posinf=0, neginf=0)
    targets, design = centered[..., :2], centered[..., 2:]
    coefficients = np.linalg.pinv(design.mT @ design, rtol=1e-12) @ (design.mT @ targets)
    residuals = targets - design @ coefficients
    has_variance = (residuals.std(1) > _MIN_RESIDUAL_STD_RATIO * targets.std(1)).all(-1)
    correlation = stats.pearsonr(residuals[..., 0], residuals[..., 1], axis=-1).statistic
    return np.where(has_variance, correlation, np.nan)
