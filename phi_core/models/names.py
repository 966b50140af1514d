"""Distinguish model directories from Hub names, and restrict them to the allowed directories."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from phi_core.errors import InputError

_NAME_SEGMENT = r"[A-Za-z0-9_]([A-Za-z0-9_.-]{0,94}[A-Za-z0-9_])?"
_HUB_NAME = re.compile(rf"(?!.*(\.\.|--|\.git$))({_NAME_SEGMENT}/)?{_NAME_SEGMENT}")


def check_model_name(name: str, allowed_directories: Sequence[Path]) -> None:
    """Raise InputError unless `name` is a Hub name or a path under `allowed_directories`.

    The path need not exist, because the API may not share the workers' file systems.
    """
    if _HUB_NAME.fullmatch(name):
        return
    path = Path(os.path.normpath(name))
    if not any(
        path.is_relative_to(root.absolute()) or path.is_relative_to(root.resolve())
        for root in allowed_directories
    ):
        raise InputError(
            f"The model {name!r} is neither a Hugging Face name, such as owner/model, nor a "
            "directory under PHISWEEP_MODEL_DIRS."
        )


def find_model_directory(name: str, allowed_directories: Sequence[Path] | None) -> Path | None:
    """Return the resolved directory of the model `name`, or None if `name` is a Hub name.

    Any directory is accepted if `allowed_directories` is None.

    Raises:
        InputError: `name` is neither an existing allowed directory nor a valid Hub name.
    """
    if allowed_directories is None:
        if os.path.isdir(name):
            return Path(name).resolve()
    else:
        check_model_name(name, allowed_directories)
        for root in allowed_directories:
            path = (root / name).resolve()
            if path.is_relative_to(root.resolve()) and os.path.isdir(path):
                return path
    if not _HUB_NAME.fullmatch(name):
        restriction = "" if allowed_directories is None else " under PHISWEEP_MODEL_DIRS"
        raise InputError(f"There is no model directory {name!r}{restriction}.")
    return None
