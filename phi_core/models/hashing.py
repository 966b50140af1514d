"""Content hashes of sets of files."""

import hashlib
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, combinations, islice
from pathlib import Path

HASH_LENGTH = 40
MAX_SUBSET_COUNT = 2**16
"""Limit of the search in `matches_hash`. It is exhaustive for up to 16 optional digests."""
_TIMESTAMP_RESOLUTION_NS = 2 * 10**9


@dataclass(frozen=True)
class FileVersion:
    """A file's SHA-256 digest, and the `stat` fields that any write to it changes."""

    digest: str
    stat_signature: tuple[int, ...]


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@lru_cache(maxsize=1024)
def _get_cached_digest(path: Path, _stat_signature: tuple[int, ...]) -> str:
    return _compute_digest(path)


def read_file_version(path: Path) -> FileVersion:
    """Hash `path`, or reuse its digest if it is unmodified. Raises OSError if it is unreadable."""
    stat = path.stat()
    # `cp -p` and `rsync -t` restore the mtime, but not the ctime.
    signature = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    # Two writes within the file system's timestamp resolution can leave the same signature.
    is_recent = abs(time.time_ns() - stat.st_ctime_ns) < _TIMESTAMP_RESOLUTION_NS
    digest = _compute_digest(path) if is_recent else _get_cached_digest(path, signature)
    return FileVersion(digest, signature)


def combine_digests(digests: Iterable[str]) -> str:
    """Return one hash of `digests`, independent of their order."""
    return hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()[:HASH_LENGTH]


def _iterate_subsets(items: Sequence[str]) -> Iterator[Sequence[str]]:
    """Yield every prefix, then subsets in order of their distance from the empty or full set."""
    yield from (items[:length] for length in range(len(items) + 1))
    sizes = sorted(range(len(items) + 1), key=lambda size: min(size, len(items) - size))
    yield from islice(
        chain.from_iterable(combinations(items, size) for size in sizes), MAX_SUBSET_COUNT
    )


def matches_hash(expected: str, required: Sequence[str], optional: Sequence[str]) -> bool:
    """Return whether `expected` hashes all `required` digests and some of the `optional` ones.

    `expected` is a result of `combine_digests`, or a prefix of one. Prefixes of `optional` are
    tried first, so list the oldest files first.
    """
    return any(
        combine_digests([*required, *subset]).startswith(expected)
        for subset in _iterate_subsets(optional)
    )
