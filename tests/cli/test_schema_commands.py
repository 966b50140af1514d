"""Only `migrate` and an explicit `serve` change an existing schema."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import phi_migrations
from phi_common.settings import Settings
from phi_store.db import migration
from phi_store.db.engine import Database
from tests.support.servers import Service

NEXT_MIGRATION = """
revision, down_revision = "next", "{current_revision}"

def upgrade():
    pass
"""


def read_column(home, query):
    with closing(sqlite3.connect(home / "phisweep.sqlite")) as connection:
        return [row[0] for row in connection.execute(query)]


def get_revision(home):
    return read_column(home, "SELECT version_num FROM alembic_version")[0]


def test_listing_tokens_creates_no_table(tmp_path):
    result = Service(tmp_path).run("token", "list")
    assert (result.returncode, result.stdout) == (0, "")
    assert read_column(tmp_path, "SELECT name FROM sqlite_master") == []


def test_commands_of_a_newer_version_do_not_migrate(tmp_path):
    service = Service(tmp_path / "home")
    migration.upgrade_schema(Database(Settings(home=service.home)))
    current_revision = get_revision(service.home)
    package = shutil.copytree(Path(phi_migrations.__file__).parent, tmp_path / "phi_migrations")
    migration_source = NEXT_MIGRATION.format(current_revision=current_revision)
    (package / "versions" / "next.py").write_text(migration_source)
    search_path = [str(tmp_path), service.env.get("PYTHONPATH")]
    service.env["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))

    for arguments in (["list"], ["token", "list"], ["token", "create", "member"]):
        result = service.run(*arguments)
        assert get_revision(service.home) == current_revision, arguments
        assert result.returncode == 1 and "phisweep migrate" in result.stderr
    assert service.run("migrate").returncode == 0
    assert get_revision(service.home) == "next"
