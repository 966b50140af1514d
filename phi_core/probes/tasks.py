"""Generated tasks: infer a list function from input-output examples."""

import json
import random
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from phi_core.probes.functions import (
    Pipeline,
    Step,
    apply_pipeline,
    draw_input,
    enumerate_functions,
)
from phi_core.schemas.probe_specs import ProbeSizes

VISIBLE_EXAMPLE_COUNT = 8
HIDDEN_EXAMPLE_COUNT = 6
FUNCTION_HEADER = "def f(xs):"
ANSWER_PREFIX = f"```python\n{FUNCTION_HEADER}"
"""Appended to every prompt, so that even a small model continues with a function body."""
_MAX_INPUT_ATTEMPTS = 200


def _format_list(values: list[int]) -> str:
    return json.dumps(values, separators=(",", ":"))


@dataclass(frozen=True)
class Task:
    pipeline: Pipeline
    inputs: list[list[int]]
    """The inputs of the visible examples, followed by those of the hidden examples."""

    @property
    def outputs(self) -> list[list[int]]:
        return [apply_pipeline(self.pipeline, values) for values in self.inputs]

    def format_question(self, hint: str | None = None) -> str:
        step_count = len(self.pipeline)
        noun = "operations" if step_count > 1 else "operation"
        lines = [f"f applies {step_count} simple list {noun}. Examples:"]
        for values in self.inputs[:VISIBLE_EXAMPLE_COUNT]:
            output = apply_pipeline(self.pipeline, values)
            lines.append(f"f({_format_list(values)}) = {_format_list(output)}")
        if hint:
            lines.append(f"Hint: {hint}")
        lines.append("Write f in Python.")
        return "\n".join(lines)


class TaskSplits(NamedTuple):
    train: list[Task]
    validation: list[Task]
    test: list[Task]

    @property
    def all_tasks(self) -> list[Task]:
        return [*self.train, *self.validation, *self.test]


def _is_every_step_observable(pipeline: Pipeline, inputs: list[list[int]]) -> bool:
    """Whether removing any one step changes the output for at least one of `inputs`."""
    outputs = [apply_pipeline(pipeline, values) for values in inputs]
    for index in range(len(pipeline)):
        ablated_pipeline = pipeline[:index] + pipeline[index + 1 :]
        if [apply_pipeline(ablated_pipeline, values) for values in inputs] == outputs:
            return False
    return True


def _draw_split(functions: list[list[Pipeline]], task_count: int, rng: random.Random) -> list[Task]:
    """Draw tasks from the pipelines of `functions`, uniformly over their first operations."""
    pipelines_by_operation = defaultdict(list)
    for equivalent_pipelines in functions:
        for pipeline in equivalent_pipelines:
            pipelines_by_operation[pipeline[0].operation].append(pipeline)
    tasks: list[Task] = []
    while len(tasks) < task_count:
        pipeline = rng.choice(rng.choice(list(pipelines_by_operation.values())))
        for _ in range(_MAX_INPUT_ATTEMPTS):
            inputs = [draw_input(rng) for _ in range(VISIBLE_EXAMPLE_COUNT + HIDDEN_EXAMPLE_COUNT)]
            if _is_every_step_observable(pipeline, inputs[:VISIBLE_EXAMPLE_COUNT]):
                tasks.append(Task(pipeline, inputs))
                break
    return tasks


def draw_tasks(depth: int, sizes: ProbeSizes, seed: int) -> TaskSplits:
    """Draw tasks of `depth` steps. If `depth` > 1, no two splits share a function."""
    functions = [
        equivalent_pipelines
        for signature, equivalent_pipelines in enumerate_functions(depth).items()
        if len(set(signature)) > 1  # Exclude constant functions.
    ]
    random.Random(f"split {depth} {seed}").shuffle(functions)
    train_functions = validation_functions = test_functions = functions
    if depth > 1:
        heldout_count = len(functions) // 5
        test_functions = functions[:heldout_count]
        validation_functions = functions[heldout_count : 2 * heldout_count]
        train_functions = functions[2 * heldout_count :]

    def make_rng(split_index: int) -> random.Random:
        return random.Random(f"tasks {depth} {seed} {split_index}")

    return TaskSplits(
        train=_draw_split(train_functions, sizes.train_tasks, make_rng(0)),
        validation=_draw_split(validation_functions, sizes.validation_tasks, make_rng(1)),
        test=_draw_split(test_functions, sizes.test_tasks, make_rng(2)),
    )


def format_hint(step: Step) -> str:
    return f"the first step is to {step.description}."
