"""How a real worker handles a lost device, a hang, an outage, missing files and a stop."""

import time

import pytest

from tests.support import tiny
from tests.support.faulty_service import FaultyService
from tests.support.servers import wait_until


@pytest.fixture(scope="module")
def service(tmp_path_factory, model_directory):
    settings = {
        "model_dirs": model_directory,
        "idle_timeout_seconds": 3,
        "checkpoint_seconds": 3600,
    }
    with FaultyService(tmp_path_factory.mktemp("home"), **settings) as faulty_service:
        faulty_service.serve()
        yield faulty_service


@pytest.fixture(scope="module")
def client(service):
    with service.make_client() as service_client:
        wait_until(
            lambda: any(worker.device != "starting" for worker in service_client.queue().workers)
        )
        yield service_client


@pytest.fixture(scope="module")
def sweep_options(client, model_directory, corpus_file):
    corpus = client.upload(corpus_file).id
    return {"model": str(model_directory), "corpus": corpus, "layers": [0], **tiny.SWEEP}


def list_statuses_and_attempts(service, job):
    return [(task["status"], task["attempt"]) for task in service.read_tasks(job)]


def test_a_worker_without_its_device_releases_the_task_and_claims_no_other(
    service, client, sweep_options
):
    with service.inject_fault("device_unavailable"):
        sweeps = [client.submit(**sweep_options) for _ in range(3)]
        wait_until(lambda: service.read_ended_attempts(sweeps[0]))
        wait_until(lambda: not client.queue().workers or not client.queue().jobs)
        tasks = [service.read_tasks(sweep)[0] for sweep in sweeps]
        assert [(task["status"], task["failures"]) for task in tasks] == [("queued", 0)] * 3
        assert [task["attempt"] for task in tasks] == [1, 0, 0]
    assert [client.wait(sweep).status for sweep in sweeps] == ["succeeded"] * 3


def test_a_rate_limit_delays_the_retry_by_retry_after(service, client, sweep_options):
    submit_time = time.time()
    with service.inject_fault("rate_limit"):
        sweep = client.submit(**sweep_options)
        wait_until(lambda: service.read_ended_attempts(sweep))
    [task] = service.read_tasks(sweep)
    assert submit_time + 240 <= task["not_before"] <= time.time() + 240
    assert "limits the request rate" in client.get(sweep.id).waiting
    client.cancel(sweep)


def test_a_deleted_corpus_file_fails_the_sweep_without_a_retry(
    service, client, sweep_options, tmp_path
):
    (tmp_path / "text.txt").write_text("\n\n".join(tiny.make_documents(seed=1)))
    corpus_id = client.upload(tmp_path / "text.txt").id
    (service.home / f"artifacts/corpora/{corpus_id}.parquet").unlink()
    sweep = client.sweep(**sweep_options | {"corpus": corpus_id})
    assert list_statuses_and_attempts(service, sweep) == [("failed", 1)]
    assert f"{corpus_id}.parquet is no longer in the artifact store" in sweep.error


def test_a_deleted_instrument_file_returns_410(service, client, sweep_options):
    sweep = client.sweep(**sweep_options)
    [weights_path] = service.home.glob(f"artifacts/jobs/{sweep.id}/*/layer.safetensors")
    weights_path.unlink()
    with service.make_http_client() as http:
        response = http.get(f"/v1/sweeps/{sweep.id}/layers/0/instrument.zip")
    assert response.status_code == 410
    assert "layer.safetensors is no longer in the artifact store" in response.json()["detail"]


def test_a_sweep_cancelled_in_preparation_leaves_no_prepared_data(service, client, sweep_options):
    def list_prepared_files():
        return set(service.home.glob("artifacts/prepared/*/*.safetensors"))

    files_before = list_prepared_files()
    with service.inject_fault("endless_preparation"):
        sweep = client.submit(**sweep_options | {"context": 24})
        wait_until(lambda: list_prepared_files() > files_before)
        client.cancel(sweep)
        wait_until(lambda: service.read_ended_attempts(sweep))
    client.delete(sweep)
    assert list_prepared_files() == files_before


def test_a_computation_longer_than_the_idle_timeout_is_not_killed(service, client, sweep_options):
    with service.inject_fault("slow_computation"):
        sweep = client.sweep(**sweep_options)
    assert list_statuses_and_attempts(service, sweep) == [("succeeded", 1)] * 2


def test_the_task_of_a_hung_child_is_retried(service, client, sweep_options):
    with service.inject_fault("deadlock"):
        sweep = client.submit(**sweep_options)
        error = wait_until(lambda: service.read_tasks(sweep)[0]["error"])
    assert "hung: it was idle for 3 s" in error
    assert client.wait(sweep).status == "succeeded"


def test_a_stopping_service_finishes_a_slow_checkpoint(service, client, sweep_options):
    """This stops the module's service, so it must run last."""
    sweep = client.submit(**sweep_options | {"steps": 200_000})
    wait_until(lambda: any(layer.progress for layer in client.get(sweep.id).layers))
    with service.inject_fault("slow_save"):
        service.processes[0].terminate()
        assert service.processes[0].wait(90) == 0
    assert list(service.home.glob(f"artifacts/jobs/{sweep.id}/checkpoints/layer-0/seed-0"))
    task = service.read_tasks(sweep)[1]
    assert (task["status"], task["failures"]) == ("queued", 0)
