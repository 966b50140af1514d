"""Extract the final number of an answer, to compare it with a reference answer."""

import re
from decimal import Decimal

_NUMBER_PATTERN = re.compile(
    r"""
    (?:(?<![\w)])-)?                        # A minus sign, unless it is a subtraction.
    (?:
        \d+ (?:,\d{3}(?!\d))* (?:\.\d+)?    # Digits, thousands separators and a fraction.
        | (?<![\w.])\.\d+                   # A fraction without a leading zero.
    )
    """,
    re.VERBOSE,
)


def parse_final_number(text: str) -> Decimal | None:
    """The last number in `text`, ignoring dollar signs, or None if it contains no number."""
    numbers = _NUMBER_PATTERN.findall(text.replace("$", "").replace("\N{MINUS SIGN}", "-"))
    return Decimal(numbers[-1].replace(",", "")) if numbers else None
