"""Time to the same held-out objective: the default sweep, an ordinary loop, and the paper's recipe.

All three get the same model, corpus, held-out windows and precision. The sweep is timed end to end.
A baseline's step is timed, and it gets as many steps as fit in `--cap` times the sweep's time for
that depth, with its share of the preparation. While that is enough, the run is halved, since an
annealed run must be planned for its length. The longest run that falls short is a lower bound,
which is interpolated between the compared depths and is zero outside them. Baselines are not
charged for their evaluation, nor for tuning. A sweep of every depth also replays the band search.
"""

import argparse
import math
import multiprocessing
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch

from benchmarks.baselines import Baseline
from benchmarks.common import (
    SMALL_MODEL,
    build_argument_parser,
    measure_peak_host_gb,
    print_result,
    time_call,
)
from benchmarks.search import replay_search
from phi_core import Corpus, read_corpus
from phi_core.models.loading import LoadedModel, ModelLoader
from phi_core.schemas.sweep_results import Measurements
from phi_core.schemas.sweep_specs import SweepSpec
from phi_core.sweeps.orchestration import train_layers
from phi_core.sweeps.runner import SweepRunner

INITIAL_LEARNING_RATE = 2e-3
TUNING_STEPS_MULTIPLIER = 1.5
"""The default steps of a tuning trial, as a multiple of the sweep's fine-tuning steps."""


def start_forked(work: Callable[[], float]) -> Callable[[], float]:
    """Start `work` in another process, and return a function that waits for its result."""
    context = multiprocessing.get_context("fork")
    result = context.Value("d")
    process = context.Process(target=lambda: setattr(result, "value", work()), daemon=True)
    process.start()

    def wait_for_result() -> float:
        process.join()
        if process.exitcode:
            raise RuntimeError(f"A baseline's process ended with status {process.exitcode}.")
        return float(result.value)

    return wait_for_result


def get_objective(measurements: Measurements) -> float:
    return math.inf if measurements.objective is None else measurements.objective


def get_curve(measurements: Measurements) -> list[tuple[int, float | None]]:
    return [(point.step, point.objective) for point in measurements.curve]


@cache
def run_trial(baseline: Baseline, steps: int) -> float:
    objective = get_objective(baseline.train(steps))
    print_result(
        trial=str(baseline.learning_rate),
        batch_tokens=baseline.batch_tokens,
        layer=baseline.layer_index,
        steps=steps,
        objective=objective,
    )
    return objective


def tune_batch_size(baseline: Baseline, candidates: Sequence[int], steps: int) -> tuple[int, int]:
    """The best batch size in the time of `steps` at the first candidate, and its step count."""
    if len(candidates) == 1:
        return candidates[0], steps
    baselines = [replace(baseline, batch_tokens=tokens) for tokens in candidates]
    step_seconds = [each.measure_step_seconds() for each in baselines]
    trials = [
        (each, math.ceil(steps * step_seconds[0] / seconds))
        for each, seconds in zip(baselines, step_seconds, strict=True)
    ]
    best, best_steps = min(trials, key=lambda trial: run_trial(*trial))
    return best.batch_tokens, best_steps


def tune_learning_rate(baseline: Baseline, steps: int) -> float:
    """A learning rate that does better than half and twice itself."""

    def evaluate_rate(learning_rate: float) -> float:
        return run_trial(replace(baseline, learning_rate=learning_rate), steps)

    learning_rate = baseline.learning_rate
    for factor in (2, 0.5):
        while evaluate_rate(learning_rate * factor) < evaluate_rate(learning_rate):
            learning_rate *= factor
    return learning_rate


def measure_time_to_target(
    baseline: Baseline, step_seconds: float, target: float, cap_seconds: float
) -> float:
    """The seconds of the longest run that does not reach the objective `target`."""
    steps = math.ceil(cap_seconds / step_seconds)
    while steps:
        measurements = baseline.train(steps)
        print_result(
            baseline="ordinary loop" if baseline.ordinary else "paper",
            layer=baseline.layer_index,
            rate=str(baseline.learning_rate),
            steps=steps,
            seconds=steps * step_seconds,
            **measurements.model_dump(include={"objective", "loss_delta", "output_kl"}),
            target=target,
            curve=get_curve(measurements),
        )
        if get_objective(measurements) > target:
            break
        steps //= 2
    return steps * step_seconds


