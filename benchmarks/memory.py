"""The planner's prediction of a training step's peak memory, against the CPU allocator's record."""

from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.common import build_argument_parser, print_result
from benchmarks.synthetic import SHAPES, build_corpus, build_random_model
from phi_core.progress import Monitor
from phi_core.schemas.fields import parse_layers
from phi_core.schemas.sweep_specs import SweepSpec
from phi_core.sweeps.runner import SweepRunner
from phi_core.training.step import StepRunner


def measure_step_bytes(runner: SweepRunner, layer_indices: list[int]) -> int:
    """The peak of the bytes allocated while the group is built and takes two fine-tuning steps."""
    run = runner.build_group_run({index: Monitor() for index in layer_indices})
    batch = max(run.batches, key=lambda batch: batch.ids.shape[::-1])
    runner.training_cache.resize(0)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        stack, phases = runner.recipe.build_group(run.context, seed=0)
        step_runner = StepRunner(stack, phases[-1], 0, run.splitter, lambda: None)
        for step in range(2):
            step_runner.run_step(step, batch, seed=step)
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def main() -> None:
    arguments = build_argument_parser(__doc__)
    arguments.add_argument("--shape", choices=SHAPES, default="smollm2-135m")
    arguments.add_argument("--groups", nargs="+", default=["2", "28", "10-13", "22-29"])
    options = arguments.parse_args()
    model = build_random_model(options.shape, torch.device("cpu"))
    spec = SweepSpec(model=model.info.name, budget="quick", kl_weight=1e-4, context=64)
    runner = SweepRunner(spec, model, build_corpus(25_000))
    runner.prepare()
    for group in options.groups:
        layer_indices = parse_layers(group)
        predicted = runner.planner.estimate_step_bytes(layer_indices, runner.plan.batch_tokens)
        measured = measure_step_bytes(runner, layer_indices)
        print_result(
            layers=group,
            predicted_mb=predicted / 1e6,
            measured_mb=measured / 1e6,
            ratio=predicted / measured,
        )


if __name__ == "__main__":
    main()
