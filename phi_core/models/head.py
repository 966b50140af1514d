"""The language-model head, applied in chunks so that a batch's logits are never all in memory."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**27}
"""The number of logits in one chunk, by device type."""
CHUNK_TOKEN_MULTIPLE = 64
CPU_SOFTMAX_LOGITS = 2**19
"""On a CPU, softmax runs on this many logits at a time, which fit the processor's cache."""


class Candidates(NamedTuple):
    """A sample of the vocabulary that contains all of a batch's targets."""

    token_ids: Tensor
    """[candidates]."""
    log_weight: Tensor
    """[candidates]: the negative log of each token's inclusion probability."""
    index_by_token: Tensor
    """[vocab]: each sampled token's index in `token_ids`."""


def draw_candidates(
    proposal: Tensor, targets: Tensor, candidate_count: int, generator: torch.Generator
) -> Candidates:
    """Draw tokens by priority sampling, which estimates the softmax denominator without bias.

    Args:
        proposal: The sampling weight of each token, [vocab].
        targets: Token ids of any shape, which are always included.
        candidate_count: The sample size. It is clamped to the vocabulary size.
        generator: The source of randomness, on the device of `proposal`.
    """
    candidate_count = min(candidate_count, len(proposal))
    uniform_noise = torch.rand(len(proposal), generator=generator, device=proposal.device)
    weights = proposal.index_fill(0, targets.flatten(), torch.inf)
    # The padding gives a threshold of 0 when the whole vocabulary is sampled.
    priorities = F.pad(weights / (1 - uniform_noise), (0, 1))
    highest = priorities.topk(candidate_count + 1)
    token_ids, threshold = highest.indices[:candidate_count], highest.values[candidate_count]
    log_weight = (threshold / weights[token_ids]).clamp(min=1).log()
    index_by_token = torch.zeros_like(proposal, dtype=torch.long)
    index_by_token[token_ids] = torch.arange(candidate_count, device=token_ids.device)
    return Candidates(token_ids, log_weight, index_by_token)


