"""A typed client for the REST API."""

import io
import math
import os
import re
import time
import uuid
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import httpx
from pydantic import BaseModel, TypeAdapter
from tenacity import (
    Retrying,
    retry_if_exception,
    stop_after_attempt,
    stop_after_delay,
    wait_exponential,
)

from phi_common.resources import (
    JOB_KINDS,
    AnyJob,
    JobKind,
    JobState,
    ModelBands,
    Page,
    Probe,
    ProbeSummary,
    Queue,
    Scoring,
    Study,
    StudySummary,
    Sweep,
    SweepSummary,
)
from phi_common.settings import Settings
from phi_core.data.corpus.inputs import open_inputs
from phi_core.errors import InputError
from phi_core.schemas.corpora import CorpusInfo
from phi_core.schemas.probe_results import Answer
from phi_core.schemas.probe_specs import ProbeSpec
from phi_core.schemas.scoring_results import ScoredText
from phi_core.schemas.scoring_specs import ScoringSpec
from phi_core.schemas.study_specs import StudySpec
from phi_core.schemas.sweep_specs import SweepSpec
from phi_core.schemas.texts import TextLike, iterate_texts
from phisweep.credentials import LOOPBACK_HOSTS, OwnerCredentials
from phisweep.discovery import connect_to_home_service

Resource = TypeVar("Resource", bound=BaseModel)
Job = TypeVar("Job", bound=JobState)
ExportFormat = Literal["json", "csv", "html"]

RECONNECT_TIMEOUT_SECONDS = 120
"""How long `Client.wait` keeps retrying while the service is unavailable."""
_MAX_SUBMIT_ATTEMPTS = 3
_UPLOAD_TIMEOUT_SECONDS = 3600
_RETRYABLE_STATUS_CODES = (502, 503, 504)


class ServiceError(RuntimeError):
    """The service rejected a request or did not respond, or a job did not succeed.

    Attributes:
        status: The HTTP status code, or None if there was no error response.
        retryable: Whether the error is transient, so that the same request may succeed later.
    """

    def __init__(self, message: str, status: int | None = None, *, retryable: bool = False) -> None:
        super().__init__(message)
        self.status, self.retryable = status, retryable


_RETRY_POLICY = Retrying(
    retry=retry_if_exception(lambda error: isinstance(error, ServiceError) and error.retryable),
    wait=wait_exponential(multiplier=0.5, max=1),
    reraise=True,
)


def get_job_kind(plural: str) -> JobKind:
    """Return the kind whose collection is `/v1/PLURAL`. Raises `InputError` if there is none."""
    kinds_by_plural = {kind.plural: kind for kind in JOB_KINDS.values()}
    if plural not in kinds_by_plural:
        raise InputError(f"`kind` is {plural!r}; expected one of {', '.join(kinds_by_plural)}.")
    return kinds_by_plural[plural]


def _make_page_model(item_model: type[Resource]) -> type[Page[Resource]]:
    return Page[item_model]  # type: ignore[valid-type]  # mypy requires a static type argument.


def _add_texts(options: dict[str, Any], texts: Iterable[TextLike] | None) -> dict[str, Any]:
    return options if texts is None else options | {"texts": list(iterate_texts(texts))}


def _compute_poll_interval(elapsed_seconds: float, seconds_left: float | None) -> float:
    """Return 0.05 to 1 s: short while a job is new or nearly finished, and long in between."""
    time_scale_seconds = min(elapsed_seconds, 5 * (seconds_left or math.inf))
    return min(1.0, 0.05 + time_scale_seconds / 20)


