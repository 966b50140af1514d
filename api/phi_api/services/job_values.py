"""Check a job's spec against the stored sweeps and corpora, and build the values of its row."""

from dataclasses import dataclass, field

from sqlalchemy.orm import Session

from phi_common.payloads import ProbePayload, ScoringPayload, StudyPayload
from phi_core.schemas.fields import Spec
from phi_core.schemas.probe_specs import ProbeSpec
from phi_core.schemas.scoring_specs import ScoringSpec
from phi_core.schemas.study_specs import AutomataSpec, LayersStudy, StudySpec
from phi_core.schemas.sweep_specs import SweepSpec
from phi_store.db.tables import Json
from phi_store.repositories import corpora, instruments, jobs, views

JobSpec = SweepSpec | ScoringSpec | StudySpec | ProbeSpec


@dataclass(frozen=True)
class JobValues:
    """The columns of `Job` that depend on the job's kind."""

    spec: Json
    """The kind's `payload_model`, serialized."""
    summary: Json = field(default_factory=dict)
    corpus_id: str | None = None
    parent_id: str | None = None


def _extract_options(spec: Spec) -> Json:
    """Return `spec` without its texts, which are stored as a file."""
    return spec.model_dump(mode="json", exclude={"texts"})


def _build_sweep_values(session: Session, spec: SweepSpec) -> JobValues:
    if spec.corpus:
        corpora.get_corpus(session, spec.corpus)  # Raises if the corpus does not exist.
    return JobValues(spec=spec.model_dump(mode="json"), corpus_id=spec.corpus)


def _build_scoring_values(session: Session, spec: ScoringSpec) -> JobValues:
    sweep = jobs.get_job(session, "sweep", spec.sweep)
    layer_indices = instruments.resolve_layers(sweep, spec.layer)
    [task] = instruments.select_layer_tasks(sweep, layer_indices, allow_flagged=spec.allow_flagged)
    assert task.result is not None
    payload = ScoringPayload(
        options=_extract_options(spec),
        instrument=views.get_task_output_directory(task),
        texts=len(spec.texts),
    )
    return JobValues(
        spec=payload.model_dump(mode="json"),
        summary={"layer": task.layer, "verdict": task.result["verdict"], "texts": payload.texts},
        parent_id=sweep.id,
    )


def _build_study_values(session: Session, spec: StudySpec) -> JobValues:
    if isinstance(spec, AutomataSpec):
        payload = StudyPayload(options=spec)
        return JobValues(spec=payload.model_dump(mode="json", exclude={"instruments"}))
    sweep = jobs.get_job(session, "sweep", spec.sweep)
    if isinstance(spec, LayersStudy):
        layer_indices = spec.layers or instruments.list_usable_layers(sweep)
    else:
        layer_indices = instruments.resolve_layers(sweep, spec.layer)
    tasks = instruments.select_layer_tasks(sweep, layer_indices, allow_flagged=spec.allow_flagged)
    payload = StudyPayload(
        options=_extract_options(spec),
        instruments=[views.get_task_output_directory(task) for task in tasks],
    )
    return JobValues(spec=payload.model_dump(mode="json"), parent_id=sweep.id)


def _build_probe_values(spec: ProbeSpec) -> JobValues:
    payload = ProbePayload(options=_extract_options(spec), texts=len(spec.texts))
    return JobValues(spec=payload.model_dump(mode="json"))


def build_job_values(session: Session, spec: JobSpec) -> JobValues:
    """Resolve the corpus or the instruments that `spec` refers to. Writes nothing.

    Raises:
        NotFoundError: The corpus, the sweep or a layer does not exist.
        ConflictError: A layer is not trained, or is flagged and `allow_flagged` is false.
    """
    if isinstance(spec, SweepSpec):
        return _build_sweep_values(session, spec)
    if isinstance(spec, ScoringSpec):
        return _build_scoring_values(session, spec)
    if isinstance(spec, ProbeSpec):
        return _build_probe_values(spec)
    return _build_study_values(session, spec)
