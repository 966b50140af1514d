"""Create a job of any kind, at most once for each idempotency key."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property

from sqlalchemy.exc import IntegrityError

from phi_api.context import AppContext
from phi_api.services.job_values import JobSpec, build_job_values
from phi_common.resources import JobState
from phi_core.schemas.texts import Text
from phi_store.artifacts import get_job_directory, get_texts_path
from phi_store.errors import ConflictError
from phi_store.repositories import jobs, views

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Submission:
    kind: str
    """A key of `JOB_KINDS`."""
    spec: JobSpec
    owner: str
    idempotency_key: str | None

    @cached_property
    def request_hash(self) -> str:
        return jobs.hash_request(self.spec)

    @property
    def texts(self) -> Sequence[Text]:
        return getattr(self.spec, "texts", ())


def _find_duplicate_or_validate(context: AppContext, submission: Submission) -> JobState | None:
    """Return the job that has the same idempotency key, or else check that one can be created.

    Both use one snapshot, so a duplicate is never rejected because its own job fills the queue.
    """
    request_hash = submission.request_hash
    with context.database.read() as session:
        duplicate = jobs.find_idempotent_job(
            session, submission.owner, submission.idempotency_key, request_hash
        )
        if duplicate:
            return views.serialize_job(session, duplicate)
        jobs.check_queue_capacity(session, context.settings.max_queued_jobs)
        build_job_values(session, submission.spec)  # Rejects the spec before texts are written.
        return None


def _write_texts(context: AppContext, job_id: str, texts: Sequence[Text]) -> None:
    with context.artifacts.create(get_texts_path(job_id)) as file:
        for text in texts:
            file.write(text.model_dump_json(exclude_unset=True).encode() + b"\n")


def _insert_job(context: AppContext, job_id: str, submission: Submission) -> JobState:
    with context.database.write() as session:
        job = jobs.create_job(
            session,
            submission.kind,
            id=job_id,
            owner=submission.owner,
            idempotency_key=submission.idempotency_key,
            request_hash=submission.request_hash,
            **asdict(build_job_values(session, submission.spec)),
        )
        return views.serialize_job(session, job)


def submit_job(context: AppContext, submission: Submission) -> JobState:
    """Queue a job, or return the one that the owner created with the same idempotency key.

    Raises:
        QueueFullError: `max_queued_jobs` jobs are active.
        NotFoundError: The spec refers to a corpus, sweep or layer that does not exist.
        ConflictError: The idempotency key belongs to a different request, or a layer is unusable.
    """
    if duplicate := _find_duplicate_or_validate(context, submission):
        return duplicate
    job_id = jobs.generate_job_id()
    # A worker can claim the job as soon as it is committed, so its texts must exist by then.
    if submission.texts:
        _write_texts(context, job_id, submission.texts)
    try:
        job = _insert_job(context, job_id, submission)
    except IntegrityError:
        context.artifacts.remove(get_job_directory(job_id))
        if duplicate := _find_duplicate_or_validate(context, submission):
            return duplicate
        raise ConflictError(
            f"Could not create {submission.kind} job {job_id}: a concurrent request reused "
            f"Idempotency-Key {submission.idempotency_key!r} or deleted the corpus. "
            "Retry the request."
        ) from None
    log_fields = {"job": job_id, "kind": submission.kind, "owner": submission.owner}
    log.info("Job submitted", extra={"fields": log_fields})
    context.reconciler.request_reconcile()
    return job
