"""Read any supported file as a stream of records. Both corpora and scoring use this reader."""

import codecs
import csv
import gzip
import io
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import PurePath
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from phi_core.data.corpus.json_records import (
    is_json_lines,
    is_json_with_text,
    read_json,
    read_json_lines,
)
from phi_core.data.corpus.table_header import is_table
from phi_core.data.corpus.tables import read_table
from phi_core.errors import InputError, TooLargeError
from phi_core.schemas.columns import Row

MAX_RECORD_CHARS = 16_000_000
"""The maximum length of a line, a cell or a whole .json file."""
TEXT_DOCUMENT_CHARS = MAX_RECORD_CHARS // 4
"""A plain text file is split into documents at the first line end after this many characters."""
DETECTION_CHARS = 1_000_000
"""The leading part of a file from which its format, header and quoting are determined."""
_UNSUPPORTED_SUFFIXES = {
    ".pdf",
    ".doc",
    ".docx",
    ".xls",
    ".xlsx",
    ".ods",
    ".tar",
    ".tgz",
    ".zip",
    ".zst",
}
_TABLE_SUFFIXES = {".csv", ".dat", ".data", ".psv", ".tab", ".text", ".tsv", ".txt"}

csv.field_size_limit(MAX_RECORD_CHARS)


@dataclass
class ReadOptions:
    """The options of one read operation, and its running count against `max_chars`."""

    text_column: str | None = None
    encoding: str | None = None
    max_chars: int | None = None
    """The limit on the characters of all files together, after decompression."""
    chars_read: int = 0

    def add_chars_read(self, char_count: int) -> None:
        """Add to `chars_read`. Raises `TooLargeError` if it then exceeds `max_chars`."""
        self.chars_read += char_count
        if self.max_chars is not None and self.chars_read > self.max_chars:
            raise TooLargeError(
                f"The files contain more than the limit of {self.max_chars:,} characters."
            )


def _check_decoded_line(file_name: str, line: str, line_number: int, encoding: str) -> None:
    """Raise `InputError` if `line`, decoded with `surrogateescape`, has an invalid byte or NUL."""
    try:
        line.encode()
        invalid_index, cause = line.find("\0"), "NUL character"
    except UnicodeEncodeError as error:
        invalid_index, cause = error.start, "undecodable byte"
    if invalid_index >= 0:
        raise InputError(
            f"{file_name}, line {line_number}, column {invalid_index + 1}: not {encoding.upper()} "
            f"text ({cause}). Save the file as UTF-8, or set `encoding`."
        )


def _decode_lines(
    file_name: str, stream: IO[bytes], options: ReadOptions, *, split_long_lines: bool
) -> Iterator[str]:
    """Yield decoded lines. One that reaches `MAX_RECORD_CHARS` is either split or rejected."""
    encoding = codecs.lookup(options.encoding or "utf-8").name
    text_stream = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    lines = iter(lambda: text_stream.readline(MAX_RECORD_CHARS), "")
    for line_number, line in enumerate(lines, 1):
        options.add_chars_read(len(line))
        if not split_long_lines and len(line) == MAX_RECORD_CHARS:
            raise TooLargeError(
                f"{file_name}, line {line_number}: longer than the limit of "
                f"{MAX_RECORD_CHARS:,} characters."
            )
        _check_decoded_line(file_name, line, line_number, encoding)
        yield line.removeprefix("\ufeff") if line_number == 1 else line
    text_stream.detach()  # Otherwise the wrapper closes `stream`, which the caller owns.


def _read_plain_text(lines: Iterable[str], text_column: str) -> Iterator[Row]:
    document_lines: list[str] = []
    char_count = 0
    for line in lines:
        if char_count > TEXT_DOCUMENT_CHARS:
            yield "text", {text_column: "".join(document_lines)}
            document_lines, char_count = [], 0
        document_lines.append(line)
        char_count += len(line)
    yield "text", {text_column: "".join(document_lines)}


def _read_leading_lines(lines: Iterator[str], max_chars: int) -> list[str]:
    """Consume `lines` until more than `max_chars` characters have been read."""
    leading_lines, char_count = [], 0
    for line in lines:
        leading_lines.append(line)
        char_count += len(line)
        if char_count > max_chars:
            break
    return leading_lines


