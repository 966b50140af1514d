"""Convert command-line arguments to request fields."""

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from phi_core.schemas.texts import Text


def drop_unset_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` without its None values, so that the spec's defaults apply."""
    return {name: value for name, value in options.items() if value is not None}


def allow_model_directory(model: str) -> str:
    """Return a Hub name unchanged, or the absolute path of a local `model` directory.

    The directory is added to PHISWEEP_MODEL_DIRS, so that an on-demand service may load it.
    """
    if not os.path.isdir(model):
        return model
    from pydantic_core import to_json

    from phi_common.settings import Settings

    model_directory = Path(model).resolve()
    os.environ["PHISWEEP_MODEL_DIRS"] = to_json([*Settings().model_dirs, model_directory]).decode()
    return str(model_directory)


def load_texts(file: Path, text_column: str | None, encoding: str | None) -> "list[Text]":
    """Return the texts of `file`, and report its skipped rows on standard error."""
    from phi_core.data.corpus.readers import collect_texts, read_texts
    from phi_core.schemas.origins import SkippedRows
    from phisweep.display.terminal import print_stderr

    read_file = partial(read_texts, file, text_column=text_column, encoding=encoding)
    parsed_file = collect_texts(str(file), read_file)
    if parsed_file.skipped_empty:
        skipped_rows = SkippedRows(parsed_file.skipped_empty, parsed_file.skipped_rows)
        print_stderr(skipped_rows.format_message())
    return parsed_file.texts
