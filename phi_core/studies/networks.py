"""The networks that the automata study trains from scratch, and their priors.

The attribute names of submodules are tensor keys in stored checkpoints, and must not change.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from phi_core.layers.gaussian import Gaussian
from phi_core.layers.paper import PaperLayer
from phi_core.layers.priors import TransformerBlock, shift_right
from phi_core.schemas.automata_presets import Preset
from phi_core.schemas.choices import Architecture
from phi_core.studies.languages import VOCABULARY_SIZE

NGRAM_BACKOFF_PSEUDOCOUNT = 2.0
"""The weight of the next lower order's distribution, in counts."""
NGRAM_PROBABILITY_FLOOR = 0.01
NGRAM_FEATURE_SCALE = 0.4
INITIAL_POSTERIOR_LOG_VAR = -3.0


class LSTMBlock(nn.Module):
    """A pre-norm LSTM with an output projection, `mix`, and a residual connection."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.mix = nn.Linear(width, width, bias=False)

    def forward(self, hidden_states: Tensor) -> Tensor:
        lstm_outputs, _ = self.lstm(self.norm(hidden_states))
        outputs: Tensor = hidden_states + self.mix(lstm_outputs)
        return outputs


def _build_block(architecture: Architecture, width: int) -> nn.Module:
    return LSTMBlock(width) if architecture == "lstm" else TransformerBlock(width, 2 * width)


def concatenate_lags(sequence: Tensor, lag_count: int) -> Tensor:
    """Map [batch, time, features] to [batch, time, lag_count * features], starting at lag 0."""
    return torch.cat([shift_right(sequence, lag) for lag in range(lag_count)], -1)


def compute_ngram_features(ids: Tensor, order_count: int) -> Tensor:
    """In-context n-gram predictions, [batch, time, order_count * VOCABULARY_SIZE].

    Order n, from 0, counts the tokens that followed earlier occurrences of the last n tokens of
    `ids` [batch, time]. Its feature is the log-probability, smoothed by backoff to order n - 1
    and shifted to be non-negative. Nothing is learned.
    """
    length = ids.shape[1]
    next_tokens = F.one_hot(ids.roll(-1, 1), VOCABULARY_SIZE).float()
    is_same_token = (ids[:, :, None] == ids[:, None, :]).float()
    # The diagonal is excluded, because the token after the current position is the target.
    context_matches = torch.ones(length, length, device=ids.device).tril(-1)
    probabilities = torch.full_like(next_tokens, 1 / VOCABULARY_SIZE)
    features = []
    for order in range(order_count):
        if order:
            lag = order - 1
            is_same_lagged_token = F.pad(is_same_token, (lag, 0, lag, 0))[:, :length, :length]
            context_matches = context_matches * is_same_lagged_token
        counts = context_matches @ next_tokens
        total_counts = counts.sum(-1, keepdim=True) + NGRAM_BACKOFF_PSEUDOCOUNT
        probabilities = (counts + NGRAM_BACKOFF_PSEUDOCOUNT * probabilities) / total_counts
        log_probabilities = (probabilities + NGRAM_PROBABILITY_FLOOR).log()
        features.append(log_probabilities - math.log(NGRAM_PROBABILITY_FLOOR))
    return torch.cat(features, -1)


class Network(nn.Module):
    """A causal language model whose forward pass can be split after any block."""

    def __init__(self, architecture: Architecture, preset: Preset) -> None:
        super().__init__()
        self.preset = preset
        input_size = (preset.lag_count + preset.ngram_order_count) * VOCABULARY_SIZE
        self.embed = nn.Linear(input_size, preset.width)
        nn.init.normal_(self.embed.weight, std=preset.lag_count**-0.5)
        self.blocks = nn.Sequential(
            *(_build_block(architecture, preset.width) for _ in range(preset.block_count))
        )
        self.head = nn.Sequential(
            nn.RMSNorm(preset.width), nn.Linear(preset.width, VOCABULARY_SIZE)
        )

    def compute_hidden_states(self, ids: Tensor, layer_index: int) -> Tensor:
        """The output [batch, time, width] of block `layer_index`, for `ids` [batch, time]."""
        one_hot_tokens = F.one_hot(ids, VOCABULARY_SIZE).float()
        features = [concatenate_lags(one_hot_tokens, self.preset.lag_count)]
        if self.preset.ngram_order_count:
            ngram_features = compute_ngram_features(ids, self.preset.ngram_order_count)
            features.append(NGRAM_FEATURE_SCALE * ngram_features)
        embeddings = self.embed(torch.cat(features, -1)).float()
        hidden_states: Tensor = self.blocks[: layer_index + 1](embeddings)
        return hidden_states

    def compute_logits(self, hidden_states: Tensor, layer_index: int) -> Tensor:
        """The logits [batch, time, VOCABULARY_SIZE], from the output of block `layer_index`."""
        logits: Tensor = self.head(self.blocks[layer_index + 1 :](hidden_states))
        return logits


class Prior(nn.Module):
    """Predicts each latent from the earlier ones, with one block of the model's architecture."""

    def __init__(self, architecture: Architecture, preset: Preset) -> None:
        super().__init__()
        self.lag_count = preset.lag_count
        self.network = nn.Sequential(
            nn.Linear(preset.lag_count * preset.latent_size, preset.prior_width),
            _build_block(architecture, preset.prior_width),
            nn.RMSNorm(preset.prior_width),
            nn.Linear(preset.prior_width, 2 * preset.latent_size),
        )

    def forward(self, latents: Tensor) -> Gaussian:
        previous_latents = concatenate_lags(shift_right(latents), self.lag_count)
        mean, log_var = self.network(previous_latents).float().chunk(2, -1)
        return Gaussian(mean, log_var.clamp(-5, 10))


def build_phi_layer(architecture: Architecture, preset: Preset) -> PaperLayer:
    layer = PaperLayer(preset.width, preset.latent_size, Prior(architecture, preset))
    # A high initial posterior variance would slow the training of all blocks below the layer.
    nn.init.constant_(layer.encoder.bias[preset.latent_size :], INITIAL_POSTERIOR_LOG_VAR)
    return layer
