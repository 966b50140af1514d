"""Open input paths as binary files. A directory or a Hub data set is packed into one file."""

import json
import re
import tempfile
import zipfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import IO

from phi_core.errors import InputError

NamedFile = tuple[str, IO[bytes]]
"""A file name, whose suffix gives the format, and the open file."""

MAX_DATASET_BYTES = 200_000_000
"""Streaming stops after this many bytes, which is several times what the largest budget needs."""
_DATASET_PATTERN = re.compile(r"hf:(?P<path>[^:@]+)(?::(?P<name>[^:@]+))?(?:@(?P<split>\w+))?")


def is_hidden(relative_path: str) -> bool:
    """Return whether a POSIX path has a dot-prefixed, `__pycache__` or `__MACOSX` component."""
    return any(
        part.startswith(".") or part in ("__pycache__", "__MACOSX")
        for part in PurePosixPath(relative_path).parts
    )


def _zip_directory(directory: Path, output_file: IO[bytes]) -> None:
    with zipfile.ZipFile(output_file, "w", strict_timestamps=False) as archive:
        for path in sorted(directory.rglob("*")):
            relative_path = path.relative_to(directory).as_posix()
            if path.is_file() and not is_hidden(relative_path):
                archive.write(path, relative_path)


def _stream_dataset(location: str, output_file: IO[bytes]) -> None:
    import datasets  # Slow to import. From version 4 it runs no code from a data set.

    from phi_core.data.hub_timeouts import cap_hub_timeouts

    cap_hub_timeouts()

    match = _DATASET_PATTERN.fullmatch(location)
    if not match:
        raise InputError(f"{location!r} is not of the form hf:OWNER/NAME[:CONFIG][@SPLIT].")
    try:
        split = match["split"] or "train"
        for row in datasets.load_dataset(match["path"], match["name"], split=split, streaming=True):
            output_file.write(json.dumps(row, default=str).encode() + b"\n")
            if output_file.tell() > MAX_DATASET_BYTES:
                break
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"The data set {location} cannot be read: {error}") from error


def _open_input(location: str, exit_stack: ExitStack) -> NamedFile:
    path, is_dataset = Path(location), location.startswith("hf:")
    if not is_dataset and not path.is_dir():
        return path.name, exit_stack.enter_context(path.open("rb"))
    temporary_file = exit_stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    if is_dataset:
        _stream_dataset(location, temporary_file)
        file_name = f"{location}.jsonl"
    else:
        _zip_directory(path, temporary_file)
        file_name = f"{path.resolve().name}.zip"
    temporary_file.seek(0)
    return file_name, temporary_file


def open_inputs(paths: Iterable[str | Path], exit_stack: ExitStack) -> list[NamedFile]:
    """Open each file, directory (as a zip archive) or `hf:` data set (as JSON Lines) in `paths`.

    The files are closed when `exit_stack` exits. Raises `InputError` if an input cannot be read.
    """
    files = []
    for location in map(str, paths):
        try:
            files.append(_open_input(location, exit_stack))
        except OSError as error:
            raise InputError(
                f"{error.filename or location} cannot be read: {error.strerror}."
            ) from error
    return files
