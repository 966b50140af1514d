"""The results of a sweep. Losses and KL are in nats per token."""

from phi_core.schemas.provenance import Provenance
from phi_core.schemas.records import FiniteFloatOrNone, Interval, Record, Status, Verdict
from phi_core.schemas.sweep_specs import SweepSpec


class Control(Record):
    """Mean PHi on one kind of control text, such as shuffled or repeated windows."""

    phi: FiniteFloatOrNone
    ratio: FiniteFloatOrNone
    """Held-out PHi divided by `phi`."""
    ratio_ci: Interval = None


class CurvePoint(Record):
    """Metrics of a small held-out batch at one training step."""

    step: int
    loss_delta: FiniteFloatOrNone
    mean_kl: FiniteFloatOrNone
    objective: FiniteFloatOrNone


class Measurements(Record):
    """Raw metrics of one trained layer on held-out text, with the latents sampled."""

    loss_delta: FiniteFloatOrNone = None
    """Increase in next-token loss over the unmodified model."""
    loss_delta_ci: Interval = None
    mean_kl: FiniteFloatOrNone = None
    """Mean PHi, summed over latent dimensions."""
    mean_kl_ci: Interval = None
    objective: FiniteFloatOrNone = None
    """loss_delta + kl_weight * mean_kl / model width."""
    output_kl: FiniteFloatOrNone = None
    """KL(unmodified model || model with the layer) over next tokens."""
    loss_recovered: FiniteFloatOrNone = None
    """Fraction of the loss increase from a constant hidden state that the layer recovers."""
    swap_loss_delta: FiniteFloatOrNone = None
    """Additional increase in loss when the latents come from another text."""
    leak: FiniteFloatOrNone = None
    """Largest change of a logit when the tokens change and the latents do not."""
    history_ratio: FiniteFloatOrNone = None
    """PHi with the prior conditioned on another text's latents, divided by normal PHi."""
    controls: dict[str, Control] = {}
    automata_partial_r: FiniteFloatOrNone = None
    """Correlation of PHi with the description length of held-out automata, given the loss."""
    automata_partial_r_ci: Interval = None
    latent_dims: int | None = None
    active_dims: int | None = None
    """The number of latent dimensions whose signal exceeds the posterior's noise."""
    spike_share: FiniteFloatOrNone = None
    """Fraction of tokens whose hidden state norm exceeds ten times the median."""
    heldout_windows: int | None = None
    anchored: bool | None = None
    """`output_kl` was too high, so the layer was further trained by distillation from the model."""
    still_improving: bool | None = None
    curve: list[CurvePoint] = []


class SeedResult(Measurements):
    """The metrics and the verdict of one layer for one seed."""

    seed: int
    verdict: Verdict
    reason: str


class LayerResult(Measurements):
    """The result for one layer. Its metrics are from the first seed with the worst verdict."""

    layer: int
    status: Status = "succeeded"
    progress: float = 1.0
    error: str | None = None
    verdict: Verdict | None = None
    reason: str | None = None
    seed: int | None = None
    separation: FiniteFloatOrNone = None
    """Lower 95% bound of the weaker gating control's ratio, for the weakest seed."""
    seeds_agree: bool | None = None
    seeds: list[SeedResult] = []
    """Each seed's result, if there are several seeds."""
    seconds: float | None = None
    device: str | None = None


class Findings(Record):
    """The summary of a sweep's layer verdicts."""

    bands: list[tuple[int, int]] = []
    """Inclusive index ranges of consecutive usable layers among those tested."""
    untested_in_bands: list[int] = []
    """Layers inside a band that have no verdict."""
    recommended_layer: int | None = None
    advice: str | None = None
    """The suggested change of options, if no layer is usable."""


class SweepResult(Findings):
    """A sweep's spec, provenance and per-layer results."""

    spec: SweepSpec
    provenance: Provenance | None = None
    baseline_loss: FiniteFloatOrNone = None
    layers: list[LayerResult] = []
