"""A training phase: its loss, parameter groups and learning-rate schedule."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from phi_core.data.batches import Batch
from phi_core.schemas.training_config import OptimiserConfig

StepInputs = dict[str, Tensor]


class Loss:
    """A loss in two parts, so that a CUDA graph can capture the second."""

    def prepare_inputs(self, batch: Batch, rows: slice, generator: torch.Generator) -> StepInputs:
        """Gather the inputs and draw the random numbers of the micro-batch `rows` of `batch`.

        `generator` has the same state for every micro-batch of a step.
        """
        raise NotImplementedError

    def compute(self, inputs: StepInputs) -> Tensor:
        """The micro-batch's additive share of the step's loss, as a scalar."""
        raise NotImplementedError

    def get_signature(self, batch: Batch, rows: slice) -> Hashable:
        """A value that is equal for micro-batches whose inputs have the same names and shapes."""
        return batch.ids[rows].shape


@dataclass(frozen=True)
class Phase:
    steps: int
    parameter_groups: list[dict[str, Any]]
    """AdamW's parameter groups, each with its peak `lr`."""
    loss: Loss
    step_cost: float = 1.0
    """The time of a step relative to those of other phases, for progress reports."""
    anneal: bool = True
    """Warm up linearly and then decay linearly to zero."""
    evaluation_enabled: bool = True
    """Record the learning curve during this phase."""
    on_start: Callable[[], None] = lambda: None
    """Called before the first step, and not again on resuming."""
    static_batches: Sequence[Batch] = ()
    """Every batch that a step can receive. If given, steps are captured as CUDA graphs."""
    optimiser: OptimiserConfig = field(default_factory=OptimiserConfig)

    def get_lr_multiplier(self, step: int) -> float:
        if not self.anneal:
            return 1.0
        warmup_fraction = self.optimiser.warmup_fraction
        warmup = (step + 1) / (warmup_fraction * self.steps)
        decay = (self.steps - step) / ((1 - warmup_fraction) * self.steps)
        return min(1.0, warmup, decay)
