"""Groups of layers on real workers."""

import signal

import pytest

from tests.support import tiny
from tests.support.faulty_service import FaultyService
from tests.support.servers import get_process_tree, send_signal, wait_until

ALL_LAYERS = ["layer-0", "layer-1", "layer-2"]


@pytest.fixture(scope="module")
def service(tmp_path_factory, model_directory):
    settings = {"model_dirs": model_directory, "max_group_size": 3, "checkpoint_seconds": 0}
    with FaultyService(tmp_path_factory.mktemp("home"), **settings) as faulty_service:
        faulty_service.serve()
        yield faulty_service


@pytest.fixture(scope="module")
def client(service):
    with service.make_client() as service_client:
        yield service_client


@pytest.fixture(scope="module")
def sweep_options(client, model_directory, corpus_file):
    corpus = client.upload(corpus_file).id
    return {"model": str(model_directory), "corpus": corpus, **tiny.SWEEP, "steps": 20}


@pytest.fixture(scope="module")
def reference_sweep(client, sweep_options):
    sweep = client.sweep(**sweep_options)
    assert sweep.status == "succeeded", sweep.error
    return sweep


def get_layer_metrics(sweep):
    assert sweep.status == "succeeded", sweep.error
    return [tiny.get_deterministic_fields(layer) for layer in sweep.layers]


def wait_for_outcomes(service, sweep, expected_count):
    """Return the outcome and the members of each attempt of a group, once all are logged."""

    def read_outcomes():
        records = service.read_ended_attempts(sweep)
        leader_records = [record for record in records if record["task"] == record["group"][0]]
        # The first attempt is the sweep's preparation.
        return [(record["outcome"], record["group"]) for record in leader_records[1:]]

    wait_until(lambda: len(read_outcomes()) >= expected_count)
    return read_outcomes()


def submit_and_wait_for_checkpoint(service, client, sweep_options):
    sweep = client.submit(**sweep_options)
    wait_until(lambda: list(service.home.glob(f"artifacts/jobs/{sweep.id}/checkpoints/*/seed-0")))
    return sweep


def test_a_group_is_leased_and_recorded_together(service, reference_sweep):
    assert wait_for_outcomes(service, reference_sweep, 1) == [("done", ALL_LAYERS)]
    directory = service.home / "artifacts/jobs" / reference_sweep.id
    assert sorted(path.parent.name for path in directory.glob("*/layer.safetensors")) == [
        f"{name}.1" for name in ALL_LAYERS
    ]
    wait_until(lambda: not list(directory.glob("checkpoints/*")))


def test_a_killed_group_resumes_with_identical_metrics(
    service, client, sweep_options, reference_sweep
):
    with service.inject_fault("slow_steps"):
        sweep = submit_and_wait_for_checkpoint(service, client, sweep_options)
        assert [worker.task for worker in client.queue().workers] == [", ".join(ALL_LAYERS)]
        processes = get_process_tree(service.processes[0])
        send_signal([max(processes, key=lambda process: process.memory_info().rss)], signal.SIGKILL)
    assert get_layer_metrics(client.wait(sweep)) == get_layer_metrics(reference_sweep)
    assert wait_for_outcomes(service, sweep, 2) == [("failed", ALL_LAYERS), ("done", ALL_LAYERS)]


def test_cancel_stops_a_group_and_retry_resumes_it(service, client, sweep_options, reference_sweep):
    with service.inject_fault("slow_steps"):
        sweep = submit_and_wait_for_checkpoint(service, client, sweep_options)
        assert [layer.status for layer in client.cancel(sweep).layers] == ["cancelled"] * 3
        assert wait_for_outcomes(service, sweep, 1) == [("stopped", ALL_LAYERS)]
    assert get_layer_metrics(client.wait(client.retry(sweep))) == get_layer_metrics(reference_sweep)
    assert wait_for_outcomes(service, sweep, 2)[1:] == [("done", ALL_LAYERS)]


def test_a_scoring_preempts_a_group(service, client, sweep_options, reference_sweep):
    with service.inject_fault("slow_steps"):
        sweep = submit_and_wait_for_checkpoint(service, client, sweep_options)
        assert client.score(reference_sweep.id, ["one"], layer=1, allow_flagged=True)[0].phi > 0
    assert get_layer_metrics(client.wait(sweep)) == get_layer_metrics(reference_sweep)
    assert wait_for_outcomes(service, sweep, 2) == [("stopped", ALL_LAYERS), ("done", ALL_LAYERS)]
    assert [task["failures"] for task in service.read_tasks(sweep)] == [0] * 4


def test_a_group_that_runs_out_of_memory_is_halved_without_a_failure(
    service, client, sweep_options
):
    with service.inject_fault("out_of_memory"):
        sweep = client.sweep(**sweep_options | {"steps": 4})
    expected = [("stopped", ALL_LAYERS), *(("done", [name]) for name in ALL_LAYERS)]
    assert wait_for_outcomes(service, sweep, 4) == expected
    assert [task["failures"] for task in service.read_tasks(sweep)] == [0] * 4


def test_two_workers_share_a_sweep(service, client, sweep_options):
    """This adds a worker to the module's service, so it must run last."""
    service.start("worker")
    wait_until(lambda: sum(worker.device != "starting" for worker in client.queue().workers) == 2)
    with service.inject_fault("slow_steps"):
        sweep = client.submit(**sweep_options)
        expected = {"layer-0, layer-1", "layer-2"}
        wait_until(lambda: {worker.task for worker in client.queue().workers} == expected)
    assert client.wait(sweep).status == "succeeded"
