"""Study results. Losses and PHi are in nats per token; intervals are 95%."""

from typing import Annotated, Literal, get_args

from pydantic import Field

from phi_core.schemas.provenance import ModelInfo
from phi_core.schemas.records import AnalysisResult, FiniteFloatOrNone, Interval, Record, Verdict
from phi_core.schemas.sweep_results import CurvePoint

TaskName = Literal["memorized_sequences", "memorized_automata", "in_context", "noise"]
TASKS: tuple[TaskName, ...] = get_args(TaskName)
Rule = Literal[
    "chance",
    "shorter",
    "lower_loss",
    "higher_phi",
    "loss_and_phi",
    "loss_and_length",
    "loss_length_and_phi",
]


class Scores(Record):
    """The mean PHi and loss of a set of texts."""

    texts: int
    phi: FiniteFloatOrNone
    phi_ci: Interval
    loss: FiniteFloatOrNone
    loss_ci: Interval


class Level(Scores):
    """The means of the texts whose label or description length is from `low` to `high`."""

    low: float
    high: float


class LossBin(Record):
    """The texts whose loss is from `low` to `high`."""

    low: FiniteFloatOrNone
    high: FiniteFloatOrNone
    levels: list[Level]
    """One for each tercile of description length, in bits."""


class Correlation(Record):
    """Pearson correlations with a numeric label, over texts."""

    texts: int
    r: FiniteFloatOrNone
    """The correlation of PHi with the label, without covariates."""
    r_ci: Interval
    partial_r: FiniteFloatOrNone
    """The same, controlling for the next-token loss."""
    partial_r_ci: Interval
    partial_r_given_length: FiniteFloatOrNone
    """The same, controlling for the loss, the token count and its logarithm."""
    partial_r_given_length_ci: Interval
    loss_r: FiniteFloatOrNone
    """The correlation of the loss with the label."""
    loss_r_ci: Interval


class Complexity(Correlation):
    bins: list[LossBin]


class TaskScores(Scores):
    twin_loss: FiniteFloatOrNone
    """The loss of the baseline model, which has no PHi layer."""
    twin_loss_ci: Interval
    in_context_lead: FiniteFloatOrNone
    """The mean PHi of `in_context` minus this task's."""
    in_context_lead_ci: Interval


class JointModel(Record):
    """The results of a model trained jointly with a PHi layer after block `layer`."""

    layer: int
    verdict: Verdict
    reason: str
    loss_delta: FiniteFloatOrNone
    """The loss minus the baseline model's, pooled over the four tasks."""
    loss_delta_ci: Interval
    output_kl: FiniteFloatOrNone
    mean_kl: FiniteFloatOrNone
    tasks: dict[TaskName, TaskScores]
    complexity: Complexity
    in_context_highest: bool
    """`in_context_lead_ci` is above zero for every other task."""
    follows_complexity: bool
    """The interval of `complexity.partial_r` is above zero."""
    curve: list[CurvePoint]


class AutomataResult(JointModel, AnalysisResult):
    """Top-level fields are those of the model with the lowest `loss_delta`, preferring `usable`."""

    kind: Literal["automata"] = "automata"
    layers: list[JointModel]
    steps: int
    kl_weight: float
    contrastive: float
    device: str


class InstrumentOutcome(AnalysisResult):
    """The result of a study that scores texts with a sweep's instruments."""

    model: ModelInfo
    unseen_prompt_tokens: int | None = None
    """Prompt tokens that did not fit the `context`, summed over texts. Null if not recorded."""


class LayerReference(Record):
    """The layer of the instrument that scored the texts, and its verdict."""

    layer: int
    verdict: Verdict


class LayerComplexity(Complexity, LayerReference):
    pass


class ComplexityResult(InstrumentOutcome):
    kind: Literal["complexity"] = "complexity"
    layers: list[LayerComplexity]


class LayerDifficulty(Correlation, LayerReference):
    levels: list[Level]


class DifficultyResult(InstrumentOutcome):
    kind: Literal["difficulty"] = "difficulty"
    layers: list[LayerDifficulty]


class RuleAccuracy(Record):
    """The fraction of pairs in which a rule picks the correct answer. A tie counts as one half."""

    accuracy: FiniteFloatOrNone
    accuracy_ci: Interval
    where_loss_is_wrong: FiniteFloatOrNone
    """The accuracy on the pairs in which the incorrect answer has the lower loss."""
    where_loss_is_wrong_ci: Interval


class Selection(Record):
    groups: int
    """The number of groups with both a correct and an incorrect answer."""
    pairs: int
    pairs_where_loss_is_wrong: int
    rules: dict[Rule, RuleAccuracy]
    phi_gain: FiniteFloatOrNone
    """The accuracy of `loss_length_and_phi` minus that of `loss_and_length`."""
    phi_gain_ci: Interval
    partial_r: FiniteFloatOrNone
    """The within-group correlation of PHi with correctness, controlling for the loss."""
    partial_r_ci: Interval
    partial_r_given_length: FiniteFloatOrNone
    partial_r_given_length_ci: Interval


class SelectionResult(Selection, LayerReference, InstrumentOutcome):
    kind: Literal["selection"] = "selection"
    answers: int
    """The number of answers provided or sampled. Only those in `groups` are scored."""


StudyResult = Annotated[
    AutomataResult | ComplexityResult | DifficultyResult | SelectionResult,
    Field(discriminator="kind"),
]
