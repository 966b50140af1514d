"""Shared fixtures: tiny models, a corpus, servers, and a service with one completed sweep."""

import pytest
from hypothesis import settings

import phi_core
from phi_core.models.loading import ModelLoader
from tests.support import tiny
from tests.support.servers import Postgres, Redis, Service

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tokenizer():
    return tiny.make_tokenizer()


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The parent directory of the test models, from which `service` may load."""
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="session")
def model_directory(models, tokenizer):
    return tiny.save_model(models / "tiny", tokenizer)


@pytest.fixture(scope="session")
def long_model_directory(models, tokenizer):
    """A model with a context of 1,024 tokens, which probe prompts and automata need."""
    return tiny.save_model(models / "long", tokenizer, max_position_embeddings=1024)


@pytest.fixture(scope="session")
def model(model_directory):
    return ModelLoader("cpu").load(str(model_directory))


@pytest.fixture(scope="session")
def corpus():
    return phi_core.Corpus.from_texts(tiny.make_documents())


@pytest.fixture(scope="session")
def corpus_file(tmp_path_factory):
    return tiny.write_corpus(tmp_path_factory.mktemp("corpus") / "corpus.jsonl")


@pytest.fixture(scope="session")
def instrument(model, corpus):
    options = tiny.SWEEP | {"steps": 30}
    return phi_core.sweep(model, corpus, layers=[1], **options).instrument(1)


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def redis():
    with Redis() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/test.sqlite"
    return request.getfixturevalue("postgres").create_database()


@pytest.fixture(scope="session")
def service(tmp_path_factory, models, model_directory):
    """`phisweep serve` with one worker, shared by all tests. Do not stop or reconfigure it."""
    with Service(tmp_path_factory.mktemp("home"), model_dirs=models) as shared_service:
        shared_service.serve()
        yield shared_service


@pytest.fixture(scope="session")
def client(service):
    with service.make_client() as owner_client:
        yield owner_client


@pytest.fixture(scope="session")
def request_body(client, model_directory, corpus_file):
    """A valid body for `POST /v1/sweeps`."""
    return {"model": str(model_directory), "corpus": client.upload(corpus_file).id, **tiny.SWEEP}


@pytest.fixture(scope="session")
def completed_sweep(client, request_body):
    sweep = client.sweep(**request_body)
    assert sweep.status == "succeeded", sweep.error
    return sweep
