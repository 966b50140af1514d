"""Read JSON and JSON Lines as records."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from phi_core.errors import InputError
from phi_core.schemas.columns import Row, find_text_columns, normalize_column_name

DETECTION_LINE_COUNT = 20
_COLLECTION_KEYS = {"data", "documents", "examples", "items", "records", "sentences", "texts"}
"""Keys under which a list of strings is the texts, regardless of the object's other keys."""


def _parse_json(file_name: str, text: str, first_line_number: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        location = f"line {first_line_number + error.lineno - 1}, column {error.colno}"
        raise InputError(f"{file_name}, {location}: not valid JSON ({error.msg}).") from error


def _parse_or_none(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


def _has_text_column(value: Any, text_column: str | None) -> bool:
    return isinstance(value, dict) and bool(find_text_columns(value, text_column))


def _is_record_list(value: Any, text_column: str | None) -> bool:
    return isinstance(value, list) and any(_has_text_column(item, text_column) for item in value)


def _is_chat(items: list[Any]) -> bool:
    return any(isinstance(item, dict) and {"role", "content"} <= item.keys() for item in items)


def is_json_lines(lines: Sequence[str]) -> bool:
    """Return whether the leading non-blank `lines` are JSON Lines.

    The first line, at least one other, and more than half of them must be JSON objects.
    """
    leading_lines = islice(filter(str.strip, lines), DETECTION_LINE_COUNT)
    is_object = [isinstance(_parse_or_none(line), dict) for line in leading_lines]
    return sum(is_object) > max(1, len(is_object) / 2) and is_object[0]


def is_json_with_text(text: str, text_column: str | None) -> bool:
    """Return whether `text` is one JSON value whose records have a text column."""
    value = _parse_or_none(text)
    lists = value.values() if isinstance(value, dict) else [value]
    return _has_text_column(value, text_column) or any(
        _is_record_list(items, text_column) for items in lists
    )


def read_json_lines(file_name: str, lines: Iterable[str]) -> Iterator[Row]:
    """Yield a row for each of `lines`. A blank line's record is None."""
    for line_number, line in enumerate(lines, 1):
        record = _parse_json(file_name, line.rstrip(), line_number) if line.strip() else None
        yield f"line {line_number}", record


def _unwrap_records(file_name: str, value: dict[str, Any], text_column: str | None) -> list[Any]:
    """Return the records of a top-level object: the object itself, or the list that it wraps."""
    lists = {key: item for key, item in value.items() if isinstance(item, list)}
    lists = {key: items for key, items in lists.items() if not _is_chat(items)}
    record_keys = [key for key, items in lists.items() if _is_record_list(items, text_column)]
    text_keys = [key for key in find_text_columns(value, text_column) if key not in lists]
    if text_keys:
        if (
            record_keys
            and not text_column
            and normalize_column_name(text_keys[0]) not in ("text", "messages")
        ):
            raise InputError(
                f"{file_name}: both {text_keys[0]!r} and the list {record_keys[0]!r} contain text. "
                f"Set `text_column` to {text_keys[0]!r} to read one record, or save the list alone."
            )
        return [value]
    candidate_keys = record_keys or find_text_columns(lists, text_column) or list(lists)
    if len(candidate_keys) != 1:
        return [value]
    [key] = candidate_keys
    items = lists[key]
    is_record_list = (
        len(value) == 1
        or normalize_column_name(key) in _COLLECTION_KEYS
        or any(isinstance(item, dict) for item in items)
        or (len(lists) == 1 and _has_text_column(lists, text_column))
    )
    return items if is_record_list else [value]


def read_json(file_name: str, text: str, text_column: str | None) -> Iterator[Row]:
    """Yield the rows of the JSON `text`: one record, a list, or an object around a list.

    Raises:
        InputError: `text` is not JSON, or both an object and a list in it could be the records.
    """
    value = _parse_json(file_name, text, 1) if text.strip() else []
    if isinstance(value, dict):
        value = _unwrap_records(file_name, value, text_column)
    for record_number, record in enumerate(value if isinstance(value, list) else [value], 1):
        yield f"record {record_number}", record
