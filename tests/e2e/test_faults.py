"""Recovery from process, broker and storage failures, and the messages that report them."""

import errno
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
import s3fs
import torch

from phi_store.artifacts import ArtifactStore
from phi_worker.failures import classify_error
from phi_worker.messages import Cause
from tests.support import faults, tiny
from tests.support.servers import (
    Service,
    find_free_port,
    get_process_tree,
    have_processes_exited,
    is_port_open,
    send_signal,
    wait_until,
)


@pytest.mark.parametrize(
    ("deployment_class", "max_group_size"),
    [(faults.DistributedDeployment, 1), (faults.EmbeddedDeployment, 3)],
)
def test_injected_faults_do_not_lose_or_change_sweeps(deployment_class, max_group_size, tmp_path):
    fault_count = len(deployment_class.FAULTS)
    statistics = faults.run_fault_test(
        deployment_class, tmp_path, 3 * fault_count, fault_count, max_group_size=max_group_size
    )
    assert max(statistics.attempts) > 1  # At least one fault interrupted a running task.
    assert (max(statistics.group_sizes) > 1) == (max_group_size > 1)


def test_restarted_service_resumes_before_lease_expires(tmp_path, model_directory):
    with Service(tmp_path, model_dirs=model_directory, lease_seconds=3600) as service:
        process = service.serve()
        client = service.make_client()
        sweep = client.submit(str(model_directory), layers=[0], **tiny.SWEEP | {"steps": 20_000})

        def get_progress():
            return sum(result.progress for result in client.get(sweep.id).layers)

        progress_before_stop = wait_until(get_progress)
        process_tree = get_process_tree(process)
        process.terminate()
        assert process.wait(30) == 0
        wait_until(lambda: have_processes_exited(process_tree))
        assert list(tmp_path.glob("artifacts/jobs/*/checkpoints/layer-0/seed-0"))
        process = service.serve()
        wait_until(lambda: get_progress() > progress_before_stop)
        progress_before_kill = get_progress()
        send_signal(get_process_tree(process), signal.SIGKILL)
        process.wait()
        service.serve()
        wait_until(lambda: get_progress() > progress_before_kill)


def test_distributed_deployment_stores_artifacts_in_s3(
    tmp_path, postgres, redis, model_directory, corpus_file, monkeypatch
):
    port = find_free_port()
    endpoint = f"http://127.0.0.1:{port}"
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "testing")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    s3_server = subprocess.Popen(
        [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)],
        stderr=subprocess.DEVNULL,
    )
    urls = {
        "database_url": postgres.create_database(),
        "broker_url": redis.url,
        "artifact_url": "s3://bucket/phisweep",
    }
    try:
        wait_until(lambda: is_port_open(port))
        filesystem = s3fs.S3FileSystem(endpoint_url=endpoint, use_listings_cache=False)
        filesystem.mkdir("bucket")
        with (
            Service(tmp_path, model_dirs=model_directory, **urls) as service,
            service.make_client() as client,
        ):
            service.serve()
            sweep = client.sweep(
                str(model_directory), corpus=client.upload(corpus_file).id, **tiny.SWEEP
            )
            assert sweep.status == "succeeded", sweep.error
            assert client.score(sweep.id, ["one"], layer=1, allow_flagged=True)[0].phi > 0
            assert len(filesystem.glob(f"bucket/phisweep/jobs/{sweep.id}/*/layer.safetensors")) == 3
            client.delete(sweep)
            assert not filesystem.find(f"bucket/phisweep/jobs/{sweep.id}")
    finally:
        s3_server.kill()
        s3_server.wait()
    assert not (tmp_path / "artifacts").exists()


def test_wakeup_messages_do_not_accumulate_in_embedded_broker(service, client, request_body):
    for _ in range(4):
        client.sweep(**request_body, layers=[0])
    with closing(sqlite3.connect(service.home / "broker.sqlite")) as broker:
        assert broker.execute("SELECT count(*) FROM kombu_message").fetchone()[0] <= 2


def test_disk_full_error_preserves_existing_file_and_names_cause(tmp_path):
    artifacts = ArtifactStore(str(tmp_path))
    artifacts["file"] = b"old"
    with pytest.raises(OSError) as raised, artifacts.create("file") as file:
        file.write(b"ne")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
    assert "disk is full" in classify_error(raised.value).error


def test_allocation_failure_is_classified_as_memory_error_with_advice():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**60, dtype=torch.uint8)
    failure = classify_error(raised.value)
    assert failure.cause is Cause.MEMORY
    for setting in ("PHISWEEP_CACHE_BYTES", "`precision` to bf16", "`context`", "--device spread"):
        assert setting in failure.error


def test_out_of_memory_error_notes_become_failure_message():
    error = torch.OutOfMemoryError("CUDA out of memory.")
    error.add_note("Shorten `context`.")
    assert classify_error(error).error == "Shorten `context`."


def test_serve_exits_with_error_if_worker_cannot_start(tmp_path):
    process = Service(tmp_path).run("serve", "--port", 0, "--device", "cuda:99")
    assert process.returncode == 1 and "no cuda:99" in process.stderr
