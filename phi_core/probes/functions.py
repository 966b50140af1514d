"""List functions as pipelines of steps. A function is identified by its outputs on fixed inputs."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple


@dataclass(frozen=True)
class Operation:
    apply: Callable[[list[int], int], list[int]]
    """Maps (values, parameter) to the output values."""
    description_template: str
    """Completes "the first step is to". The parameter replaces `{}`."""
    parameters: tuple[int, ...] = (0,)
    parameter_placeholder: str = "a constant"
    """Replaces a parameter that a hint omits. Models would copy a variable name into the code."""


def _rotate_left(values: list[int], offset: int) -> list[int]:
    return [values[(index + offset) % len(values)] for index in range(len(values))]


OPERATIONS = {
    "reverse": Operation(lambda values, _: values[::-1], "reverse the list"),
    "sort_up": Operation(lambda values, _: sorted(values), "sort the list in ascending order"),
    "sort_down": Operation(
        lambda values, _: sorted(values, reverse=True), "sort the list in descending order"
    ),
    "unique": Operation(
        lambda values, _: list(dict.fromkeys(values)),
        "keep only the first occurrence of each value",
    ),
    "drop_repeats": Operation(
        lambda values, _: [value for value, _ in groupby(values)],
        "drop each element that equals the one before it",
    ),
    "absolute": Operation(
        lambda values, _: [abs(value) for value in values],
        "take the absolute value of each element",
    ),
    "square": Operation(lambda values, _: [value**2 for value in values], "square each element"),
    "negate": Operation(lambda values, _: [-value for value in values], "negate each element"),
    "running_sum": Operation(lambda values, _: list(accumulate(values)), "take the running sum"),
    "difference": Operation(
        lambda values, _: [current - previous for previous, current in pairwise(values)],
        "subtract each element from the next one",
    ),
    "add": Operation(
        lambda values, addend: [value + addend for value in values],
        "add {} to each element",
        parameters=(-3, -2, -1, 1, 2, 3),
    ),
    "multiply": Operation(
        lambda values, factor: [value * factor for value in values],
        "multiply each element by {}",
        parameters=(-2, 2, 3),
    ),
    "modulo": Operation(
        lambda values, modulus: [value % modulus for value in values],
        "take each element modulo {}",
        parameters=(2, 3, 4),
    ),
    "take": Operation(
        lambda values, count: values[:count],
        "keep only the first {} of the elements",
        parameters=(1, 2, 3, 4),
        parameter_placeholder="few",
    ),
    "drop": Operation(
        lambda values, count: values[count:],
        "drop the first {} of the elements",
        parameters=(1, 2, 3),
        parameter_placeholder="few",
    ),
    "rotate": Operation(_rotate_left, "rotate the list to the left by {}", parameters=(1, 2, 3)),
}


class Step(NamedTuple):
    operation: str
    parameter: int = 0
    """0 if the operation takes no parameter, or if a hint omits it."""

    def __str__(self) -> str:
        return f"{self.operation} {self.parameter}" if self.parameter else self.operation

    @property
    def description(self) -> str:
        operation = OPERATIONS[self.operation]
        parameter = self.parameter or operation.parameter_placeholder
        return operation.description_template.format(parameter)


Pipeline = tuple[Step, ...]
Signature = tuple[tuple[int, ...], ...]
"""A function's output for each of `SIGNATURE_INPUTS`."""
STEPS = [
    Step(name, parameter)
    for name, operation in OPERATIONS.items()
    for parameter in operation.parameters
]


def apply_pipeline(pipeline: Sequence[Step], values: Sequence[int]) -> list[int]:
    result = list(values)
    for step in pipeline:
        result = OPERATIONS[step.operation].apply(result, step.parameter)
    return result


def draw_input(rng: random.Random) -> list[int]:
    return [rng.randint(-9, 9) for _ in range(rng.randint(4, 8))]


SIGNATURE_INPUTS = [
    # Duplicates, negated pairs and zeros distinguish many functions, but are rare in random lists.
    [3, 3, -3, 0, 0, 3, 5, 5],
    [-2, -2, -2, 7, -2, 2],
    [0, 1, 2, 3, 3, 2, 1, 0],
    [4, 4, 4, 4],
    [1, -1, 1, -1, 9, -9, 0],
    *(draw_input(random.Random(f"signature {index}")) for index in range(11)),
]


def compute_signature(pipeline: Sequence[Step]) -> Signature:
    return tuple(tuple(apply_pipeline(pipeline, values)) for values in SIGNATURE_INPUTS)


@cache
def enumerate_functions(depth: int) -> dict[Signature, list[Pipeline]]:
    """Map each function whose shortest pipelines have `depth` steps to all those pipelines."""
    if depth == 0:
        return {compute_signature(()): [()]}
    shorter_functions = [enumerate_functions(step_count) for step_count in range(depth)]
    pipelines_by_signature: dict[Signature, list[Pipeline]] = defaultdict(list)
    for prefix_signature, prefixes in shorter_functions[-1].items():
        for step in STEPS:
            signature = tuple(tuple(apply_pipeline([step], values)) for values in prefix_signature)
            if not any(signature in functions for functions in shorter_functions):
                pipelines_by_signature[signature] += [(*prefix, step) for prefix in prefixes]
    return dict(pipelines_by_signature)


def matches_hint(signature: Signature | None, hint: Step, max_depth: int) -> bool:
    """Whether a shortest pipeline of `signature` has 1 to `max_depth` steps and starts with `hint`.

    A `hint` whose parameter is 0 matches any parameter. A `signature` of None matches no hint.
    """
    return signature is not None and any(
        first_step.operation == hint.operation and hint.parameter in (0, first_step.parameter)
        for depth in range(1, max_depth + 1)
        for first_step, *_ in enumerate_functions(depth).get(signature, [])
    )
