"""Read the rows of in-memory tables: pandas, Arrow, `datasets` and dicts of columns."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from pydantic_core import to_jsonable_python

from phi_core.errors import InputError
from phi_core.schemas.columns import standardize_record

_ARROW_BATCH_ROWS = 1024


def _is_instance(value: object, module_name: str, *class_names: str) -> bool:
    """`isinstance` that imports nothing: a module that is not loaded has no instances."""
    module = sys.modules.get(module_name)
    if module is None:
        return False
    return isinstance(value, tuple(getattr(module, class_name) for class_name in class_names))


def _is_column(value: object) -> bool:
    return (
        (isinstance(value, Sequence) and not isinstance(value, str | bytes))
        or _is_instance(value, "numpy", "ndarray")
        or _is_instance(value, "pandas", "Series")
    )


def _is_dict_of_columns(value: object) -> bool:
    if not (isinstance(value, Mapping) and value and all(map(_is_column, value.values()))):
        return False
    is_single_chat = isinstance(next(iter(value.get("messages", ())), None), Mapping)
    return not is_single_chat


def _zip_columns(names: Iterable[object], columns: Sequence[Any]) -> Iterator[dict[str, Any]]:
    keys = [str(name) for name in names]
    if len(set(keys)) < len(keys):
        raise InputError(f"`texts` has two columns with the same name: {keys[:30]}.")
    lengths = {key: len(column) for key, column in zip(keys, columns, strict=True)}
    if len(set(lengths.values())) > 1:
        raise InputError(f"The columns of `texts` must have equal lengths, but have {lengths}.")
    return (dict(zip(keys, cells, strict=True)) for cells in zip(*columns, strict=True))


def _wrap_cells(cells: Iterable[Any]) -> Iterator[Any]:
    """Yield the rows of a single column, whose cells are texts, chats or whole records."""
    return (cell if isinstance(cell, Mapping) else {"text": cell} for cell in cells)


def _iterate_series(series: Any) -> Iterator[Any]:
    labels = (label for label in series.index if isinstance(label, str))
    if field_names := {"text", "prompt", "messages"} & {label.lower() for label in labels}:
        raise InputError(
            f"`texts` is a Series with {sorted(field_names)} in its index, so it may be one row of "
            "a DataFrame. Pass `series.to_dict()` for one text, or `series.tolist()` for many."
        )
    return _wrap_cells(series)


def _iterate_arrow_table(table: Any) -> Iterator[dict[str, Any]]:
    """Convert rows to Python objects in batches, so that a large table is not copied whole."""
    for start in range(0, len(table), _ARROW_BATCH_ROWS):
        batch = table.slice(start, _ARROW_BATCH_ROWS)
        yield from _zip_columns(
            batch.column_names, [column.to_pylist() for column in batch.columns]
        )


def iterate_table_rows(table: Any) -> Iterator[Any] | None:
    """Return the rows of `table` in order, or None if it is not a table or a column of one.

    Raises `InputError` for duplicate column names, unequal column lengths, or several tables.
    """
    if _is_instance(table, "pandas", "DataFrame"):
        return _zip_columns(table.columns, [column for _, column in table.items()])
    if _is_instance(table, "pandas", "Series"):
        return _iterate_series(table)
    if _is_instance(table, "pyarrow", "Table", "RecordBatch"):
        return _iterate_arrow_table(table)
    if _is_instance(table, "pyarrow", "Array", "ChunkedArray"):
        return _wrap_cells(cell.as_py() for cell in table)
    if _is_instance(table, "datasets", "DatasetDict", "IterableDatasetDict"):
        raise InputError(f"`texts` is a dict of the splits {list(table)}. Pass one split.")
    if _is_instance(table, "datasets", "Dataset", "IterableDataset"):
        rows: Iterable[Any] = table.with_format(None)
        return iter(rows)
    if _is_dict_of_columns(table):
        return _zip_columns(table, list(table.values()))
    return None


def _convert_cell(value: object) -> Any:
    """Convert a value that pydantic has no JSON form for."""
    if _is_instance(value, "numpy", "datetime64", "timedelta64"):
        return None if str(value) == "NaT" else str(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _is_missing(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and (value is pandas.NA or value is pandas.NaT)


def convert_table_row(row: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return `row` as the JSON fields of a text, with missing values as None.

    Returns None if the row has no text. Raises `InputError` if it has no text column.
    """
    cells = {name: None if _is_missing(value) else value for name, value in row.items()}
    record = to_jsonable_python(cells, inf_nan_mode="null", fallback=_convert_cell)
    try:
        return standardize_record(record, None)
    except InputError as error:
        raise InputError(
            f"{error} A table takes no `text_column`: call the column `text` or `messages`."
        ) from error
