"""Metadata of a stored corpus, and the parsed content of a file of texts."""

from phi_core.schemas.origins import RowOrigin
from phi_core.schemas.records import Record
from phi_core.schemas.texts import Text

BUILTIN_SOURCES = ("built-in prose", "built-in code", "built-in automata")


class SourceInfo(Record):
    """The counts of one file or data set of a corpus."""

    name: str
    hash: str
    """The SHA-256 of its documents."""
    documents: int
    characters: int
    skipped_empty: int
    weight: float | None = None
    """Its relative fraction of the sampled tokens. Null samples in proportion to size."""


class CorpusInfo(Record):
    """The identity and the counts of a corpus."""

    id: str
    """A hash of the documents and weights."""
    documents: int
    characters: int
    skipped_empty: int
    """The number of rows or files that had no text."""
    preview: list[str]
    """The leading characters of the first documents."""
    sources: list[SourceInfo]

    @property
    def is_builtin(self) -> bool:
        return tuple(source.name for source in self.sources) == BUILTIN_SOURCES

    @property
    def label(self) -> str:
        """A display name: the first two source names, and the count of the others."""
        if self.is_builtin:
            return "built-in corpus (Python's library and automata)"
        names = [source.name for source in self.sources]
        return ", ".join(names[:2]) + (f" and {len(names) - 2} more" if len(names) > 2 else "")


class TextFile(Record):
    """A parsed file: the input texts of a scoring, study or probe."""

    texts: list[Text]
    skipped_empty: int
    """The number of rows that had no text."""
    skipped_rows: list[RowOrigin]
    """The first 100 of those rows."""
