"""Connections and transactions, with the same interface on SQLite and PostgreSQL."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from pydantic_core import from_json
from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url, text
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError
from sqlalchemy.orm import Session

from phi_common.settings import Settings
from phi_core.errors import InputError
from phi_store.db.tables import Base

SQLITE_BUSY_TIMEOUT_SECONDS = 30
POSTGRESQL_CONNECT_TIMEOUT_SECONDS = 5

_CURRENT_TIME_QUERIES = {
    "sqlite": "SELECT (julianday('now') - 2440587.5) * 86400",
    "postgresql": "SELECT extract(epoch FROM clock_timestamp())::float8",
}
_COMMON_ENGINE_OPTIONS = {
    "json_serializer": partial(json.dumps, allow_nan=False),
    "json_deserializer": from_json,
    "hide_parameters": True,
}


def _configure_sqlite_connection(connection: Any, _record: Any) -> None:
    # The default rollback journal is used: before SQLite 3.51.3, WAL mode can lose commits.
    connection.isolation_level = None
    connection.execute("PRAGMA foreign_keys = ON")


def _begin_sqlite_transaction(connection: Connection) -> None:
    # Upgrading a read lock to a write lock fails immediately, regardless of the busy timeout.
    is_read_only = connection.get_execution_options().get("read_only")
    connection.exec_driver_sql("BEGIN" if is_read_only else "BEGIN IMMEDIATE")


def _create_sqlite_engine(url: URL) -> Engine:
    engine = create_engine(
        url, connect_args={"timeout": SQLITE_BUSY_TIMEOUT_SECONDS}, **_COMMON_ENGINE_OPTIONS
    )
    event.listen(engine, "connect", _configure_sqlite_connection)
    event.listen(engine, "begin", _begin_sqlite_transaction)
    return engine


def _connect_postgresql(_dialect: Any, _record: Any, arguments: Any, options: Any) -> Any:
    from phi_store.db.postgresql import TimeoutConnection  # psycopg is slow to import.

    return TimeoutConnection.connect(*arguments, **options)


def _create_postgresql_engine(url: URL, idle_timeout_seconds: float) -> Engine:
    # The timeout releases the row locks of a worker that hangs inside a transaction.
    timeout_option = f"-c idle_in_transaction_session_timeout={idle_timeout_seconds * 1000:.0f}"
    engine = create_engine(
        url.set(drivername="postgresql+psycopg"),
        pool_pre_ping=True,
        connect_args={
            "connect_timeout": POSTGRESQL_CONNECT_TIMEOUT_SECONDS,
            "options": f"{url.query.get('options', '')} {timeout_option}",
        },
        **_COMMON_ENGINE_OPTIONS,
    )
    event.listen(engine, "do_connect", _connect_postgresql)
    return engine


class Database:
    """The database at `settings.database_url`. The constructor creates `settings.home`.

    Raises `InputError` unless that is a SQLite or PostgreSQL URL.
    """

    def __init__(self, settings: Settings) -> None:
        requirement = "PHISWEEP_DATABASE_URL must be a postgresql:// or sqlite:// URL"
        try:
            url = make_url(settings.database_url)
        except (ArgumentError, ValueError):
            # The value is omitted because it can contain a password.
            raise InputError(f"{requirement}; its value is not a URL.") from None
        settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        backend = url.get_backend_name()
        if backend == "sqlite":
            self.engine = _create_sqlite_engine(url)
            self._read_engine = self.engine.execution_options(read_only=True)
        elif backend in ("postgres", "postgresql"):
            self.engine = _create_postgresql_engine(url, settings.lease_seconds)
            self._read_engine = self.engine.execution_options(isolation_level="REPEATABLE READ")
        else:
            raise InputError(f"{requirement}; got the scheme {backend!r}.")

    def read(self) -> Session:
        """Return a session that reads one consistent snapshot. Use it in a `with` block."""
        return Session(self._read_engine)

    @contextmanager
    def write(self) -> Iterator[Session]:
        """Begin a transaction, which is committed if the block raises no error."""
        with Session(self.engine, expire_on_commit=False) as session, session.begin():
            yield session


def get_database_time(session: Session) -> float:
    """Return seconds since the epoch from the database's clock, which all workers share."""
    query = _CURRENT_TIME_QUERIES[session.get_bind().dialect.name]
    return float(session.execute(text(query)).scalar_one())


def insert_if_absent(session: Session, table: type[Base], **values: Any) -> None:
    """Insert a row with the column `values`, unless it would violate a unique constraint."""
    dialect = sqlite if session.get_bind().dialect.name == "sqlite" else postgresql
    session.execute(dialect.insert(table).values(values).on_conflict_do_nothing())
