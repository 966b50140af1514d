"""Study requests. A spec is a study's options together with its texts, if it takes any."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from phi_core.errors import InputError
from phi_core.schemas import labels
from phi_core.schemas.automata_presets import PRESETS
from phi_core.schemas.choices import (
    DEFAULT_ARCHITECTURE,
    DEFAULT_COMPLEXITY_AUTOMATA,
    DEFAULT_DIFFICULTY_LABEL,
    DEFAULT_PRESET,
    DEFAULT_SEED,
    DEFAULT_SELECTION_MAX_TOKENS,
    Architecture,
    PresetName,
)
from phi_core.schemas.fields import MAX_STEPS, Id, Label, LayerIndex, Layers, Seed, Spec
from phi_core.schemas.reference_answers import parse_final_number
from phi_core.schemas.sweep_specs import Limits
from phi_core.schemas.texts import MAX_TEXTS, Text, iterate_texts

MIN_TEXT_COUNT = 20
MIN_GROUP_COUNT = 10
MAX_GROUP_SIZE = 64


class AutomataSpec(Spec):
    """Train a model from scratch on four tasks, jointly with its PHi layer."""

    kind: Literal["automata"] = "automata"
    architecture: Architecture = DEFAULT_ARCHITECTURE
    preset: PresetName = DEFAULT_PRESET
    """`cpu` takes minutes; `paper` is the authors' size, for a GPU."""
    layers: Layers = None
    """Blocks that the PHi layer follows. One model is trained for each. Default: the preset's."""
    seed: Seed = DEFAULT_SEED
    steps: int | None = Field(None, ge=1, le=MAX_STEPS, strict=True)
    """Training steps of each model. Default: the preset's."""
    kl_weight: float | None = Field(None, ge=1e-4, le=1e6)
    """Weight w in: next-token loss + w * KL / model width. Default: the preset's."""
    contrastive: float | None = Field(None, ge=0, le=100)
    """Weight of the anti-collapse contrastive loss. Default: 0 for `cpu`, and 0.1 for `paper`."""
    automata: int | None = Field(None, ge=MIN_TEXT_COUNT, le=MAX_TEXTS, strict=True)
    """Held-out automata to evaluate on. Each task has a fifth as many. Default: the preset's."""
    limits: Limits = Limits()
    """Verdict thresholds against the baseline model: `loss_delta`, `output_kl`, `collapse_kl`."""
    name: Label | None = None
    """A display name."""

    @model_validator(mode="after")
    def _validate_layers(self) -> Self:
        block_count = PRESETS[self.preset][self.architecture].block_count
        if self.layers and self.layers[-1] >= block_count:
            raise ValueError(
                f"`layers` includes {self.layers[-1]}, but the {self.architecture} of preset "
                f"{self.preset!r} has layers 0 to {block_count - 1}"
            )
        return self


class InstrumentStudy(Spec):
    sweep: Id
    """The sweep that trained the instruments."""
    allow_flagged: bool = False
    """Allow an explicitly requested layer whose verdict is not `usable`."""
    name: Label | None = None
    """A display name."""


class LayersStudy(InstrumentStudy):
    layers: Layers = Field(None, validation_alias=AliasChoices("layers", "layer"))
    """The layers to score with. Default: every usable layer."""


class ComplexitySpec(LayersStudy):
    """Correlate a sweep's PHi with the description length of random automata."""

    kind: Literal["complexity"] = "complexity"
    automata: int = Field(DEFAULT_COMPLEXITY_AUTOMATA, ge=MIN_TEXT_COUNT, le=MAX_TEXTS, strict=True)
    """The number of automata to draw."""
    seed: Seed = DEFAULT_SEED


class DifficultyOptions(LayersStudy):
    """Correlate PHi with a numeric label, controlling for loss and length."""

    kind: Literal["difficulty"] = "difficulty"
    label: Label = DEFAULT_DIFFICULTY_LABEL
    """The name of the numeric field of each text."""


class SelectionOptions(InstrumentStudy):
    """Measure how often each rule picks the correct answer of a pair."""

    kind: Literal["selection"] = "selection"
    layer: LayerIndex | None = None
    """The layer to score with. Default: the sweep's recommended layer."""
    samples: int = Field(0, ge=0, le=MAX_GROUP_SIZE, strict=True)
    """Answers to sample for each `prompt`. Each `text` is then a reference answer."""
    max_tokens: int = Field(DEFAULT_SELECTION_MAX_TOKENS, ge=1, le=2048, strict=True)
    """The maximum number of tokens in a sampled answer."""
    seed: Seed = DEFAULT_SEED


