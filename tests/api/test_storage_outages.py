"""The API while its database or artifact store is unavailable, and an upload during a deletion."""

import signal
import threading
from pathlib import Path

import psutil
import pytest
from sqlalchemy import text
from sqlalchemy.exc import OperationalError

from phi_common.settings import Settings
from phi_core.data.corpus.stored import Corpus, Document, Source
from phi_store.artifacts import ArtifactStore, get_corpus_path
from phi_store.db import migration
from phi_store.db.engine import Database
from phi_store.db.tables import StoredCorpus
from phi_store.repositories import corpora
from tests.support import tiny
from tests.support.servers import Service, find_free_port, get_process_tree, send_signal


@pytest.fixture
def suspend_postgres(postgres):
    pid = int(Path(postgres.directory, "data/postmaster.pid").read_text().split()[0])
    server_process = psutil.Process(pid)
    yield lambda: send_signal(get_process_tree(server_process), signal.SIGSTOP)
    send_signal(get_process_tree(server_process), signal.SIGCONT)


def test_healthz_returns_503_while_postgresql_is_suspended(tmp_path, postgres, suspend_postgres):
    with Service(tmp_path, database_url=postgres.create_database()) as service:
        service.serve(workers=0)
        suspend_postgres()
        with service.make_http_client() as http:
            response = http.get("/healthz", timeout=15)
    assert response.status_code == 503
    assert response.json()["detail"] == "The database did not answer within 3 s."


def test_query_times_out_while_postgresql_is_suspended(
    tmp_path, postgres, suspend_postgres, monkeypatch
):
    database = Database(Settings(home=tmp_path, database_url=postgres.create_database()))
    with (
        pytest.raises(OperationalError, match="did not respond within 1 s"),
        database.write() as session,
    ):
        session.execute(text("SELECT 1"))
        monkeypatch.setattr("phi_store.db.postgresql.RESPONSE_TIMEOUT_SECONDS", 1)
        suspend_postgres()
        session.execute(text("SELECT 1"))


def test_upload_returns_503_during_s3_outage(tmp_path, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "testing")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    closed_port = find_free_port()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed_port}")
    with Service(tmp_path, artifact_url="s3://bucket/phisweep") as service:
        service.serve(workers=0)
        with service.make_http_client() as http:
            response = http.post("/v1/corpora", files={"file": ("a.txt", b"Some text.")})
    assert response.status_code == 503
    assert "artifact store is not answering" in response.json()["detail"]


@pytest.fixture
def store(database_url, tmp_path):
    database = Database(Settings(home=tmp_path, database_url=database_url))
    migration.upgrade_schema(database)
    yield database, ArtifactStore(str(tmp_path / "artifacts"))
    database.engine.dispose()


def upload_corpus(database, artifacts):
    return corpora.add_corpus(
        database, artifacts, "owner", [Source("a", map(Document, tiny.make_documents()))]
    )


def assert_corpus_is_stored(database, artifacts, info):
    with database.read() as session:
        assert session.get(StoredCorpus, info.id)
    with artifacts.open(get_corpus_path(info.id)) as file:
        assert Corpus(file).info == info


def test_upload_stores_file_deleted_between_check_and_insert(store, monkeypatch):
    database, artifacts = store
    info = upload_corpus(*store)
    begin_transaction = database.write

    def delete_then_begin_transaction():
        monkeypatch.setattr(database, "write", begin_transaction)
        with begin_transaction() as session:
            session.delete(corpora.get_corpus(session, info.id))
        artifacts.remove(get_corpus_path(info.id))
        return begin_transaction()

    monkeypatch.setattr(database, "write", delete_then_begin_transaction)
    upload_corpus(*store)
    assert_corpus_is_stored(*store, info)


def test_upload_stores_file_during_concurrent_deletion(store, monkeypatch):
    database, artifacts = store
    info = upload_corpus(*store)
    remove_file = artifacts.remove
    upload_thread = threading.Thread(target=upload_corpus, args=store)

    def upload_then_remove_file(name):
        upload_thread.start()
        upload_thread.join(0.5)  # The upload blocks on this transaction.
        remove_file(name)

    monkeypatch.setattr(artifacts, "remove", upload_then_remove_file)
    with database.write() as session:
        corpora.delete_corpus(session, artifacts, corpora.get_corpus(session, info.id, lock=True))
    upload_thread.join()
    assert_corpus_is_stored(*store, info)
