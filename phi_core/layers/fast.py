"""The closed-form bottleneck with learned corrections, all of which are initialized to zero."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from phi_core.layers.base import PhiLayer
from phi_core.layers.closed_form import ClosedForm
from phi_core.layers.gaussian import Gaussian
from phi_core.layers.priors import RecallPrior, make_zero_linear

MAX_DENOISER_WIDTH = 1024
GAIN_WIDTH = 64
INITIAL_GATE_LOGIT = 2.0
"""The gate's logit at initialization. The gate is normalized to be 1 there."""
MAX_RMS = 4.0
"""Limits a whitened state's RMS, so that an activation outlier cannot dominate a text's PHi."""


def _make_zero_mlp(input_size: int, hidden_size: int, output_size: int) -> nn.Module:
    """Return an MLP whose output is initially zero."""
    return nn.Sequential(
        nn.Linear(input_size, hidden_size), nn.GELU(), make_zero_linear(hidden_size, output_size)
    )


def _apply_matrix(vectors: Tensor, matrix: Tensor) -> Tensor:
    """`vectors @ matrix`, where a stack's `matrix` [layers, inputs, outputs] is not broadcast."""
    return torch.unflatten(vectors.flatten(-3, -2) @ matrix, -2, vectors.shape[-3:-1])


class FastLayer(PhiLayer):
    """A variational bottleneck initialized from the closed-form linear solution.

    The parameter names are keys of `instrument.json`, and the attribute names are keys of
    `layer.safetensors`.

    Args:
        width: The size of the hidden state.
        latent: The number of latent dimensions.
        prior_width: The width of the prior's Transformer.
        prior_blocks: The number of blocks in the prior's Transformer.

    The `gain` MLP predicts a per-token scale for the posterior mean, and an offset for its
    log-variance. Where the state does not help to predict the text, as in noise, the optimal
    posterior carries almost no information. A linear posterior cannot adapt in that way, so it
    gives noise the highest PHi.
    """

    mean: Tensor
    """[width]: the mean hidden state."""
    whiten: Tensor
    """`ClosedForm.whitening_matrix`."""
    colour: Tensor
    """`ClosedForm.coloring_matrix`."""
    distortion: Tensor
    """`ClosedForm.distortion`."""

    def __init__(self, width: int, latent: int, prior_width: int, prior_blocks: int) -> None:
        super().__init__()
        self.latent = latent
        self.config = {
            "width": width,
            "latent": latent,
            "prior_width": prior_width,
            "prior_blocks": prior_blocks,
        }
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("whiten", torch.eye(width))
        self.register_buffer("colour", torch.eye(width))
        self.register_buffer("distortion", torch.full((width,), 0.5))
        self.encoder = make_zero_linear(width, latent)
        self.decoder = make_zero_linear(latent, width)
        self.denoiser = _make_zero_mlp(latent, min(2 * width, MAX_DENOISER_WIDTH), width)
        self.shift = nn.Parameter(torch.zeros(width))
        self.log_var = nn.Parameter(torch.zeros(latent))
        self.gain = _make_zero_mlp(width, GAIN_WIDTH, 2)
        self.prior = RecallPrior(latent, prior_width, prior_blocks)

    def initialize_from(self, mean: Tensor, closed_form: ClosedForm) -> None:
        """Copy the mean hidden state [width] and `closed_form` into the buffers."""
        self.mean.copy_(mean)
        self.whiten.copy_(closed_form.whitening_matrix)
        self.colour.copy_(closed_form.coloring_matrix)
        self.distortion.copy_(closed_form.distortion)

    def add_to_decoder_diagonal(self, offset: float) -> None:
        """Increase each latent's decoder weight by `offset`, in units of sqrt(distortion)."""
        diagonal = self.decoder.weight.detach().diagonal(dim1=-2, dim2=-1)
        diagonal.add_(offset if self.latent_mask is None else offset * self.latent_mask[:, 0, 0])

    def whiten_states(self, states: Tensor) -> Tensor:
        """Center and whiten `states` [batch, time, width], and limit their RMS to `MAX_RMS`."""
        whitened = _apply_matrix(states - self.mean, self.whiten).float()
        norm: Tensor = whitened.norm(dim=-1, keepdim=True)
        return whitened * (MAX_RMS * math.sqrt(whitened.shape[-1]) / norm).clamp(max=1)

    def compute_whitened_posterior(self, whitened: Tensor, *, gain: bool = True) -> Gaussian:
        """Return the posterior for a result of `whiten_states`. `gain` enables the gain MLP."""
        distortion = self.distortion[..., : self.latent]
        linear_mean = (1 - distortion).sqrt() * whitened[..., : self.latent]
        # Corrections are in units of sqrt(distortion), so one learning rate suits all directions.
        mean = linear_mean + distortion.sqrt() * self.encoder(whitened)
        log_var = distortion.log() + self.log_var
        if gain:
            mean_gate_logit, log_var_offset = self.gain(whitened).float().split(1, -1)
            gate = (mean_gate_logit + INITIAL_GATE_LOGIT).sigmoid() * (
                1 + math.exp(-INITIAL_GATE_LOGIT)
            )
            mean = mean * gate
            log_var = log_var + log_var_offset
        return Gaussian(mean, log_var.expand_as(mean))

    def decode_to_whitened(self, latents: Tensor) -> Tensor:
        """Map latents [batch, time, latent] to whitened states [batch, time, width]."""
        scaled_latents = (1 - self.distortion[..., : self.latent]).sqrt() * latents
        linear_estimate = F.pad(scaled_latents, (0, self.mean.shape[-1] - self.latent))
        correction: Tensor = self.shift + self.decoder(latents) + self.denoiser(latents)
        return linear_estimate + self.distortion.sqrt() * correction

    def compute_posterior(self, states: Tensor) -> Gaussian:
        return self.compute_whitened_posterior(self.whiten_states(states))

    def decode(self, latents: Tensor) -> Tensor:
        return self.mean + _apply_matrix(self.decode_to_whitened(latents), self.colour)
