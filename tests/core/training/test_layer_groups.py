"""A layer that trains in a group gets the numbers that it would get alone."""

import pytest
import torch

import phi_core
from phi_core.layers.fast import FastLayer
from phi_core.layers.paper import PaperLayer
from phi_core.layers.stack import LayerStack
from phi_core.models.hooked_model import HookedModel
from phi_core.models.pretrained import Pretrained
from phi_core.progress import Monitor
from phi_core.schemas.sweep_specs import SweepSpec
from phi_core.sweeps.orchestration import train_layers
from phi_core.sweeps.runner import SweepRunner
from tests.support import tiny
from tests.support.tiny import InterruptingMonitor

CPU = torch.device("cpu")
LAYER_INDICES = [0, 1, 2]
UNEQUAL_LATENTS = {"kl_weight": 2}
"""A weight at which the closed form keeps a different number of dimensions at each depth."""


@pytest.fixture
def make_runner(model, corpus):
    def make(cache_bytes=None, **options):
        spec = SweepSpec(model="tiny", **tiny.SWEEP | UNEQUAL_LATENTS | options)
        return SweepRunner(spec, model, corpus, cache_bytes=cache_bytes, max_group_size=3)

    return make


def train_group(runner, monitors=None):
    outputs = runner.train_group(monitors or {index: Monitor() for index in LAYER_INDICES})
    return [result for result, _ in outputs.values()]


def get_fields(results):
    return [tiny.get_deterministic_fields(result) for result in results]


def assert_close_results(actual, expected, tolerance=1e-3):
    for result, reference in zip(actual, expected, strict=True):
        assert result.verdict == reference.verdict
        for name in ("objective", "mean_kl", "output_kl", "history_ratio", "swap_loss_delta"):
            assert getattr(result, name) == pytest.approx(getattr(reference, name), abs=tolerance)


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_stack_matches_each_layer_in_output_and_gradient(recipe):
    torch.manual_seed(0)
    layers = [
        FastLayer(16, size, 32, 1) if recipe == "fast" else PaperLayer(16) for size in (5, 12, 9)
    ]
    for layer in layers:
        for tensor in layer.state_dict().values():
            tensor += 0.1 * torch.rand_like(tensor)
    stack = LayerStack(layers, CPU)
    states, noise = torch.randn(3, 2, 8, 16), torch.randn(2, 7, 16)

    def compute_loss(layer, states):
        latents, phi = layer.compute_latents_and_phi(states, noise[..., : layer.latent])
        return phi.sum((-2, -1)) + layer.reconstruct_states(states, latents).square().sum(
            (-3, -2, -1)
        )

    losses = compute_loss(stack.module, states)
    losses.sum().backward()
    for position, layer in enumerate(layers):
        loss = compute_loss(layer, states[position])
        loss.backward()
        torch.testing.assert_close(losses[position], loss)
        torch.testing.assert_close(stack.export_layer(position).state_dict(), layer.state_dict())
        for name, parameter in stack.module.named_parameters():
            expected = layer.get_parameter(name).grad
            actual = stack.read_slice(name, parameter.grad, position)
            torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)
            assert parameter.grad[position].count_nonzero() == actual.count_nonzero()


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_grouped_layers_match_layers_trained_alone(make_runner, recipe):
    options = {"recipe": recipe, "steps": 12, "seeds": 2}
    grouped, single = train_group(make_runner(**options)), make_runner(**options)
    assert_close_results(grouped, [single.train(index)[0] for index in LAYER_INDICES])
    assert recipe == "paper" or len({result.latent_dims for result in grouped}) > 1


def test_only_the_drifted_layers_of_a_group_are_distilled(make_runner):
    options = {"steps": 60, "kl_weight": 1}
    free = train_group(make_runner(**options, limits={"output_kl": 50}))
    lowest, second_lowest, _ = sorted(result.output_kl for result in free)
    options["limits"] = {"output_kl": (lowest + second_lowest) / 2}
    grouped, single = train_group(make_runner(**options)), make_runner(**options)
    assert sorted(bool(result.anchored) for result in grouped) == [False, True, True]
    expected = [single.train(index)[0] for index in LAYER_INDICES]
    assert_close_results(grouped, expected, tolerance=0.01)


def test_uncached_states_give_a_group_the_same_numbers(make_runner):
    assert get_fields(train_group(make_runner(0))) == get_fields(train_group(make_runner()))


@pytest.mark.parametrize("reports", [(5, 5, 5), (15, 15, 15), (15, 5, 13), (None, 15, 12)])
def test_group_resumes_exactly_from_checkpoints_at_any_steps(make_runner, reports):
    expected, monitors = train_group(make_runner(steps=6)), {}
    for index, report_count in enumerate(reports):
        monitors[index] = InterruptingMonitor(-1)
        if report_count:
            stopped = {each: InterruptingMonitor(report_count) for each in LAYER_INDICES}
            with pytest.raises(KeyboardInterrupt):
                train_group(make_runner(steps=6), stopped)
            monitors[index].checkpoints = stopped[index].checkpoints
            assert monitors[index].checkpoints
    assert get_fields(train_group(make_runner(steps=6), monitors)) == get_fields(expected)


