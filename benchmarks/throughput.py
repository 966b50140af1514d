"""Time a whole sweep of a random model: its share of the matrix peak, and its peak memory.

The KL weight is at its minimum, so every layer keeps all latent dimensions: the costliest case.
Only the training steps' FLOPs are counted, against the time of the whole sweep. With `--steps`, the
sweep is shortened, and the time of the full budget is projected from the measured steps.
"""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from unittest.mock import patch

import torch

from benchmarks.common import build_argument_parser, measure_peak_host_gb, print_result
from benchmarks.synthetic import SHAPES, build_corpus, build_random_model
from phi_core.diagnostics.peak import measure_matrix_peak, synchronize
from phi_core.models.devices import choose_device, describe_device
from phi_core.models.kernels import select_kernels
from phi_core.models.loading import LoadedModel
from phi_core.schemas.sweep_specs import SweepSpec
from phi_core.sweeps.budgets import get_target_token_count, make_plan
from phi_core.sweeps.orchestration import train_layers
from phi_core.sweeps.runner import SweepRunner
from phi_core.training.losses import SurrogateLoss
from phi_core.training.step import StepRunner

MIN_KL_WEIGHT = 1e-4
CORPUS_CHARS_PER_TOKEN = 8
TIMED_STEP_COUNT = 10
"""The device is synchronised around this many steps of each phase, starting with the third."""


@dataclass
class PhaseTiming:
    layer_indices: list[int]
    is_surrogate: bool
    is_cached: bool
    first_step_seconds: float = 0.0
    """Includes graph capture."""
    step_seconds: float = 0.0
    batch_tokens: list[int] = field(default_factory=list)


@contextmanager
def time_phases(device: torch.device) -> Iterator[list[PhaseTiming]]:
    """Collect a `PhaseTiming` for each training phase that runs in this context."""
    timings: list[PhaseTiming] = []
    run_step, start_time = StepRunner.run_step, 0.0

    def read_clock() -> float:
        synchronize(device)
        return time.perf_counter()

    def run_timed_step(step_runner: StepRunner, step: int, batch, seed: int) -> None:
        nonlocal start_time
        loss, last_timed_step = (
            step_runner._phase.loss,
            min(step_runner._phase.steps - 1, TIMED_STEP_COUNT + 1),
        )
        if step == 0:
            is_cached = loss.context.cache.max_bytes > 0
            is_surrogate = isinstance(loss, SurrogateLoss)
            timings.append(PhaseTiming(list(loss.context.layer_indices), is_surrogate, is_cached))
        if step in (0, 2):
            start_time = read_clock()
        run_step(step_runner, step, batch, seed)
        timings[-1].batch_tokens.append(batch.ids.numel())
        if step == 0:
            timings[-1].first_step_seconds = read_clock() - start_time
        elif step == last_timed_step >= 2:
            timed_tokens = sum(timings[-1].batch_tokens[2:])
            seconds_per_token = (read_clock() - start_time) / timed_tokens
            timings[-1].step_seconds = seconds_per_token * loss.context.plan.batch_tokens

    with patch.object(StepRunner, "run_step", run_timed_step):
        yield timings


def measure_sweep(
    model: LoadedModel,
    budget: str = "standard",
    steps: int | None = None,
    layers: str | None = None,
    max_group_size: int | None = None,
) -> None:
    """Sweep `model`, and print a line for each phase of each group, then one for the sweep."""
    device = model.hooked_model.device
    spec = SweepSpec(
        model=model.info.name, budget=budget, steps=steps, layers=layers, kl_weight=MIN_KL_WEIGHT
    )
    corpus = build_corpus(
        CORPUS_CHARS_PER_TOKEN * (get_target_token_count(budget, model.info.width) + 10**5)
    )
    with select_kernels(model.hooked_model):
        peak_flops = measure_matrix_peak(device, model.hooked_model.dtype)
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)

    start_time = time.perf_counter()
    runner = SweepRunner(spec, model, corpus, max_group_size=max_group_size)
    prepare_seconds = runner.prepare().provenance.prepare_seconds
    plan, full_spec = runner.plan, spec.model_copy(update={"steps": None})
    full_plan = make_plan(full_spec, model.info.width, plan.context, plan.train_tokens, 1)
    full_planner = replace(runner.planner, plan=full_plan)
    with time_phases(device) as timings:
        results = [result for result, _ in train_layers(runner, runner.layer_indices)]
    seconds = time.perf_counter() - start_time
    if errors := [result.error for result in results if result.error]:
        raise RuntimeError(f"{len(errors)} layers failed: {errors[0]}")

    full_seconds, full_flops = seconds, 0.0
    for timing in timings:
        print_result(
            layers=f"{timing.layer_indices[0]}-{timing.layer_indices[-1]}",
            phase="surrogate" if timing.is_surrogate else "fine-tuning",
            cached=timing.is_cached,
            first_step_seconds=timing.first_step_seconds,
            step_ms=1000 * timing.step_seconds,
        )
        multiplier = runner.recipe.surrogate_steps_multiplier if timing.is_surrogate else 1
        full_seconds += multiplier * (full_plan.steps - plan.steps) * timing.step_seconds
        if timing.is_surrogate:
            full_flops += full_planner.estimate_training_flops(
                timing.layer_indices, cached=timing.is_cached
            )
    mean_batch_tokens = sum(batch.ids.numel() for batch in runner.batches) / len(runner.batches)
    if full_plan.steps == plan.steps:  # The last batch of each length is not full.
        full_flops *= mean_batch_tokens / plan.batch_tokens
    print_result(
        model=model.info.name,
        device=describe_device(device),
        precision=model.info.precision,
        layer_count=len(results),
        min_latent_dims=min(result.latent_dims for result in results),
        diverged_count=sum(result.verdict == "diverged" for result in results),
        steps=plan.steps,
        full_steps=full_plan.steps,
        prepare_seconds=prepare_seconds,
        seconds=seconds,
        full_seconds=full_seconds,
        peak_tflops=peak_flops / 1e12,
        share_of_peak=full_flops / full_seconds / peak_flops,
        peak_memory_gib=torch.cuda.max_memory_reserved(device) / 2**30
        if device.type == "cuda"
        else measure_peak_host_gb() * 1e9 / 2**30,
    )


def main() -> None:
    arguments = build_argument_parser(__doc__)
    arguments.add_argument("--shape", choices=SHAPES, default="smollm2-135m")
    arguments.add_argument("--budget", default="standard")
    arguments.add_argument("--steps", type=int)
    arguments.add_argument("--layers")
    arguments.add_argument("--max-group-size", type=int)
    options = arguments.parse_args()
    measure_sweep(
        build_random_model(options.shape, choose_device(None)),
        options.budget,
        options.steps,
        options.layers,
        options.max_group_size,
    )


if __name__ == "__main__":
    main()
