"""Parse the extra fields of texts as labels, accepting the formats that spreadsheets export."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pydantic import TypeAdapter

from phi_core.errors import InputError
from phi_core.schemas.columns import normalize_column_name
from phi_core.schemas.texts import Text, iterate_texts

LabelValue = TypeVar("LabelValue")
_DECIMAL_COMMA_PATTERN = re.compile(r"[+-]?(0,\d+|\d+,(\d{1,2}|\d{4,}))")
"""A comma before exactly three digits may be a thousands separator, so it does not match."""
_BOOLEAN_ADAPTER = TypeAdapter(bool)
_FLOAT_BOOLEAN_PATTERN = re.compile(r"[01][.,]0+")
_MAX_MAGNITUDE = 1e100


def parse_number(value: Any) -> float:
    """Parse a finite number. Decimal commas and Unicode digits and minus signs are accepted."""
    if isinstance(value, str):
        value = unicodedata.normalize("NFKC", value).replace("\N{MINUS SIGN}", "-")
        value = value.replace(",", ".") if _DECIMAL_COMMA_PATTERN.fullmatch(value) else value
    number = float(value)
    if not math.isfinite(number) or abs(number) > _MAX_MAGNITUDE:
        raise ValueError(f"{number} is not between {-_MAX_MAGNITUDE} and {_MAX_MAGNITUDE}")
    return number


def parse_boolean(value: Any) -> bool:
    """Parse one of pydantic's boolean forms, or a 0 or 1 with decimal places, such as `1.0`."""
    if isinstance(value, str) and _FLOAT_BOOLEAN_PATTERN.fullmatch(value):
        value = value[0]
    return _BOOLEAN_ADAPTER.validate_python(value)


def parse_category(value: Any) -> str:
    """Convert a scalar to a category name. Raises `ValueError` for a list or a dict."""
    if isinstance(value, list | dict):
        raise ValueError(f"a category must be a scalar, not {type(value).__name__}")
    # An integer column with a missing value arrives from pandas as floats.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def merge_spellings(names: Sequence[str]) -> list[str]:
    """Replace each name by the first that differs from it only in case, padding or Unicode form."""
    first_spellings: dict[str, str] = {}
    return [
        first_spellings.setdefault(unicodedata.normalize("NFC", normalize_column_name(name)), name)
        for name in names
    ]


_EXPECTED_TYPE_DESCRIPTIONS: dict[Callable[[Any], Any], str] = {
    parse_number: "a finite number, such as 1200 or 1.2",
    parse_boolean: "true or false",
    parse_category: "a name or a number",
}


def has_column(texts: Sequence[Text], column: str) -> bool:
    """Return whether any text has the extra field `column`, ignoring case and padding."""
    return any(
        normalize_column_name(key) == normalize_column_name(column)
        for text in texts
        for key in text.model_extra or {}
    )


def _get_field_value(fields: dict[str, Any], column: str) -> Any:
    """Look up `column` exactly, or else ignoring case and padding. Return None if it is absent."""
    if column in fields:
        return fields[column]
    normalized_fields = {normalize_column_name(key): value for key, value in fields.items()}
    return normalized_fields.get(normalize_column_name(column))


def read_label_column(
    texts: Sequence[Text], column: str, parse_value: Callable[[Any], LabelValue]
) -> list[LabelValue]:
    """Parse the extra field `column` of each text, ignoring the case and padding of its name.

    `parse_value` is `parse_number`, `parse_boolean` or `parse_category`. Raises `InputError`,
    naming the row, if a value is missing or cannot be parsed.
    """
    labels = []
    for text in iterate_texts(texts):
        fields = text.model_extra or {}
        value = _get_field_value(fields, column)
        value = value.strip() if isinstance(value, str) else value
        if value is None or value == "":
            raise InputError(
                f"{text.get_origin()}: the text has no {column!r}. "
                f"Its fields are {list(fields)[:30]}."
            )
        try:
            labels.append(parse_value(value))
        except (ValueError, TypeError, OverflowError):
            expected = _EXPECTED_TYPE_DESCRIPTIONS[parse_value]
            raise InputError(
                f"{text.get_origin()}: {column!r} is {str(value)[:40]!r}, not {expected}."
            ) from None
    return labels