def test_group_uses_the_checkpoint_of_a_layer_that_is_ahead(make_runner):
    other_weight = InterruptingMonitor(24)
    with pytest.raises(KeyboardInterrupt):
        make_runner(steps=8, kl_weight=2.001, seed=0).train(1, other_weight)
    expected = make_runner(steps=8, kl_weight=2.001).train(1)[0]
    resumed = train_group(make_runner(steps=8), {0: Monitor(), 1: other_weight})
    assert resumed[1].curve[:3] == expected.curve[:3] != make_runner(steps=8).train(1)[0].curve[:3]


def test_diverged_layer_does_not_affect_its_group(make_runner):
    expected, runner = train_group(make_runner()), make_runner()
    runner.prepare()
    load_statistics = runner.data.load_statistics

    def load_overflowed_statistics(model, batches, layer_index):
        statistics = load_statistics(model, batches, layer_index)
        if layer_index == 1:
            statistics.covariance.fill_(torch.inf)
        return statistics

    runner.data.load_statistics = load_overflowed_statistics
    results = train_group(runner)
    assert results[1].verdict == "diverged"
    assert_close_results(results[::2], expected[::2])


@pytest.mark.parametrize(
    ("model_type", "changes", "supported"),
    [
        ("llama", {}, True),
        ("gpt2", {}, True),
        ("gpt_neox", {}, True),
        ("gemma2", {"sliding_window": 4}, True),
        ("bloom", {}, False),  # Its ALiBi tensor has the batch size folded into the heads.
    ],
)
def test_group_support_is_detected_at_load(model_type, changes, supported):
    hooked_model = HookedModel(Pretrained(tiny.make_model(model_type, **changes)), CPU)
    assert hooked_model.supports_groups == supported
    ids, layer_indices = torch.randint(300, (3, 20)), LAYER_INDICES if supported else [1]
    states = hooked_model.compute_group_states(ids, layer_indices)
    states = states + torch.randn_like(states)
    expected = [
        hooked_model.compute_final_hidden_states(ids, start)
        for start in zip(layer_indices, states, strict=True)
    ]
    actual = hooked_model.compute_group_features(ids, layer_indices, states)
    torch.testing.assert_close(actual, torch.stack(expected), atol=1e-4, rtol=1e-4)


class TokenDependentBlock(torch.nn.Linear):
    def forward(self, state, embedding):
        return state + super().forward(state) + 1e-2 * embedding


class TokenDependentModel(torch.nn.Module):
    """Passes the embedding to every block, so recorded arguments would be wrong."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = (
            torch.nn.Embedding(tiny.VOCAB_SIZE, 16),
            torch.nn.Linear(16, tiny.VOCAB_SIZE),
        )
        self.blocks = torch.nn.ModuleList(TokenDependentBlock(16, 16) for _ in range(3))

    def forward(self, ids):
        state = embedding = self.embed(ids)
        for block in self.blocks:
            state = block(state, embedding)
        return self.head(state)


def test_model_with_token_dependent_arguments_gets_groups_of_one(tokenizer, corpus):
    torch.manual_seed(0)
    model = phi_core.LoadedModel.wrap(TokenDependentModel(), tokenizer, "plain")
    runner = SweepRunner(SweepSpec(model="plain", **tiny.SWEEP), model, corpus, max_group_size=3)
    assert runner.select_group(LAYER_INDICES) == [0]
    assert runner.train(0)[0].leak > 0


def test_failed_group_is_halved_and_only_the_failing_layer_is_lost(make_runner):
    runner, groups = make_runner(), []
    train = runner.train_group

    def fail_at_layer_one(monitors):
        groups.append(list(monitors))
        if 1 in monitors:
            raise RuntimeError("injected")
        return train(monitors)

    runner.train_group = fail_at_layer_one
    results = [result for result, _ in train_layers(runner, LAYER_INDICES)]
    assert groups == [[0, 1, 2], [0], [1], [2]]
    assert [result.status for result in results] == ["succeeded", "failed", "succeeded"]


def test_sweep_with_only_failed_layers_names_the_cause(model, corpus, monkeypatch):
    def fail(*_):
        raise RuntimeError("injected")

    monkeypatch.setattr(SweepRunner, "train_group", fail)
    with pytest.raises(ValueError, match=r"Layer 1 failed.*injected"):
        phi_core.sweep(model, corpus, layers=[1], **tiny.SWEEP).instrument()
