"""Make chat templates print a fixed date, so that a chat has the same tokens on every day."""

from datetime import UTC, datetime

TEMPLATE_DATE = datetime(2024, 7, 26, tzinfo=UTC)
"""The date that Llama 3's templates print when they have no clock."""

_DIRECTIVE_VALUES = {
    directive: TEMPLATE_DATE.strftime(directive)
    for flag in ("", "-", "_", "0", "^")
    for directive in (f"%{flag}{letter}" for letter in "aAbBcCdDeFgGhHIjklmMpPrRSTuUVwWxXyYzZ")
}

# transformers passes only plain data to a template, so a macro shadows its `strftime_now`.
_STRFTIME_MACRO = """\
{% macro strftime_now(format) %}
{% for segment in format.split("%%") %}
{% set formatted = namespace(text=segment) %}
{% for directive, value in DIRECTIVE_VALUES.items() %}
{% set formatted.text = formatted.text.replace(directive, value) %}
{% endfor %}
{{- formatted.text ~ ("" if loop.last else "%") -}}
{% endfor %}
{% endmacro %}
""".replace("DIRECTIVE_VALUES", repr(_DIRECTIVE_VALUES))


def pin_template_date(template: str) -> str:
    """Return the Jinja source `template` with its `strftime_now` formatting `TEMPLATE_DATE`."""
    return _STRFTIME_MACRO + template if "strftime_now" in template else template
