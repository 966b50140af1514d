"""The inputs that determine a sweep: the model, the corpus and the resolved budget."""

from phi_core.schemas.choices import Precision
from phi_core.schemas.records import FiniteFloatOrNone, Record
from phi_core.schemas.sweep_specs import SweepSpec


class Plan(Record):
    """A budget resolved for one model and corpus."""

    context: int
    """The maximum row length in tokens, start token included."""
    batch_tokens: int
    """The target token count of a training batch."""
    steps: int
    """The training steps through the model, per layer."""
    train_tokens: int
    """The size of the training set, in tokens."""
    statistics_tokens: int
    """The training tokens from which the hidden state statistics are estimated."""
    heldout_windows: int
    """The held-out windows on which a layer is first evaluated."""
    max_heldout_windows: int
    """The limit to which evaluation is extended while the verdict is inconclusive."""
    limited_by_corpus: bool
    """The corpus has fewer tokens than the budget requests."""


class AdapterInfo(Record):
    """A PEFT adapter and the model that it modifies."""

    type: str
    """PEFT's name for the method, such as LORA."""
    base_model: str
    base_revision: str


class ModelInfo(Record):
    """The exact weights that were swept, and how they were run."""

    name: str
    revision: str
    """The commit, or for a local directory a hash of its files."""
    fingerprint: str
    """A hash of the files' content, independent of their location."""
    architecture: str
    blocks: int
    width: int
    precision: Precision
    bf16_loss_shift: FiniteFloatOrNone = None
    """The difference between the bf16 and fp32 losses, in nats per token, if measured."""
    quantization: str | None = None
    """The checkpoint's quantisation. `precision` is then that of the activations."""
    adapter: AdapterInfo | None = None
    """Set if `name` is a PEFT adapter."""
    skips_blocks: bool
    """False if lower blocks must run at every step, since skipping them is not exact."""


class Provenance(Record):
    """The model, corpus, plan and environment of a sweep."""

    model: ModelInfo
    corpus_hash: str
    corpus_label: str
    builtin_corpus: bool
    plan: Plan
    device: str
    versions: dict[str, str]
    prepare_seconds: float

    def resolve_spec(self, spec: SweepSpec) -> SweepSpec:
        """Return `spec` with its defaults replaced by the values used, to reproduce the sweep."""
        resolved_fields = {
            "revision": self.model.revision,
            "precision": self.model.precision,
            "layers": spec.layers or list(range(self.model.blocks)),
            "steps": self.plan.steps,
            "context": self.plan.context,
        }
        return spec.model_copy(update=resolved_fields)


class Preparation(Record):
    """The result of the preparation stage, which runs before any layer is trained."""

    key: str
    """The content-addressed cache key of the prepared windows and statistics."""
    baseline_loss: FiniteFloatOrNone
    provenance: Provenance
