"""The memory plan, and the response of every stage to an out-of-memory error."""

from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.memory import measure_step_bytes
from benchmarks.operators import list_step_operators
from phi_core.diagnostics.synthetic import LlamaShape, build_llama, wrap_unsaved_model
from phi_core.models.head import Head, draw_candidates
from phi_core.progress import Monitor, ignore_progress
from phi_core.schemas.sweep_specs import SweepSpec
from phi_core.sweeps.runner import SweepRunner
from tests.support import tiny

CPU = torch.device("cpu")
ALL_DEPTHS = list(range(30))


@pytest.fixture(scope="module")
def deep_runner(tokenizer, corpus):
    llama = build_llama(LlamaShape(48, 128, 30, 3, 1, tiny.VOCAB_SIZE), CPU, torch.float32)
    spec = SweepSpec(model="deep", **tiny.SWEEP | {"kl_weight": 1e-4, "steps": 2})
    runner = SweepRunner(
        spec, wrap_unsaved_model(llama, tokenizer, "deep"), corpus, max_group_size=30
    )
    runner.prepare()
    return runner


def test_step_of_thirty_depths_has_few_operators_and_no_host_read(deep_runner):
    operators = list_step_operators(deep_runner, ALL_DEPTHS)
    assert 30 * 50 < len(operators) <= 6000
    assert not {"_local_scalar_dense", "item", "nonzero", "is_nonzero", "equal"} & set(operators)


@pytest.mark.parametrize("layer_indices", [[0], [10, 11, 12, 13]])
def test_predicted_peak_is_within_a_fifth_of_the_allocated_peak(deep_runner, layer_indices):
    planner = deep_runner.planner
    predicted = planner.estimate_step_bytes(layer_indices, planner.plan.batch_tokens)
    assert predicted == pytest.approx(measure_step_bytes(deep_runner, layer_indices), rel=0.2)


def test_predicted_flops_match_the_counted_flops(deep_runner, monkeypatch):
    layer_indices = [5, 6]
    run = deep_runner.build_group_run({index: Monitor() for index in layer_indices})
    deep_runner.training_cache.resize(0)
    stack, phases = deep_runner.recipe.build_group(run.context, seed=0)
    run = replace(run, batches=run.batches[:1])
    with FlopCounterMode(display=False) as counter:
        run._run_phases(
            stack, [replace(p, evaluation_enabled=False) for p in phases], 0, ignore_progress
        )
    predicted = deep_runner.planner.estimate_training_flops(layer_indices, cached=False)
    assert predicted == pytest.approx(counter.get_total_flops(), rel=0.1)


def test_less_memory_gives_smaller_groups_then_micro_batches(deep_runner):
    planner = replace(deep_runner.planner, device_type="cuda", max_group_size=None)
    batch_tokens = planner.plan.batch_tokens
    single, four = (planner.estimate_step_bytes(ALL_DEPTHS[:n], batch_tokens) for n in (1, 4))
    assert planner.select_group(ALL_DEPTHS, 2**40) == ALL_DEPTHS
    assert 1 < len(planner.select_group(ALL_DEPTHS, four)) < 4
    assert planner.select_group(ALL_DEPTHS, single // 2) == [0]
    ample, tight = planner.plan_group([0], 2**40), planner.plan_group([0], single // 2)
    assert ample.micro_batch_tokens == batch_tokens and ample.training_cache_bytes > 0
    assert tight.micro_batch_tokens < batch_tokens and tight.step_bytes < single // 2


def test_default_group_on_a_cpu_is_one_layer(deep_runner):
    planner = replace(deep_runner.planner, max_group_size=None)
    assert planner.select_group(ALL_DEPTHS, 2**40) == [0]


def limit_rows(model, max_rows, failed_row_counts):
    """Make the top block run out of memory on more than `max_rows` rows."""

    def check_size(_block, args):
        if len(args[0]) > max_rows:
            failed_row_counts.append(len(args[0]))
            raise torch.OutOfMemoryError

    return model.hooked_model.blocks[-1].register_forward_pre_hook(check_size)


def test_every_stage_splits_its_batches_and_keeps_its_numbers(model, corpus, caplog):
    spec, failed_row_counts = SweepSpec(model="tiny", **tiny.SWEEP), []
    expected = SweepRunner(spec, model, corpus).train(1)[0]
    with limit_rows(model, 1, failed_row_counts), caplog.at_level("INFO"):
        actual = SweepRunner(spec, model, corpus).train(1)[0]
    for stage in ("preparation", "training", "evaluation"):
        assert f"Out of memory in {stage}" in caplog.text
    for name in ("objective", "output_kl", "swap_loss_delta", "history_ratio", "leak"):
        assert getattr(actual, name) == pytest.approx(getattr(expected, name), abs=2e-3)
    assert len(failed_row_counts) < 20  # The smaller size is kept.


@pytest.mark.parametrize("stage", ["preparation", "training"])
def test_last_out_of_memory_error_names_the_stage_and_the_settings(model, corpus, stage):
    runner = SweepRunner(SweepSpec(model="tiny", **tiny.SWEEP), model, corpus)
    if stage == "training":
        runner.prepare()
    run_stage = runner.prepare if stage == "preparation" else lambda: runner.train(1)

    def fail_in_backward_pass(_block, _args):
        if torch.is_grad_enabled():
            raise torch.OutOfMemoryError

    with (
        model.hooked_model.blocks[-1].register_forward_pre_hook(fail_in_backward_pass),
        pytest.raises(torch.OutOfMemoryError, match=rf"in {stage}.*`precision`.*spread"),
    ):
        run_stage()
    assert runner.training_cache.used_bytes == 0


def test_head_on_another_device_returns_results_on_the_features_device():
    with FakeTensorMode():  # A CPU build of PyTorch cannot index fake CUDA tensors.
        weight, bias = torch.empty(50, 8, device="lazy:1"), torch.empty(50, device="lazy:1")
        head, features = Head(weight, bias, 1.0, None), torch.empty(2, 5, 8, device="lazy:0")
        targets = torch.zeros(2, 5, dtype=torch.long, device="lazy:0")
        candidates = draw_candidates(torch.empty(50, device="lazy:0"), targets, 20, None)
        results = [
            head.estimate_sampled_loss(features, targets, candidates, (features, 0.5)),
            head.compute_loss(features, targets),
            head.compare_predictions(features, features, targets),
        ]
    assert {str(result.device) for result in results} == {"lazy:0"}
