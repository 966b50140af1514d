"""The resources of the REST API, shared by the service and its client."""

from dataclasses import dataclass
from datetime import datetime
from typing import Generic, TypeVar

from phi_common.payloads import JobPayload, ProbePayload, ScoringPayload, StudyPayload
from phi_core.schemas.choices import Budget, Precision, RecipeName
from phi_core.schemas.probe_results import ProbeResult
from phi_core.schemas.probe_specs import ProbeOptions
from phi_core.schemas.provenance import AdapterInfo
from phi_core.schemas.records import FiniteFloatOrNone, Interval, Record, Status, Verdict
from phi_core.schemas.scoring_results import ScoredText
from phi_core.schemas.scoring_specs import ScoringOptions
from phi_core.schemas.study_results import StudyResult
from phi_core.schemas.study_specs import StudyOptions
from phi_core.schemas.sweep_results import Findings, SweepResult
from phi_core.schemas.sweep_specs import Limits, SweepSpec

Item = TypeVar("Item")


class Page(Record, Generic[Item]):
    """One page of a collection."""

    items: list[Item]
    next: str | None
    """The `cursor` of the next page, or null on the last page."""


class JobState(Record):
    """The fields that every kind of job has."""

    id: str
    kind: str
    owner: str
    status: Status
    progress: float
    """The completed fraction, from 0 to 1."""
    error: str | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    waiting: str | None = None
    """The reason why an unfinished job has no running task."""
    seconds_left: float | None = None
    """The estimated remaining time. Null until there is enough progress to extrapolate from."""

    @property
    def finished(self) -> bool:
        return self.status not in ("queued", "running")

    @property
    def path(self) -> str:
        """The job's URL path, relative to /v1."""
        return f"{JOB_KINDS[self.kind].plural}/{self.id}"


class LayerSummary(Record):
    """A layer's verdict and main metrics, without its other measurements."""

    layer: int
    status: Status
    verdict: Verdict | None = None
    reason: str | None = None
    loss_delta: FiniteFloatOrNone = None
    loss_delta_ci: Interval = None
    mean_kl: FiniteFloatOrNone = None
    seeds_agree: bool | None = None
    separation: FiniteFloatOrNone = None
    """The metric by which usable layers are ranked for the recommendation."""


class Sweep(SweepResult, JobState):
    """A sweep with all of its measurements."""


class SweepSummary(Findings, JobState):
    """A sweep with a summary of each layer."""

    spec: SweepSpec
    baseline_loss: FiniteFloatOrNone = None
    layers: list[LayerSummary] = []


class ScoringSummary(JobState):
    """A scoring without its results."""

    spec: ScoringOptions
    layer: int
    verdict: Verdict
    texts: int
    """The number of input texts."""


class Scoring(ScoringSummary):
    results: list[ScoredText] | None = None
    """One result for each text, in input order. Null until the job has succeeded."""


class StudySummary(JobState):
    """A study without its result."""

    spec: StudyOptions
    finding: str | None = None


class Study(StudySummary):
    result: StudyResult | None = None


class ProbeSummary(JobState):
    """A probe without its result."""

    spec: ProbeOptions
    finding: str | None = None


class Probe(ProbeSummary):
    result: ProbeResult | None = None


AnyJob = Sweep | Scoring | Study | Probe


@dataclass(frozen=True)
class JobKind:
    """The registration of a kind of job.

    Its routes are in `phi_api.routes.PLURAL`, its runner is in `phi_worker.runners.NAME`, and its
    terminal output is in `phisweep.display.PLURAL`.
    """

    name: str
    plural: str
    """The collection's path under /v1."""
    payload_model: type[JobPayload]
    """The schema of the stored request, `jobs.spec`."""
    resource_model: type[AnyJob]
    """The schema of one job with its results."""
    summary_model: type[JobState]
    """The schema of an item in the collection's list."""
    first_task: str
    """The name of the task that is created with the job."""
    high_priority: bool = False
    """Whether it is scheduled before other kinds, and preempts a group of layers."""


JOB_KINDS = {
    kind.name: kind
    for kind in (
        JobKind("sweep", "sweeps", SweepSpec, Sweep, SweepSummary, "prepare"),
        JobKind(
            "scoring",
            "scorings",
            ScoringPayload,
            Scoring,
            ScoringSummary,
            "score",
            high_priority=True,
        ),
        JobKind("study", "studies", StudyPayload, Study, StudySummary, "study"),
        JobKind("probe", "probes", ProbePayload, Probe, ProbeSummary, "probe"),
    )
}


class BandLayer(Record):
    """One layer's verdict, pooled over sweeps."""

    layer: int
    verdict: Verdict | None
    """The worst verdict of any sweep. Null if training failed in all of them."""
    disagreement: bool
    """Whether sweeps or seeds have different verdicts."""
    sweep: str
    """The id of the newest sweep with that verdict."""


class ModelBands(Findings):
    """The pooled verdicts of all sweeps with the same model, corpus and settings."""

    model: str
    revision: str
    blocks: int
    corpus_hash: str
    corpus_label: str
    builtin_corpus: bool
    recipe: RecipeName
    budget: Budget
    steps: int
    kl_weight: float
    context: int
    precision: Precision
    quantization: str | None = None
    adapter: AdapterInfo | None = None
    limits: Limits
    sweeps: int
    """The number of pooled sweeps that have a verdict."""
    latest_sweep: str
    layers: list[BandLayer]


class CorpusSummary(Record):
    id: str
    label: str
    documents: int
    """The number of documents."""


class WorkerState(Record):
    """A worker whose heartbeat has not expired."""

    name: str
    device: str
    memory_gb: float
    job: str | None
    """The id of the job that it runs. Null if it is idle."""
    task: str | None
    """The names of the tasks that it runs, separated by commas."""


class Queue(Record):
    workers: list[WorkerState]
    jobs: list[JobState]
    """Unfinished jobs, oldest first."""
