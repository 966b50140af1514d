"""Training on a GPU. These tests are skipped without one."""

import logging

import pytest
import torch

from phi_core.models.loading import ModelLoader
from phi_core.progress import Monitor
from phi_core.schemas.sweep_specs import SweepSpec
from phi_core.sweeps.runner import SweepRunner
from phi_core.training.cuda_graphs import CapturedBackward
from phi_core.training.step import StepRunner
from tests.support import tiny
from tests.support.tiny import InterruptingMonitor

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

LAYER_INDICES = [0, 1, 2]


@pytest.fixture(scope="module")
def wide_model_directory(models, tokenizer):
    return tiny.save_model(models / "wide", tokenizer, hidden_size=128, initializer_range=0.08)


@pytest.fixture
def make_runner(wide_model_directory, corpus):
    def make(cache_bytes=None, precision="fp32", **options):
        settings = tiny.SWEEP | {"steps": 30, "context": 64} | options
        model = ModelLoader("cuda:0").load(str(wide_model_directory), precision=precision)
        return SweepRunner(
            SweepSpec(model="tiny", **settings), model, corpus, cache_bytes=cache_bytes
        )

    return make


@pytest.fixture
def replays(monkeypatch):
    calls, replay = [], CapturedBackward.replay
    monkeypatch.setattr(CapturedBackward, "replay", lambda *args: calls.append(replay(*args)))
    return calls


def compute_objectives(runner, monitors=None):
    outputs = runner.train_group(monitors or {index: Monitor() for index in LAYER_INDICES})
    return [result.objective for result, _ in outputs.values()]


@pytest.mark.parametrize(
    "options", [{}, {"precision": "bf16"}, {"recipe": "paper"}, {"cache_bytes": 0}], ids=str
)
def test_captured_group_matches_eager_single_layers(make_runner, options, replays, monkeypatch):
    runner = make_runner(**options)
    assert runner.select_group(LAYER_INDICES) == LAYER_INDICES
    captured = compute_objectives(runner)
    assert len(replays) >= 30 * (1 + runner.recipe.surrogate_steps_multiplier)
    monkeypatch.setattr(StepRunner, "_capture_graphs", lambda _: {})
    single = make_runner(**options)
    expected = [single.train(index)[0].objective for index in LAYER_INDICES]
    assert captured == pytest.approx(expected, abs=0.01)


def test_step_does_not_synchronize(make_runner):
    runner = make_runner(precision="bf16")
    run = runner.build_group_run({index: Monitor() for index in LAYER_INDICES})
    stack, phases = runner.recipe.build_group(run.context, seed=0)
    for phase in phases:
        step_runner = StepRunner(stack, phase, 0, run.splitter, lambda: None)
        step_runner.run_step(0, run.batches[0], seed=0)
        torch.cuda.set_sync_debug_mode("error")
        try:
            step_runner.run_step(1, run.batches[0], seed=1)
            with pytest.raises(RuntimeError, match="synchroniz"):
                run.batches[0].mask.sum().item()
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_captured_group_resumes_to_the_same_numbers(make_runner):
    monitors = {index: InterruptingMonitor(75) for index in LAYER_INDICES}
    with pytest.raises(KeyboardInterrupt):
        compute_objectives(make_runner(), monitors)
    for monitor in monitors.values():
        assert monitor.checkpoints
        monitor.reports_until_interrupt = -1
    resumed = compute_objectives(make_runner(), monitors)
    assert resumed == pytest.approx(compute_objectives(make_runner()), abs=1e-3)


def test_group_that_exceeds_real_memory_is_split(make_runner, caplog):
    expected, runner = compute_objectives(make_runner()), make_runner()
    total_bytes = torch.cuda.mem_get_info()[1]

    def allocate_by_batch_size(_module, _args, output):
        if torch.is_grad_enabled() and len(output) > 12:
            torch.empty(2 * total_bytes, dtype=torch.uint8, device="cuda")

    runner.prepare()
    runner.model.hooked_model.blocks[2].mlp.register_forward_hook(allocate_by_batch_size)
    with caplog.at_level(logging.INFO):
        assert compute_objectives(runner) == pytest.approx(expected, abs=0.01)
    assert "Out of memory in training" in caplog.text


def test_model_that_synchronizes_runs_eagerly(make_runner, caplog, replays):
    expected, runner = compute_objectives(make_runner()), make_runner()
    runner.model.hooked_model.blocks[2].register_forward_hook(
        lambda _m, _a, out: out * bool(out.any())
    )
    assert compute_objectives(runner) == pytest.approx(expected, abs=0.01)
    assert "runs eagerly" in caplog.text
    assert torch.randn(4, device="cuda").isfinite().all()
    replays.clear()
    assert compute_objectives(make_runner()) == pytest.approx(expected, abs=1e-3) and replays
