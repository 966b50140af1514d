"""The input row that a text came from, and the rows that were skipped for having no text."""

import warnings
from dataclasses import dataclass, field

from pydantic import BaseModel, ConfigDict, Field

MAX_LISTED_ROWS = 100
MAX_DESCRIBED_ROWS = 5


class RowOrigin(BaseModel):
    """The position of one row in a file, table or list."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    row_index: int = Field(ge=0, lt=2**53, strict=True)
    """Zero-based index among the data rows, empty ones included."""
    source_file: str | None = Field(None, min_length=1)
    """The file's name, or its path within a directory or archive. Null for a table or list."""
    location: str | None = Field(None, max_length=100)
    """The format-specific position, such as `line 12`, for error messages."""

    def __str__(self) -> str:
        row = f"row_index {self.row_index}"
        in_file = ", ".join(filter(None, (self.source_file, self.location)))
        return f"{in_file} ({row})" if in_file else row


class SkippedRowsWarning(UserWarning):
    """Rows of the input had no text, so they have no result."""


@dataclass
class SkippedRows:
    """Counts the rows that have no text, and lists the first `MAX_LISTED_ROWS` of them."""

    row_count: int = 0
    first_rows: list[RowOrigin] = field(default_factory=list)

    def add_row(self, origin: RowOrigin) -> None:
        self.row_count += 1
        if len(self.first_rows) < MAX_LISTED_ROWS:
            self.first_rows.append(origin)

    def format_message(self) -> str:
        described = [str(origin) for origin in self.first_rows[:MAX_DESCRIBED_ROWS]]
        if remaining_count := self.row_count - len(described):
            described.append(f"and {remaining_count:,} more")
        noun = "row" if self.row_count == 1 else "rows"
        return f"Skipped {self.row_count:,} {noun} with no text: {'; '.join(described)}."

    def emit_warning(self) -> None:
        """Issue a `SkippedRowsWarning` if any row was skipped."""
        if self.row_count:
            warnings.warn(self.format_message(), SkippedRowsWarning, stacklevel=3)
