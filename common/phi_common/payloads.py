"""The typed forms of a job's stored request, `jobs.spec`. A sweep stores its `SweepSpec`."""

from phi_core.schemas.probe_specs import ProbeOptions
from phi_core.schemas.records import Record
from phi_core.schemas.scoring_specs import ScoringOptions
from phi_core.schemas.study_specs import StudyOptions
from phi_core.schemas.sweep_specs import SweepSpec


class ScoringPayload(Record):
    options: ScoringOptions
    instrument: str
    """The instrument's directory in the artifact store."""
    texts: int
    """The number of input texts."""


class StudyPayload(Record):
    options: StudyOptions
    instruments: list[str] = []
    """The instruments' directories in the artifact store. The automata study has none."""


class ProbePayload(Record):
    options: ProbeOptions
    texts: int
    """The number of labelled texts, or 0 for a probe of generated tasks."""


JobPayload = SweepSpec | ScoringPayload | StudyPayload | ProbePayload
