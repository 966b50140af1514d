"""The owner's token: a file in the home directory that only the service's account can read."""

import logging
import os
import re
import secrets
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from phi_core.errors import InputError

log = logging.getLogger(__name__)

TOKEN_FILE = "token"
TOKEN_PATTERN = r"phi_[0-9a-f]{64}"


def generate_token() -> str:
    """Return 256 random bits that match `TOKEN_PATTERN`, whose prefix `logs.redact` detects."""
    return f"phi_{secrets.token_hex(32)}"


def read_owner_token(home: Path) -> str:
    """Return the token in `home`. Raises `FileNotFoundError` if no service has started there."""
    return (home / TOKEN_FILE).read_text(encoding="ascii", errors="replace").strip()


def ensure_owner_token(home: Path) -> str:
    """Return the token in the existing directory `home`, and generate it if it is missing.

    A token file that is malformed, or that another account may have read or written, is replaced.
    Raises `InputError` if the file system cannot restrict a file to its owner.
    """
    path = home / TOKEN_FILE
    with suppress(FileNotFoundError):
        file_stat = path.lstat()
        if _is_private_file(file_stat) and file_stat.st_uid == os.geteuid():
            token = read_owner_token(home)
            if re.fullmatch(TOKEN_PATTERN, token):
                return token
        log.warning("Replacing %s: expected a token in a file of this account, mode 0600.", path)
    token = generate_token()
    write_private_file(path, f"{token}\n")
    return token


def write_private_file(path: Path, content: str) -> None:
    """Replace `path` atomically with a file of mode 0600, without following a symbolic link.

    Raises `InputError`, before `content` is written, if the file system ignores the mode.
    """
    descriptor, temporary_name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file_stat = os.fstat(descriptor)
            if not _is_private_file(file_stat):
                mode = stat.S_IMODE(file_stat.st_mode)
                raise InputError(
                    f"A new file in {path.parent} has mode {mode:04o}; expected 0600. "
                    "Set PHISWEEP_HOME to a directory with POSIX permissions."
                )
            file.write(content)
        os.replace(temporary_name, path)
    finally:
        Path(temporary_name).unlink(missing_ok=True)


def _is_private_file(file_stat: os.stat_result) -> bool:
    shared_permissions = file_stat.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    return stat.S_ISREG(file_stat.st_mode) and not shared_permissions
