"""Grading, with the real sandbox."""

import random

import pytest

from phi_core.probes.functions import (
    OPERATIONS,
    STEPS,
    Step,
    compute_signature,
    draw_input,
    matches_hint,
)
from phi_core.probes.sandbox import grade_code, open_sandbox
from phi_core.probes.tasks import Task

REFERENCE_EXPRESSIONS = {
    "reverse": "list(reversed(xs))",
    "sort_up": "sorted(xs)",
    "sort_down": "sorted(xs, reverse=True)",
    "unique": "[x for i, x in enumerate(xs) if x not in xs[:i]]",
    "drop_repeats": "[x for i, x in enumerate(xs) if i == 0 or xs[i - 1] != x]",
    "absolute": "list(map(abs, xs))",
    "square": "[x ** 2 for x in xs]",
    "negate": "[0 - x for x in xs]",
    "running_sum": "[sum(xs[: i + 1]) for i in range(len(xs))]",
    "difference": "[xs[i] - xs[i - 1] for i in range(1, len(xs))]",
    "add": "[K + x for x in xs]",
    "multiply": "[K * x for x in xs]",
    "modulo": "[divmod(x, K)[1] for x in xs]",
    "take": "[x for i, x in enumerate(xs) if i < K]",
    "drop": "[x for i, x in enumerate(xs) if i >= K]",
    "rotate": "xs[K:] + xs[:K]",
}
INPUTS = [[2, 2, -1, 2], *(draw_input(random.Random(seed)) for seed in range(13))]
REVERSE_TASK = Task((Step("reverse"),), INPUTS)


@pytest.fixture(scope="module")
def sandbox():
    with open_sandbox() as pool:
        yield pool


def build_reference_solution(step):
    expression = REFERENCE_EXPRESSIONS[step.operation].replace("K", str(step.parameter))
    return f"def f(xs):\n    return {expression}"


def test_reference_solution_passes_only_the_matching_task(sandbox):
    assert set(REFERENCE_EXPRESSIONS) == set(OPERATIONS)
    for step, other_step in zip(STEPS, STEPS[1:] + STEPS[:1], strict=True):
        code = build_reference_solution(step)
        result = grade_code(sandbox, code, Task((step,), INPUTS))
        assert (result.grade, result.signature) == ("passed", compute_signature([step])), step
        assert grade_code(sandbox, code, Task((other_step,), INPUTS)).grade == "wrong"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("while True: pass", "over_limit"),
        ("return [0] * 10**10", "over_limit"),
        ("return 10 ** 10**9", "over_limit"),
        ("import time; time.sleep(99)", "over_limit"),
        ("return open(FILE).read()", "unsupported"),
        ("open(FILE, 'w').write('changed')", "unsupported"),
        ("import os; return os.environ['HOME']", "unsupported"),
        ("import socket", "unsupported"),
        ("import numpy", "unsupported"),
        ("return bytearray(3)", "unsupported"),
        ("return sorted(xs, key=xs.index)", "unsupported"),
        ("return xs.flip()", "error"),
        ("return flip(xs)", "error"),
        ("return xs[", "error"),
        ("return f(xs)", "error"),
        ("raise NotImplementedError", "error"),
        ("print('x' * 999)", "wrong"),
        ("return tuple(xs[::-1])", "wrong"),
        (f"return xs[::-1] if xs in {INPUTS[:8]} else xs", "wrong"),
    ],
)
def test_failing_answer_is_graded_without_side_effects(sandbox, tmp_path, capfd, body, expected):
    private_file = tmp_path / "private.txt"
    private_file.write_text("secret content")
    code = f"def f(xs):\n    {body.replace('FILE', repr(str(private_file)))}"
    result = grade_code(sandbox, code, REVERSE_TASK)
    assert result.grade == expected, result
    assert private_file.read_text() == "secret content"
    assert "secret content" not in str(result)
    assert not capfd.readouterr().out
    correct_code = "def f(xs):\n    xs.reverse()\n    return xs"
    assert grade_code(sandbox, correct_code, REVERSE_TASK).grade == "passed"


def test_hint_matching_uses_function_behavior(sandbox):
    code = "def f(xs):\n    return [x + 2 for x in xs[::-1]]"
    signature = grade_code(sandbox, code, REVERSE_TASK).signature
    for hint in (Step("add"), Step("add", 2), Step("reverse")):
        assert matches_hint(signature, hint, max_depth=2)
    for hint in (Step("add", 1), Step("square")):
        assert not matches_hint(signature, hint, max_depth=2)
    assert not matches_hint(compute_signature([]), Step("reverse"), max_depth=2)
