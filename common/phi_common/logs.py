"""Logging as JSON lines, with secrets redacted."""

import json
import logging
import os
import re
from datetime import UTC, datetime

_SECRET_PATTERN = re.compile(
    r"(?<=://)[^/\s]*:[^/\s]*(?=@)"  # The user name and password of a URL.
    r"|(?<=password=)[^&\s]+"  # A password in a query or a connection string.
    r"|\b(?:hf|phi)_[A-Za-z0-9]{30,}"  # A Hugging Face or phisweep token.
)
_SECRET_VARIABLES = ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "PGPASSWORD")
_MIN_SECRET_LENGTH = 8
"""A shorter value of a secret variable would also match ordinary text."""
_APPLICATION_LOGGERS = ("phi_core", "phi_store", "phi_api", "phi_worker", "phisweep")


def redact(text: str) -> str:
    """Replace URL credentials, access tokens and the values of secret variables with `***`."""
    for variable in _SECRET_VARIABLES:
        secret = os.environ.get(variable, "")
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, "***")
    return _SECRET_PATTERN.sub("***", text)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        standard_fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": redact(super().format(record)),
        }
        return json.dumps(standard_fields | getattr(record, "fields", {}))


def configure_logging() -> None:
    """Log JSON lines to standard error: phisweep's loggers from INFO, and others from WARNING.

    A record's `extra={"fields": {...}}` adds keys to its line. Their values are not redacted.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for logger_name in _APPLICATION_LOGGERS:
        logging.getLogger(logger_name).setLevel(logging.INFO)
