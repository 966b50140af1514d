"""Linear probes at every layer, their controls, and the selection of the best layer."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from phi_core.intervals import (
    Array,
    compute_mean,
    estimate_bootstrap_interval,
    estimate_wilson_interval,
    to_result_fields,
)
from phi_core.models.loading import LoadedModel
from phi_core.probes.states import ProbeFeatures, extract_features
from phi_core.progress import ProgressCallback, scale_progress
from phi_core.schemas.probe_results import LayerAccuracy, Readout

MAX_COMPONENT_COUNT = 128
LABEL_SHUFFLE_COUNT = 10
EXTRACTION_PROGRESS_FRACTION = 0.9
"""The fraction of the progress that is feature extraction. The remainder is fitting."""


@dataclass(frozen=True)
class Split:
    """The text indices of each split."""

    train: Array
    validation: Array
    test: Array


def reduce_features(features: Array, train_indices: Array) -> Array:
    """Standardize `features` [texts, width], and project them on the leading principal components.

    Both transforms are fitted on `train_indices` only. The result is [texts, components].
    """
    train_features = features[train_indices]
    if not np.ptp(train_features, axis=0).any():
        # Standardizing constant features would only amplify rounding errors.
        return np.zeros((len(features), 1))
    component_count = min(MAX_COMPONENT_COUNT, len(train_indices) - 1, features.shape[1])
    pipeline = make_pipeline(StandardScaler(), PCA(component_count, random_state=0))
    return np.asarray(pipeline.fit(train_features).transform(features))


def predict_probabilities(features: Array, labels: Array, train_indices: Array) -> Array:
    """Fit a class-balanced L2 logistic regression on `train_indices`, and predict for all texts.

    `features` is [texts, components], and `labels` [texts] holds class indices. The result is
    [texts, classes]. A class that has no training text gets probability 0.
    """
    probabilities = np.zeros((len(features), labels.max() + 1))
    train_classes = np.unique(labels[train_indices])
    if len(train_classes) == 1:
        probabilities[:, train_classes] = 1
        return probabilities
    # For matrices this small, the overhead of multithreading exceeds its gain.
    with (
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
        threadpool_limits(1),
    ):
        warnings.filterwarnings("ignore", "The number of unique classes")
        classifier = LogisticRegression(class_weight="balanced", max_iter=200)
        classifier.fit(features[train_indices], labels[train_indices])
        probabilities[:, train_classes] = classifier.predict_proba(features)
    return probabilities


class LayerProbes:
    """Fits a probe at every layer, and the two embedding controls, to `labels` [texts]."""

    def __init__(
        self, features: ProbeFeatures, labels: Array, split: Split, report: ProgressCallback
    ) -> None:
        self.labels, self.split = labels, split
        self.reduced_features: list[Array] = []
        """For each layer, [texts, components]."""
        layer_probabilities = []
        for hidden_states in features.hidden_states:
            reduced_features = reduce_features(hidden_states, split.train)
            self.reduced_features.append(reduced_features)
            layer_probabilities.append(predict_probabilities(reduced_features, labels, split.train))
            report(len(layer_probabilities) / len(features.hidden_states))
        self.probabilities = np.stack(layer_probabilities)
        """[layers, texts, classes]."""
        self.is_correct = self.probabilities.argmax(-1) == labels
        """[layers, texts]."""
        self.last_embedding_is_correct = self._evaluate_embedding(features.last_embedding)
        """[test texts]."""
        self.mean_embedding_is_correct = self._evaluate_embedding(features.mean_embedding)
        """[test texts]."""

    def _evaluate_probe(self, reduced_features: Array, training_labels: Array) -> Array:
        """[test texts]: whether a probe fitted to `training_labels` predicts the true label."""
        probabilities = predict_probabilities(reduced_features, training_labels, self.split.train)
        return np.asarray((probabilities.argmax(-1) == self.labels)[self.split.test])

    def _evaluate_embedding(self, embeddings: Array) -> Array:
        return self._evaluate_probe(reduce_features(embeddings, self.split.train), self.labels)

    def evaluate_shuffled_labels(self, layer_index: int) -> Array:
        """[test texts]: the mean correctness of probes fitted to shuffled training labels."""
        rng, is_correct = np.random.default_rng(0), []
        for _ in range(LABEL_SHUFFLE_COUNT):
            training_labels = self.labels.copy()
            training_labels[self.split.train] = rng.permutation(self.labels[self.split.train])
            is_correct.append(
                self._evaluate_probe(self.reduced_features[layer_index], training_labels)
            )
        return np.asarray(np.mean(is_correct, 0))


def fit_layer_probes(
    model: LoadedModel,
    prompts: Sequence[list[int]],
    labels: Array,
    split: Split,
    report: ProgressCallback,
) -> LayerProbes:
    """Extract the features of `prompts`, which are token ids, and fit probes to `labels`."""
    report_extraction = scale_progress(report, 0, EXTRACTION_PROGRESS_FRACTION)
    report_fitting = scale_progress(report, EXTRACTION_PROGRESS_FRACTION, 1)
    features = extract_features(model, prompts, report_extraction)
    return LayerProbes(features, labels, split, report_fitting)


def _select_layer(runs: Sequence[LayerProbes], validation_accuracies: Array) -> int:
    """The layer with the best validation accuracy. The true class's probability breaks ties."""
    true_class_probability = sum(
        run.probabilities[:, run.split.validation, run.labels[run.split.validation]].sum(1)
        for run in runs
    )
    return int(np.lexsort((np.asarray(true_class_probability), validation_accuracies))[-1])


