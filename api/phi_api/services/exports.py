"""Build downloads: results as CSV, and instruments as zip archives.

A missing job or file raises when a function is called, before the first chunk is sent.
"""

import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from typing import IO

from phi_api.context import AppContext
from phi_api.services.jobs import get_sweep
from phi_api.services.results import open_results
from phi_api.spreadsheet import flatten_layer_result, stream_csv
from phi_core.schemas.instrument_metadata import METADATA_FILE, WEIGHTS_FILE
from phi_store.repositories import instruments, jobs, views

_CHUNK_BYTES = 2**20


def stream_layers_csv(context: AppContext, sweep_id: str) -> Iterator[str]:
    """Return chunks of CSV with one row for each layer of the sweep."""
    rows = [flatten_layer_result(result) for result in get_sweep(context, sweep_id).layers]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    return stream_csv(columns or ["layer"], rows)


def _convert_results_to_csv(results_file: IO[bytes]) -> Iterator[str]:
    with results_file:
        # Rows can have different input fields, so a first pass collects the columns.
        columns = dict.fromkeys(key for line in results_file for key in json.loads(line))
        columns.pop("tokens", None)
        results_file.seek(0)
        yield from stream_csv(list(columns), map(json.loads, results_file))


def stream_results_csv(context: AppContext, kind: str, job_id: str) -> Iterator[str]:
    """Return chunks of CSV with one row for each text or answer, without per-token metrics."""
    return _convert_results_to_csv(open_results(context, kind, job_id))


def _read_chunks_and_close(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


def stream_instrument_zip(context: AppContext, sweep_id: str, layer_index: int) -> Iterator[bytes]:
    """Return chunks of a zip archive with the metadata and weights of one layer's instrument.

    Raises:
        NotFoundError: The sweep or the layer does not exist.
        ConflictError: The layer's task has not succeeded.
    """
    with context.database.read() as session:
        sweep = jobs.get_job(session, "sweep", sweep_id)
        task = instruments.get_trained_layer(sweep, layer_index)
        instrument_directory = views.get_task_output_directory(task)
    archive_file = tempfile.TemporaryFile()  # noqa: SIM115 - closed by _read_chunks_and_close
    with zipfile.ZipFile(archive_file, "w") as archive:
        for filename in (METADATA_FILE, WEIGHTS_FILE):
            with (
                context.artifacts.open(f"{instrument_directory}/{filename}") as source,
                archive.open(filename, "w") as target,
            ):
                shutil.copyfileobj(source, target)
    return _read_chunks_and_close(archive_file)
