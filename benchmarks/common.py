"""Argument parsing, timing and result output shared by the benchmarks."""

import argparse
import json
import resource
import time
from collections.abc import Callable
from typing import Any, TypeVar

ResultT = TypeVar("ResultT")
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M"


def build_argument_parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def time_call(function: Callable[[], ResultT]) -> tuple[ResultT, float]:
    """Call `function`, and return its result and the elapsed wall-clock time in seconds."""
    start_time = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start_time


def print_result(**fields: Any) -> None:
    """Print `fields` as one line of JSON, with floats rounded to three decimals."""
    rounded = json.loads(json.dumps(fields), parse_float=lambda text: round(float(text), 3))
    print(json.dumps(rounded), flush=True)


def measure_peak_host_gb() -> float:
    """Return this process's peak resident set size in GB."""
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9
