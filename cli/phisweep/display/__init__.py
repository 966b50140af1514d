"""Print REST resources to the terminal.

Each kind in `JOB_KINDS` has a module here, named by its plural, that implements `JobDisplay`.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import Any, Protocol, cast

from phi_common.resources import JOB_KINDS, AnyJob, JobKind, Page
from phi_core.schemas.corpora import CorpusInfo
from phisweep.display.terminal import print_stderr, print_stdout


class JobDisplay(Protocol):
    """The interface of a job kind's module."""

    EXAMPLE_COMMAND: str
    """Suggested when there is no job of this kind."""

    def print_details(self, job: Any, /) -> None:
        """Print an instance of the kind's `resource_model`."""

    def print_summaries(self, jobs: Sequence[Any], /) -> None:
        """Print instances of the kind's `summary_model` as a table."""


def import_display(kind: JobKind) -> JobDisplay:
    return cast(JobDisplay, import_module(f"{__name__}.{kind.plural}"))


def print_corpus(corpus: CorpusInfo) -> None:
    print_stderr(
        f"Corpus {corpus.id}: {corpus.documents:,} documents, "
        f"{corpus.skipped_empty:,} empty rows skipped"
    )


def print_job(job: AnyJob, *, as_json: bool) -> None:
    """Print `job` on standard output, and its error or `waiting` reason on standard error."""
    if as_json:
        print(job.model_dump_json())
    else:
        import_display(JOB_KINDS[job.kind]).print_details(job)
    if job.error:
        print_stderr(f"Error: {job.error}")
    elif job.waiting:
        print_stderr(job.waiting)


def print_jobs(kind: JobKind, page: Page[Any], *, as_json: bool) -> None:
    """Print a page of job summaries of one `kind`."""
    if as_json:
        print(page.model_dump_json())
    elif page.items:
        import_display(kind).print_summaries(page.items)
    else:
        print_stdout(f"No {kind.plural} yet. Try: {import_display(kind).EXAMPLE_COMMAND}")
