"""The interface of a PHi layer, independent of the recipe that built it."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from phi_core.layers.gaussian import Gaussian, compute_kl_divergence

NOISE_SEED = 20_250_313
"""Seeds the posterior's noise in evaluation and scoring, which makes them deterministic."""


class PhiLayer(nn.Module, ABC):
    """A bottleneck on the residual stream. Position 0, the attention sink, bypasses it.

    Tensors are [batch, time, features]. In a `LayerStack` they have one more leading axis.
    """

    config: dict[str, int]
    """The constructor's keyword arguments."""
    latent: int
    """The number of latent dimensions."""
    latent_mask: Tensor | None = None
    """In a `LayerStack`, [layers, 1, 1, latent]: 0.0 at the dimensions that are padding."""
    prior: nn.Module
    """Maps latents to the Gaussian at each position, using earlier positions only."""

    @abstractmethod
    def compute_posterior(self, states: Tensor) -> Gaussian:
        """Return q(z_t | h_t) for hidden states [batch, time, width]."""

    @abstractmethod
    def decode(self, latents: Tensor) -> Tensor:
        """Map latents [batch, time, latent] to hidden states [batch, time, width]."""

    @staticmethod
    def select_precision(states: Tensor) -> AbstractContextManager[object]:
        """Run matrix products in bf16 if `states` is bf16. The KL itself is always fp32."""
        if states.dtype != torch.bfloat16:
            return nullcontext()
        return torch.autocast(states.device.type, torch.bfloat16)

    def draw_noise(self, ids: Tensor, generator: torch.Generator) -> Tensor:
        """Return standard normal noise [batch, time - 1, latent] for token ids [batch, time]."""
        shape = len(ids), ids.shape[1] - 1, self.latent
        return torch.randn(shape, generator=generator, device=ids.device)

    def sample_latents(self, posterior: Gaussian, noise: Tensor) -> tuple[Gaussian, Tensor]:
        """Return `posterior` and its sample. Padding gets a zero latent and contributes no KL."""
        if (mask := self.latent_mask) is not None:
            posterior = Gaussian(posterior.mean * mask, posterior.log_var * mask)
            noise = noise * mask
        return posterior, posterior.sample(noise)

    def encode(self, states: Tensor, noise: Tensor) -> tuple[Gaussian, Tensor]:
        """Return the posterior and its sample [batch, time - 1, latent], from position 1."""
        with self.select_precision(states):
            posterior = self.compute_posterior(states[..., 1:, :].float())
        return self.sample_latents(posterior, noise)

    def compute_latents_and_phi(self, states: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return sampled latents [batch, time - 1, latent], and PHi [batch, time - 1] in nats.

        PHi is KL(posterior || prior). `noise` has the shape that `draw_noise` returns.
        """
        posterior, latents = self.encode(states, noise)
        with self.select_precision(states):
            prior = self.prior(latents)
        return latents, compute_kl_divergence(posterior, prior)

    def reconstruct_states(self, states: Tensor, latents: Tensor) -> Tensor:
        """Return the next block's input: `states` at position 0, then the decoded `latents`."""
        with self.select_precision(states):
            decoded = self.decode(latents)
        return torch.cat([states[..., :1, :], decoded.to(states.dtype)], -2)