class Head:
    """Computes `soft_cap * tanh(scale * (features @ weight.T + bias) / soft_cap)`.

    If `soft_cap` is None, the tanh is omitted, and the logits equal the model's up to an offset for
    each token. `features` is [..., features], `targets` is token ids [...], and losses are in nats.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None, scale: float, soft_cap: float | None
    ) -> None:
        # Softmax ignores a shared offset. GPT-2's is about -100, where bf16 has a spacing of 0.5.
        self.weight = weight if soft_cap else weight - weight.mean(0)
        self.bias, self.scale, self.soft_cap = bias, scale, soft_cap

    @property
    def vocabulary_size(self) -> int:
        return len(self.weight)

    def compute_logits(self, features: Tensor, token_ids: Tensor | None = None) -> Tensor:
        """Return the logits [..., vocab], or [..., len(token_ids)] for those tokens only."""
        weight, bias = self.weight, self.bias
        if token_ids is not None:
            token_ids = token_ids.to(weight.device)  # With `spread`, it can be another GPU.
            weight = weight.index_select(0, token_ids)
            bias = None if bias is None else bias.index_select(0, token_ids)
        logits = F.linear(features.to(weight), weight, bias)
        if self.scale != 1:
            logits = logits * self.scale
        if self.soft_cap:
            logits = self.soft_cap * torch.tanh(logits / self.soft_cap)
        return logits.to(features.device)

    def split_into_chunks(self, features: Tensor) -> Iterator[slice]:
        """Split `features` [tokens, features] into slices of about `CHUNK_LOGITS` logits."""
        max_logit_count = CHUNK_LOGITS.get(features.device.type, CHUNK_LOGITS["cpu"])
        max_token_count = max_logit_count // self.vocabulary_size
        chunk_size = CHUNK_TOKEN_MULTIPLE * max(1, max_token_count // CHUNK_TOKEN_MULTIPLE)
        return (slice(start, start + chunk_size) for start in range(0, len(features), chunk_size))

    def _iterate_log_probs(self, features: Tensor) -> Iterator[Tensor]:
        """Yield fp32 log-probabilities [tokens, vocab] for consecutive slices of the tokens."""
        flat_features = features.flatten(0, -2)
        cpu_slice_size = max(2, CPU_SOFTMAX_LOGITS // self.vocabulary_size)
        for chunk in self.split_into_chunks(flat_features):
            logits = self.compute_logits(flat_features[chunk])
            for logits_slice in logits.split(cpu_slice_size if logits.is_cpu else len(logits)):
                yield logits_slice.float().log_softmax(-1)

    @torch.no_grad()
    def compute_loss(self, features: Tensor, targets: Tensor) -> Tensor:
        """Return the cross-entropy [...] of each target, without gradients."""
        flat_targets, losses, offset = targets.reshape(-1, 1), [], 0
        for log_probs in self._iterate_log_probs(features):
            losses.append(-log_probs.gather(1, flat_targets[offset : offset + len(log_probs)]))
            offset += len(log_probs)
        return torch.cat(losses).view_as(targets)

    @torch.no_grad()
    def compare_predictions(self, baseline: Tensor, modified: Tensor, targets: Tensor) -> Tensor:
        """Compare the next-token distributions of the features `baseline` and `modified`.

        Returns [3, ...]: the baseline loss, the modified loss, and KL(baseline || modified).
        """
        flat_targets, metrics, offset = targets.reshape(-1, 1), [], 0
        for baseline_log_probs, modified_log_probs in zip(
            self._iterate_log_probs(baseline), self._iterate_log_probs(modified), strict=True
        ):
            slice_targets = flat_targets[offset : offset + len(baseline_log_probs)]
            offset += len(slice_targets)
            baseline_loss = -baseline_log_probs.gather(1, slice_targets)
            modified_loss = -modified_log_probs.gather(1, slice_targets)
            log_ratio = baseline_log_probs - modified_log_probs
            kl = (baseline_log_probs.exp() * log_ratio).sum(-1, keepdim=True)
            metrics.append(torch.cat([baseline_loss, modified_loss, kl], 1))
        return torch.cat(metrics).T.reshape(3, *targets.shape)

    def compute_exact_loss(self, features: Tensor, targets: Tensor) -> Tensor:
        """A differentiable `compute_loss`. To save memory, backward recomputes the logits."""

        def compute_chunk_loss(features: Tensor, targets: Tensor) -> Tensor:
            return F.cross_entropy(self.compute_logits(features).float(), targets, reduction="none")

        flat_features, flat_targets = features.flatten(0, -2), targets.flatten()
        losses = [
            checkpoint(
                compute_chunk_loss,
                flat_features[chunk],
                flat_targets[chunk],
                use_reentrant=False,
                preserve_rng_state=False,
            )
            for chunk in self.split_into_chunks(flat_features)
        ]
        return torch.cat(losses).view(targets.shape)

    def estimate_sampled_loss(
        self,
        features: Tensor,
        targets: Tensor,
        candidates: Candidates,
        teacher: tuple[Tensor, float] | None = None,
    ) -> Tensor:
        """Return a differentiable estimate of `compute_loss` from the logits of `candidates`.

        For distillation, `teacher` holds the teacher's features, which broadcast to `features`,
        and the weight in [0, 1] of the cross-entropy against the teacher's distribution.
        """

        def compute_candidate_logits(features: Tensor) -> Tensor:
            # Without flattening, a non-contiguous batch copies the weight for each row.
            logits = self.compute_logits(features.flatten(0, -2), candidates.token_ids).float()
            return logits.add_(candidates.log_weight).view(*features.shape[:-1], -1)

        log_probs = compute_candidate_logits(features).log_softmax(-1)
        target_indices = candidates.index_by_token[targets]
        losses = -log_probs.gather(-1, target_indices[..., None])[..., 0]
        if teacher:
            teacher_features, teacher_weight = teacher
            teacher_probs = compute_candidate_logits(teacher_features).softmax(-1)
            losses = torch.lerp(losses, -(teacher_probs * log_probs).sum(-1), teacher_weight)
        return losses
