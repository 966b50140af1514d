"""Print lines and tables without interpreting markup or escape sequences in users' text."""

import re
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

stdout_console = Console(markup=False, emoji=False, highlight=False)
stderr_console = Console(markup=False, emoji=False, highlight=False, stderr=True)

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]+")


def strip_control_characters(text: object) -> str:
    """Return `str(text)` with each run of control characters replaced by one space."""
    return _CONTROL_CHARACTERS.sub(" ", str(text))


def print_stderr(text: str) -> None:
    stderr_console.print(strip_control_characters(text), soft_wrap=True)


def print_stdout(text: str) -> None:
    stdout_console.print(strip_control_characters(text), soft_wrap=True)


def _format_cell(cell: object) -> Text:
    return cell if isinstance(cell, Text) else Text(strip_control_characters(cell))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(header, overflow="fold", no_wrap=header in ("id", "verdict"))
    for row in rows:
        table.add_row(*map(_format_cell, row))
    stdout_console.print(table)


def format_number(value: float | None, format_spec: str) -> str:
    return "" if value is None else format(value, format_spec)


def format_duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


def format_with_interval(record: object, field_name: str, format_spec: str = ".2f") -> str:
    """Format a field of `record`, followed by its confidence interval `FIELD_ci` if it has one."""
    estimate = format_number(getattr(record, field_name), format_spec)
    interval = getattr(record, f"{field_name}_ci")
    if not interval:
        return estimate
    lower, upper = interval
    return f"{estimate} ({lower:{format_spec}} to {upper:{format_spec}})"
