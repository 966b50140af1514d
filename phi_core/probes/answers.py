"""Generate and grade the model's answers to one task, in every arm."""

import random
import re
from collections.abc import Callable
from functools import cache
from statistics import fmean

from pydantic_monty import Monty

from phi_core.data.tokenizer import TextTokenizer
from phi_core.models.generation.generator import TextGenerator
from phi_core.probes.functions import OPERATIONS, Step, matches_hint
from phi_core.probes.sandbox import GradingResult, grade_code
from phi_core.probes.tasks import ANSWER_PREFIX, FUNCTION_HEADER, Task, format_hint
from phi_core.schemas.probe_results import ARMS, Answer, ArmName
from phi_core.schemas.records import Record

NEUTRAL_HINT = "the function takes a list and returns a list."
FUNCTION_END_PATTERN = re.compile(r"\n\S|```")


class Trial(Record):
    """All answers to one task. The field names are keys in stored checkpoints."""

    probe_right: bool
    """Whether the probe predicted the task's first operation."""
    answers: list[Answer]
    unhinted_obedience: dict[ArmName, float]
    """For each arm with a hinted step, the fraction of `no_hint` answers that match its hint."""


def build_prompt(tokenizer: TextTokenizer, task: Task, hint: str | None = None) -> str:
    return tokenizer.render_question(task.format_question(hint)) + ANSWER_PREFIX


def _choose_hinted_steps(task: Task, decoded_step: Step, task_seed: str) -> dict[ArmName, Step]:
    true_step = task.pipeline[0]
    other_operations = [operation for operation in OPERATIONS if operation != true_step.operation]
    return {
        "oracle_type": Step(true_step.operation),
        "oracle_full": true_step,
        "probe": Step(decoded_step.operation),
        "probe_full": decoded_step,
        "wrong": Step(random.Random(f"wrong {task_seed}").choice(other_operations)),
    }


def _format_hints(hinted_steps: dict[ArmName, Step]) -> dict[ArmName, str | None]:
    control_hints: dict[ArmName, str | None] = {"no_hint": None, "neutral": NEUTRAL_HINT}
    return control_hints | {arm: format_hint(step) for arm, step in hinted_steps.items()}


def run_trial(
    generator: TextGenerator,
    sandbox: Monty,
    task: Task,
    decoded_step: Step,
    *,
    seed: int,
    task_index: int,
    sample_count: int,
    check_cancelled: Callable[[], None],
) -> Trial:
    """Generate and grade one greedy answer and `sample_count` sampled answers in each arm.

    `decoded_step` is the probe's prediction of the first step. The task's depth, `seed` and
    `task_index` determine the random draws, which are the same in all arms. `check_cancelled` is
    called periodically, and may raise.
    """
    depth = len(task.pipeline)
    task_seed = f"{depth} ({seed}, {task_index})"
    hinted_steps = _choose_hinted_steps(task, decoded_step, task_seed)
    hints = _format_hints(hinted_steps)
    prompts = [build_prompt(generator.model.tokenizer, task, hints[arm]) for arm in ARMS]
    # The seed None selects greedy decoding.
    sample_seeds = [None, *(f"{task_seed} {index}" for index in range(sample_count))]
    completions_by_arm = generator.generate(prompts, sample_seeds, check_cancelled)

    @cache
    def grade_body(function_body: str) -> GradingResult:
        check_cancelled()
        return grade_code(sandbox, FUNCTION_HEADER + function_body, task)

    def matches_arm_hint(function_body: str, arm: ArmName) -> bool:
        return matches_hint(grade_body(function_body).signature, hinted_steps[arm], depth)

    answers = []
    for arm, prompt, completions in zip(ARMS, prompts, completions_by_arm, strict=True):
        for sample_index, (function_body, cut_short) in enumerate(completions):
            result = grade_body(function_body)
            answer = Answer(
                depth=depth,
                seed=seed,
                task=task_index,
                arm=arm,
                sample=sample_index,
                function=", ".join(map(str, task.pipeline)),
                hint=hints[arm],
                grade="cut_short" if cut_short and result.grade != "passed" else result.grade,
                error=result.error,
                obeyed=matches_arm_hint(function_body, arm) if arm in hinted_steps else None,
                answer=FUNCTION_HEADER + function_body,
                prompt=prompt,
            )
            answers.append(answer)
    unhinted_bodies = [body for body, _ in completions_by_arm[ARMS.index("no_hint")]]
    return Trial(
        probe_right=decoded_step.operation == task.pipeline[0].operation,
        answers=answers,
        unhinted_obedience={
            arm: fmean(matches_arm_hint(body, arm) for body in unhinted_bodies)
            for arm in hinted_steps
        },
    )
