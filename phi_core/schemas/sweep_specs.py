"""The options of a sweep, shared by the REST API, the command and `phi_core.sweep`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from phi_core.schemas.choices import (
    DEFAULT_BUDGET,
    DEFAULT_CONTEXT,
    DEFAULT_KL_WEIGHT,
    DEFAULT_PRECISION,
    DEFAULT_RECIPE,
    DEFAULT_SEED,
    Budget,
    RecipeName,
    RequestedPrecision,
)
from phi_core.schemas.fields import (
    MAX_STEPS,
    Id,
    Label,
    LayerList,
    Revision,
    Seed,
    Spec,
    expand_ranges,
)

MIN_HELDOUT_WINDOWS = 32
REFERENCE_WIDTH = 768
"""The model width above which budgets and learning rates are rescaled."""


class Limits(Spec):
    """The thresholds of the verdict rule."""

    loss_delta: float = Field(0.10, gt=0, le=100)
    """Maximum upper 95% bound of the increase in next-token loss, in nats per token."""
    output_kl: float = Field(0.5, gt=0, le=100)
    """Maximum KL between the unmodified and modified models' predictions, in nats per token."""
    collapse_kl: float = Field(0.02, ge=0, le=100)
    """KL per model dimension, in nats, below which a layer that fails a limit is `collapsed`."""
    control_ratio: float = Field(1.05, ge=0, le=100)
    """Minimum ratio of held-out PHi to PHi on the shuffled and repeated controls."""
    leak: float = Field(1e-3, ge=0, le=100)
    """Maximum change of a logit when the tokens change and the latents do not."""


class SweepSpec(Spec):
    """Train and evaluate a PHi layer after each of the selected blocks of a model."""

    model: Label
    """A Hugging Face causal language model or PEFT adapter, by name or directory."""
    revision: Revision | None = None
    """Branch, tag or commit of the model. It is pinned to a commit before training."""
    corpus: Id | None = None
    """Id of an uploaded corpus. Default: the built-in corpus."""
    layers: Annotated[LayerList | Literal["auto"] | None, BeforeValidator(expand_ranges)] = None
    """Zero-based indices of the blocks to test, or `auto` to search for the band. Default: all."""
    budget: Budget = DEFAULT_BUDGET
    """`quick` gives preliminary verdicts; `standard` and `thorough` give reliable ones."""
    recipe: RecipeName = DEFAULT_RECIPE
    """`fast` starts from the closed-form solution; `paper` is the authors' layer."""
    steps: int | None = Field(None, ge=1, le=MAX_STEPS, strict=True)
    """Training steps through the model per layer. Default: set by `budget`."""
    kl_weight: float = Field(DEFAULT_KL_WEIGHT, ge=1e-4, le=1e6)
    """Weight w in: next-token loss + w * KL / model width."""
    seed: Seed = DEFAULT_SEED
    """The random seed of each layer's first training run."""
    seeds: int = Field(1, ge=1, le=10, strict=True)
    """Training runs per layer. A layer is usable only if it is usable in every run."""
    context: int = Field(DEFAULT_CONTEXT, ge=16, le=4096, strict=True)
    """Tokens in a window, capped at the model's maximum context length."""
    precision: RequestedPrecision = DEFAULT_PRECISION
    """`auto` selects bf16 if the device supports it and it barely changes the model's loss."""
    limits: Limits = Limits()
    """Thresholds of the verdicts."""
    name: Label | None = None
    """A display name."""
