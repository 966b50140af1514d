import random

import pytest
import torch
from torch import nn

import phi_core
from phi_core.errors import InputError
from phi_core.evaluation.evaluator import LayerEvaluator
from phi_core.evaluation.verdict import compute_verdict
from phi_core.layers.gaussian import Gaussian
from phi_core.schemas.sweep_specs import Limits, SweepSpec
from phi_core.schemas.training_config import FastConfig
from phi_core.sweeps.budgets import MAX_EPOCHS, make_plan
from phi_core.sweeps.runner import SweepRunner
from phi_core.training.recipes import Fast
from tests.support import tiny
from tests.support.tiny import InterruptingMonitor


@pytest.fixture
def make_runner(model, corpus):
    def make(cache_bytes=2**30, blob_store=None, **options):
        spec = SweepSpec(model="tiny", **tiny.SWEEP | options)
        return SweepRunner(spec, model, corpus, blob_store, cache_bytes)

    return make


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_train_is_deterministic_for_seed(make_runner, recipe):
    first, again, other = (make_runner(recipe=recipe, seed=seed).train(1)[0] for seed in (3, 3, 4))
    assert tiny.get_deterministic_fields(first) == tiny.get_deterministic_fields(again)
    assert first.mean_kl != other.mean_kl


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_training_lowers_the_held_out_objective(make_runner, recipe):
    curve = make_runner(recipe=recipe, steps=100, limits={"output_kl": 50}).train(1)[0].curve
    assert curve[-1].step == 100 and curve[-1].objective < curve[0].objective - 0.02


def test_cached_stepped_and_recomputed_states_give_the_same_numbers(make_runner):
    stepped, bounded = make_runner(), make_runner(cache_bytes=100_000, layers=[2])
    stepped.train(0)
    assert tiny.get_deterministic_fields(stepped.train(2)[0]) == tiny.get_deterministic_fields(
        bounded.train(2)[0]
    )
    bounded_bytes = bounded.training_cache.used_bytes + bounded.evaluation_cache.used_bytes
    assert 0 < bounded_bytes <= 100_000 < stepped.training_cache.used_bytes


def test_a_later_sweep_reuses_prepared_data(make_runner, monkeypatch):
    blob_store = {}
    expected = make_runner(blob_store=blob_store).train(1)[0]
    monkeypatch.setattr("phi_core.sweeps.runner.draw_windows", None)
    monkeypatch.setattr("phi_core.training.statistics._compute_states_and_gradients", None)
    assert tiny.get_deterministic_fields(
        make_runner(blob_store=blob_store).train(1)[0]
    ) == tiny.get_deterministic_fields(expected)


@pytest.mark.parametrize("after", [3, 12, 15, 18])
def test_training_resumes_to_the_same_numbers(make_runner, after):
    monitor, uninterrupted = InterruptingMonitor(after), InterruptingMonitor(-1)
    expected = make_runner(steps=6).train(1, uninterrupted)[0]
    with pytest.raises(KeyboardInterrupt):
        make_runner(steps=6).train(1, monitor)
    assert tiny.get_deterministic_fields(
        make_runner(steps=6).train(1, monitor)[0]
    ) == tiny.get_deterministic_fields(expected)
    assert (
        monitor.reports_until_interrupt == uninterrupted.reports_until_interrupt + 1 + after
    )  # It took only the steps that were left.


def test_distillation_lowers_excess_output_kl(make_runner):
    undistilled = make_runner(steps=200, limits={"output_kl": 50}).train(1)[0]
    distilled = make_runner(steps=200, limits={"output_kl": 0.9 * undistilled.output_kl}).train(1)[
        0
    ]
    assert undistilled.loss_delta < 0 and not undistilled.anchored
    assert (
        distilled.anchored
        and distilled.output_kl < undistilled.output_kl
        and distilled.curve[-1].step == 250
    )


class Blind(nn.Module):
    def forward(self, latents):
        return Gaussian(torch.zeros_like(latents), torch.zeros_like(latents))


def test_prior_that_ignores_history_is_uninformative(make_runner):
    runner = make_runner(steps=300)
    trained, instrument = runner.train(1)
    instrument.layer.prior = Blind()
    blind, _ = LayerEvaluator(runner.evaluation_set, instrument.layer, 1, 1).measure(
        trained.curve, Limits()
    )
    assert blind.history_ratio == 1 < trained.history_ratio
    intact = blind.model_copy(
        update={"loss_delta_ci": (0, 0), "output_kl": 0, "swap_loss_delta": 5}
    )
    assert compute_verdict(intact, Limits(), 32)[0] == "uninformative"
    passed_controls = {
        k: c.model_copy(update={"ratio_ci": (2, 3)}) for k, c in blind.controls.items()
    }
    verdict, reason = compute_verdict(
        intact.model_copy(update={"controls": passed_controls}), Limits(), 32
    )
    assert verdict == "uninformative" and "does not use the past" in reason


