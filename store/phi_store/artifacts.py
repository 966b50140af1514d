"""The files of jobs and corpora, in a directory or an object store.

An artifact's name is its path relative to the store's root. The server generates every name, so
none contains user input.
"""

import errno
import io
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from phi_core.errors import InputError
from phi_store.errors import ArtifactStoreUnavailableError, MissingArtifactError

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
_PREPARED_PREFIX = "prepared/"


def get_corpus_path(corpus_id: str) -> str:
    return f"corpora/{corpus_id}.parquet"


def get_job_directory(job_id: str) -> str:
    return f"jobs/{job_id}"


def get_texts_path(job_id: str) -> str:
    return f"{get_job_directory(job_id)}/texts.jsonl"


def get_checkpoint_directory(job_id: str, task_name: str) -> str:
    return f"{get_job_directory(job_id)}/checkpoints/{task_name}"


def get_output_directory(job_id: str, task_name: str, attempt: int) -> str:
    """Return a directory per attempt, so one that lost its lease cannot overwrite a later one."""
    return f"{get_job_directory(job_id)}/{task_name}.{attempt}"


def get_results_path(output_directory: str) -> str:
    return f"{output_directory}/results.jsonl"


def get_prepared_directory(key: str) -> str:
    return _PREPARED_PREFIX + key


def parse_prepared_key(name: str) -> str:
    """Return the key of the artifact `name`, a file under `get_prepared_directory(key)`."""
    return name.removeprefix(_PREPARED_PREFIX).partition("/")[0]


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Raise `ArtifactStoreUnavailableError` for a backend's errors, which share no base class."""
    try:
        yield
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS:
            raise
        raise ArtifactStoreUnavailableError(
            f"The artifact store is unavailable ({type(error).__name__}: {error})."
        ) from error


class _ArtifactFile(io.RawIOBase):
    """Adapts an fsspec file to `io.RawIOBase`, and translates its errors."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def readable(self) -> bool:
        return bool(self._file.readable())

    def writable(self) -> bool:
        return bool(self._file.writable())

    def seekable(self) -> bool:
        return bool(self._file.seekable())

    def tell(self) -> int:
        return int(self._file.tell())

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return int(self._file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        with _translate_errors():
            return int(self._file.readinto(buffer))

    def write(self, content: Any) -> int:
        with _translate_errors():
            return int(self._file.write(content))

    def close(self) -> None:
        super().close()
        with _translate_errors():
            self._file.close()


class ArtifactStore:
    """The artifact store at `url`, a directory or an fsspec URL.

    Every method and open file raises `ArtifactStoreUnavailableError` during an outage, and a plain
    `OSError` for a full disk or denied access.
    """

    def __init__(self, url: str) -> None:
        try:
            # Other processes write here, so a cached directory listing would be stale.
            self._filesystem, self._root = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise InputError(
                f"PHISWEEP_ARTIFACT_URL must be a directory or an fsspec URL: {error}"
            ) from None

    def _resolve_path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def open(self, name: str) -> IO[bytes]:
        """Open a file for reading. Raises `MissingArtifactError` if it does not exist."""
        try:
            with _translate_errors():
                file = self._filesystem.open(self._resolve_path(name), "rb")
        except FileNotFoundError:
            raise MissingArtifactError(
                f"The file {name} is no longer in the artifact store. Restore it from a backup, "
                "or repeat the upload or job that created it."
            ) from None
        return io.BufferedReader(_ArtifactFile(file))

    def __contains__(self, name: str) -> bool:
        try:
            with _translate_errors():
                # `exists` can return False for any error, including an outage.
                self._filesystem.info(self._resolve_path(name))
        except FileNotFoundError:
            return False
        return True

    def check_available(self) -> None:
        """Raise `ArtifactStoreUnavailableError` unless the store responds."""
        with suppress(FileNotFoundError), _translate_errors():
            self._filesystem.info(self._root)

    def get(self, name: str) -> bytes | None:
        """Return the content of a file, or None if it does not exist."""
        try:
            with _translate_errors():
                return bytes(self._filesystem.cat_file(self._resolve_path(name)))
        except FileNotFoundError:
            return None

    def __setitem__(self, name: str, content: bytes) -> None:
        with self.create(name) as file:
            file.write(content)

    def write_stream(self, name: str, source: IO[bytes]) -> None:
        """Write the rest of `source` to a file, atomically."""
        with self.create(name) as file:
            shutil.copyfileobj(source, file)

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        """Open a file for writing. It replaces `name` atomically if the block raises no error."""
        path = self._resolve_path(name)
        temporary_path = f"{path}.{uuid.uuid4().hex}.partial"
        is_local = isinstance(self._filesystem, LocalFileSystem)
        try:
            with _translate_errors():
                if is_local:
                    self._filesystem.makedirs(os.path.dirname(path), exist_ok=True)
                backend_file = self._filesystem.open(temporary_path, "wb")
            with io.BufferedWriter(_ArtifactFile(backend_file)) as file:
                yield file  # The caller's own errors are not translated.
                file.flush()
                if is_local:
                    with _translate_errors():
                        backend_file.flush()
                        os.fsync(backend_file.fileno())
            rename_file = os.replace if is_local else self._filesystem.mv
            with _translate_errors():
                rename_file(temporary_path, path)
        except BaseException:
            with suppress(OSError), _translate_errors():
                self._filesystem.rm_file(temporary_path)
            raise

    def remove(self, name: str) -> None:
        """Remove a file or a directory tree, if it exists."""
        with suppress(FileNotFoundError), _translate_errors():
            self._filesystem.rm(self._resolve_path(name), recursive=True)
