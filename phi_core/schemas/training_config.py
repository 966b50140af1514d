"""The hyperparameters of each recipe. An instrument stores the ones that trained it."""

from typing import Annotated, Literal

from pydantic import Field

from phi_core.schemas.fields import Spec


class OptimiserConfig(Spec):
    """The settings of AdamW that every phase shares."""

    betas: tuple[float, float] = (0.9, 0.98)
    max_gradient_norm: float = Field(1.0, gt=0)
    """Each layer's gradient is clipped to this norm."""
    warmup_fraction: float = Field(0.1, gt=0, lt=1)
    """An annealed phase warms up linearly over this share of its steps, then decays to zero."""


class PaperConfig(Spec):
    """The `paper` recipe: one phase at a constant learning rate."""

    recipe: Literal["paper"] = "paper"
    optimiser: OptimiserConfig = OptimiserConfig()
    learning_rate: float = Field(1e-4, gt=0)
    weight_decay: float = Field(0.01, ge=0)


class FastConfig(Spec):
    """The `fast` recipe. Learning rates are peaks, before scaling by width and run length."""

    recipe: Literal["fast"] = "fast"
    optimiser: OptimiserConfig = OptimiserConfig()
    water_level_scale: float = Field(0.3, gt=0)
    """Multiplies the theoretical water level, since the quadratic model underestimates the loss."""
    prior_width: int = Field(256, ge=1)
    """The width of the prior's Transformer, limited to twice the model's width."""
    prior_blocks: int = Field(1, ge=1)
    surrogate_steps_multiplier: int = Field(2, ge=1)
    """The number of surrogate steps for each fine-tuning step."""
    surrogate_learning_rate: float = Field(3e-3, gt=0)
    """Scaled by width."""
    surrogate_weight_decay: float = Field(0.01, ge=0)
    autoencoder_learning_rate: float = Field(1e-3, gt=0)
    """Of the linear encoder and decoder in fine-tuning. Scaled by width and run length."""
    denoiser_learning_rate: float = Field(3.5e-4, gt=0)
    """Of the decoder's MLP in fine-tuning. Scaled by width and run length."""
    offset_learning_rate: float = Field(1e-2, gt=0)
    """Of the decoder's shift and the posterior's log-variance in fine-tuning."""
    gain_learning_rate: float = Field(3e-3, ge=0)
    """Scaled by width, and up to doubled in a short run."""
    prior_learning_rate: float = Field(1e-3, gt=0)
    prior_weight_decay: float = Field(0.1, ge=0)
    reference_steps: int = Field(400, ge=1)
    """The fine-tuning length at which the run-length scale is 1. Shorter runs count as short."""
    max_run_length_scale: float = Field(1.5, gt=0)
    """The limit on sqrt(reference_steps / steps), the run-length scale."""
    decoder_diagonal_offset: float = Field(0.2, ge=0)
    """Added to the decoder weight's diagonal before fine-tuning, to offset least-squares shrinkage.
    Applied in full at a quarter of `reference_steps`, and not at all from `reference_steps`."""
    distillation_weight: float = Field(0.35, gt=0, le=1)
    """The share of each target that is the unmodified model's prediction, in distillation. To
    second order, 0.35 keeps 42% of what adaptation adds to `output_kl`, and 88% of its gain."""
    distillation_steps_fraction: float = Field(0.25, gt=0)
    """The length of distillation, as a share of the fine-tuning steps."""


TrainingConfig = Annotated[FastConfig | PaperConfig, Field(discriminator="recipe")]
