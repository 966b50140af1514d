"""CSV cells are escaped against formula injection."""

import csv
import io

import pytest

from phi_api.spreadsheet import stream_csv


def export_cell(value):
    """Return the header cell and the data cell that a spreadsheet reads for `value`."""
    text = "".join(stream_csv([value], [{value: value}])).removeprefix("\ufeff")
    [[header_cell], [data_cell]] = csv.reader(io.StringIO(text, newline=""))
    return header_cell, data_cell


@pytest.mark.parametrize(
    "number",
    [
        -0.06,
        -3,
        "-0.06",
        "+1",
        "-1.",
        "-.5",
        "-1e-05",
        "-2.5E+3",
        " -7 ",
        "-0,06",
        "-1,234.5",
        "-5%",
    ],
)
def test_number_is_exported_unchanged(number):
    assert export_cell(number) == (str(number), str(number))


@pytest.mark.parametrize(
    "formula",
    ["=1", "@SUM(A1)", "-1+2", " -1+2", "+A1", "-E1", "-1-2", "-", "-inf", "\t-1", "-1\n=A1"],
)
def test_formula_is_escaped_with_apostrophe(formula):
    assert export_cell(formula) == (f"'{formula}", f"'{formula}")
