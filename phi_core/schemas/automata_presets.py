"""Model sizes and training hyperparameters of the automata study."""

from dataclasses import dataclass, replace

from phi_core.schemas.choices import (
    Architecture,
    PresetName,
)
from phi_core.schemas.study_results import TASKS, TaskName


@dataclass(frozen=True, kw_only=True)
class Preset:
    """`steps`, `kl_weight`, `contrastive` and `automata` can be overridden by `AutomataSpec`."""

    width: int
    block_count: int
    default_layer_index: int
    """The block that the PHi layer follows if the spec has no `layers`."""
    latent_size: int
    prior_width: int
    lag_count: int
    """The number of most recent tokens in the embedding's input, and of latents in the prior's."""
    ngram_order_count: int
    """The number of in-context n-gram features in the embedding's input."""
    task_cycle: tuple[TaskName, ...]
    """The tasks of successive training samples, repeated cyclically."""
    context: int
    """The maximum number of tokens in a sample, including the start token."""
    batch_size: int
    steps: int
    prior_steps_fraction: float
    """The number of additional prior-only steps, as a fraction of `steps`."""
    learning_rate: float
    kl_weight: float
    contrastive: float
    """The weight of the contrastive loss."""
    automata: int
    """The number of automata for the complexity correlation. Each task has a fifth as many."""


_CPU_PRESET = Preset(
    width=64,
    block_count=2,
    default_layer_index=1,
    latent_size=20,
    prior_width=128,
    lag_count=6,
    ngram_order_count=4,
    task_cycle=(*TASKS[:3], "in_context", *TASKS),
    context=384,
    batch_size=3,
    steps=2700,
    prior_steps_fraction=0.75,
    learning_rate=6e-3,
    kl_weight=0.75,
    contrastive=0.0,
    automata=2000,
)
# A batch of 72 samples has about 16 x 2,048 tokens, and no sample exceeds the context.
_PAPER_PRESET = Preset(
    width=768,
    block_count=12,
    default_layer_index=5,
    latent_size=768,
    prior_width=768,
    lag_count=1,
    ngram_order_count=0,
    task_cycle=TASKS,
    context=1024,
    batch_size=72,
    steps=30_000,
    prior_steps_fraction=0,
    learning_rate=3e-4,
    kl_weight=1.0,
    contrastive=0.1,
    automata=5000,
)
PRESETS: dict[PresetName, dict[Architecture, Preset]] = {
    "cpu": {"transformer": _CPU_PRESET, "lstm": _CPU_PRESET},
    "paper": {
        "transformer": _PAPER_PRESET,
        "lstm": replace(_PAPER_PRESET, block_count=2, default_layer_index=0),
    },
}
