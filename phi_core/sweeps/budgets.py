"""Turn a budget's name into token and step counts for one model and corpus."""

from dataclasses import dataclass

from phi_core.errors import InputError
from phi_core.schemas.choices import Budget
from phi_core.schemas.provenance import Plan
from phi_core.schemas.sweep_specs import MIN_HELDOUT_WINDOWS, REFERENCE_WIDTH, SweepSpec

MAX_EPOCHS = 3
"""The most passes over the training text. With more, a layer starts to memorise it."""
PAPER_STEPS_MULTIPLIER = 4
"""A randomly initialised layer gets this many times the steps."""
LAYER_AND_HEAD_COST = 7
"""The time of the PHi layer and the head in a step, in blocks. Measured on SmolLM2-135M."""


@dataclass(frozen=True)
class BudgetSizes:
    """A budget at the reference width."""

    train_tokens: int
    statistics_tokens: int
    steps: int
    heldout_windows: int
    max_heldout_windows: int


BUDGETS: dict[Budget, BudgetSizes] = {
    "quick": BudgetSizes(40_000, 8_000, 100, MIN_HELDOUT_WINDOWS, 32),
    "standard": BudgetSizes(160_000, 16_000, 400, 64, 192),
    "thorough": BudgetSizes(640_000, 32_000, 1_600, 128, 512),
}


def _compute_width_scale(width: int) -> float:
    """Multiplies both the steps and the batch, so that tokens grow as the width**2 parameters."""
    return max(1.0, width / REFERENCE_WIDTH) if width >= 128 else 0.25


def get_target_token_count(budget: Budget, width: int) -> int:
    """Training tokens that the budget takes from a corpus that is large enough."""
    return round(BUDGETS[budget].train_tokens * _compute_width_scale(width) ** 2)


def resolve_layer_indices(spec: SweepSpec, block_count: int) -> list[int]:
    """The layers that `spec` may train, in ascending order.

    Raises:
        InputError: If `spec.layers` names a block that the model does not have.
    """
    layer_indices = spec.layers if isinstance(spec.layers, list) else list(range(block_count))
    if layer_indices[-1] >= block_count:
        raise InputError(
            f"Layer {layer_indices[-1]} is out of range: "
            f"{spec.model} has layers 0 to {block_count - 1}."
        )
    return layer_indices


def make_plan(
    spec: SweepSpec, width: int, context: int, train_tokens: int, heldout_window_count: int
) -> Plan:
    """Fit the budget to the numbers of training tokens and held-out windows in the sample."""
    sizes, scale = BUDGETS[spec.budget], _compute_width_scale(width)
    batch_tokens = context * max(2, round(512 * scale / context))
    steps = round(sizes.steps * scale) * (PAPER_STEPS_MULTIPLIER if spec.recipe == "paper" else 1)
    max_steps = max(1, MAX_EPOCHS * train_tokens // batch_tokens)
    return Plan(
        context=context,
        batch_tokens=batch_tokens,
        steps=spec.steps or min(steps, max_steps),
        train_tokens=train_tokens,
        statistics_tokens=min(train_tokens, round(sizes.statistics_tokens * scale)),
        heldout_windows=min(heldout_window_count, sizes.heldout_windows),
        max_heldout_windows=heldout_window_count,
        limited_by_corpus=train_tokens < get_target_token_count(spec.budget, width),
    )


def estimate_layer_cost(layer_index: int, block_count: int) -> int:
    """The relative time to train a layer. Each step runs the blocks above it."""
    return LAYER_AND_HEAD_COST + block_count - 1 - layer_index
