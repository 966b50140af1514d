"""The demo's output, and each interface's message for a sweep whose layers all fail.

The service has no worker: the tests record each task's outcome in the database.
"""

import subprocess
import sys
from pathlib import Path

import pytest

from phi_common.settings import Settings
from phi_store.db.engine import Database
from phi_store.queue import leases
from phi_store.repositories import jobs
from phisweep import ServiceError
from tests.support.servers import Service, wait_until

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"
SWEEP_ERROR = "Layers 2, 4 failed: The device was lost."


@pytest.fixture(scope="module")
def idle_service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("home")) as service:
        service.serve(workers=0)
        yield service


def run_demo(service, instrument, finish_task):
    """Return the demo's sweep id and completed process. `finish_task` ends each layer's task."""
    process = subprocess.Popen(
        [sys.executable, DEMO],
        env=service.env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    service.processes.append(process)
    with service.make_client() as client:
        sweep_id = wait_until(lambda: client.queue().jobs)[0].id
    provenance = instrument.metadata.provenance.model_dump(mode="json")
    preparation = {"key": "k", "baseline_loss": 2.0, "provenance": provenance}
    with Database(Settings(home=service.home)).write() as session:
        lease = leases.claim_task(session, sweep_id, "worker", 60)
        leases.finish_task(session, [lease], {lease.task_id: preparation})
        job = jobs.get_job(session, "sweep", sweep_id)
        for task in job.tasks[1:]:
            finish_task(task)
        jobs.update_job_status(session, job)
    stdout, stderr = process.communicate()
    return sweep_id, subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


@pytest.fixture(scope="module")
def failed_demo(idle_service, instrument):
    def fail_task(task):
        task.status, task.error = "failed", "The device was lost."

    return run_demo(idle_service, instrument, fail_task)


def test_demo_prints_sweep_error_without_traceback(failed_demo):
    _, process = failed_demo
    assert process.returncode == 1 and process.stderr.endswith(f"Error: {SWEEP_ERROR}\n")
    assert "None" not in process.stdout + process.stderr


def test_download_instrument_reports_sweep_error_if_no_layer_is_recommended(
    idle_service, failed_demo, tmp_path
):
    sweep_id, _ = failed_demo
    with idle_service.make_client() as client:
        sweep = client.get(sweep_id)
        with pytest.raises(ServiceError) as raised:
            client.download_instrument(sweep.id, sweep.recommended_layer, tmp_path)
    assert str(raised.value) == f"Sweep {sweep.id} has no recommended layer. {SWEEP_ERROR}"


def test_demo_prints_sign_in_url(idle_service, instrument):
    def set_collapsed_verdict(task):
        task.status, task.result = "succeeded", {"layer": task.layer, "verdict": "collapsed"}

    _, process = run_demo(idle_service, instrument, set_collapsed_verdict)
    assert process.returncode == 0, process.stderr
    printed_url = process.stdout.split()[-1]
    assert printed_url.startswith(f"{idle_service.url}/?token=")
    assert printed_url == idle_service.sign_in_url
