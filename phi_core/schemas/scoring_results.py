"""The result of scoring one text. Losses and KL are in nats per token."""

from collections.abc import Sequence
from typing import Any

from pydantic import ConfigDict, Field, JsonValue

from phi_core.schemas.records import FiniteFloatOrNone, Record, Verdict
from phi_core.schemas.texts import merge_input_fields


class ScoredToken(Record):
    """One token's scores."""

    text: str
    phi: FiniteFloatOrNone
    """The KL from the posterior to the prior at this token's position."""
    loss: FiniteFloatOrNone
    """The unmodified model's loss in predicting this token."""


class ScoredText(Record):
    """One text's scores, with the extra fields of its input row."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, JsonValue] = Field(init=False)

    row_index: int | None = None
    """Zero-based index among the input's data rows, empty ones included. Null if not recorded."""
    source_file: str | None = None
    """The file that contains the row. Null for a list or a table."""
    phi: FiniteFloatOrNone
    loss: FiniteFloatOrNone
    n_tokens: int
    unseen_prompt_tokens: int | None = None
    """Tokens at the start of the prompt that did not fit the `context`. Null if not recorded."""
    percentile: FiniteFloatOrNone
    """Percent of the sweep's held-out windows with a lower PHi at the same positions."""
    verdict: Verdict
    """The verdict of the layer that computed `phi`."""
    tokens: list[ScoredToken] = []


def upgrade_scored_row(row: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a stored `ScoredText` that predates `row_index`, in which that name is the user's."""
    stored_names = ("phi", "loss", "n_tokens", "percentile", "verdict", "tokens")
    results = {
        name: row[name] if name in stored_names else None for name in ScoredText.model_fields
    }
    input_fields = {name: value for name, value in row.items() if name not in stored_names}
    return merge_input_fields(results, input_fields)


def describe_unseen_prompts(unseen_token_counts: Sequence[int]) -> str | None:
    """Return a warning about the texts' `unseen_prompt_tokens`, or None if all are zero."""
    nonzero_counts = [count for count in unseen_token_counts if count]
    if not nonzero_counts:
        return None
    return (
        f"{len(nonzero_counts):,} of {len(unseen_token_counts):,} prompts did not fit the sweep's "
        f"`context`: {sum(nonzero_counts):,} prompt tokens were not seen. "
        "Sweep with a larger `context`."
    )
