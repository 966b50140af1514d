"""Time fine-tuning steps of a random model that is large enough to occupy the device."""

import time
from dataclasses import dataclass
from typing import Any

import torch

from phi_core.data.corpus.stored import Corpus
from phi_core.diagnostics.peak import measure_matrix_peak, synchronize
from phi_core.diagnostics.synthetic import (
    LlamaShape,
    build_llama,
    get_fastest_dtype,
    wrap_unsaved_model,
)
from phi_core.models.kernels import select_kernels
from phi_core.progress import Monitor
from phi_core.schemas.sweep_specs import SweepSpec
from phi_core.sweeps.runner import SweepRunner
from phi_core.training.step import StepRunner

SHAPES = {
    "cuda": LlamaShape(2048, 8192, 8, 32, 8, 8192),
    "cpu": LlamaShape(256, 1024, 4, 4, 4, 4096),
}
CANDIDATE_LAYERS = 0, 1, 2, 3
WARMUP_STEPS = 2
TIMED_STEPS = {"cuda": 40, "cpu": 4}


@dataclass(frozen=True)
class Throughput:
    shape: LlamaShape
    group_size: int
    tokens_per_second: float
    """Summed over the layers of the group."""
    peak_flops: float
    """The measured FLOP/s of a large matrix product."""
    share_of_peak: float


def measure_throughput(device: torch.device, tokenizer: Any, corpus: Corpus) -> Throughput:
    """Time a group of the model's lowest layers, as large as the memory plan allows."""
    kind, dtype = "cuda" if device.type == "cuda" else "cpu", get_fastest_dtype(device)
    model = wrap_unsaved_model(build_llama(SHAPES[kind], device, dtype), tokenizer, "random")
    # The lowest KL weight keeps every latent dimension, as the planner's count of FLOPs assumes.
    spec = SweepSpec(model="random", layers=list(CANDIDATE_LAYERS), budget="quick", kl_weight=1e-4)
    runner = SweepRunner(spec, model, corpus)
    runner.prepare()
    layer_indices = runner.select_group(CANDIDATE_LAYERS)
    run = runner.build_group_run({index: Monitor() for index in layer_indices})
    stack, phases = runner.recipe.build_group(run.context, seed=0)
    step_runner = StepRunner(stack, phases[-1], 0, run.splitter, lambda: None)
    batch = max(run.batches, key=lambda batch: batch.ids.numel())

    def time_steps(step_count: int) -> float:
        start_time = time.perf_counter()
        for step in range(step_count):
            step_runner.run_step(step, batch, seed=step)
        synchronize(device)
        return time.perf_counter() - start_time

    with select_kernels(model.hooked_model):
        time_steps(WARMUP_STEPS)
        token_rate = TIMED_STEPS[kind] * batch.ids.numel() / time_steps(TIMED_STEPS[kind])
        step_runner.close()
        peak_flops = measure_matrix_peak(device, dtype)
    flops = token_rate * runner.planner.estimate_end_to_end_flops(layer_indices)
    group_size = len(layer_indices)
    return Throughput(
        SHAPES[kind], group_size, group_size * token_rate, peak_flops, flops / peak_flops
    )
