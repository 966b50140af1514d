"""Texts to score or study, and their conversion from Python objects."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    model_validator,
)

from phi_core.errors import InputError, format_validation_errors
from phi_core.schemas.fields import Spec
from phi_core.schemas.memory_tables import convert_table_row, iterate_table_rows
from phi_core.schemas.origins import RowOrigin, SkippedRows

MAX_TEXTS = 10_000
MAX_TEXT_CHARS = 2_000_000


def _check_valid_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"unpaired surrogate at character {error.start}") from None
    return text


BoundedString = Annotated[
    str, Field(max_length=MAX_TEXT_CHARS), AfterValidator(_check_valid_unicode)
]


class Message(BaseModel):
    """One turn of a chat."""

    model_config = ConfigDict(frozen=True, extra="allow")
    role: BoundedString
    content: BoundedString


class Text(Spec):
    """A text to score. Extra fields are copied to its result."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, JsonValue] = Field(init=False)

    text: BoundedString | None = None
    """The text whose tokens are scored."""
    prompt: BoundedString | None = None
    """Context that comes before `text` and is not scored."""
    messages: list[Message] | None = Field(None, min_length=1)
    """A chat, instead of `text`. If the last turn is the assistant's, only that turn is scored."""
    phisweep_origin: RowOrigin | None = Field(None, exclude_if=lambda origin: origin is None)
    """The input row, as `POST /v1/texts` sets it. Default: the text's index in the list."""

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.messages and (self.text is not None or self.prompt is not None):
            raise ValueError("expected `messages`, or `text` with an optional `prompt`, not both")
        if not self.messages and not self.text:
            raise ValueError("`text` is missing or empty")
        self.model_dump_json()  # Raises for extra fields that are not valid Unicode.
        return self

    def get_origin(self) -> RowOrigin:
        """Return the input row of a text that came from `iterate_texts` or from a file."""
        assert self.phisweep_origin is not None
        return self.phisweep_origin

    def build_result_row(self, results: dict[str, Any]) -> dict[str, Any]:
        """Return `row_index`, `source_file`, then `results`, then the text's extra fields."""
        origin = self.get_origin().model_dump(include={"row_index", "source_file"})
        return merge_input_fields(origin | results, self.model_extra or {})


def merge_input_fields(results: dict[str, Any], input_fields: dict[str, Any]) -> dict[str, Any]:
    """Return `results`, then `input_fields`, with `input_` before each conflicting name."""
    merged = dict(results)
    for name, value in input_fields.items():
        key = name
        while key in merged or (key != name and key in input_fields):
            key = f"input_{key}"
        merged[key] = value
    return merged


TextLike = str | Mapping[str, Any] | Text


def validate_text(text: TextLike) -> Text:
    """Validate a string or a mapping of fields as a `Text`. Raises `ValidationError`."""
    return Text.model_validate({"text": text} if isinstance(text, str) else text)


def iterate_texts(texts: TextLike | Iterable[TextLike]) -> Iterator[Text]:
    """Convert `texts` lazily to validated `Text` objects, each with its origin.

    `texts` is one text, an iterable of texts, or a table that `iterate_table_rows` reads. A text
    that has no origin gets its index. As in a file, a table's rows with no text are skipped, with
    a `SkippedRowsWarning`. Raises `InputError`, naming the row, for an invalid text.
    """
    if (rows := iterate_table_rows(texts)) is not None:
        return _validate_rows(rows, convert_table_row)
    if isinstance(texts, str | Mapping | Text):
        texts = [texts]
    if isinstance(texts, bytes) or not isinstance(texts, Iterable):
        raise InputError(
            "`texts` must be a text, an iterable of texts or a table, not "
            f"{type(texts).__name__}. To read a file, pass `phi_core.read_texts(path)`."
        )
    return _validate_rows(texts, validate_text)


def _validate_rows(
    rows: Iterable[Any], convert_row: Callable[[Any], TextLike | None]
) -> Iterator[Text]:
    skipped = SkippedRows()
    for row_index, row in enumerate(rows):
        origin = RowOrigin(row_index=row_index)
        try:
            fields = convert_row(row)
            text = None if fields is None else validate_text(fields)
        except ValidationError as error:
            raise InputError(f"{origin}: {format_validation_errors(error.errors())}") from error
        except ValueError as error:
            raise InputError(f"{origin}: {error}") from error
        if text is None:
            skipped.add_row(origin)
        else:
            yield text.model_copy(update={"phisweep_origin": text.phisweep_origin or origin})
    skipped.emit_warning()
