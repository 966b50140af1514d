"""Read files, directories and archives as corpus sources, or as texts to score."""

import json
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import IO, Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from phi_core.data.corpus.inputs import NamedFile, is_hidden, open_inputs
from phi_core.data.corpus.records import ReadOptions, read_records
from phi_core.data.corpus.stored import Corpus, Document, Source
from phi_core.errors import InputError, TooLargeError, format_validation_errors
from phi_core.schemas.columns import standardize_record
from phi_core.schemas.corpora import TextFile
from phi_core.schemas.origins import RowOrigin, SkippedRows
from phi_core.schemas.texts import MAX_TEXTS, Message, Text

MAX_FILES = 20_000
_MESSAGES_ADAPTER = TypeAdapter(list[Message])
Converted = TypeVar("Converted")


def _read_converted_records(
    file_name: str,
    stream: IO[bytes],
    options: ReadOptions,
    convert_record: Callable[[dict[str, Any] | None], Converted],
) -> Iterator[tuple[str, Converted]]:
    """Yield (location, converted record) for every data row, empty ones included."""
    for location, record in read_records(file_name, stream, options):
        try:
            yield location, convert_record(standardize_record(record, options.text_column))
        except ValidationError as error:
            raise InputError(
                f"{file_name}, {location}: {format_validation_errors(error.errors())}"
            ) from error
        except ValueError as error:
            raise InputError(f"{file_name}, {location}: {error}") from error


def _prepend_prompt(prompt: Any, messages: list[Message]) -> list[Message]:
    """Return the chat with `prompt` in front, unless the chat already contains it."""
    if isinstance(prompt, str):
        has_user_turn = any(message.role == "user" for message in messages)
        return messages if has_user_turn else [Message(role="user", content=prompt), *messages]
    prompt_turns = _MESSAGES_ADAPTER.validate_python(prompt)
    return messages if messages[: len(prompt_turns)] == prompt_turns else prompt_turns + messages


def _convert_to_document(fields: dict[str, Any] | None) -> Document:
    """Convert a record to a corpus document, which starts with the record's `prompt`."""
    if fields is None:
        return Document("")
    prompt, text = fields.get("prompt") or "", fields.get("text")
    if not isinstance(prompt, str | list):
        raise InputError(f"`prompt` must be text or a list of messages, not {prompt!r:.40}.")
    if text and isinstance(prompt, str):
        joined = prompt + text  # With no separator, as in scoring.
        joined.encode()  # Raises on an unpaired surrogate, which a JSON escape can produce.
        return Document(joined.replace("\r\n", "\n").lstrip("\n").rstrip())
    messages = [{"role": "assistant", "content": text}] if text else fields["messages"]
    turns = _MESSAGES_ADAPTER.validate_python(messages)
    if prompt:
        turns = _prepend_prompt(prompt, turns)
    chat = [turn.model_dump(mode="json", exclude_none=True) for turn in turns]
    return Document(json.dumps(chat, ensure_ascii=False, sort_keys=True), is_chat=True)


def _iterate_files(file_name: str, stream: IO[bytes]) -> Iterator[NamedFile]:
    """Yield each non-hidden member of a zip archive in name order, or any other file itself."""
    if not file_name.lower().endswith(".zip"):
        yield file_name, stream
        return
    try:
        with zipfile.ZipFile(stream) as archive:
            members = [
                member
                for member in archive.infolist()
                if not (member.is_dir() or is_hidden(member.filename))
            ]
            if len(members) > MAX_FILES:
                raise TooLargeError(
                    f"{file_name} has {len(members):,} files, more than the limit of {MAX_FILES:,}."
                )
            for member in sorted(members, key=lambda member: member.filename):
                with archive.open(member) as member_stream:
                    yield member.filename, member_stream
    except (zipfile.BadZipFile, RuntimeError) as error:
        raise InputError(f"{file_name} is not a readable zip archive: {error}") from error