def read_difficulty_labels(texts: Sequence[Text], label: str) -> list[float]:
    """Read each text's numeric field `label`.

    Raises `InputError` if a value is missing or not a number, if there are fewer than
    `MIN_TEXT_COUNT` texts, or if all values are equal.
    """
    values = labels.read_label_column(texts, label, labels.parse_number)
    if len(values) < MIN_TEXT_COUNT:
        raise InputError(f"`texts` must have at least {MIN_TEXT_COUNT} texts; got {len(values)}.")
    if len(set(values)) == 1:
        raise InputError(
            f"Every text has the same {label!r}, {values[0]:g}. A correlation needs at least two "
            "distinct values."
        )
    return values


def _read_group_keys(texts: Sequence[Text], prompts: Sequence[object]) -> list[str]:
    """Read each text's `group`. Keys that differ only in case merge unless their prompts differ.

    Case-sensitive ids of different problems must stay apart, or their answers would be paired.
    """
    keys = labels.read_label_column(texts, "group", labels.parse_category)
    merged_keys = labels.merge_spellings(keys)
    prompts_by_key = defaultdict(set)
    for merged_key, prompt in zip(merged_keys, prompts, strict=True):
        prompts_by_key[merged_key].add(prompt)
    return [
        merged_key if len(prompts_by_key[merged_key]) == 1 else key
        for key, merged_key in zip(keys, merged_keys, strict=True)
    ]


def find_mixed_groups(texts: Sequence[Text]) -> tuple[list[list[int]], list[bool]]:
    """Return (the groups with both a correct and an incorrect answer, each text's `correct`).

    A group is a list of indices into `texts`. Without a `group` field, texts are grouped by prompt.
    Raises `InputError` if a label is invalid, a group has more than `MAX_GROUP_SIZE` answers, or
    fewer than `MIN_GROUP_COUNT` groups would be returned.
    """
    is_correct = labels.read_label_column(texts, "correct", labels.parse_boolean)
    prompts = [text.prompt or (text.messages and repr(text.messages[:-1])) for text in texts]
    needs_group_field = labels.has_column(texts, "group") or not all(prompts)
    group_keys = _read_group_keys(texts, prompts) if needs_group_field else prompts
    indices_by_key = defaultdict(list)
    for index, key in enumerate(group_keys):
        indices_by_key[key].append(index)
    groups = list(indices_by_key.values())

    largest_size = max(map(len, groups), default=0)
    if largest_size > MAX_GROUP_SIZE:
        raise InputError(f"A `group` has {largest_size} answers; the limit is {MAX_GROUP_SIZE}.")
    paired_groups = [group for group in groups if len({is_correct[index] for index in group}) == 2]
    if len(paired_groups) < MIN_GROUP_COUNT:
        raise InputError(
            f"`texts` must have at least {MIN_GROUP_COUNT} groups with both a correct and an "
            f"incorrect answer. {len(paired_groups)} of {len(groups)} have both; "
            f"{sum(is_correct)} of {len(is_correct)} answers are correct."
        )
    return paired_groups, is_correct


def validate_sampling_inputs(texts: Sequence[Text], samples: int) -> None:
    """Raise `InputError` unless `samples` answers to each of `texts` can be sampled and graded."""
    for text in iterate_texts(texts):
        if not text.prompt or parse_final_number(text.text or "") is None:
            raise InputError(
                f"{text.get_origin()}: with `samples`, each text needs a `prompt`, and a `text` "
                "whose last number is the correct answer."
            )
    if samples < 2 or not MIN_GROUP_COUNT <= len(texts) <= MAX_TEXTS // samples:
        raise InputError(
            f"Sampling needs `samples` of at least 2, at least {MIN_GROUP_COUNT} `texts`, and at "
            f"most {MAX_TEXTS:,} answers in total; got samples={samples} and {len(texts)} texts."
        )


class DifficultySpec(DifficultyOptions):
    texts: list[Text] = Field(max_length=MAX_TEXTS)

    @model_validator(mode="after")
    def _validate_texts(self) -> Self:
        read_difficulty_labels(self.texts, self.label)
        return self


class SelectionSpec(SelectionOptions):
    texts: list[Text] = Field(max_length=MAX_TEXTS)
    """Answers with the fields `group` and `correct`; or, with `samples`, reference answers."""

    @model_validator(mode="after")
    def _validate_texts(self) -> Self:
        if self.samples:
            validate_sampling_inputs(self.texts, self.samples)
        else:
            find_mixed_groups(self.texts)
        return self


StudyOptions = Annotated[
    AutomataSpec | ComplexitySpec | DifficultyOptions | SelectionOptions,
    Field(discriminator="kind"),
]
StudySpec = Annotated[
    AutomataSpec | ComplexitySpec | DifficultySpec | SelectionSpec, Field(discriminator="kind")
]
