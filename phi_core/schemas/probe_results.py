"""Probe sweep results. Every rate is a fraction from 0 to 1, with its 95% interval."""

from typing import Literal, get_args

from phi_core.schemas.provenance import ModelInfo
from phi_core.schemas.records import AnalysisResult, FiniteFloatOrNone, Interval, Record

ArmName = Literal[
    "no_hint", "neutral", "oracle_type", "oracle_full", "probe", "probe_full", "wrong"
]
ARMS: tuple[ArmName, ...] = get_args(ArmName)
Grade = Literal["passed", "wrong", "error", "cut_short", "over_limit", "unsupported"]


class LayerAccuracy(Record):
    layer: int
    accuracy: FiniteFloatOrNone
    accuracy_ci: Interval
    validation_accuracy: FiniteFloatOrNone


class Readout(Record):
    """The test accuracy of a linear probe on the last token's hidden state, and its controls."""

    layer: int
    """The layer with the highest validation accuracy."""
    accuracy: FiniteFloatOrNone
    accuracy_ci: Interval
    beats_majority: bool
    """`accuracy_ci` is entirely above `majority`."""
    majority: FiniteFloatOrNone
    """The test split's most frequent class, as a fraction: the best constant predictor."""
    majority_ci: Interval
    shuffled_label_accuracy: FiniteFloatOrNone
    """The mean accuracy of probes at `layer` that were trained on shuffled labels."""
    shuffled_label_accuracy_ci: Interval
    last_embedding_accuracy: FiniteFloatOrNone
    """The accuracy of a probe on the last token's input embedding."""
    last_embedding_accuracy_ci: Interval
    mean_embedding_accuracy: FiniteFloatOrNone
    """The accuracy of a probe on the mean input embedding, which ignores token order."""
    mean_embedding_accuracy_ci: Interval
    tested: int
    """The size of the test split."""
    by_layer: list[LayerAccuracy]


class Rates(Record):
    tasks: int
    greedy: FiniteFloatOrNone
    """The fraction of tasks that the greedy answer solves."""
    greedy_ci: Interval
    coverage: FiniteFloatOrNone
    """The fraction of tasks that at least one sampled answer solves."""
    coverage_ci: Interval


class Comparison(Record):
    """A paired comparison of an arm with `no_hint`, on the same tasks."""

    difference: FiniteFloatOrNone
    difference_ci: Interval
    gained: int
    lost: int
    p: FiniteFloatOrNone
    """The p-value of McNemar's exact test, with Holm's correction over the depth's comparisons."""


class Arm(Rates):
    greedy_against_no_hint: Comparison | None
    coverage_against_no_hint: Comparison | None
    probe_right: Rates
    """The rates on the tasks whose first operation the probe predicted correctly."""
    probe_wrong: Rates
    obeyed: FiniteFloatOrNone = None
    """The fraction of answers whose function has a shortest pipeline starting with the hint."""
    obeyed_ci: Interval = None
    obeyed_unhinted: FiniteFloatOrNone = None
    """The same fraction among the answers of `no_hint`: the base rate of `obeyed`."""
    grades: dict[Grade, int]


class SeedSummary(Record):
    seed: int
    accuracy: FiniteFloatOrNone
    arms: dict[ArmName, Rates]


class DepthResult(Readout):
    """The results for tasks with one number of steps, pooled over seeds."""

    full_accuracy: FiniteFloatOrNone
    """The accuracy of predicting both the operation and its parameter."""
    full_accuracy_ci: Interval
    arms: dict[ArmName, Arm]
    has_power: bool
    """Enough tasks were solved for a comparison to be able to reach significance."""
    finding: str
    seeds: list[SeedSummary]


class ProbeResult(AnalysisResult):
    model: ModelInfo
    device: str
    depths: dict[str, DepthResult] = {}
    texts: Readout | None = None
    """The result for labelled texts. `depths` is then empty."""


class Answer(Record):
    depth: int
    seed: int
    task: int
    arm: ArmName
    sample: int
    """0 is the greedy answer."""
    function: str
    """The pipeline that generated the task's examples."""
    hint: str | None
    grade: Grade
    error: str | None
    obeyed: bool | None
    answer: str
    prompt: str
