"""Find the header and the delimiter of a table, from its leading lines."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass

from phi_core.errors import InputError
from phi_core.schemas.columns import find_text_columns, normalize_column_name

MAX_TITLE_LINES = 20
NO_DELIMITER = "\x1f"
"""The placeholder delimiter of a single-column table."""
_DELIMITERS = ",;\t|"
_COLUMN_NAME_PATTERN = re.compile(r"([^\W\d]|#)[\w .:/#%()-]{0,60}(?<!\.)|")
_MAX_TITLE_LINES_IN_TEXT = 3
_MIN_TABULAR_FRACTION = 0.8


@dataclass(frozen=True)
class Header:
    """A line of a table, parsed as a candidate header."""

    line_index: int
    delimiter: str
    cells: list[str]

    @property
    def has_only_names(self) -> bool:
        """Whether every cell looks like a column name, as opposed to a number or a sentence."""
        return all(_COLUMN_NAME_PATTERN.fullmatch(cell) for cell in self.cells)


def _split_rows(lines: Sequence[str], delimiter: str) -> list[list[str]]:
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return [[cell.strip() for cell in cells] for cells in rows]


def _get_width(cells: Sequence[str]) -> int:
    """Return the cell count without trailing empty cells, with which spreadsheets pad a title."""
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)


def _parse_leading_lines(lines: Sequence[str]) -> list[Header]:
    """Parse each line that could be the header, with the delimiter that gives the most cells."""
    headers = []
    for index, line in enumerate(lines[:MAX_TITLE_LINES]):
        splits = {delimiter: _split_rows([line], delimiter)[0] for delimiter in _DELIMITERS}
        delimiter, cells = max(splits.items(), key=lambda split: len(split[1]))
        headers.append(Header(index, delimiter if len(cells) > 1 else NO_DELIMITER, cells))
    return headers


def _split_rows_below(header: Header, lines: Sequence[str]) -> list[list[str]]:
    start = header.line_index + 1
    lines_below = lines[start : start + MAX_TITLE_LINES]
    return [cells for cells in _split_rows(lines_below, header.delimiter) if any(cells)]


def _are_most_rows_as_wide(header: Header, lines: Sequence[str]) -> bool:
    rows = _split_rows_below(header, lines)
    return sum(len(row) >= _get_width(header.cells) for row in rows) > len(rows) / 2


def _is_data_row(
    candidate: Header,
    earlier_headers: Sequence[Header],
    lines: Sequence[str],
    text_column: str | None,
) -> bool:
    """Return whether the candidate's text column name is a value under an earlier header."""
    if not any(
        earlier.has_only_names and _get_width(earlier.cells) == _get_width(candidate.cells) > 1
        for earlier in earlier_headers
    ):
        return False
    column_name = find_text_columns(candidate.cells, text_column)[0]
    column_index = candidate.cells.index(column_name)
    is_repeated_below = any(
        row[column_index : column_index + 1] == [column_name]
        for row in _split_rows_below(candidate, lines)
    )
    return is_repeated_below or not candidate.has_only_names


def _select_header(file_name: str, lines: Sequence[str], text_column: str | None) -> Header | None:
    """Return the first candidate, unless a later one is wider and fits the rows below it."""
    parsed_lines = _parse_leading_lines(lines)
    candidates = [
        line
        for line in parsed_lines
        if find_text_columns(line.cells, text_column)
        and not _is_data_row(line, parsed_lines[: line.line_index], lines, text_column)
    ]
    if not candidates:
        return None
    header = candidates[0]
    for later in (candidate for candidate in candidates[1:] if candidate.has_only_names):
        width = _get_width(header.cells)
        column = find_text_columns(header.cells, text_column)[0]
        later_column = find_text_columns(later.cells, text_column)[0]
        later_width = _get_width(later.cells)
        has_precedence = normalize_column_name(column) in (
            "text",
            normalize_column_name(later_column),
        )
        if later_width > width and _are_most_rows_as_wide(later, lines):
            header = later
        elif later_width == width and not has_precedence:
            raise InputError(
                f"{file_name}: the header could be line {header.line_index + 1} or line "
                f"{later.line_index + 1}. Set `text_column` to {column!r} for the first, or to "
                f"{later_column!r} for the second."
            )
    return header


def find_header(file_name: str, lines: Sequence[str], text_column: str | None) -> Header:
    """Find the header among the first `MAX_TITLE_LINES` of `lines`. Those above are a title.

    Raises:
        InputError: No line has the text column, or two lines could be the header.
    """
    header = _select_header(file_name, lines, text_column)
    if header is None or (not text_column and _is_padded_title(header, lines)):
        widest = max(_parse_leading_lines(lines), key=_rank_as_header)
        raise InputError(
            f"{file_name}: no column is called {text_column or 'text'!r}. Its columns are "
            f"{[cell[:40] for cell in widest.cells[:30]]}; set `text_column` to one of them."
        )
    return header


def _is_padded_title(header: Header, lines: Sequence[str]) -> bool:
    """Return whether most rows below `header` have values under its trailing empty cells."""
    width, rows = _get_width(header.cells), _split_rows_below(header, lines)
    return (
        width < len(header.cells)
        and "text" not in map(normalize_column_name, header.cells)
        and sum(_get_width(row) > width for row in rows) > len(rows) / 2
    )


def _rank_as_header(line: Header) -> tuple[bool, int]:
    width = _get_width(line.cells)
    return width > 1 and line.has_only_names, width


def is_table(lines: Sequence[str], text_column: str | None) -> bool:
    """Return whether the leading `lines` of a file are a table, as opposed to prose or code.

    A table has a header of column names, one of them the text column, above rows that make up
    nearly all of `lines`.
    """
    candidates = [line for line in _parse_leading_lines(lines) if any(line.cells)]
    for title_line_count, header in enumerate(candidates[: _MAX_TITLE_LINES_IN_TEXT + 1]):
        is_punctuation = header.delimiter != "\t" and (
            f"{header.delimiter} " in lines[header.line_index]
        )
        if (
            _get_width(header.cells) > 1
            and header.has_only_names
            and not is_punctuation
            and find_text_columns(header.cells, text_column)
            and _count_rows(header, lines) > title_line_count
        ):
            return True
    return False


def _count_rows(header: Header, lines: Sequence[str]) -> int:
    """Count the rows below `header` that have its column count.

    Returns 0 if they contain less than `_MIN_TABULAR_FRACTION` of the characters below it.
    """
    row_count = tabular_characters = total_characters = 0
    for cells in csv.reader(lines[header.line_index + 1 :], delimiter=header.delimiter):
        row_characters = sum(map(len, cells))
        total_characters += row_characters
        is_indented_line = not any(cells[:-1])
        if len(cells) == len(header.cells) and not is_indented_line:
            row_count += 1
            tabular_characters += row_characters
    return row_count if tabular_characters >= _MIN_TABULAR_FRACTION * total_characters else 0
