"""Recipes: how the layers of a group are initialised, and the phases that train them."""

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol

import torch
from torch import nn

from phi_core.data.batches import Window
from phi_core.data.controls import make_control_augmentations
from phi_core.layers.base import PhiLayer
from phi_core.layers.closed_form import solve_water_filling
from phi_core.layers.fast import FastLayer
from phi_core.layers.paper import PaperLayer
from phi_core.layers.stack import LayerStack
from phi_core.schemas.choices import RecipeName
from phi_core.schemas.sweep_specs import REFERENCE_WIDTH
from phi_core.schemas.training_config import FastConfig, PaperConfig, TrainingConfig
from phi_core.training.context import GroupContext
from phi_core.training.losses import EndToEndLoss, SurrogateLoss
from phi_core.training.phase import Phase

LAYER_AND_HEAD_COST, BLOCK_COST = 1.7, 0.5
"""The parts of a fine-tuning step, relative to a surrogate step. Progress reports use them."""


class Recipe(Hashable, Protocol):
    needs_statistics: ClassVar[bool]
    samples_vocabulary: ClassVar[bool]
    """Training estimates the softmax from a sample of the vocabulary."""

    @property
    def config(self) -> TrainingConfig: ...

    @property
    def surrogate_steps_multiplier(self) -> int:
        """The number of surrogate steps for each end-to-end step."""

    def augment_windows(self, windows: list[Window]) -> list[Window]:
        """The training windows, given those drawn from the corpus."""

    def create_layer(self, width: int, latent_size: int) -> PhiLayer:
        """An untrained layer. A recipe with a fixed latent size ignores `latent_size`."""

    def build_group(self, context: GroupContext, seed: int) -> tuple[LayerStack, list[Phase]]:
        """A new layer for each of `context.layer_indices`, and the phases that train them."""

    def build_distillation_phases(self, context: GroupContext, stack: LayerStack) -> list[Phase]:
        """Phases for trained layers whose `output_kl` is too high. May be empty."""


