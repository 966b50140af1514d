"""Cursor pagination for every list endpoint."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from phi_common.resources import Page

Item = TypeVar("Item")


@dataclass(frozen=True)
class PageRequest:
    cursor: str | None
    """A decimal integer from `Page.next`, or None for the first page."""
    limit: int
    """The maximum number of items in the page."""

    @property
    def position(self) -> int:
        """`cursor` as an integer, or 0 for the first page."""
        return int(self.cursor or 0)

    @property
    def fetch_limit(self) -> int:
        """The number of items to fetch. The one after `limit` shows that a next page exists."""
        return self.limit + 1


def paginate(entries: Iterable[tuple[int, Item]], request: PageRequest) -> Page[Item]:
    """Build a page, consuming at most `request.fetch_limit` entries.

    Args:
        entries: `(position, item)` pairs that start at `request.cursor`. A position is the cursor
            of a page that starts with that item, such as the item's offset.
        request: The cursor and the page size.
    """
    fetched = list(islice(entries, request.fetch_limit))
    items = [item for _, item in fetched[: request.limit]]
    if len(fetched) <= request.limit:
        return Page(items=items, next=None)
    next_position, _ = fetched[request.limit]
    return Page(items=items, next=str(next_position))
