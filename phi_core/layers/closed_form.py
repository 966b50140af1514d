"""The optimal linear Gaussian bottleneck under a quadratic model of the loss."""

from dataclasses import dataclass

import torch
from torch import Tensor

MIN_DISTORTION, MAX_DISTORTION = 1e-4, 0.9
MIN_RELATIVE_VARIANCE = 1e-4
"""Eigenvalues of the covariance are clamped to this multiple of their median."""


@dataclass(frozen=True)
class ClosedForm:
    """The solution, in whitened directions that are sorted by descending `cost`."""

    whitening_matrix: Tensor
    """[width, width]: `(state - mean) @ whitening_matrix` has the identity covariance."""
    coloring_matrix: Tensor
    """[width, width]: the inverse of `whitening_matrix`."""
    cost: Tensor
    """[width]: a squared error of 1 in a direction increases the loss by half of this."""
    distortion: Tensor
    """[width]: the error variance allocated to each direction."""
    latent: int
    """The number of leading directions that are encoded."""


def solve_water_filling(covariance: Tensor, sensitivity: Tensor, water_level: float) -> ClosedForm:
    """Allocate distortion to the directions of the hidden state by reverse water-filling.

    Moments that are not finite give a NaN solution, so that the layer is reported as diverged.

    Args:
        covariance: The covariance of the hidden state, [width, width].
        sensitivity: The second moment of the loss gradient at the hidden state, [width, width].
        water_level: The increase in loss that is traded for one nat of KL.
    """
    if not (covariance.isfinite().all() and sensitivity.isfinite().all()):
        nan_matrix = torch.full_like(covariance, torch.nan)
        return ClosedForm(nan_matrix, nan_matrix, nan_matrix[0], nan_matrix[0], latent=1)
    variance, eigenvectors = torch.linalg.eigh(covariance.double())
    min_variance = (MIN_RELATIVE_VARIANCE * variance.median()).clamp(min=1e-12)
    std = variance.clamp(min=min_variance).sqrt()
    covariance_root = eigenvectors * std
    # Any rotation preserves whiteness. This one also diagonalizes the sensitivity.
    cost, rotation = torch.linalg.eigh(covariance_root.T @ sensitivity.double() @ covariance_root)
    cost, rotation = cost.flip(0).clamp(min=1e-30), rotation.flip(1)
    return ClosedForm(
        whitening_matrix=((eigenvectors / std) @ rotation).float(),
        coloring_matrix=(covariance_root @ rotation).T.float(),
        cost=cost.float(),
        distortion=(water_level / cost).clamp(MIN_DISTORTION, MAX_DISTORTION).float(),
        latent=max(1, int((cost > water_level / 2).sum())),
    )
