import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal

from phi_core.layers.closed_form import solve_water_filling
from phi_core.layers.fast import FastLayer
from phi_core.layers.gaussian import Gaussian, compute_kl_divergence
from phi_core.layers.paper import PaperLayer
from phi_core.training.statistics import (
    MIN_TOKENS_PER_DIMENSION,
    RunningCovariance,
    Statistics,
    apply_diagonal_shrinkage,
    compute_shrinkage_weight,
)


@pytest.fixture(params=["fast", "paper"])
def layer(request):
    torch.manual_seed(0)
    phi_layer = FastLayer(16, 10, 32, 2) if request.param == "fast" else PaperLayer(16)
    for parameter in phi_layer.parameters():  # Zero weights would hide a causality violation.
        parameter.data += 0.2 * torch.randn_like(parameter)
    return phi_layer.requires_grad_(False)


@given(st.integers(0, 10_000))
def test_kl_matches_torch_distributions(seed):
    values = torch.randn(4, 3, 7, generator=torch.Generator().manual_seed(seed)).double() * 2
    posterior, prior = Gaussian(*values[:2]), Gaussian(*values[2:])
    normals = (Normal(mean, (log_var / 2).exp()) for mean, log_var in (posterior, prior))
    torch.testing.assert_close(
        compute_kl_divergence(posterior, prior), torch.distributions.kl_divergence(*normals).sum(-1)
    )


def test_kl_of_the_documented_example():
    posterior, prior = (
        Gaussian(torch.ones(1), torch.full((1,), -2.0)),
        Gaussian(torch.zeros(1), torch.zeros(1)),
    )
    assert compute_kl_divergence(posterior, prior).item() == pytest.approx(1 + math.exp(-2) / 2)


@pytest.mark.parametrize("position", [0, 1, 2, 5, 10])
def test_prior_depends_only_on_earlier_latents(layer, position):
    latents = torch.randn(2, 12, layer.latent)
    changed = latents.clone()
    changed[:, position] += 3
    for before, after in zip(layer.prior(latents), layer.prior(changed), strict=True):
        assert torch.equal(before[:, : position + 1], after[:, : position + 1])
        assert not torch.equal(before[:, position + 1], after[:, position + 1])


def test_later_token_does_not_change_earlier_phi(instrument):
    hooked_model, layer = instrument.model.hooked_model, instrument.layer
    ids = torch.randint(1, 300, (1, 20))
    changed = ids.clone()
    changed[0, 12] += 1
    noise = torch.randn(1, 19, layer.latent)
    before, after = (
        layer.compute_latents_and_phi(hooked_model.compute_hidden_states(token_ids, 1), noise)[1]
        for token_ids in (ids, changed)
    )
    assert torch.equal(before[:, :11], after[:, :11])
    assert before[0, 11] != after[0, 11]


def test_first_position_bypasses_the_layer(layer):
    states, noise = torch.randn(2, 6, 16), torch.randn(2, 5, layer.latent)
    outlier_states = states.clone()
    outlier_states[:, 0] *= 1e4
    latents, phi = layer.compute_latents_and_phi(outlier_states, noise)
    assert torch.equal(phi, layer.compute_latents_and_phi(states, noise)[1])
    assert torch.equal(
        layer.reconstruct_states(outlier_states, latents)[:, 0], outlier_states[:, 0]
    )


def test_activation_outlier_does_not_dominate_mean_phi():
    layer = FastLayer(16, 16, 32, 1).requires_grad_(False)
    states, noise = torch.randn(1, 101, 16), torch.randn(1, 100, 16)
    baseline_phi = layer.compute_latents_and_phi(states, noise)[1].mean()
    states[0, 50] *= 1e4
    assert layer.compute_latents_and_phi(states, noise)[1].mean() < 1.5 * baseline_phi


def test_water_filling_whitens_and_allocates_distortion_by_cost():
    torch.manual_seed(0)
    states, gradients = torch.randn(2, 8, 40)
    covariance, sensitivity = states @ states.T / 40, gradients @ gradients.T / 40
    closed_form = solve_water_filling(covariance, sensitivity, water_level=0.8)
    tolerances = {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(
        closed_form.whitening_matrix.T @ covariance @ closed_form.whitening_matrix,
        torch.eye(8),
        **tolerances,
    )
    torch.testing.assert_close(
        closed_form.coloring_matrix @ sensitivity @ closed_form.coloring_matrix.T,
        closed_form.cost.diag(),
        **tolerances,
    )
    torch.testing.assert_close(closed_form.distortion, (0.8 / closed_form.cost).clamp(max=0.9))
    assert 1 < closed_form.latent == (closed_form.cost > 0.4).sum() < 8
    assert solve_water_filling(covariance, sensitivity, water_level=1e9).latent == 1


def test_diagonal_shrinkage_improves_the_objective_for_small_samples():
    torch.manual_seed(0)
    width, sample_size, water_level = 64, 96, 0.05
    states, gradients = torch.randn(2, 4000, width) * torch.rand(2, 1, width).add(0.2)

    def estimate_statistics(token_count):
        sample, sample_gradients = states[:token_count], gradients[:token_count]
        sensitivity = sample_gradients.T @ sample_gradients / token_count
        return Statistics(sample.mean(0), sample.T.cov(), sensitivity, torch.ones(1))

    population = estimate_statistics(4000)

    def compute_population_objective(statistics):
        closed_form = solve_water_filling(
            statistics.covariance, statistics.sensitivity, water_level
        )
        variance = (
            closed_form.whitening_matrix.T @ population.covariance @ closed_form.whitening_matrix
        ).diag()
        cost = (
            closed_form.coloring_matrix @ population.sensitivity @ closed_form.coloring_matrix.T
        ).diag()
        distortion = closed_form.distortion
        error = distortion**2 * variance + distortion * (1 - distortion)
        rate = ((1 - distortion) * variance / distortion + 1).log()
        return (cost * error + water_level * rate).sum() / 2

    unregularized = compute_population_objective(estimate_statistics(sample_size))
    optimal = compute_population_objective(population)
    covariance = RunningCovariance(width, states.device)
    for chunk in states.split(500):
        covariance.add(chunk)
    weight = compute_shrinkage_weight(sample_size, width)
    shrunk_statistics = apply_diagonal_shrinkage(
        estimate_statistics(sample_size), covariance, weight
    )
    regularized = compute_population_objective(shrunk_statistics)
    assert regularized - optimal < (unregularized - optimal) / 4
    assert compute_shrinkage_weight(MIN_TOKENS_PER_DIMENSION * width, width) == 0
