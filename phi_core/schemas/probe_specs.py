"""Probe sweep requests and budgets."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from phi_core.errors import InputError
from phi_core.schemas import labels
from phi_core.schemas.choices import (
    DEFAULT_BUDGET,
    DEFAULT_PRECISION,
    DEFAULT_PROBE_DEPTHS,
    DEFAULT_PROBE_LABEL,
    DEFAULT_PROBE_SAMPLES,
    DEFAULT_SEED,
    ProbeBudget,
    RequestedPrecision,
)
from phi_core.schemas.fields import Label, Revision, Seed, Spec, expand_ranges, sort_unique
from phi_core.schemas.texts import Text

MAX_DEPTH = 3
MAX_PROBE_TEXTS = 5000
MAX_CLASS_COUNT = 100
FOLD_COUNT = 5
"""Labelled texts are split into one test fold, one validation fold and the training folds."""

Depth = Annotated[int, Field(ge=1, le=MAX_DEPTH, strict=True)]
Depths = Annotated[list[Depth], Field(min_length=1, max_length=99), AfterValidator(sort_unique)]


@dataclass(frozen=True)
class ProbeSizes:
    """The task counts for each depth and seed, and the token limit of an answer."""

    train_tasks: int
    test_tasks: int
    answered_tasks: int
    max_tokens: int
    depths: tuple[int, ...] = DEFAULT_PROBE_DEPTHS

    @property
    def validation_tasks(self) -> int:
        return self.train_tasks // 5


BUDGETS: dict[ProbeBudget, ProbeSizes] = {
    "quick": ProbeSizes(train_tasks=160, test_tasks=64, answered_tasks=12, max_tokens=64),
    "standard": ProbeSizes(train_tasks=500, test_tasks=200, answered_tasks=50, max_tokens=192),
    "thorough": ProbeSizes(train_tasks=1500, test_tasks=500, answered_tasks=300, max_tokens=384),
    "original": ProbeSizes(
        train_tasks=500, test_tasks=100, answered_tasks=100, max_tokens=384, depths=(1, 2, 3)
    ),
}


class ProbeOptions(Spec):
    """Fit a linear probe at every layer of a model."""

    model: Label
    """A Hugging Face causal language model or PEFT adapter, by name or directory."""
    revision: Revision | None = None
    """Branch, tag or commit of the model."""
    depths: Annotated[Depths | None, BeforeValidator(expand_ranges)] = None
    """Numbers of steps in a task's function. Default: 1 and 2, and 3 too for `original`."""
    budget: ProbeBudget = DEFAULT_BUDGET
    """`quick` is the smallest; `original` has the sizes of the study on Qwen3.5-4B."""
    seed: Seed = DEFAULT_SEED
    """The random seed of the tasks, the split and the sampling."""
    seeds: int = Field(1, ge=1, le=10, strict=True)
    """The number of runs, each on new tasks. The result pools them."""
    train_tasks: int | None = Field(None, ge=20, le=3000, strict=True)
    """Training tasks. A fifth as many are drawn for validation. Default: the budget's."""
    test_tasks: int | None = Field(None, ge=2, le=1000, strict=True)
    """Tasks on which the probe is evaluated. Default: the budget's."""
    answered_tasks: int | None = Field(None, ge=0, le=1000, strict=True)
    """How many of the test tasks the model answers in every arm. With 0, it is only probed."""
    samples: int = Field(DEFAULT_PROBE_SAMPLES, ge=1, le=16, strict=True)
    """Sampled answers to each prompt: the k of coverage@k."""
    max_tokens: int | None = Field(None, ge=1, le=2048, strict=True)
    """The maximum number of tokens in an answer. Default: the budget's."""
    label: Label = DEFAULT_PROBE_LABEL
    """With `texts`, the field that the probe predicts."""
    precision: RequestedPrecision = DEFAULT_PRECISION
    """The model's floating-point precision, as for a sweep."""
    name: Label | None = None
    """A display name."""

    def get_sizes(self) -> ProbeSizes:
        """The sizes of `budget`, overridden by the options that are set.

        Raises `InputError` if `answered_tasks` and `test_tasks` are set, and the first is larger.
        """
        options = {field.name: getattr(self, field.name) for field in fields(ProbeSizes)}
        overrides = {name: value for name, value in options.items() if value is not None}
        sizes = replace(BUDGETS[self.budget], **overrides)
        if self.test_tasks is None:
            return replace(sizes, test_tasks=max(sizes.test_tasks, sizes.answered_tasks))
        if (self.answered_tasks or 0) > self.test_tasks:
            raise InputError(
                f"`answered_tasks` must be at most `test_tasks` ({self.test_tasks}); got "
                f"{self.answered_tasks}."
            )
        return replace(sizes, answered_tasks=min(sizes.answered_tasks, self.test_tasks))


def _read_categories(texts: Sequence[Text], field_name: str) -> list[str]:
    values = labels.read_label_column(texts, field_name, labels.parse_category)
    return labels.merge_spellings(values)


def _read_groups(texts: Sequence[Text], label: str) -> list[str]:
    """Each text's `group`, or its content if there is no such field or it is the `label`."""
    contents = [text.model_dump_json(include={"prompt", "text", "messages"}) for text in texts]
    if label == "group" or not labels.has_column(texts, "group"):
        return contents
    groups = _read_categories(texts, "group")
    groups_by_content: dict[str, str] = {}
    for content, group in zip(contents, groups, strict=True):
        first_group = groups_by_content.setdefault(content, group)
        if group != first_group:
            raise InputError(
                "Identical texts must have the same `group`, or they could be in different splits; "
                f"got one text in the two groups {first_group!r} and {group!r}."
            )
    return groups


def read_classes_and_groups(texts: Sequence[Text], label: str) -> tuple[list[str], list[str]]:
    """Return (each text's class, from its field `label`; each text's group).

    The texts of a group must stay in one split. They are identical, or have the same `group` field.
    Raises `InputError` unless there are 2 to `MAX_CLASS_COUNT` classes, each in at least
    `FOLD_COUNT` groups, and identical texts are in the same group.
    """
    classes = _read_categories(texts, label)
    groups = _read_groups(texts, label)
    group_counts = Counter(class_name for class_name, _ in set(zip(classes, groups, strict=True)))
    if not 2 <= len(group_counts) <= MAX_CLASS_COUNT:
        raise InputError(
            f"A probe needs 2 to {MAX_CLASS_COUNT} distinct values of {label!r}; got "
            f"{len(group_counts)}."
        )
    rarest_class, group_count = group_counts.most_common()[-1]
    if group_count < FOLD_COUNT:
        raise InputError(
            f"Each value of {label!r} needs at least {FOLD_COUNT} distinct texts or groups; "
            f"{rarest_class!r} has {group_count}."
        )
    return classes, groups


class ProbeSpec(ProbeOptions):
    texts: list[Text] = Field([], max_length=MAX_PROBE_TEXTS)
    """Labelled texts to probe, instead of the generated tasks."""

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        self.get_sizes()
        if "texts" in self.model_fields_set:
            read_classes_and_groups(self.texts, self.label)
            if self.depths or self.seeds > 1:
                raise ValueError(
                    "`depths` and `seeds` are for generated tasks, and cannot be set with `texts`; "
                    f"got depths={self.depths}, seeds={self.seeds}"
                )
        return self