def read_sources(
    files: Sequence[NamedFile], options: ReadOptions, weights: Sequence[float] = ()
) -> Iterator[Source]:
    """Yield a source for each file or archive member. Consume its documents before the next one.

    `weights` is empty or has one value per item of `files`. An archive's weight is divided among
    its members by character count. Raises `InputError` for invalid weights or an invalid row.
    """
    if weights and len(weights) != len(files):
        raise InputError(
            f"There are {len(weights)} weights for {len(files)} files; expected one per file."
        )
    for file_index, file in enumerate(files):
        weight = weights[file_index] if weights else None
        for file_name, stream in _iterate_files(*file):
            rows = _read_converted_records(file_name, stream, options, _convert_to_document)
            yield Source(file_name, (document for _, document in rows), weight, group=file_index)


def read_corpus(
    *paths: str | Path,
    weights: Sequence[float] = (),
    text_column: str | None = None,
    encoding: str | None = None,
) -> Corpus:
    """Read a corpus into memory, where it stays compressed.

    Args:
        paths: Files, directories, zip archives and `hf:OWNER/NAME[:CONFIG][@SPLIT]` data sets.
        weights: Each path's relative fraction of the sampled tokens. Default: its size.
        text_column: The column that contains the text. Default: detected from the column names.
        encoding: The encoding of text files. Default: UTF-8.

    Raises:
        InputError: An input is unreadable or malformed, or no input has any text.
    """
    with ExitStack() as exit_stack:
        files = open_inputs(paths, exit_stack)
        return Corpus.from_sources(read_sources(files, ReadOptions(text_column, encoding), weights))


def _convert_to_text(fields: dict[str, Any] | None) -> Text | None:
    if fields is None:
        return None
    return Text.model_validate(
        to_jsonable_python(fields, inf_nan_mode="null", serialize_unknown=True)
    )


def read_texts(
    path: str | Path,
    *,
    text_column: str | None = None,
    encoding: str | None = None,
    on_empty: Callable[[RowOrigin], object] | None = None,
) -> Iterator[Text]:
    """Yield the texts in a file or directory, with their extra fields and their origins.

    Rows with no text are skipped. Each is passed to `on_empty`; without that callback, one
    `SkippedRowsWarning` after the last text reports them. Raises `InputError` for an invalid row.
    """
    skipped = SkippedRows()
    with ExitStack() as exit_stack:
        for file in open_inputs([path], exit_stack):
            yield from read_stream_texts(
                *file, ReadOptions(text_column, encoding), on_empty or skipped.add_row
            )
    skipped.emit_warning()


def read_stream_texts(
    file_name: str, stream: IO[bytes], options: ReadOptions, on_empty: Callable[[RowOrigin], object]
) -> Iterator[Text]:
    """Yield the texts of an open file or zip archive, as `read_texts` does for a path."""
    for member_name, member_stream in _iterate_files(file_name, stream):
        # File names can contain undecodable bytes, and JSON needs valid UTF-8.
        source_file = member_name.encode(errors="backslashreplace").decode()
        rows = _read_converted_records(member_name, member_stream, options, _convert_to_text)
        for row_index, (location, text) in enumerate(rows):
            origin = RowOrigin(row_index=row_index, source_file=source_file, location=location)
            if text is None:
                on_empty(origin)
            else:
                yield text.model_copy(update={"phisweep_origin": origin})


def collect_texts(input_name: str, read_input: Callable[..., Iterator[Text]]) -> TextFile:
    """Collect the texts of one job, options at most one more than `MAX_TEXTS`.

    Args:
        input_name: The input's name, for error messages.
        read_input: Yields the texts. It is called with the keyword `on_empty` of `read_texts`.

    Raises:
        TooLargeError: The input has more than `MAX_TEXTS` texts.
        InputError: It has none.
    """
    skipped = SkippedRows()
    texts = list(islice(read_input(on_empty=skipped.add_row), MAX_TEXTS + 1))
    if len(texts) > MAX_TEXTS:
        raise TooLargeError(
            f"{input_name} has more than the limit of {MAX_TEXTS:,} texts. Split it, or export "
            "the instrument and use `Instrument.stream`."
        )
    if not texts:
        raise InputError(f"{input_name} contains no text.")
    return TextFile(texts=texts, skipped_empty=skipped.row_count, skipped_rows=skipped.first_rows)
