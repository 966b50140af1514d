"""The `phisweep` command. Commands import their dependencies lazily, to keep `--help` fast."""

import io
import sys

import typer

from phi_core.errors import InputError, format_validation_errors
from phisweep.commands import doctor, jobs, probe, score, service, study, sweep

app = typer.Typer(
    help="Find the depths at which a PHi layer can be trusted, and score text with it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (sweep, score, study, probe, jobs, service, doctor):
    app.add_typer(module.app)


def _format_user_error(error: Exception) -> str | None:
    """Return the message for an input or environment error, or None for an internal error."""
    from pydantic import ValidationError
    from sqlalchemy.exc import OperationalError

    from phi_common.logs import redact
    from phisweep.client import ServiceError

    if isinstance(error, ValidationError):
        return format_validation_errors(error.errors())
    if isinstance(error, OperationalError):
        return redact(f"The database is not answering: {error.orig}")
    return redact(str(error)) if isinstance(error, InputError | ServiceError | OSError) else None


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        app()
    except Exception as error:
        if (message := _format_user_error(error)) is None:
            raise
        print(f"Error: {message}", file=sys.stderr)
        sys.exit(1)
