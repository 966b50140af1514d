import pytest
from fastapi.testclient import TestClient

from phi_api.app import create_app
from phi_common.owner_token import read_owner_token
from phi_common.settings import Settings
from phi_store.db import migration
from phi_store.db.engine import Database


@pytest.fixture
def make_test_client(tmp_path):
    """A factory of in-process clients, each of a new app without workers on the home `tmp_path`."""

    def make_client(root_path="", *, as_owner=False, **limits):
        settings = Settings(home=tmp_path, **limits)
        migration.upgrade_schema(Database(settings))
        app = create_app(settings)
        return TestClient(
            app,
            base_url=f"http://127.0.0.1:8000{root_path}",
            root_path=root_path,
            headers={"authorization": f"Bearer {read_owner_token(tmp_path)}"} if as_owner else {},
        )

    return make_client
