"""Diagonal Gaussians over the latent."""

from typing import NamedTuple

from torch import Tensor


class Gaussian(NamedTuple):
    """The mean and the log-variance of each dimension, both [..., latent]."""

    mean: Tensor
    log_var: Tensor

    def sample(self, noise: Tensor) -> Tensor:
        """Return a reparameterized sample, for standard normal `noise`."""
        return self.mean + (0.5 * self.log_var).exp() * noise


def compute_kl_divergence(posterior: Gaussian, prior: Gaussian) -> Tensor:
    """Return KL(posterior || prior) in nats, summed over the last dimension."""
    log_var_ratio = posterior.log_var - prior.log_var
    variance_term = log_var_ratio.exp() - log_var_ratio
    mean_term = (posterior.mean - prior.mean).square() * (-prior.log_var).exp()
    return 0.5 * (variance_term + mean_term - 1).sum(-1)
