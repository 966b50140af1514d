"""The request to score texts."""

from pydantic import Field

from phi_core.schemas.choices import (
    DEFAULT_INCLUDE_TOKENS,
)
from phi_core.schemas.fields import Id, LayerIndex, Spec
from phi_core.schemas.texts import MAX_TEXTS, Text


class ScoringOptions(Spec):
    """The instrument to score with, and the detail of the results."""

    sweep: Id
    """The sweep that trained the instrument."""
    layer: LayerIndex | None = None
    """Default: the sweep's recommended layer."""
    allow_flagged: bool = False
    """Score with a layer whose verdict is not `usable`."""
    tokens: bool = DEFAULT_INCLUDE_TOKENS
    """Include each token's PHi and loss."""


class ScoringSpec(ScoringOptions):
    """Score texts with a trained layer."""

    texts: list[Text] = Field(min_length=1, max_length=MAX_TEXTS)