def _read_json_file(file_name: str, lines: Iterator[str], text_column: str | None) -> Iterator[Row]:
    leading_lines = _read_leading_lines(lines, MAX_RECORD_CHARS)
    if is_json_lines(leading_lines):
        return read_json_lines(file_name, chain(leading_lines, lines))
    if sum(map(len, leading_lines)) > MAX_RECORD_CHARS:
        raise TooLargeError(
            f"{file_name}: a .json file is limited to {MAX_RECORD_CHARS:,} characters. "
            "Use JSON Lines."
        )
    return read_json(file_name, "".join(leading_lines), text_column)


def _read_json_lines_file(
    file_name: str, lines: Iterator[str], text_column: str | None
) -> Iterator[Row]:
    first_line = next(lines, None)
    if first_line is None:
        return iter(())
    lines = chain([first_line], lines)
    if first_line.lstrip().startswith("["):  # One JSON list, saved under this suffix.
        return _read_json_file(file_name, lines, text_column)
    return read_json_lines(file_name, lines)


def _can_contain_table(file_name: str) -> bool:
    """Return False for the suffixes of source code and markup, whose lines can resemble rows."""
    suffixes = set(PurePath(file_name.lower()).suffixes) - {".gz"}
    return not suffixes or bool(suffixes & _TABLE_SUFFIXES)


def _read_by_content(
    file_name: str, lines: Iterator[str], text_column: str | None
) -> Iterator[Row]:
    """Read a file whose suffix names no format: as text, unless it is clearly JSON or a table."""
    leading_lines = _read_leading_lines(lines, DETECTION_CHARS)
    if is_json_lines(leading_lines):
        return read_json_lines(file_name, chain(leading_lines, lines))
    if "".join(leading_lines).lstrip().startswith(("{", "[")):
        leading_lines += _read_leading_lines(lines, MAX_RECORD_CHARS)
        if is_json_with_text("".join(leading_lines), text_column):
            return _read_json_file(file_name, chain(leading_lines, lines), text_column)
    if _can_contain_table(file_name) and is_table(leading_lines, text_column):
        return read_table(file_name, leading_lines, lines, text_column)
    return _read_plain_text(chain(leading_lines, lines), text_column or "text")


def _read_parquet(stream: IO[bytes], options: ReadOptions) -> Iterator[Row]:
    row_number = 0
    parquet_file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    for batch in parquet_file.iter_batches(batch_size=64, use_threads=False):
        options.add_chars_read(batch.nbytes)
        for record in batch.to_pylist():
            row_number += 1
            yield f"row {row_number}", record


def read_records(file_name: str, stream: IO[bytes], options: ReadOptions) -> Iterator[Row]:
    """Yield the location and the record of each data row in `stream`, empty ones included.

    The suffix of `file_name` determines the format. For an unknown suffix, the format is detected
    from the content and defaults to plain text.

    Raises:
        InputError: The file is malformed or ambiguous. The message gives the location and cause.
        TooLargeError: It exceeds `options.max_chars`, or a record exceeds `MAX_RECORD_CHARS`.
    """
    path = PurePath(file_name.lower())
    if path.suffix == ".gz":
        path, stream = path.with_suffix(""), gzip.open(stream)  # type: ignore[assignment] # noqa: SIM115
    if path.suffix in _UNSUPPORTED_SUFFIXES:
        raise InputError(
            f"{file_name}: {path.suffix} files are not supported. "
            "Use text, JSON Lines, JSON, CSV or Parquet."
        )
    lines = _decode_lines(file_name, stream, options, split_long_lines=False)
    try:
        match path.suffix:
            case ".parquet":
                yield from _read_parquet(stream, options)
            case ".jsonl" | ".ndjson":
                yield from _read_json_lines_file(file_name, lines, options.text_column)
            case ".json":
                yield from _read_json_file(file_name, lines, options.text_column)
            case ".csv" | ".tsv":
                leading_lines = _read_leading_lines(lines, DETECTION_CHARS)
                yield from read_table(file_name, leading_lines, lines, options.text_column)
            case _:
                lines = _decode_lines(file_name, stream, options, split_long_lines=True)
                yield from _read_by_content(file_name, lines, options.text_column)
    except InputError:
        raise
    except (
        OSError,
        EOFError,
        zlib.error,
        csv.Error,
        pa.ArrowException,
        ValueError,
        LookupError,
        RecursionError,
    ) as error:
        raise InputError(f"{file_name} cannot be read: {error}") from error
