"""Read the `results.jsonl` of a scoring, study or probe."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import IO

from pydantic_core import to_json

from phi_api.context import AppContext
from phi_api.json_splicing import splice_json_array
from phi_api.pagination import PageRequest, paginate
from phi_common.resources import Page, Probe, Scoring
from phi_core.schemas.probe_results import Answer, ArmName, Grade
from phi_core.schemas.scoring_results import upgrade_scored_row
from phi_store.artifacts import get_results_path
from phi_store.errors import ConflictError
from phi_store.repositories import jobs, views

_BATCH_BYTES = 2**20


def open_results(context: AppContext, kind: str, job_id: str) -> IO[bytes]:
    """Open the JSON Lines output of a single-task job. The caller closes it.

    Raises:
        NotFoundError: No job of `kind` has `job_id`.
        ConflictError: The job has not succeeded.
    """
    with context.database.read() as session:
        job = jobs.get_job(session, kind, job_id)
        if job.status != "succeeded":
            raise ConflictError(
                f"The {kind} {job_id} has no results: its status is {job.status!r}; "
                "expected 'succeeded'."
            )
        output_directory = views.get_task_output_directory(job.tasks[0])
    return context.artifacts.open(get_results_path(output_directory))


def _upgrade_scored_line(line: bytes) -> bytes:
    # A current result starts with `row_index`. In an earlier one, `phi` precedes any input field.
    is_current = line.startswith(b'{"row_index":')
    return line if is_current else to_json(upgrade_scored_row(json.loads(line)))


def _read_scored_batches(results_file: IO[bytes]) -> Iterator[list[bytes]]:
    with results_file:
        while lines := results_file.readlines(_BATCH_BYTES):
            yield [_upgrade_scored_line(line) for line in lines]


def stream_scoring_json(context: AppContext, job_id: str) -> Iterator[bytes]:
    """Return the JSON of a `Scoring` in chunks, with `results` null unless it has succeeded.

    A missing job or file raises here, before the first chunk is sent.
    """
    with context.database.read() as session:
        summary = views.serialize_scoring(session, jobs.get_job(session, "scoring", job_id))
    if summary.status != "succeeded":
        return iter([Scoring(**dict(summary), results=None).model_dump_json().encode()])
    batches = _read_scored_batches(open_results(context, "scoring", job_id))
    return splice_json_array(Scoring(**dict(summary), results=[]), "results", batches)


@dataclass(frozen=True)
class AnswerFilter:
    """Required values of the `Answer` fields of the same names. None matches any value."""

    depth: int | None
    task: int | None
    arm: ArmName | None
    grade: Grade | None

    def matches_answer(self, answer: Answer) -> bool:
        return (
            self.depth in (None, answer.depth)
            and self.task in (None, answer.task)
            and self.arm in (None, answer.arm)
            and self.grade in (None, answer.grade)
        )


def _read_answers(
    results_file: IO[bytes], start_index: int, answer_filter: AnswerFilter
) -> Iterator[tuple[int, Answer]]:
    """Yield each matching answer from line `start_index` on, with its line index."""
    for line_index, line in islice(enumerate(results_file), start_index, None):
        answer = Answer.model_validate_json(line)
        if answer_filter.matches_answer(answer):
            yield line_index, answer


def list_answers(
    context: AppContext, job_id: str, answer_filter: AnswerFilter, page_request: PageRequest
) -> Page[Answer]:
    """Return a page of a probe's answers. The cursor is a line index in the results file.

    Raises:
        NotFoundError: No probe has `job_id`.
        ConflictError: The probe has not succeeded, or it probed labelled texts.
    """
    with context.database.read() as session:
        job = jobs.get_job(session, "probe", job_id)
        probe = views.serialize_job(session, job)
        assert isinstance(probe, Probe)
    if probe.result and probe.result.texts:
        raise ConflictError(
            f"Probe {job_id} used labelled `texts`, so it has no answers. "
            "Its predictions are in results.csv."
        )
    with open_results(context, "probe", job_id) as results_file:
        answers = _read_answers(results_file, page_request.position, answer_filter)
        return paginate(answers, page_request)