def _create_http_client(url: str, token: str | None) -> httpx.Client:
    """Return a client that sends `token` or, if None, the owner's token to the home's service."""
    try:
        base_url = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise ServiceError(f"The service's address is not a URL: {error}") from error
    headers, request_hooks = {}, []
    is_local = base_url.host in LOOPBACK_HOSTS
    if token is None:
        credentials = OwnerCredentials(Settings().home, base_url)
        is_local = is_local or credentials.is_home_service
        if is_local:
            request_hooks.append(credentials.authorize_request)
    elif re.fullmatch(r"[!-~]+", token):
        headers["Authorization"] = f"Bearer {token}"
    else:
        raise ServiceError("`token` or PHISWEEP_TOKEN must be printable ASCII with no spaces.")
    return httpx.Client(
        base_url=base_url,
        headers=headers,
        event_hooks={"request": request_hooks},
        timeout=httpx.Timeout(60, connect=5),
        # With an explicit transport, httpx ignores the proxy variables of the environment.
        transport=httpx.HTTPTransport() if is_local else None,
    )


class Client:
    """A connection to a service. Every method raises `ServiceError` if a request fails.

    Args:
        url: The service's base URL. Default: PHISWEEP_URL, or else the service on the home
            directory. If none runs there, one is started and runs until the client closes.
        token: The bearer token. Default: PHISWEEP_TOKEN, or else the owner's token if the server
            is the home directory's service, or else none.

    Attributes:
        temporary: Whether the service stops when its last client closes.
    """

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self.temporary = False
        url = url or os.environ.get("PHISWEEP_URL")
        token = (token or os.environ.get("PHISWEEP_TOKEN", "")).strip()
        with ExitStack() as stack:
            if not url:
                address = stack.enter_context(connect_to_home_service(Settings().home))
                url, self.temporary = address.url, address.on_demand
            self.url = url.rstrip("/")
            self._http = _create_http_client(self.url, token or None)
            stack.callback(self._http.close)
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _send_request(self, method: str, path: str, **options: Any) -> httpx.Response:
        try:
            response = self._http.request(method, path, **options)
        except httpx.TransportError as error:
            redacted_url = self._http.base_url.copy_with(userinfo=b"")
            raise ServiceError(
                f"No response from {redacted_url}: {error}", retryable=True
            ) from error
        if not response.is_success:
            detail = f"The service returned HTTP {response.status_code} {response.reason_phrase}."
            with suppress(ValueError, KeyError, TypeError):
                detail = response.json()["detail"]
            retryable = response.status_code in _RETRYABLE_STATUS_CODES
            raise ServiceError(detail, response.status_code, retryable=retryable)
        return response

    def _request_resource(
        self, response_model: type[Resource], method: str, path: str, **options: Any
    ) -> Resource:
        response = self._send_request(method, f"/v1/{path}", **options)
        return response_model.model_validate_json(response.content)

    def _submit_job(
        self, response_model: type[Job], spec: BaseModel, idempotency_key: str | None
    ) -> Job:
        """POST `spec`, with retries. The idempotency key prevents a duplicate job."""
        [kind] = (kind for kind in JOB_KINDS.values() if kind.resource_model is response_model)
        headers = {
            "Idempotency-Key": idempotency_key or uuid.uuid4().hex,
            "Content-Type": "application/json",
        }
        body = spec.model_dump_json(exclude_unset=True)
        call_with_retries = _RETRY_POLICY.copy(stop=stop_after_attempt(_MAX_SUBMIT_ATTEMPTS))
        job: Job = call_with_retries(
            self._request_resource,
            response_model,
            "POST",
            kind.plural,
            content=body,
            headers=headers,
        )
        return job

    def _iterate_items(
        self, page_model: type[Page[Resource]], path: str, **query: Any
    ) -> Iterator[Resource]:
        """Yield the items of all pages of `path`, omitting `query` parameters that are None."""
        parameters = {name: value for name, value in query.items() if value is not None}
        while True:
            page = self._request_resource(page_model, "GET", path, params=parameters)
            yield from page.items
            if not page.next:
                return
            parameters["cursor"] = page.next

    def _iterate_jobs(self, summary_model: type[Job]) -> Iterator[Job]:
        [kind] = (kind for kind in JOB_KINDS.values() if kind.summary_model is summary_model)
        return self._iterate_items(_make_page_model(summary_model), kind.plural, limit=50)

    def upload(
        self,
        *paths: str | Path,
        weights: Sequence[float] = (),
        text_column: str | None = None,
        encoding: str | None = None,
    ) -> CorpusInfo:
        """Store files, directories and `hf:` data sets as one corpus.

        Args:
            weights: The sampling weight of each of `paths`.
            text_column: The column with the text, if it is not `text`.
            encoding: The encoding of the files, if it is not UTF-8.
        """
        with ExitStack() as stack:
            files = [("file", file) for file in open_inputs(paths, stack)]
            form_fields = {
                "weight": list(weights),
                "text_column": text_column,
                "encoding": encoding,
            }
            return self._request_resource(
                CorpusInfo,
                "POST",
                "corpora",
                files=files,
                data=form_fields,
                timeout=_UPLOAD_TIMEOUT_SECONDS,
            )

    def submit(self, model: str, *, idempotency_key: str | None = None, **options: Any) -> Sweep:
        """Queue a sweep. `options` are the fields of `SweepSpec`."""
        return self._submit_job(Sweep, SweepSpec(model=model, **options), idempotency_key)

    def sweep(self, model: str, **options: Any) -> Sweep:
        """Submit a sweep and wait. Check its `status`: a failed one keeps its finished layers."""
        return self.wait(self.submit(model, **options))

    def get(self, sweep: str) -> Sweep:
        """Return the sweep whose id is `sweep`, with the results of its finished layers."""
        return self._request_resource(Sweep, "GET", f"sweeps/{sweep}")

    def job(self, job_id: str) -> AnyJob:
        """Return the job with this id, of any kind."""
        for kind in JOB_KINDS.values():
            try:
                return self._request_resource(kind.resource_model, "GET", f"{kind.plural}/{job_id}")
            except ServiceError as error:
                if error.status != httpx.codes.NOT_FOUND:
                    raise
        raise ServiceError(f"There is no job with the id {job_id}.", httpx.codes.NOT_FOUND)

    def sweeps(self) -> Iterator[SweepSummary]:
        """Iterate over all sweeps, newest first."""
        return self._iterate_jobs(SweepSummary)

    def studies(self) -> Iterator[StudySummary]:
        """Iterate over all studies, newest first."""
        return self._iterate_jobs(StudySummary)

    def probes(self) -> Iterator[ProbeSummary]:
        """Iterate over all probe sweeps, newest first."""
        return self._iterate_jobs(ProbeSummary)

    def list_jobs(self, kind: str, limit: int = 20) -> Page[Any]:
        """Return the `limit` newest jobs of `kind`, which is a plural such as "sweeps"."""
        page_model = _make_page_model(get_job_kind(kind).summary_model)
        return self._request_resource(page_model, "GET", kind, params={"limit": limit})

    def bands(self, search: str = "") -> list[ModelBands]:
        """Return the pooled verdicts of each model or corpus whose name contains `search`."""
        return list(self._iterate_items(Page[ModelBands], "bands", q=search, limit=200))

    def queue(self) -> Queue:
        """Return the live workers and the oldest unfinished jobs."""
        return self._request_resource(Queue, "GET", "queue")

    def wait(self, job: Job, on_update: Callable[[Job], None] = lambda _: None) -> Job:
        """Poll until `job` has succeeded, failed or been cancelled, and return its final state.

        `on_update` is called with each unfinished state. Transient errors are retried for
        `RECONNECT_TIMEOUT_SECONDS`.
        """
        call_with_retries = _RETRY_POLICY.copy(stop=stop_after_delay(RECONNECT_TIMEOUT_SECONDS))
        start_time = time.monotonic()
        while not job.finished:
            on_update(job)
            time.sleep(_compute_poll_interval(time.monotonic() - start_time, job.seconds_left))
            job = call_with_retries(self._request_resource, type(job), "GET", job.path)
        return job

    def cancel(self, job: Job) -> Job:
        """Stop `job`, keeping its finished layers and checkpoints, and return its new state."""
        return self._request_resource(type(job), "POST", f"{job.path}/cancel")

    def retry(self, job: Job) -> Job:
        """Requeue the failed or cancelled tasks of `job`, and return its new state."""
        return self._request_resource(type(job), "POST", f"{job.path}/retry")

    def delete(self, job: JobState) -> None:
        """Delete a finished job and its files."""
        self._send_request("DELETE", f"/v1/{job.path}")

    def submit_scoring(
        self,
        sweep: str,
        texts: Iterable[TextLike],
        *,
        idempotency_key: str | None = None,
        **options: Any,
    ) -> Scoring:
        """Queue a scoring. `options` are `layer`, `allow_flagged` and `tokens`."""
        spec = ScoringSpec(sweep=sweep, texts=list(iterate_texts(texts)), **options)
        return self._submit_job(Scoring, spec, idempotency_key)

    def score(self, sweep: str, texts: Iterable[TextLike], **options: Any) -> list[ScoredText]:
        """Score texts and wait for their results."""
        scoring = self.wait(self.submit_scoring(sweep, texts, **options))
        if scoring.results is None:
            raise ServiceError(scoring.error or f"The scoring was {scoring.status}.")
        return scoring.results

    def submit_study(
        self,
        kind: str,
        sweep: str | None = None,
        texts: Iterable[TextLike] | None = None,
        *,
        idempotency_key: str | None = None,
        **options: Any,
    ) -> Study:
        """Queue a study. `options` are the fields of its spec, in `schemas.study_specs`."""
        spec_fields = {"kind": kind, **_add_texts(options, texts)}
        if sweep:
            spec_fields["sweep"] = sweep
        spec: StudySpec = TypeAdapter(StudySpec).validate_python(spec_fields)
        return self._submit_job(Study, spec, idempotency_key)

    def study(
        self,
        kind: str,
        sweep: str | None = None,
        texts: Iterable[TextLike] | None = None,
        **options: Any,
    ) -> Study:
        """Submit a study and wait. It has a `result` unless it failed or was cancelled."""
        return self.wait(self.submit_study(kind, sweep, texts, **options))

    def submit_probe(
        self,
        model: str,
        texts: Iterable[TextLike] | None = None,
        *,
        idempotency_key: str | None = None,
        **options: Any,
    ) -> Probe:
        """Queue a probe sweep. `options` are the fields of `ProbeSpec`."""
        spec = ProbeSpec(model=model, **_add_texts(options, texts))
        return self._submit_job(Probe, spec, idempotency_key)

    def probe(self, model: str, texts: Iterable[TextLike] | None = None, **options: Any) -> Probe:
        """Submit a probe sweep and wait."""
        return self.wait(self.submit_probe(model, texts, **options))

    def answers(self, probe: str, **filters: Any) -> Iterator[Answer]:
        """Iterate over a probe's answers. `filters` are `depth`, `task`, `arm` and `grade`."""
        return self._iterate_items(Page[Answer], f"probes/{probe}/answers", limit=200, **filters)

    def export(self, job: JobState, file_format: ExportFormat) -> bytes:
        """Return the results of `job` as a file's content. Only a sweep has an HTML report."""
        csv_suffix = "/layers.csv" if job.kind == "sweep" else "/results.csv"
        path_suffix = {"json": "", "csv": csv_suffix, "html": "/report.html"}[file_format]
        return self._send_request("GET", f"/v1/{job.path}{path_suffix}").content

    def download_instrument(self, sweep: str, layer: int | None, directory: str | Path) -> None:
        """Write an instrument to `directory`, from which `phi_core.Instrument.load` reads it.

        A `layer` of None is the recommended layer. Raises `ServiceError`, with the cause, if the
        sweep recommends none.
        """
        if layer is None:
            state = self.get(sweep)
            layer = state.recommended_layer
            if layer is None:
                cause = state.error or state.advice or f"Its status is {state.status}."
                raise ServiceError(f"Sweep {sweep} has no recommended layer. {cause}")
        response = self._send_request("GET", f"/v1/sweeps/{sweep}/layers/{layer}/instrument.zip")
        with zipfile.ZipFile(io.BytesIO(response.content)) as archive:
            archive.extractall(directory)
