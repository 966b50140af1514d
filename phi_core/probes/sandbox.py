"""Grade generated code in Monty: a separate process with no files, network or environment."""

import builtins
import datetime
import re
from dataclasses import dataclass
from typing import Any

import pydantic_monty as monty

from phi_core.probes.functions import SIGNATURE_INPUTS, Signature
from phi_core.probes.tasks import Task
from phi_core.schemas.probe_results import Grade

TIMEOUT_SECONDS = 1.0
MAX_ERROR_LENGTH = 200
RESOURCE_LIMITS: monty.ResourceLimits = {
    "max_feed_duration_secs": TIMEOUT_SECONDS,
    "max_memory": 16 * 2**20,
    "max_total_sleep_secs": 0,
}
# A fixed clock and random seed make the grade deterministic.
_OS_POLICY: monty.OSPolicy = {
    "datetime": datetime.datetime(2000, 1, 1),
    "random_start": {"seed": 0},
}
# Outputs are truncated, and replaced by None unless they are lists, before leaving the sandbox.
_CALL_EXPRESSION = "[(lambda y: y[:99] if isinstance(y, list) else None)(f(xs)) for xs in inputs]"
_UNSUPPORTED_PATTERN = re.compile(r"not yet support|not supported in this environment|[Mm]onty")
_NAME_ERROR_PATTERN = re.compile(r"name '(\w+)' is not defined")
_ATTRIBUTE_ERROR_PATTERN = re.compile(r"'(\w+)'(?: object)? has no attribute '(\w+)'")


@dataclass(frozen=True)
class GradingResult:
    grade: Grade
    error: str | None = None
    signature: Signature | None = None
    """None unless the function returns a list of numbers for each of `SIGNATURE_INPUTS`."""


def _is_unsupported_feature(error: BaseException) -> bool:
    """Whether `error` is caused by a feature that CPython has and the sandbox does not."""
    message = str(error)
    if match := _NAME_ERROR_PATTERN.search(message):
        return hasattr(builtins, match[1])
    if match := _ATTRIBUTE_ERROR_PATTERN.search(message):
        type_name, attribute_name = match.groups()
        builtin_type = getattr(builtins, type_name, None)
        is_builtin_method = isinstance(builtin_type, type) and hasattr(builtin_type, attribute_name)
        return is_builtin_method or message.startswith("module")
    is_blocked = isinstance(error, ImportError | PermissionError)
    return is_blocked or bool(_UNSUPPORTED_PATTERN.search(message))


def _classify_error(error: monty.MontyError) -> Grade:
    cause = error.exception()
    if isinstance(error, monty.MontyCrashedError) or isinstance(cause, TimeoutError | MemoryError):
        return "over_limit"
    return "unsupported" if _is_unsupported_feature(cause) else "error"


def _to_signature(outputs: Any) -> Signature | None:
    is_numeric = isinstance(outputs, list) and all(
        isinstance(values, list) and all(isinstance(value, int | float) for value in values)
        for values in outputs
    )
    return tuple(map(tuple, outputs)) if is_numeric else None


def _discard_output(*_: object) -> None:
    pass


def _run_function(sandbox: monty.Monty, code: str, inputs: list[list[int]]) -> Any:
    """Execute `code` in a new session, and return the output of `f` for each of `inputs`."""
    with sandbox.checkout(limits=RESOURCE_LIMITS, os_policy=_OS_POLICY) as session:
        session.feed_run(code, print_callback=_discard_output)
        return session.feed_run(
            _CALL_EXPRESSION, inputs={"inputs": inputs}, print_callback=_discard_output
        )


def open_sandbox() -> monty.Monty:
    """A pool of one sandbox process, to be used as a context manager."""
    return monty.Monty(max_processes=1, request_timeout=5 * TIMEOUT_SECONDS)


def grade_code(sandbox: monty.Monty, code: str, task: Task) -> GradingResult:
    """Grade `code`, which defines `f`. It passes if `f` maps `task.inputs` to `task.outputs`.

    The expected outputs never enter the sandbox. An error in `code` is returned as a grade.
    """
    try:
        outputs = _run_function(sandbox, code, task.inputs)
    except monty.MontyError as error:
        return GradingResult(_classify_error(error), str(error)[:MAX_ERROR_LENGTH])
    grade: Grade = "passed" if outputs == task.outputs else "wrong"
    try:
        signature = _to_signature(_run_function(sandbox, code, SIGNATURE_INPUTS))
    except monty.MontyError:
        signature = None
    return GradingResult(grade, signature=signature)
