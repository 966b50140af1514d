"""The moments that initialise a layer, from one forward and backward pass for all depths."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from phi_core.data.batches import Batch
from phi_core.data.micro_batches import BatchSplitter
from phi_core.models.hooked_model import HookedModel
from phi_core.progress import scale_progress

ACCUMULATOR_BYTES = 2**31
"""If the moments of all depths exceed this size, they are computed in several passes."""
MIN_TOKENS_PER_DIMENSION = 20
"""With fewer tokens for each dimension of the hidden state, the closed form overfits."""
UNIFORM_PROPOSAL_MASS = 0.02
"""Added to the proposal, so that every token can be sampled."""


@dataclass(frozen=True)
class Statistics:
    mean: Tensor
    """[width]: of the state."""
    covariance: Tensor
    """[width, width]: of the state."""
    sensitivity: Tensor
    """[width, width]: E[g g^T], with g the gradient of the summed loss at the state."""
    proposal: Tensor
    """[vocab]: the model's mean prediction, from which training samples the vocabulary."""


class RunningCovariance:
    """The mean and covariance of a stream of states."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.origin: Tensor | None = None
        self.total = torch.zeros(width, device=device)
        self.outer = torch.zeros(width, width, device=device)
        self.count = 0

    def add(self, states: Tensor) -> None:
        """Accumulate `states` [tokens, width]."""
        if self.origin is None:
            self.origin = states.mean(0)  # Subtracted to avoid cancellation with a large mean.
        centred = states - self.origin
        self.total += centred.sum(0)
        self.outer.addmm_(centred.T, centred)
        self.count += len(states)

    def finish(self) -> tuple[Tensor, Tensor]:
        """Return the mean [width] and the covariance [width, width]."""
        assert self.origin is not None
        shift = self.total / self.count
        return self.origin + shift, self.outer / self.count - shift.outer(shift)


def _compute_states_and_gradients(
    model: HookedModel, batch: Batch, rows: slice, layer_indices: Sequence[int], predicted: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each layer's states and loss gradients at the real tokens, both [tokens, width].

    The model's predicted probabilities are added to `predicted` [vocab].
    """
    states = []

    def track_state(index: int, state: Tensor) -> Tensor:
        if index in layer_indices:
            states.append(state if state.requires_grad else state.detach().requires_grad_())
            return states[-1]
        return state

    is_target = batch.target_mask[rows].nonzero(as_tuple=True)
    features = model.compute_final_hidden_states(batch.ids[rows], edit=track_state)[:, 1:-1][
        is_target
    ]
    leaf, targets = features.detach().requires_grad_(), batch.targets[rows][is_target]
    for chunk in model.head.split_into_chunks(leaf):
        log_probs = model.head.compute_logits(leaf[chunk]).float().log_softmax(-1)
        predicted += log_probs.detach().exp().sum(0)
        torch.autograd.backward(F.nll_loss(log_probs, targets[chunk], reduction="sum"))
    gradients = torch.autograd.grad(features, states, leaf.grad)
    for pair in zip(states, gradients, strict=True):
        state, gradient = (t.detach().to(model.device)[:, 1:-1][is_target].float() for t in pair)
        yield state, gradient


def _run_statistics_pass(
    model: HookedModel,
    batches: Sequence[Batch],
    layer_indices: Sequence[int],
    splitter: BatchSplitter,
    report: Callable[[float], None],
) -> list[Statistics]:
    width, device = model.width, model.device
    covariances = [RunningCovariance(width, device) for _ in layer_indices]
    gradient_moments = [torch.zeros(width, width, device=device) for _ in layer_indices]
    predicted = torch.zeros(model.head.vocabulary_size, device=device)
    for batch_count, batch in enumerate(batches, 1):
        for rows in splitter.split_rows(*batch.ids.shape):
            pairs = _compute_states_and_gradients(model, batch, rows, layer_indices, predicted)
            for position, (states, gradients) in enumerate(pairs):
                covariances[position].add(states)
                gradient_moments[position].addmm_(gradients.T, gradients)
        report(batch_count / len(batches))
    proposal = predicted / predicted.sum() + UNIFORM_PROPOSAL_MASS / len(predicted)
    return [
        Statistics(*covariance.finish(), moment.div_(covariance.count), proposal)
        for covariance, moment in zip(covariances, gradient_moments, strict=True)
    ]


def gather_statistics(
    model: HookedModel,
    batches: Sequence[Batch],
    layer_indices: Sequence[int],
    report: Callable[[float], None],
) -> Iterator[tuple[int, Statistics]]:
    """Yield the statistics of each of the ascending `layer_indices`.

    After an out-of-memory error, the pass restarts with smaller micro-batches.
    """
    splitter, layer_count = BatchSplitter("preparation"), len(layer_indices)
    layers_per_pass = max(1, ACCUMULATOR_BYTES // (8 * model.width**2))
    for start in range(0, layer_count, layers_per_pass):
        group = layer_indices[start : start + layers_per_pass]
        pass_report = scale_progress(
            report, start / layer_count, (start + len(group)) / layer_count
        )
        run_pass = partial(_run_statistics_pass, model, batches, group, splitter, pass_report)
        yield from zip(group, splitter.run_with_retry(run_pass), strict=True)


def compute_shrinkage_weight(token_count: int, width: int) -> float:
    """The weight in [0, 1] for `apply_diagonal_shrinkage`. It is 0 given enough tokens."""
    return max(0.0, 1 - token_count / (MIN_TOKENS_PER_DIMENSION * width))


def apply_diagonal_shrinkage(
    statistics: Statistics, training_states: RunningCovariance, weight: float
) -> Statistics:
    """Regularise moments that were estimated from too few tokens.

    The mean and covariance are replaced by those of `training_states`, which training computes
    anyway; more gradients would cost a backward pass. The covariance is then shrunk towards its
    diagonal by `weight` / 3, and the gradient's second moment by `weight`.
    """
    mean, covariance = training_states.finish()
    sensitivity = statistics.sensitivity
    return Statistics(
        mean,
        covariance.lerp(covariance.diag().diag(), weight / 3),
        sensitivity.lerp(sensitivity.diag().diag(), weight),
        statistics.proposal,
    )
