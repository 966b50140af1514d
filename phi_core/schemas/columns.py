"""Detect the text column of a record, and rename its columns to the standard field names."""

import json
from collections.abc import Collection
from typing import Any

from phi_core.errors import InputError

_STANDARD_NAMES = ("text", "prompt", "messages")
_ALTERNATIVE_NAMES = ("content", "body", "document", "sentence")

Row = tuple[str, Any]
"""A record's location in its file, such as `line 3`, and the record."""


def normalize_column_name(name: str) -> str:
    """Return the form in which column names are compared: stripped and case-folded."""
    return name.strip().casefold()


def find_text_columns(columns: Collection[str], text_column: str | None) -> list[str]:
    """Return the `columns` that match `text_column`, ignoring case and padding.

    Without `text_column`, return those called `text`, else `messages`, else an alternative name.
    """
    name_groups: list[tuple[str, ...]]
    if text_column:
        name_groups = [(normalize_column_name(text_column),)]
    else:
        has_prompt = "prompt" in map(normalize_column_name, columns)
        alternative_names = _ALTERNATIVE_NAMES + (("completion",) if has_prompt else ())
        name_groups = [("text",), ("messages",), alternative_names]
    for names in name_groups:
        if matches := [column for column in columns if normalize_column_name(column) in names]:
            return matches
    return []


def _select_text_column(record: dict[str, Any], text_column: str | None) -> str:
    matches = find_text_columns(record, text_column)
    if len(matches) != 1:
        subject = "more than one column" if matches else "no column"
        raise InputError(
            f"{subject} is called {text_column or 'text'!r} or an equivalent name. The columns are "
            f"{list(record)[:30]}; set `text_column` to one of them."
        )
    return matches[0]


def _rename_columns(
    record: dict[str, Any], selected_column: str, *, is_user_selected: bool
) -> dict[str, Any]:
    """Rename `selected_column` to `text` or `messages`, and normalize the other standard names."""
    fields = {}
    for column, value in record.items():
        normalized_name = normalize_column_name(column)
        if column == selected_column:
            is_chat = isinstance(value, list) or normalized_name == "messages"
            fields["messages" if is_chat else "text"] = value
        elif normalized_name not in _STANDARD_NAMES:
            fields[column] = value
        # A column that the user selected overrides any other `text` or `messages` column.
        elif value and (normalized_name == "prompt" or not is_user_selected):
            fields[normalized_name] = value
    return fields


def standardize_record(record: Any, text_column: str | None) -> dict[str, Any] | None:
    """Return `record` with the field names `text`, `prompt` and `messages`, or None if it is empty.

    Args:
        record: A mapping of columns to values, a string that is the text, or None.
        text_column: The column that contains the text or chat. None detects it by name.

    Raises:
        InputError: The text column is missing or ambiguous, or a value has the wrong type.
    """
    if isinstance(record, str):
        record = {text_column or "text": record}
    if record is None or record == {}:
        return None
    if not isinstance(record, dict):
        raise InputError(f"a record must be an object or a string, not {type(record).__name__}.")
    column = _select_text_column(record, text_column)
    fields = _rename_columns(record, column, is_user_selected=bool(text_column))
    text = fields.get("text")
    if text is not None and not isinstance(text, str):
        raise InputError(f"{column!r} has type {type(text).__name__}; expected a string.")
    if not text or text.isspace():
        fields.pop("text", None)
    if isinstance(fields.get("messages"), str) and fields["messages"]:
        try:
            fields["messages"] = json.loads(fields["messages"])
        except json.JSONDecodeError as error:
            raise InputError(f"`messages` is not a JSON list ({error.msg}).") from error
    if normalize_column_name(column) == "completion" and all(
        isinstance(fields.get(key), list) and fields[key] for key in ("prompt", "messages")
    ):
        # A conversational data set splits one chat between the two columns.
        fields["messages"] = fields.pop("prompt") + fields["messages"]
    return fields if fields.get("text") or fields.get("messages") else None
