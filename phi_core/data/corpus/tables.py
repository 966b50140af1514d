"""Read CSV and TSV files as records."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain

from phi_core.data.corpus.table_header import NO_DELIMITER, find_header
from phi_core.errors import InputError
from phi_core.schemas.columns import Row


class _Quoting(Enum):
    """How quotation marks are parsed. Programs that write tab-separated files differ on this."""

    CSV = auto()
    LITERAL = auto()
    UNKNOWN = auto()
    """Parse as CSV, but reject a quoted cell whose lines could each be a complete row."""


@dataclass(frozen=True)
class _ParsedRow:
    cells: list[str]
    lines: list[str]


def _parse_rows(lines: Iterable[str], delimiter: str, quoting: _Quoting) -> Iterator[_ParsedRow]:
    """Yield the rows of `lines`, header first. Raises `csv.Error` on malformed quoting."""
    lines = iter(lines)
    header_line = next(lines)
    row_lines: list[str] = []

    def record_lines() -> Iterator[str]:
        for line in chain([header_line], lines):
            row_lines.append(line)
            yield line

    has_padded_delimiters = header_line.count(f"{delimiter} ") == header_line.count(delimiter) > 0
    for cells in csv.reader(
        record_lines(),
        delimiter=delimiter,
        strict=True,
        skipinitialspace=has_padded_delimiters,
        quoting=csv.QUOTE_NONE if quoting is _Quoting.LITERAL else csv.QUOTE_MINIMAL,
    ):
        yield _ParsedRow(cells, row_lines.copy())
        row_lines.clear()


def _is_each_line_a_row(lines: Sequence[str], column_count: int) -> bool:
    return all(line.count("\t") + 1 == column_count for line in lines if line.strip())


def _can_be_merged_rows(row: _ParsedRow, column_count: int) -> bool:
    return (
        len(row.lines) > 1
        and column_count > 1
        and _is_each_line_a_row(row.lines, column_count)
        and not row.lines[-1].startswith("\t")  # Indented code inside one cell.
    )


def _detect_tsv_quoting(lines: Sequence[str], delimiter: str, *, is_complete: bool) -> _Quoting:
    """Detect quoting from `lines`, which start at the header and end the file if `is_complete`."""
    if lines[0].lstrip().startswith('"'):
        return _Quoting.CSV
    column_count = lines[0].count("\t") + 1
    has_bare_quote = has_csv_quoting = False
    remaining_lines = iter(lines)
    try:
        for row in _parse_rows(remaining_lines, delimiter, _Quoting.CSV):
            if any('"' in cell for cell in row.cells):
                is_escaped = '""' in "".join(row.lines)
                has_csv_quoting |= is_escaped
                has_bare_quote |= not is_escaped
            elif len(row.lines) > 1 and not _can_be_merged_rows(row, column_count):
                has_csv_quoting = True
    except csv.Error:
        # The end of an incomplete sample may fall inside a quoted cell.
        has_bare_quote |= is_complete or next(remaining_lines, None) is not None
    if has_bare_quote and _is_each_line_a_row(lines, column_count):
        return _Quoting.LITERAL
    return _Quoting.CSV if has_csv_quoting else _Quoting.UNKNOWN


def _get_column_names(header_row: _ParsedRow, error_prefix: str) -> list[str]:
    """Return the stripped header cells. Raises `InputError` if a non-empty name is duplicated."""
    columns = [cell.strip() for cell in header_row.cells]
    names = [column for column in columns if column]
    if len(set(names)) < len(names):
        raise InputError(f"{error_prefix}: two columns share a name in {names}.")
    return columns


def read_table(
    file_name: str,
    leading_lines: Sequence[str],
    later_lines: Iterator[str],
    text_column: str | None,
) -> Iterator[Row]:
    """Yield a row for each data row of the file, empty ones included.

    The header, the delimiter and the meaning of quotation marks are detected from `leading_lines`.

    Raises:
        InputError: The header is missing or ambiguous, or a row is malformed or ambiguous.
    """
    if not any(map(str.strip, leading_lines)):
        return
    header = find_header(file_name, leading_lines, text_column)
    sample, next_line = leading_lines[header.line_index :], next(later_lines, None)
    quoting = _Quoting.CSV
    is_single_column_tsv = header.delimiter == NO_DELIMITER and ".tsv" in file_name.lower()
    if header.delimiter == "\t" or is_single_column_tsv:
        quoting = _detect_tsv_quoting(sample, header.delimiter, is_complete=next_line is None)
    lines = sample if next_line is None else chain(sample, [next_line], later_lines)
    rows = _parse_rows(lines, header.delimiter, quoting)
    line_number = header.line_index + 1
    try:
        header_row = next(rows)
        columns = _get_column_names(header_row, f"{file_name}, line {line_number}")
        line_number += len(header_row.lines)
        for row in rows:
            location = f"line {line_number}"
            if quoting is _Quoting.UNKNOWN and _can_be_merged_rows(row, len(columns)):
                raise InputError(
                    f"{file_name}, {location}: a quotation mark opens here and closes on line "
                    f"{line_number + len(row.lines) - 1}, so these lines could be one row or "
                    "several. Save the file as CSV or JSON Lines. If they are one row, "
                    "quoting the header's cells is sufficient."
                )
            if any(cell.strip() for cell in row.cells[len(columns) :]):
                raise InputError(
                    f"{file_name}, {location}: {len(row.cells)} cells under {len(columns)} "
                    f"columns. Quote any cell that contains {header.delimiter!r}."
                )
            padded_cells = chain(row.cells, [""] * len(columns))
            named_cells = zip(columns, padded_cells, strict=False)
            yield location, {column: cell for column, cell in named_cells if column}
            line_number += len(row.lines)
    except csv.Error as error:
        raise InputError(
            f"{file_name}, line {line_number}: a quoted cell is malformed ({error}). Quote "
            "the whole cell, and double each quotation mark inside it."
        ) from error
