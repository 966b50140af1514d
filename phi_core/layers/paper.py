"""The layer of the PHi paper."""

from torch import Tensor, nn

from phi_core.layers.base import PhiLayer
from phi_core.layers.gaussian import Gaussian
from phi_core.layers.priors import AttentionPrior


class PaperLayer(PhiLayer):
    """A linear posterior and a linear decoder.

    Args:
        width: The size of the hidden state.
        latent: The number of latent dimensions. 0 means `width`.
        prior: The prior module. None means an `AttentionPrior`.
    """

    def __init__(self, width: int, latent: int = 0, prior: nn.Module | None = None) -> None:
        super().__init__()
        self.config, self.latent = {"width": width}, latent or width
        self.encoder = nn.Linear(width, 2 * self.latent)
        self.decoder = nn.Linear(self.latent, width)
        self.prior = prior or AttentionPrior(self.latent)

    def compute_posterior(self, states: Tensor) -> Gaussian:
        mean, log_var = self.encoder(states).float().chunk(2, -1)
        return Gaussian(mean, log_var.clamp(-5, 10))

    def decode(self, latents: Tensor) -> Tensor:
        states: Tensor = self.decoder(latents)
        return states
