"""Read a task's input texts from the artifact store, and write its output there."""

from collections.abc import Iterable, Iterator

from pydantic_core import to_json

from phi_core.schemas.texts import Text
from phi_store.artifacts import (
    ArtifactStore,
    get_output_directory,
    get_results_path,
    get_texts_path,
)
from phi_store.queue.leases import Lease


def get_attempt_directory(lease: Lease) -> str:
    """Return the output directory of the attempt that `lease` covers."""
    return get_output_directory(lease.job_id, lease.name, lease.attempt)


def read_input_texts(artifacts: ArtifactStore, lease: Lease) -> Iterator[Text]:
    """Yield the texts that were submitted with the leased job, in input order."""
    with artifacts.open(get_texts_path(lease.job_id)) as lines:
        yield from map(Text.model_validate_json, lines)


def write_result_rows(artifacts: ArtifactStore, lease: Lease, rows: Iterable[object]) -> None:
    """Write `rows` as the attempt's results file, in JSON Lines. Non-finite numbers become null."""
    with artifacts.create(get_results_path(get_attempt_directory(lease))) as file:
        for row in rows:
            file.write(to_json(row, inf_nan_mode="null") + b"\n")
