"""The base classes and the field types of every result."""

import math
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.json_schema import SkipJsonSchema

Verdict = Literal["diverged", "collapsed", "degraded", "bypassed", "uninformative", "usable"]
Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]


def _convert_to_finite_float(value: Any) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def _convert_to_finite_interval(bounds: Any) -> Any:
    return None if bounds is None or None in map(_convert_to_finite_float, bounds) else bounds


# JSON and both databases mishandle NaN, so every non-finite number is stored as null.
FiniteFloatOrNone = Annotated[float | None, BeforeValidator(_convert_to_finite_float)]
Interval = Annotated[tuple[float, float] | None, BeforeValidator(_convert_to_finite_interval)]


class Record(BaseModel):
    """An immutable result model."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class AnalysisResult(Record):
    """The result of a study or a probe."""

    finding: str
    """A plain-language summary of the metrics."""
    rows: SkipJsonSchema[list[dict[str, Any]]] = Field([], exclude=True, repr=False)
    """The texts or answers that the metrics summarize. The service stores them as a file."""
