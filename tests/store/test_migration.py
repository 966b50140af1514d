"""Schema migration, and the databases that released versions stored."""

import pytest
from alembic import command
from alembic.script import ScriptDirectory
from sqlalchemy import select, text

from phi_store.db import migration
from phi_store.db.tables import Base, Job
from phi_store.errors import ConflictError
from phi_store.repositories import jobs, views
from tests.store.driver import STORED_DIRECTORY

SCRIPTS = ScriptDirectory.from_config(migration.build_alembic_config())
REVISIONS = [script.revision for script in SCRIPTS.walk_revisions()]


def test_migrations_match_the_table_definitions(empty_database):
    migration.upgrade_schema(empty_database)
    with empty_database.engine.begin() as connection:
        command.check(migration.build_alembic_config(connection))


@pytest.fixture(params=REVISIONS)
def stored_database(request, empty_database):
    """A revision's sample from `stored/`, migrated to the head. A sample is never edited."""
    revision = request.param
    migration.upgrade_schema(empty_database, revision)
    statements = (STORED_DIRECTORY / f"database-{revision}.sql").read_text().splitlines()
    with empty_database.engine.begin() as connection:
        for statement in statements:
            if connection.dialect.name == "postgresql":
                statement = statement.replace("%", "%%")  # psycopg reads % as a placeholder.
            connection.exec_driver_sql(statement)
    migration.upgrade_schema(empty_database)
    return empty_database


def get_job_of_kind(session, kind):
    return session.scalar(select(Job).where(Job.kind == kind))


def test_stored_database_is_readable_after_migration(stored_database):
    with stored_database.read() as session:
        for table in Base.metadata.tables.values():
            assert session.execute(select(table)).first(), table.name
        sweep = views.serialize_job(session, get_job_of_kind(session, "sweep"))
        scoring = views.serialize_job(session, get_job_of_kind(session, "scoring"))
    assert sweep.status == "succeeded"
    assert sweep.layers[0].mean_kl > 0
    assert scoring.texts == 1


def test_stored_sweep_keeps_its_band_key_and_summary_when_recomputed(stored_database):
    """A different key would separate new sweeps from the stored ones with the same conditions."""
    with stored_database.write() as session:
        sweep = get_job_of_kind(session, "sweep")
        stored_values = (sweep.band_key, sweep.summary["layers"], list(sweep.summary))
        jobs.update_job_status(session, sweep)
        assert (sweep.band_key, sweep.summary["layers"], list(sweep.summary)) == stored_values


def test_older_and_newer_schemas_are_rejected(empty_database):
    with pytest.raises(ConflictError, match="phisweep migrate"):
        migration.require_current_schema(empty_database)
    migration.upgrade_schema(empty_database)
    with empty_database.write() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    for operation in (migration.upgrade_schema, migration.require_current_schema):
        with pytest.raises(ConflictError, match="newer"):
            operation(empty_database)
