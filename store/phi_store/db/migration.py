"""Check and upgrade the database's schema."""

from collections.abc import Iterator
from contextlib import contextmanager

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, text

from phi_store.db.engine import Database
from phi_store.db.tables import Base
from phi_store.errors import ConflictError

_ADVISORY_LOCK_KEY = 0x706869
"""The key of the PostgreSQL advisory lock: "phi" in ASCII."""


def build_alembic_config(connection: Connection | None = None) -> Config:
    """Configure Alembic. Without a `connection`, it can only read the revision scripts."""
    config = Config(attributes={"connection": connection, "metadata": Base.metadata})
    config.set_main_option("script_location", "phi_migrations:")
    return config


def _get_revision(connection: Connection) -> str | None:
    return MigrationContext.configure(connection).get_current_revision()


def _is_schema_current(connection: Connection) -> bool:
    """Return whether the schema is at the head. Raises `ConflictError` for an unknown revision."""
    scripts = ScriptDirectory.from_config(build_alembic_config())
    revision, head_revision = _get_revision(connection), scripts.get_current_head()
    known_revisions = {script.revision for script in scripts.walk_revisions()}
    if revision and revision not in known_revisions:
        raise ConflictError(
            f"The database is at revision {revision}, which is newer than this version's latest, "
            f"{head_revision}. Upgrade phisweep."
        )
    return revision == head_revision


@contextmanager
def _begin_exclusive_transaction(database: Database) -> Iterator[Connection]:
    with database.engine.connect() as connection:
        is_sqlite = connection.dialect.name == "sqlite"
        if is_sqlite:
            # Alembic rebuilds a table to alter it, which would violate its foreign keys.
            connection.connection.cursor().execute("PRAGMA foreign_keys = OFF")
        try:
            with connection.begin():
                if not is_sqlite:
                    connection.execute(text("SET LOCAL idle_in_transaction_session_timeout = 0"))
                    connection.execute(text(f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK_KEY})"))
                yield connection
        finally:
            connection.invalidate()  # The pool must not reuse it with foreign keys disabled.


def upgrade_schema(database: Database, revision: str = "head") -> None:
    """Migrate to `revision` in one transaction. A lock serializes concurrent calls.

    Raises `ConflictError` if the schema is newer than this version's.
    """
    with _begin_exclusive_transaction(database) as connection:
        if not _is_schema_current(connection):
            command.upgrade(build_alembic_config(connection), revision)


def is_empty(database: Database) -> bool:
    """Return whether no migration has been applied to `database`."""
    with database.read() as session:
        return _get_revision(session.connection()) is None


def create_if_empty(database: Database) -> None:
    """Create the tables of an empty `database`. An existing schema is never migrated.

    Raises `ConflictError` if the existing schema is older or newer than this version's.
    """
    if is_empty(database):
        upgrade_schema(database)
    require_current_schema(database)


def require_current_schema(database: Database) -> None:
    """Raise `ConflictError` if the schema is older or newer than this version's."""
    with database.read() as session:
        if not _is_schema_current(session.connection()):
            raise ConflictError("The database's schema is out of date. Run `phisweep migrate`.")