def test_overflow_gives_diverged_verdict_and_null_metrics(make_runner, model):
    runner = make_runner()
    runner.prepare()
    with model.hooked_model.blocks[2].register_forward_hook(
        lambda _m, _a, output: output * torch.inf
    ):
        result, _ = runner.train(1)
    assert (result.verdict, result.loss_delta, result.mean_kl) == ("diverged", None, None)
    assert "NaN" not in result.model_dump_json()


def test_each_seed_is_trained_as_if_alone(make_runner):
    result = make_runner(seed=5, seeds=2).train(1)[0]
    assert [seed.seed for seed in result.seeds] == [5, 6]
    assert result.seeds[1].mean_kl == make_runner(seed=6).train(1)[0].mean_kl


def test_more_windows_are_evaluated_while_an_interval_contains_a_limit(model):
    corpus = phi_core.Corpus.from_texts(tiny.make_documents(400))

    def sweep_with_limit(limit):
        options = tiny.SWEEP | {
            "budget": "standard",
            "limits": {"loss_delta": limit, "control_ratio": 0},
        }
        return phi_core.sweep(model, corpus, layers=[1], **options).result.layers[0]

    conclusive = sweep_with_limit(50)
    straddling = sweep_with_limit(conclusive.loss_delta_ci[1] - 1e-3)
    assert conclusive.heldout_windows == 64 < straddling.heldout_windows


def test_baseline_loss_matches_the_unmodified_model(make_runner, model):
    runner, losses = make_runner(), []
    for batch in runner.evaluation_set.shards[0].heldout:
        for ids, mask in zip(batch.ids, batch.mask, strict=True):
            ids = ids[: 1 + int(mask.sum())]
            logits = model.hooked_model.model(ids[None])[0]
            losses += nn.functional.cross_entropy(logits[1:-1], ids[2:], reduction="none").tolist()
    assert runner.prepare().baseline_loss == pytest.approx(sum(losses) / len(losses), abs=1e-4)


def test_a_layer_out_of_range_and_a_small_corpus_are_refused(model, corpus):
    with pytest.raises(InputError, match="has layers 0 to 2"):
        phi_core.sweep(model, corpus, layers=[3])
    copies = phi_core.Corpus.from_texts(tiny.make_documents(3) * 500)
    with pytest.raises(InputError, match="too small"):
        phi_core.sweep(model, copies, **tiny.SWEEP)


def test_budgets_grow_with_the_model_and_stop_at_what_the_corpus_supports():
    spec, rng = SweepSpec(model="any"), random.Random(0)
    small, large = (make_plan(spec, width, 256, 10**8, 192) for width in (576, 3072))
    assert large.steps > small.steps and large.batch_tokens > small.batch_tokens
    for tokens in (rng.randint(2_000, 60_000) for _ in range(20)):
        plan = make_plan(spec, 576, 256, tokens, 40)
        assert plan.limited_by_corpus and plan.steps * plan.batch_tokens <= MAX_EPOCHS * tokens


def test_training_with_shrinkage_resumes_exactly(make_runner, monkeypatch):
    unshrunk = make_runner().train(1)[0]
    monkeypatch.setattr("phi_core.training.statistics.MIN_TOKENS_PER_DIMENSION", 500)
    expected, stopped = make_runner().train(1)[0], make_runner()
    assert expected.mean_kl != unshrunk.mean_kl
    with pytest.raises(KeyboardInterrupt):
        stopped.train(1, InterruptingMonitor(2))
    monitor = InterruptingMonitor(len(stopped.batches) + 10)  # In the fine-tuning phase.
    with pytest.raises(KeyboardInterrupt):
        stopped.train(1, monitor)
    assert tiny.get_deterministic_fields(
        make_runner().train(1, monitor)[0]
    ) == tiny.get_deterministic_fields(expected)


def test_training_config_is_applied_and_stored_with_the_instrument(
    make_runner, model, corpus, tmp_path
):
    runner, config = make_runner(), FastConfig(prior_learning_rate=0.02)
    result, instrument = SweepRunner(runner.spec, model, corpus, recipe=Fast(config)).train(1)
    instrument.save(tmp_path)
    assert phi_core.Instrument.load(tmp_path, model).metadata.training == config
    assert result.mean_kl != runner.train(1)[0].mean_kl
