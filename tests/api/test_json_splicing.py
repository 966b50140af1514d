"""Spliced JSON equals the JSON that pydantic serializes."""

import pytest

from phi_api.json_splicing import splice_json_array
from phi_common.resources import Page


@pytest.mark.parametrize("batches", [[], [[1]], [[1, 2], [3]]])
@pytest.mark.parametrize("next_cursor", [None, '"items":[]'])
def test_spliced_json_equals_pydantic_json(batches, next_cursor):
    envelope = Page[int](items=[], next=next_cursor)
    encoded_batches = [[str(item).encode() for item in batch] for batch in batches]
    spliced_json = b"".join(splice_json_array(envelope, "items", encoded_batches))
    expected = Page[int](items=[item for batch in batches for item in batch], next=next_cursor)
    assert spliced_json == expected.model_dump_json().encode()