def build_parser() -> argparse.ArgumentParser:
    arguments = build_argument_parser(__doc__)
    arguments.add_argument("--layers", default="3,7,11,15,20,23,26,28")
    arguments.add_argument(
        "--baseline-layers",
        type=int,
        nargs="+",
        default=[28, 20, 11, 3],
        help="Depths for the ordinary loop. It is tuned at the first, where `paper` also runs.",
    )
    arguments.add_argument("--budget", default="standard")
    arguments.add_argument("--rate", type=float, help="The loop's learning rate, if already tuned.")
    arguments.add_argument(
        "--batch-tokens", type=int, nargs="+", help="The loop's batch sizes. Default: the sweep's."
    )
    arguments.add_argument("--tuning-steps", type=int)
    arguments.add_argument("--cap", type=float, default=10)
    arguments.add_argument("--paper-cap", type=float, default=10, help="0 skips `paper`.")
    arguments.add_argument(
        "--fork",
        action="store_true",
        help="Time everything on one CPU thread, and train the baselines on the other cores.",
    )
    return arguments


def compare_with_baselines(model: LoadedModel, corpus: Corpus, options: argparse.Namespace) -> None:
    start_work = start_forked if options.fork else cache
    spec = SweepSpec(model=model.info.name, layers=options.layers, budget=options.budget)
    runner, sampling_seconds = time_call(lambda: SweepRunner(spec, model, corpus))
    results, training_seconds = time_call(
        lambda: {each.layer: each for each, _ in train_layers(runner, runner.layer_indices)}
    )
    seconds_per_depth = (sampling_seconds + training_seconds) / len(results)
    provenance = runner.prepare().provenance
    print_result(
        device=provenance.device, seconds_a_depth=seconds_per_depth, peak_gb=measure_peak_host_gb()
    )
    for result in results.values():
        fields = {"layer", "verdict", "seconds", "objective", "loss_delta", "latent_dims"}
        print_result(**result.model_dump(include=fields))
    if len(results) == model.info.blocks:
        replay_search(spec, list(results.values()), provenance.prepare_seconds)

    paper = Baseline(runner, options.baseline_layers[0], False, runner.plan.batch_tokens)
    loop = replace(paper, ordinary=True, learning_rate=options.rate or INITIAL_LEARNING_RATE)
    batch_tokens, tuning_steps = tune_batch_size(
        loop,
        options.batch_tokens or [loop.batch_tokens],
        options.tuning_steps or math.ceil(TUNING_STEPS_MULTIPLIER * runner.plan.steps),
    )
    loop = replace(loop, batch_tokens=batch_tokens)
    loop = replace(loop, learning_rate=options.rate or tune_learning_rate(loop, tuning_steps))
    caps = {
        replace(loop, layer_index=index): options.cap for index in sorted(options.baseline_layers)
    }
    if options.paper_cap:
        caps[paper] = options.paper_cap
    step_seconds = {baseline: baseline.measure_step_seconds() for baseline in caps}
    shared_seconds = seconds_per_depth - np.mean([result.seconds for result in results.values()])

    def start_comparison(baseline: Baseline) -> Callable[[], float]:
        result = results[baseline.layer_index]
        cap_seconds = caps[baseline] * (result.seconds + shared_seconds)
        arguments = baseline, step_seconds[baseline], get_objective(result), cap_seconds
        return start_work(partial(measure_time_to_target, *arguments))

    pending = {baseline: start_comparison(baseline) for baseline in caps}
    bounds = [get_bound() for baseline, get_bound in pending.items() if baseline.ordinary]
    all_bounds = np.interp(list(results), sorted(options.baseline_layers), bounds, left=0, right=0)
    print_result(baseline="ordinary loop", sweep_ratio_over=all_bounds.mean() / seconds_per_depth)
    if options.paper_cap:
        pending[paper]()


def main() -> None:
    arguments = build_parser()
    arguments.add_argument("corpus", nargs="+")
    arguments.add_argument("--model", default=SMALL_MODEL)
    options = arguments.parse_args()
    if options.fork:
        torch.set_num_threads(1)
    compare_with_baselines(ModelLoader().load(options.model), read_corpus(*options.corpus), options)


if __name__ == "__main__":
    main()