def compute_readout(runs: Sequence[LayerProbes]) -> Readout:
    """Pool `runs`, select a layer on the validation split, and evaluate it on the test split."""
    validation_is_correct = np.hstack([run.is_correct[:, run.split.validation] for run in runs])
    validation_accuracies = validation_is_correct.mean(1)
    layer_index = _select_layer(runs, validation_accuracies)

    test_is_correct = np.hstack([run.is_correct[:, run.split.test] for run in runs])
    test_labels = np.hstack([run.labels[run.split.test] for run in runs])
    test_accuracies = [estimate_wilson_interval(is_correct) for is_correct in test_is_correct]
    _, (accuracy_lower_bound, _) = test_accuracies[layer_index]

    majority_rate = estimate_wilson_interval(test_labels == np.bincount(test_labels).argmax())
    shuffled_label_accuracy = estimate_bootstrap_interval(
        compute_mean, np.hstack([run.evaluate_shuffled_labels(layer_index) for run in runs])
    )
    last_embedding_accuracy = estimate_wilson_interval(
        np.hstack([run.last_embedding_is_correct for run in runs])
    )
    mean_embedding_accuracy = estimate_wilson_interval(
        np.hstack([run.mean_embedding_is_correct for run in runs])
    )
    return Readout(
        layer=layer_index,
        **to_result_fields("accuracy", test_accuracies[layer_index]),
        **to_result_fields("majority", majority_rate),
        **to_result_fields("shuffled_label_accuracy", shuffled_label_accuracy),
        **to_result_fields("last_embedding_accuracy", last_embedding_accuracy),
        **to_result_fields("mean_embedding_accuracy", mean_embedding_accuracy),
        beats_majority=accuracy_lower_bound > majority_rate[0],
        tested=len(test_labels),
        by_layer=[
            LayerAccuracy(
                layer=index,
                validation_accuracy=validation_accuracies[index],
                **to_result_fields("accuracy", test_accuracy),
            )
            for index, test_accuracy in enumerate(test_accuracies)
        ],
    )


def describe_readout(readout: Readout) -> str:
    """The finding for `readout`, with a caveat if an embedding control is as accurate."""
    verb = "beats" if readout.beats_majority else "does not clearly beat"
    finding = (
        f"At layer {readout.layer} the probe is right {readout.accuracy:.0%} of the time, which "
        f"{verb} the majority rate of {readout.majority:.0%}."
    )
    assert readout.accuracy_ci
    embedding_accuracy = max(
        readout.mean_embedding_accuracy or 0, readout.last_embedding_accuracy or 0
    )
    if readout.beats_majority and embedding_accuracy >= readout.accuracy_ci[0]:
        finding += (
            f" The input embeddings alone give {embedding_accuracy:.0%}, so it may only read the "
            "tokens."
        )
    return finding
