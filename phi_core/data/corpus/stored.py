"""The storage format of a corpus: one Parquet file, identified by a hash of its content."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

import pyarrow as pa
import pyarrow.parquet as pq

from phi_core.errors import InputError
from phi_core.schemas.corpora import CorpusInfo, SourceInfo

FORMAT_VERSION = 1
SCHEMA = pa.schema([("source", pa.int32()), ("text", pa.large_string()), ("chat", pa.bool_())])
ROW_GROUP_CHARS = 4_000_000
ROW_OVERHEAD_CHARS = 100
"""Counted for each row towards `ROW_GROUP_CHARS`, which bounds the row count of short documents."""
PREVIEW_COUNT = 3
PREVIEW_CHARS = 200


@dataclass(frozen=True, slots=True)
class Document:
    """One text or chat of a corpus."""

    text: str
    is_chat: bool = False
    """If true, `text` is a JSON list of messages, rendered with the model's chat template."""


@dataclass(frozen=True)
class Source:
    """The documents of one file or data set. Blank documents are counted and skipped."""

    name: str
    documents: Iterable[Document]
    weight: float | None = None
    group: int | None = None
    """The files of one directory or archive have the same `group` and the same `weight`, which is
    divided among them by the characters of their documents."""


class _DocumentWriter:
    """Buffers documents and writes them as Parquet row groups."""

    def __init__(self, parquet_writer: pq.ParquetWriter) -> None:
        self.preview: list[str] = []
        self._parquet_writer = parquet_writer
        self._buffered_rows: list[tuple[int, str, bool]] = []
        self._buffered_chars = 0

    def write_source(self, source_index: int, source: Source) -> SourceInfo:
        if source.weight is not None and not 0 < source.weight < math.inf:
            raise InputError(
                f"The weight of {source.name} is {source.weight}; expected a finite number above 0."
            )
        digest = hashlib.sha256()
        document_count = character_count = skipped_count = 0
        for document in source.documents:
            text = document.text
            if not text or text.isspace():
                skipped_count += 1
                continue
            digest.update(f"{len(text)}:{document.is_chat}:{text}".encode())
            document_count += 1
            character_count += len(text)
            self._write_document(source_index, document)
        return SourceInfo(
            name=source.name,
            hash=digest.hexdigest(),
            documents=document_count,
            characters=character_count,
            skipped_empty=skipped_count,
            weight=source.weight,
        )

    def _write_document(self, source_index: int, document: Document) -> None:
        if len(self.preview) < PREVIEW_COUNT:
            self.preview.append(document.text[:PREVIEW_CHARS])
        self._buffered_rows.append((source_index, document.text, document.is_chat))
        self._buffered_chars += len(document.text) + ROW_OVERHEAD_CHARS
        if self._buffered_chars > ROW_GROUP_CHARS:
            self.flush_rows()

    def flush_rows(self) -> None:
        if self._buffered_rows:
            columns = list(zip(*self._buffered_rows, strict=True))
            self._parquet_writer.write_table(pa.table(columns, schema=SCHEMA))
        self._buffered_rows, self._buffered_chars = [], 0


def _divide_group_weights(sources: list[SourceInfo], groups: list[int | None]) -> list[SourceInfo]:
    """Divide each group's weight among its sources by character count. See `Source.group`."""
    group_characters: Counter[int | None] = Counter()
    for source, group in zip(sources, groups, strict=True):
        group_characters[group] += source.characters
    reweighted_sources = []
    for source, group in zip(sources, groups, strict=True):
        if source.weight is not None and group is not None:
            fraction = source.characters / max(1, group_characters[group])
            source = source.model_copy(update={"weight": source.weight * fraction})
        reweighted_sources.append(source)
    return reweighted_sources


def _build_corpus_info(sources: list[SourceInfo], preview: list[str]) -> CorpusInfo:
    if not any(source.documents for source in sources):
        raise InputError("The corpus is empty: none of its files contains any text.")
    weighted_count = sum(source.weight is not None for source in sources)
    if 0 < weighted_count < len(sources):
        raise InputError(
            f"{weighted_count} of the corpus's {len(sources)} files have a weight; expected a "
            "weight for every file, or for none."
        )
    source_keys = sorted(f"{source.hash}:{source.weight}" for source in sources if source.documents)
    return CorpusInfo(
        id=hashlib.sha256(json.dumps(source_keys).encode()).hexdigest()[:32],
        documents=sum(source.documents for source in sources),
        characters=sum(source.characters for source in sources),
        skipped_empty=sum(source.skipped_empty for source in sources),
        preview=preview,
        sources=sources,
    )


def write_corpus(sources: Iterable[Source], output_file: Path | IO[bytes]) -> CorpusInfo:
    """Stream `sources` into `output_file`. Source names and order do not affect the corpus id.

    Raises:
        InputError: No source has any text, a weight is not a finite positive number, or only some
            sources have a weight.
    """
    with pq.ParquetWriter(
        output_file, SCHEMA, compression="zstd", use_dictionary=False, write_statistics=False
    ) as parquet_writer:
        writer = _DocumentWriter(parquet_writer)
        source_infos, groups = [], []
        for source_index, source in enumerate(sources):
            source_infos.append(writer.write_source(source_index, source))
            groups.append(source.group)
        writer.flush_rows()
        info = _build_corpus_info(_divide_group_weights(source_infos, groups), writer.preview)
        parquet_writer.add_key_value_metadata(
            {"phisweep.format": str(FORMAT_VERSION), "phisweep.info": info.model_dump_json()}
        )
    return info


class Corpus:
    """Reads a file that `write_corpus` wrote. Raises `InputError` if its format is too new."""

    def __init__(self, file: Path | IO[bytes] | pa.Buffer) -> None:
        self._file = pq.ParquetFile(file)
        metadata = self._file.metadata.metadata
        format_version = int(metadata[b"phisweep.format"])
        if format_version > FORMAT_VERSION:
            raise InputError(
                f"The corpus has format {format_version}, from a newer phisweep. This version "
                f"reads formats up to {FORMAT_VERSION}; upgrade it."
            )
        self.info = CorpusInfo.model_validate_json(metadata[b"phisweep.info"])

    @classmethod
    def from_sources(cls, sources: Iterable[Source]) -> Self:
        """Build a corpus in memory. See `write_corpus` for the errors."""
        buffer = pa.BufferOutputStream()
        write_corpus(sources, buffer)
        return cls(buffer.getvalue())

    @classmethod
    def from_texts(cls, texts: Iterable[str], name: str = "texts") -> Self:
        """Build a corpus in memory, with one document per text in a source called `name`."""
        return cls.from_sources([Source(name, map(Document, texts))])

    def __iter__(self) -> Iterator[tuple[int, Document]]:
        """Yield (index into `info.sources`, document), reading one row group at a time."""
        for row_group_index in range(self._file.num_row_groups):
            columns = self._file.read_row_group(row_group_index).to_pydict().values()
            for source_index, text, is_chat in zip(*columns, strict=True):
                yield source_index, Document(text, is_chat)
