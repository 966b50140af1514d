"""The logic around CUDA graphs, on a CPU: a stand-in graph reruns the work that it captured."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from phi_core.progress import Monitor, ignore_progress
from phi_core.schemas.sweep_specs import SweepSpec
from phi_core.sweeps.runner import SweepRunner
from phi_core.training import cuda_graphs
from tests.support import tiny


@pytest.fixture
def replays(monkeypatch):
    replays = []

    def capture(work, _pool):
        return SimpleNamespace(replay=lambda: replays.append(work()))

    monkeypatch.setattr(cuda_graphs, "_capture", capture)
    monkeypatch.setattr(cuda_graphs, "_use_capture_stream", lambda _: nullcontext())
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    return replays


def train_parameters(model, corpus, *, capture, cache_bytes=None, recipe="fast"):
    spec = SweepSpec(model="tiny", **tiny.SWEEP, recipe=recipe)
    runner = SweepRunner(spec, model, corpus, cache_bytes=cache_bytes)
    run = runner.build_group_run({0: Monitor(), 1: Monitor()})
    context = replace(run.context, static_batches=run.batches if capture else ())
    stack, phases = runner.recipe.build_group(context, seed=0)
    phases = [replace(phase, evaluation_enabled=False) for phase in phases]
    run._run_phases(stack, phases, 0, ignore_progress)
    return stack.module.state_dict()


@pytest.mark.parametrize(
    ("options", "step_count"), [({}, 12), ({"cache_bytes": 0}, 12), ({"recipe": "paper"}, 4)]
)
def test_every_step_is_replayed_and_gives_the_eager_parameters(
    model, corpus, replays, options, step_count
):
    expected = train_parameters(model, corpus, capture=False, **options)
    actual = train_parameters(model, corpus, capture=True, **options)
    assert len(replays) == step_count
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    "read_device",
    [lambda state: state.sum().item(), lambda state: state[state > 0], lambda _: torch.tensor(1.0)],
    ids=["item", "boolean index", "host tensor"],
)
def test_block_that_accesses_the_host_runs_eagerly(model, corpus, replays, caplog, read_device):
    def access_host(_block, _args, output):
        read_device(output)

    with model.hooked_model.blocks[2].register_forward_hook(access_host):
        train_parameters(model, corpus, capture=True)
    assert len(replays) == 8  # The surrogate steps do not run that block.
    assert "runs eagerly" in caplog.text
