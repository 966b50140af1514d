"""Measure every GPU target. It needs no download and no service.

small      All 30 depths of a random model of SmolLM2-135M's shape, at `standard`.
large      All 28 depths of a random model of Llama-3.2-3B's shape. `--steps` shortens it.
memory     The costliest depths of the 3B and 8B shapes, with the allocator capped at what a
           24 GiB and a 48 GiB card leave free.
baseline   A sweep against the tuned ordinary loop, on a model that is first trained here.
automata   The time of a step of the automata study's `paper` preset.
"""

import gc

import torch

import phi_core
from benchmarks import speed
from benchmarks.common import build_argument_parser, print_result, time_call
from benchmarks.synthetic import build_corpus, build_random_model, build_trained_model
from benchmarks.throughput import measure_sweep
from phi_core.schemas.automata_presets import PRESETS

DEVICE = torch.device("cuda:0")
GPU_MEMORY_GIB = {"llama-3.2-3b": 24, "llama-3.1-8b": 48}
CUDA_CONTEXT_GIB = 1.5
"""What the driver and the CUDA libraries take outside the allocator, with a margin."""
MEMORY_CHECK_STEPS = 4
PRETRAINING_STEPS, PRETRAINING_CHARS = 700, 50_000_000
BASELINE_ARGUMENTS = (
    "--layers 0-29 --baseline-layers 15 0 29 --cap 30 --paper-cap 0 "
    "--batch-tokens 2048 8192 --tuning-steps 150"
)
AUTOMATA_STEPS = 20, 60


def measure_memory(shape: str) -> None:
    total_bytes = torch.cuda.mem_get_info(DEVICE)[1]
    limit_bytes = min(total_bytes, (GPU_MEMORY_GIB[shape] - CUDA_CONTEXT_GIB) * 2**30)
    print_result(shape=shape, allocator_limit_gib=limit_bytes / 2**30)
    torch.cuda.set_per_process_memory_fraction(limit_bytes / total_bytes, DEVICE)
    try:
        model = build_random_model(shape, DEVICE)
        measure_sweep(model, steps=MEMORY_CHECK_STEPS, layers="0-2")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, DEVICE)


def measure_baseline() -> None:
    corpus = build_corpus(PRETRAINING_CHARS)
    model = build_trained_model("smollm2-135m", DEVICE, PRETRAINING_STEPS, corpus)
    options = speed.build_parser().parse_args(BASELINE_ARGUMENTS.split())
    speed.compare_with_baselines(model, corpus, options)


def measure_automata() -> None:
    """The difference of two short runs, each of which trains the model and its baseline."""

    def run_study(steps: int) -> float:
        options = {"preset": "paper", "steps": steps, "automata": 100, "device": str(DEVICE)}
        result, seconds = time_call(lambda: phi_core.automata_study(**options))
        print_result(steps=steps, seconds=seconds, in_context_loss=result.tasks["in_context"].loss)
        return seconds

    run_study(1)  # Loads the kernels.
    short_seconds, long_seconds = map(run_study, AUTOMATA_STEPS)
    step_seconds = (long_seconds - short_seconds) / (AUTOMATA_STEPS[1] - AUTOMATA_STEPS[0])
    full_seconds = step_seconds * PRESETS["paper"]["transformer"].steps
    print_result(study="automata", step_seconds=step_seconds, projected_hours=full_seconds / 3600)


def main() -> None:
    arguments = build_argument_parser(__doc__)
    arguments.add_argument("parts", nargs="*", help="Default: all.")
    arguments.add_argument("--steps", type=int, help="For `large`, in place of the budget's 1,600.")
    options = arguments.parse_args()
    parts = {
        "small": [lambda: measure_sweep(build_random_model("smollm2-135m", DEVICE))],
        "large": [
            lambda: measure_sweep(build_random_model("llama-3.2-3b", DEVICE), steps=options.steps)
        ],
        "memory": [lambda shape=shape: measure_memory(shape) for shape in GPU_MEMORY_GIB],
        "baseline": [measure_baseline],
        "automata": [measure_automata],
    }
    if unknown_parts := set(options.parts) - set(parts):
        arguments.error(f"unknown parts {sorted(unknown_parts)}; choose from {list(parts)}")
    if not torch.cuda.is_available():
        arguments.error("PyTorch sees no CUDA device")
    for name in options.parts or parts:
        for measure in parts[name]:
            measure()
            gc.collect()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
