"""Embed stored JSON in a response without parsing it."""

from collections.abc import Iterable, Iterator

from pydantic import BaseModel


def splice_json_array(
    envelope: BaseModel, field_name: str, batches: Iterable[Iterable[bytes]]
) -> Iterator[bytes]:
    """Yield `envelope` as chunks of JSON, with `batches` as the items of one array field.

    Use this only for large responses whose items were validated when they were stored. Parsing
    and serializing them again with pydantic takes 22 ms instead of 0.1 ms for 200 bands of 30
    layers. For 10,000 scored texts of 50 tokens, it takes 4.3 s and 330 MB, or 1.5 s row by row,
    instead of 0.07 s in constant memory.

    Args:
        envelope: The response model. Its field `field_name` must be an empty list.
        field_name: The array to fill. No nested object may have an empty array of this name.
        batches: Non-empty groups of items, each item a JSON value. A batch becomes one chunk.
    """
    array_start = f'"{field_name}":['.encode()
    prefix, suffix = envelope.model_dump_json().encode().split(array_start + b"]")
    yield prefix + array_start
    separator = b""
    for batch in batches:
        yield separator + b",".join(batch)
        separator = b","
    yield b"]" + suffix