@contextmanager
def _seed_initialization(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _list_parameters(*modules: nn.Module) -> list[nn.Parameter]:
    return [parameter for module in modules for parameter in module.parameters()]


@dataclass(frozen=True)
class Paper:
    """The authors' architecture and optimiser, with the true KL."""

    needs_statistics: ClassVar[bool] = False
    samples_vocabulary: ClassVar[bool] = False
    config: PaperConfig = field(default_factory=PaperConfig)

    @property
    def surrogate_steps_multiplier(self) -> int:
        return 0

    def augment_windows(self, windows: list[Window]) -> list[Window]:
        return windows

    def create_layer(self, width: int, latent_size: int) -> PaperLayer:
        return PaperLayer(width)

    def build_group(self, context: GroupContext, seed: int) -> tuple[LayerStack, list[Phase]]:
        model = context.model
        with _seed_initialization(seed):
            layer = self.create_layer(model.width, model.width)
        stack = LayerStack([layer] * len(context.layer_indices), model.device)
        group = {
            "params": _list_parameters(stack.module),
            "lr": self.config.learning_rate,
            "weight_decay": self.config.weight_decay,
        }
        phase = Phase(
            context.plan.steps,
            [group],
            EndToEndLoss(context, stack.module, proposal=None),
            anneal=False,
            static_batches=context.static_batches,
            optimiser=self.config.optimiser,
        )
        return stack, [phase]

    def build_distillation_phases(self, context: GroupContext, stack: LayerStack) -> list[Phase]:
        return []


@dataclass(frozen=True)
class Fast:
    """Initialises from the closed form, trains on the surrogate loss, then fine-tunes."""

    needs_statistics: ClassVar[bool] = True
    samples_vocabulary: ClassVar[bool] = True
    config: FastConfig = field(default_factory=FastConfig)

    @property
    def surrogate_steps_multiplier(self) -> int:
        return self.config.surrogate_steps_multiplier

    def augment_windows(self, windows: list[Window]) -> list[Window]:
        return windows + make_control_augmentations(windows)

    def create_layer(self, width: int, latent_size: int) -> FastLayer:
        prior_width = min(self.config.prior_width, 2 * width)
        return FastLayer(width, latent_size, prior_width, self.config.prior_blocks)

    def build_group(self, context: GroupContext, seed: int) -> tuple[LayerStack, list[Phase]]:
        layers, error_costs, level_scale = [], [], self.config.water_level_scale
        water_level = level_scale * context.kl_coefficient
        for layer_index in context.layer_indices:
            statistics = context.get_statistics(layer_index)
            closed_form = solve_water_filling(
                statistics.covariance, statistics.sensitivity, water_level
            )
            with _seed_initialization(seed):
                layer = self.create_layer(context.model.width, closed_form.latent)
            layer.to(context.model.device).initialize_from(statistics.mean, closed_form)
            layers.append(layer)
            error_costs.append(closed_form.cost / level_scale)
        stack = LayerStack(layers, context.model.device)
        stacked = stack.module
        assert isinstance(stacked, FastLayer)

        def offset_decoder() -> None:
            offset = self.config.decoder_diagonal_offset * self._compute_short_run_factor(context)
            stacked.add_to_decoder_diagonal(offset)

        surrogate_phase = self._build_surrogate_phase(context, stacked, torch.stack(error_costs))
        finetuning_phase = self._build_finetuning_phase(context, stacked)
        return stack, [surrogate_phase, replace(finetuning_phase, on_start=offset_decoder)]

    def build_distillation_phases(self, context: GroupContext, stack: LayerStack) -> list[Phase]:
        assert isinstance(stack.module, FastLayer)
        phase = self._build_finetuning_phase(context, stack.module, self.config.distillation_weight)
        steps = max(1, int(self.config.distillation_steps_fraction * context.plan.steps))
        return [replace(phase, steps=steps)]

    def _compute_run_length_scale(self, context: GroupContext) -> float:
        """A longer run accumulates more gradient noise at a given learning rate."""
        return math.sqrt(self.config.reference_steps / context.plan.steps)

    def _compute_short_run_factor(self, context: GroupContext) -> float:
        """0 at `reference_steps` steps or more, rising to 1 at a quarter of that or fewer."""
        return min(1.0, max(0.0, self._compute_run_length_scale(context) - 1))

    def _build_surrogate_phase(
        self, context: GroupContext, layers: FastLayer, error_cost: torch.Tensor
    ) -> Phase:
        modules = layers.encoder, layers.decoder, layers.denoiser, layers.prior
        group = {
            "params": [layers.log_var, *_list_parameters(*modules)],
            "lr": self.config.surrogate_learning_rate * _compute_width_scale(context),
            "weight_decay": self.config.surrogate_weight_decay,
        }
        return Phase(
            self.surrogate_steps_multiplier * context.plan.steps,
            [group],
            SurrogateLoss(context, layers, error_cost),
            evaluation_enabled=False,
            static_batches=context.static_batches,
            optimiser=self.config.optimiser,
        )

    def _build_finetuning_groups(
        self, context: GroupContext, layers: FastLayer
    ) -> list[dict[str, Any]]:
        config, width_scale = self.config, _compute_width_scale(context)
        length_scale = min(config.max_run_length_scale, self._compute_run_length_scale(context))
        autoencoder_scale = width_scale * length_scale
        # The shuffled control fails until the gain is trained, so a short run trains it faster.
        gain_scale = width_scale * (1 + self._compute_short_run_factor(context))
        return [
            {
                "params": _list_parameters(layers.encoder, layers.decoder),
                "lr": config.autoencoder_learning_rate * autoencoder_scale,
            },
            {
                "params": _list_parameters(layers.denoiser),
                "lr": config.denoiser_learning_rate * autoencoder_scale,
            },
            {"params": [layers.shift, layers.log_var], "lr": config.offset_learning_rate},
            {"params": _list_parameters(layers.gain), "lr": config.gain_learning_rate * gain_scale},
            {
                "params": _list_parameters(layers.prior),
                "lr": config.prior_learning_rate,
                "weight_decay": config.prior_weight_decay,
            },
        ]

    def _build_finetuning_phase(
        self, context: GroupContext, layers: FastLayer, distillation_weight: float = 0.0
    ) -> Phase:
        layer_indices = context.layer_indices
        proposal = context.get_statistics(layer_indices[-1]).proposal  # The same at every depth.
        upper_blocks = len(context.model.blocks) - 1 - sum(layer_indices) / len(layer_indices)
        return Phase(
            context.plan.steps,
            self._build_finetuning_groups(context, layers),
            EndToEndLoss(context, layers, proposal, distillation_weight),
            step_cost=LAYER_AND_HEAD_COST + BLOCK_COST * upper_blocks,
            static_batches=context.static_batches,
            optimiser=self.config.optimiser,
        )


def _compute_width_scale(context: GroupContext) -> float:
    """A wider linear map accumulates more gradient noise at a given learning rate."""
    return math.sqrt(min(1.0, REFERENCE_WIDTH / context.model.width))


RECIPES: dict[RecipeName, Recipe] = {"fast": Fast(), "paper": Paper()}
