"""The result of a dry run."""

from phi_core.schemas.choices import Precision
from phi_core.schemas.provenance import Plan
from phi_core.schemas.records import Record


class PlannedGroup(Record):
    """Layers that one worker trains together."""

    layers: list[int]
    micro_batch_tokens: int
    cache_bytes: int
    peak_bytes: int
    """The model's weights, the caches and one training step."""
    flops: float
    """Of the training steps of one seed."""


class DryRun(Record):
    """What a sweep would need on one worker."""

    model: str
    precision: Precision
    device: str
    available_bytes: int
    weight_bytes: int
    plan: Plan
    groups: list[PlannedGroup]
    peak_bytes: int
    tokens: int
    """Passed through a PHi layer in training, over all layers and seeds."""
    flops: float
    """Of all training steps. Preparation and evaluation are not counted."""

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.available_bytes
