"""Autoregressive priors p(z_t | z_<t), which map latents [batch, time, latent] to a `Gaussian`.

The names of module attributes are keys of `layer.safetensors`, so they cannot change.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from phi_core.layers.gaussian import Gaussian

HEAD_WIDTH = 64
RECALL_WIDTH = 64
RECALL_CONTEXT_LENGTH = 3
"""The number of preceding latents from which the induction head builds a query."""
RECALL_GATE_OFFSET = -2
"""Added to the gate's logit, so that the recalled latent initially has a weight of 0.12."""


def shift_right(sequence: Tensor, steps: int = 1) -> Tensor:
    """Delay `sequence` [batch, time, features] by `steps` positions, padding with zeros."""
    return F.pad(sequence, (0, 0, steps, 0))[..., : sequence.shape[-2], :]


def make_zero_linear(input_size: int, output_size: int, *, bias: bool = False) -> nn.Linear:
    """Return a linear map whose parameters are initialized to zero."""
    linear = nn.Linear(input_size, output_size, bias=bias)
    for parameter in linear.parameters():
        nn.init.zeros_(parameter)
    return linear


class TransformerBlock(nn.Module):
    """A pre-norm Transformer block: causal attention with ALiBi biases, and a SwiGLU MLP."""

    def __init__(self, width: int, mlp_width: int) -> None:
        super().__init__()
        self.head_count = width // HEAD_WIDTH if width % HEAD_WIDTH == 0 else 1
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.mix = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 2 * mlp_width, bias=False)
        self.down = nn.Linear(mlp_width, width, bias=False)

    def _compute_alibi_bias(self, length: int, device: torch.device) -> Tensor:
        """Return the attention bias [heads, length, length], which is -inf for later keys."""
        positions = torch.arange(length, device=device, dtype=torch.float32)
        distance = positions[:, None] - positions
        slopes = torch.exp2(
            -8 * torch.arange(1, self.head_count + 1, device=device) / self.head_count
        )
        return -slopes[:, None, None] * distance.masked_fill(distance < 0, torch.inf)

    def _compute_attention(self, states: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(states)).unflatten(-1, (3, self.head_count, -1))
        # All leading axes become one batch axis: each is [batch, heads, time, features].
        query, key, value = qkv.flatten(0, -5).permute(2, 0, 3, 1, 4).contiguous()
        bias = self._compute_alibi_bias(states.shape[-2], states.device).to(query.dtype)
        if query.is_cpu and query.dtype == torch.bfloat16:  # The fused kernel is no faster here.
            scores = (query / math.sqrt(query.shape[-1])) @ key.mT + bias
            attended = scores.softmax(-1) @ value
        else:
            attended = F.scaled_dot_product_attention(query, key, value, bias[None])
        output: Tensor = self.mix(attended.transpose(1, 2).reshape(states.shape))
        return output

    def forward(self, states: Tensor) -> Tensor:
        """Map `states` [..., time, width] to the same shape."""
        states = states + self._compute_attention(states)
        gate, value = self.up(self.mlp_norm(states)).chunk(2, -1)
        output: Tensor = states + self.down(F.silu(gate) * value)
        return output


class AttentionPrior(nn.Module):
    """The paper's prior: one Transformer block as wide as the latent."""

    def __init__(self, latent_size: int) -> None:
        super().__init__()
        self.block = TransformerBlock(latent_size, 8 * latent_size // 3)
        self.norm = nn.RMSNorm(latent_size)
        self.out = nn.Linear(latent_size, 2 * latent_size)

    def forward(self, latents: Tensor) -> Gaussian:
        states = self.norm(self.block(shift_right(latents)))
        mean, log_var = self.out(states).float().chunk(2, -1)
        return Gaussian(mean, log_var.clamp(-5, 10))


class InductionHead(nn.Module):
    """Attends to earlier positions with a similar preceding context, and copies their latents."""

    def __init__(self, latent_size: int) -> None:
        super().__init__()
        self.embed = nn.Linear(latent_size, RECALL_CONTEXT_LENGTH * RECALL_WIDTH, bias=False)
        self.log_sharpness = nn.Parameter(torch.tensor(math.log(12.0)))

    def forward(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """Return the recalled latents [batch, time, latent], and match features [batch, time, 2].

        The features are the attention-weighted cosine similarity and the sum of squared weights.
        """
        embeddings = self.embed(latents).chunk(RECALL_CONTEXT_LENGTH, -1)
        lagged = [shift_right(embedding, lag) for lag, embedding in enumerate(embeddings, 1)]
        query = F.normalize(torch.stack(lagged).sum(0).float(), dim=-1, eps=1e-3)
        similarity = (query @ query.mT).float()
        # Strictly earlier positions only: the diagonal would leak the prior's target.
        is_earlier = similarity.new_ones(similarity.shape[-2:], dtype=torch.bool).tril(-1)
        scores = (similarity * self.log_sharpness.exp()).masked_fill(~is_earlier, -1e4)
        weights = scores.softmax(-1) * is_earlier
        match_features = torch.stack([(weights * similarity).sum(-1), weights.square().sum(-1)], -1)
        return weights @ latents, match_features


class RecallPrior(nn.Module):
    """A small Transformer. A gate interpolates its mean toward an induction head's output."""

    def __init__(self, latent_size: int, width: int, block_count: int) -> None:
        super().__init__()
        self.recall = InductionHead(latent_size)
        self.read = nn.Linear(2 * latent_size, width)
        self.read_strength = nn.Linear(2, width, bias=False)
        self.blocks = nn.Sequential(
            *(TransformerBlock(width, 2 * width) for _ in range(block_count))
        )
        self.norm = nn.RMSNorm(width)
        self.out = make_zero_linear(width, 2 * latent_size, bias=True)
        self.gate = make_zero_linear(width, 1, bias=True)
        self.carry = make_zero_linear(latent_size, latent_size)

    def forward(self, latents: Tensor) -> Gaussian:
        previous_latents = shift_right(latents)
        recalled, match_features = self.recall(latents)
        states = self.read(torch.cat([previous_latents, recalled], -1)).float()
        states = self.norm(self.blocks(states + self.read_strength(match_features)))
        mean, log_var = self.out(states).float().chunk(2, -1)
        gate = (self.gate(states).float() + RECALL_GATE_OFFSET).sigmoid()
        mean = torch.lerp(mean + self.carry(previous_latents), recalled.float(), gate)
        return Gaussian(mean, log_var.clamp(-12, 8))
