"""The accuracy of rules that pick the correct answer of a pair.

Pairs within a group are not independent, so intervals and folds resample groups.
"""

from collections.abc import Sequence

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold

from phi_core.intervals import (
    UNDEFINED_ESTIMATE,
    Array,
    Estimate,
    compute_partial_correlation,
    compute_ratio,
    estimate_bootstrap_interval,
    to_result_fields,
)
from phi_core.schemas.study_results import Rule, RuleAccuracy, Selection

FOLD_COUNT = 5
Groups = Sequence[Sequence[int]]


def _list_pairs(groups: Groups, is_correct: Array) -> Array:
    """[pairs, 3]: the indices of each pair's group, correct answer and incorrect answer."""
    return np.array(
        [
            (group_index, correct_index, incorrect_index)
            for group_index, group in enumerate(groups)
            for correct_index in group
            for incorrect_index in group
            if is_correct[correct_index] and not is_correct[incorrect_index]
        ]
    )


def _compute_cross_validated_margins(group_indices: Array, *differences: Array) -> Array:
    """[pairs]: the margin of a logistic regression on `differences`, fitted to other groups."""
    features, margins = np.stack(differences, 1), np.empty(len(group_indices))
    folds = GroupKFold(FOLD_COUNT, shuffle=True, random_state=0)
    for train_indices, test_indices in folds.split(features, groups=group_indices):
        root_mean_square = np.sqrt(np.mean(features[train_indices] ** 2, 0))
        scaled_features = features / (root_mean_square + 1e-12)
        train_features = scaled_features[train_indices]
        # Each pair is included in both orders, so that the order does not predict the label.
        classifier = LogisticRegression(fit_intercept=False).fit(
            np.vstack([train_features, -train_features]), np.repeat([1, 0], len(train_indices))
        )
        margins[test_indices] = classifier.decision_function(scaled_features[test_indices])
    return margins


def _center_within_groups(groups: Groups, values: Array) -> Array:
    """[groups, answers]: `values` minus their group's mean. Zero padding changes no correlation."""
    centered_values = np.zeros((len(groups), max(map(len, groups))))
    for row, group in zip(centered_values, groups, strict=True):
        row[: len(group)] = values[group] - values[group].mean()
    return centered_values


def _estimate_pair_mean(values: Array, group_indices: Array, pair_mask: Array) -> Estimate:
    """The mean of `values` over the pairs in `pair_mask`, with a bootstrap over groups."""
    if not pair_mask.any():
        return UNDEFINED_ESTIMATE
    group_totals = np.bincount(group_indices, values * pair_mask)
    pair_counts = np.bincount(group_indices, pair_mask)
    has_pairs = pair_counts > 0
    return estimate_bootstrap_interval(
        compute_ratio, group_totals[has_pairs], pair_counts[has_pairs]
    )


def compare_rules(
    groups: Groups, is_correct: Array, phi: Array, loss: Array, token_counts: Array
) -> Selection:
    """Evaluate every `Rule` on all (correct, incorrect) pairs of answers within `groups`.

    The arrays have shape [answers]. A group is a list of answer indices, and must contain at least
    one correct and one incorrect answer.
    """
    group_indices, correct_indices, incorrect_indices = _list_pairs(groups, is_correct).T
    pair_count, log_token_counts = len(group_indices), np.log(token_counts)

    def compute_difference(values: Array) -> Array:
        return np.asarray(values[correct_indices] - values[incorrect_indices])

    def fit_rule(*features: Array) -> Array:
        return _compute_cross_validated_margins(group_indices, *map(compute_difference, features))

    # A positive margin picks the correct answer, and a margin of zero scores one half.
    margins: dict[Rule, Array] = {
        "chance": np.zeros(pair_count),
        "shorter": -compute_difference(token_counts),
        "lower_loss": -compute_difference(loss),
        "higher_phi": compute_difference(phi),
        "loss_and_phi": fit_rule(loss, phi),
        "loss_and_length": fit_rule(loss, token_counts, log_token_counts),
        "loss_length_and_phi": fit_rule(loss, token_counts, log_token_counts, phi),
    }
    pair_scores = {rule: (np.sign(margin) + 1) / 2 for rule, margin in margins.items()}
    phi_gains = pair_scores["loss_length_and_phi"] - pair_scores["loss_and_length"]
    all_pairs_mask = np.ones(pair_count, bool)
    loss_misranked_mask = margins["lower_loss"] < 0

    def estimate_accuracy(scores: Array) -> RuleAccuracy:
        overall_accuracy = _estimate_pair_mean(scores, group_indices, all_pairs_mask)
        misranked_accuracy = _estimate_pair_mean(scores, group_indices, loss_misranked_mask)
        return RuleAccuracy(
            **to_result_fields("accuracy", overall_accuracy),
            **to_result_fields("where_loss_is_wrong", misranked_accuracy),
        )

    def estimate_within_group_r(*covariates: Array) -> Estimate:
        columns = phi, is_correct.astype(float), *covariates
        centered_columns = (_center_within_groups(groups, column) for column in columns)
        return estimate_bootstrap_interval(compute_partial_correlation, *centered_columns)

    return Selection(
        groups=len(groups),
        pairs=pair_count,
        pairs_where_loss_is_wrong=int(loss_misranked_mask.sum()),
        rules={rule: estimate_accuracy(scores) for rule, scores in pair_scores.items()},
        **to_result_fields(
            "phi_gain", _estimate_pair_mean(phi_gains, group_indices, all_pairs_mask)
        ),
        **to_result_fields("partial_r", estimate_within_group_r(loss)),
        **to_result_fields(
            "partial_r_given_length", estimate_within_group_r(loss, token_counts, log_token_counts)
        ),
    )
