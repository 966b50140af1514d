"""Results as CSV that is safe to open in a spreadsheet."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from phi_core.schemas.sweep_results import LayerResult

_CHUNK_CHARACTERS = 2**16
_FORMULA_PREFIX = re.compile(r"[\t\r]|\s*[=+@-]")
_SIGNED_NUMBER = re.compile(
    r"""
    [ ]* [+-]
    ( [0-9]+ ([.,'\ \u00a0\u202f] [0-9]+)* \.? | [.,] [0-9]+ )  # Any locale's separators.
    ( [eE] [+-]? [0-9]+ )?
    [ ]? %? [ ]*
    """,
    re.VERBOSE,
)


def _format_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    is_formula = (
        isinstance(value, str)
        and _FORMULA_PREFIX.match(value)
        and not _SIGNED_NUMBER.fullmatch(value)
    )
    return f"'{value}" if is_formula else value


def stream_csv(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    """Yield `rows` as chunks of CSV under the header `columns`, with a BOM for Excel.

    Text that would start a formula gets a leading apostrophe. A number does not, even as a string.
    """
    buffer = io.StringIO()
    buffer.write("\ufeff")
    # All text is quoted, so a spreadsheet that splits on semicolons finds no new cell inside it.
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_format_cell, columns))
    for row in rows:
        writer.writerow(_format_cell(row.get(column)) for column in columns)
        if buffer.tell() > _CHUNK_CHARACTERS:
            yield buffer.getvalue()
            buffer.seek(0)
            buffer.truncate()
    yield buffer.getvalue()


def flatten_layer_result(result: LayerResult) -> dict[str, Any]:
    """Return `result` as a CSV row that starts with the layer index, status, verdict and reason.

    A control's metrics become the columns `CONTROL_METRIC`, and an interval `NAME_ci` becomes
    `NAME_ci_low` and `NAME_ci_high`.
    """
    fields = result.model_dump(exclude={"curve", "seeds", "controls", "progress"})
    for control_name, control in result.controls.items():
        for metric_name, value in control.model_dump().items():
            fields[f"{control_name}_{metric_name}"] = value
    row = {name: fields.pop(name) for name in ("layer", "status", "verdict", "reason")}
    for name, value in fields.items():
        if not name.endswith("_ci"):
            row[name] = value
        elif value:
            row[f"{name}_low"], row[f"{name}_high"] = value
    return row
