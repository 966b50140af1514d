"""The base class and the field types of every spec."""

import re
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
)

MAX_LAYER = 1023
MAX_STEPS = 200_000
Label = Annotated[str, Field(min_length=1, max_length=300, pattern=r"^[^\x00-\x1f]+$")]
Id = Annotated[str, Field(pattern=r"^[0-9a-z]{1,64}$")]
Revision = Annotated[str, Field(pattern=r"^\w[\w./-]{0,199}$")]
Seed = Annotated[int, Field(ge=0, lt=2**31, strict=True)]
LayerIndex = Annotated[int, Field(ge=0, le=MAX_LAYER, strict=True)]


class Spec(BaseModel):
    """An immutable request model that rejects unknown fields and non-finite numbers."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )


def parse_layers(text: str) -> list[int]:
    """Expand comma-separated layer indices and inclusive ranges, such as `0-5,9`.

    Raises `ValueError` for a malformed item, or for more than `MAX_LAYER + 1` indices.
    """
    layer_indices: list[int] = []
    for item in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,4})\s*(?:-\s*([0-9]{1,4})\s*)?", item)
        item_indices = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not item_indices:
            raise ValueError(f"{item.strip()!r} is not a layer or a rising range, as in 0-5,9")
        layer_indices.extend(item_indices)
        if len(layer_indices) > MAX_LAYER + 1:
            raise ValueError(f"more than {MAX_LAYER + 1} layers")
    return layer_indices


def expand_ranges(value: Any) -> Any:
    """Convert a range string or a single index to a list. Return any other `value` unchanged."""
    if isinstance(value, str) and value != "auto":
        return parse_layers(value)
    return [value] if isinstance(value, int) else value


def sort_unique(values: list[int]) -> list[int]:
    return sorted(set(values))


LayerList = Annotated[
    list[LayerIndex], Field(min_length=1, max_length=MAX_LAYER + 1), AfterValidator(sort_unique)
]
Layers = Annotated[LayerList | None, BeforeValidator(expand_ranges)]
