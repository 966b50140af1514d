"""The baselines of the speed benchmark: the authors' layer in an ordinary training loop."""

import random
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.common import time_call
from phi_core.data.batches import Batch, Window
from phi_core.data.windows import draw_windows, take_window_prefix
from phi_core.diagnostics.peak import synchronize
from phi_core.evaluation.evaluator import LayerEvaluator
from phi_core.layers.base import PhiLayer
from phi_core.layers.gaussian import Gaussian
from phi_core.layers.objective import compute_objective
from phi_core.layers.paper import PaperLayer
from phi_core.models.kernels import select_kernels
from phi_core.progress import Monitor, ignore_progress
from phi_core.schemas.sweep_results import CurvePoint, Measurements
from phi_core.sweeps.runner import SweepRunner
from phi_core.training.activation_cache import ActivationCache
from phi_core.training.members import SingleModule
from phi_core.training.phase import Loss, Phase, StepInputs
from phi_core.training.trainer import Trainer, make_epoch_batch_provider

PAPER_RATE = 1e-4
TIMED_STEPS = {"cpu": 12, "cuda": 50}
CACHE_BYTES = 2**32


class Standardised(PaperLayer):
    """The authors' layer on states with zero mean and unit variance in each coordinate."""

    def __init__(self, centre: Tensor, scale: Tensor) -> None:
        super().__init__(len(centre))
        self.centre, self.scale = centre, scale

    def compute_posterior(self, states: Tensor) -> Gaussian:
        return super().compute_posterior((states - self.centre) / self.scale)

    def decode(self, latents: Tensor) -> Tensor:
        return self.centre + self.scale * super().decode(latents)


def draw_baseline_batches(runner: SweepRunner, steps: int, batch_tokens: int) -> list[Batch]:
    """New text for each step, as far as the corpus goes, without the sweep's held-out windows.

    A loop that made many passes over the sweep's own training text would lose by overfitting.
    """
    # A power of two lets runs of similar length share one draw.
    token_count = 2 ** (steps * batch_tokens - 1).bit_length()
    windows = take_window_prefix(_draw_baseline_windows(runner, token_count), steps * batch_tokens)
    return replace(runner.batcher, batch_tokens=batch_tokens)(windows)


@cache
def _draw_baseline_windows(runner: SweepRunner, token_count: int) -> list[Window]:
    plan, heldout = runner.plan, set(map(tuple, runner.evaluation_set.windows))
    sizes = plan.context, token_count, plan.max_heldout_windows
    windows, _ = draw_windows(runner.corpus, runner.model.tokenizer, *sizes)
    return [window for window in windows if tuple(window) not in heldout]


@dataclass(frozen=True)
class HookedLoss(Loss):
    """The objective through a hook on the block, with a softmax over the whole vocabulary."""

    baseline: "Baseline"
    layer: PhiLayer
    cache: ActivationCache | None

    def prepare_inputs(self, batch: Batch, rows: slice, generator: torch.Generator) -> StepInputs:
        noise = self.layer.draw_noise(batch.ids, generator)
        inputs = {"ids": batch.ids[rows], "mask": batch.mask[rows], "noise": noise[rows]}
        if self.cache:
            layer_indices = [self.baseline.layer_index]
            inputs["states"] = self.cache.get_hidden_states(batch, rows, layer_indices)[0]
        return inputs

    def compute(self, inputs: StepInputs) -> Tensor:
        runner, layer_index = self.baseline.runner, self.baseline.layer_index
        model, ids, mask, total_kl = runner.model.hooked_model, inputs["ids"], inputs["mask"], []

        def apply_bottleneck(index: int, states: Tensor) -> Tensor:
            if index != layer_index:
                return states
            latents, phi = self.layer.compute_latents_and_phi(states, inputs["noise"])
            total_kl.append((phi * mask).sum())
            return self.layer.reconstruct_states(states, latents)

        start = (layer_index, inputs["states"]) if self.cache else None
        features = model.compute_final_hidden_states(ids, start, apply_bottleneck)[:, 1:-1].flatten(
            0, 1
        )
        logits = model.head.compute_logits(features).float()
        losses = F.cross_entropy(logits, ids[:, 2:].flatten(), reduction="none")
        total_loss = (losses * mask[:, 1:].flatten()).sum()
        objective = compute_objective(total_loss, total_kl[0], runner.spec.kl_weight, model.width)
        return objective / self.baseline.batch_tokens


@dataclass(frozen=True)
class Baseline:
    """The ordinary loop standardises the states and anneals its rate. `paper` does neither."""

    runner: SweepRunner
    layer_index: int
    ordinary: bool
    batch_tokens: int
    learning_rate: float = PAPER_RATE

    def _build_layer(self) -> PhiLayer:
        runner, model = self.runner, self.runner.model.hooked_model
        torch.manual_seed(0)
        if not self.ordinary:
            return PaperLayer(model.width).to(model.device)
        statistics = runner.data.load_statistics(model, [], self.layer_index)
        return Standardised(statistics.mean, statistics.covariance.diag().sqrt()).to(model.device)

    def _build_phase(self, layer: PhiLayer, steps: int, *, cached: bool) -> Phase:
        group = {"params": list(layer.parameters()), "lr": self.learning_rate, "weight_decay": 0.01}
        cache = ActivationCache(self.runner.model.hooked_model, CACHE_BYTES) if cached else None
        return Phase(steps, [group], HookedLoss(self, layer, cache), anneal=self.ordinary)

    def measure_step_seconds(self) -> float:
        """The mean time of a step, with its full forward pass."""
        layer, device = self._build_layer(), self.runner.model.hooked_model.device
        steps = TIMED_STEPS[device.type]
        batches = draw_baseline_batches(self.runner, 10 * steps, self.batch_tokens)
        get_batch = make_epoch_batch_provider(random.Random(0).choices(batches, k=steps))

        def run_steps(step_count: int) -> None:
            phase = self._build_phase(layer, step_count, cached=False)
            trainer = Trainer(SingleModule(layer), get_batch, 0, CurvePoint, [Monitor()])
            with select_kernels(self.runner.model.hooked_model):
                trainer.run([replace(phase, evaluation_enabled=False)], ignore_progress)
            synchronize(device)

        run_steps(steps if device.type == "cuda" else 1)  # Loads the kernels of each shape.
        return time_call(lambda: run_steps(steps))[1] / steps

    def train(self, steps: int, *, cached: bool = True) -> Measurements:
        """Train for `steps` and evaluate. Cached lower blocks give the same numbers sooner."""
        runner, layer = self.runner, self._build_layer()
        evaluator = LayerEvaluator(
            runner.evaluation_set, layer, self.layer_index, runner.spec.kl_weight
        )
        trainer = Trainer(
            SingleModule(layer),
            make_epoch_batch_provider(draw_baseline_batches(runner, steps, self.batch_tokens)),
            0,
            lambda _position, step: evaluator.compute_curve_point(step),
            [Monitor()],
        )
        with select_kernels(runner.model.hooked_model):
            [curve] = trainer.run([self._build_phase(layer, steps, cached=cached)], ignore_progress)
            return evaluator.measure(curve, runner.spec.limits)[0]
