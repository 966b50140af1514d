"""Every test of the store runs on both SQLite and PostgreSQL."""

import pytest

from phi_common.settings import Settings
from phi_store.db import migration
from phi_store.db.engine import Database
from tests.store.driver import StoreDriver


@pytest.fixture
def empty_database(database_url, tmp_path):
    database = Database(Settings(home=tmp_path, database_url=database_url))
    yield database
    database.engine.dispose()


@pytest.fixture
def store(empty_database):
    migration.upgrade_schema(empty_database)
    return StoreDriver(empty_database)
