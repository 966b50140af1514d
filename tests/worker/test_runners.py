"""The runner of each job kind."""

from inspect import signature

import pytest

from phi_common.resources import JOB_KINDS
from phi_worker.runners import import_runner


@pytest.mark.parametrize("kind", JOB_KINDS.values(), ids=JOB_KINDS)
def test_each_job_kind_has_a_runner_for_its_payload(kind):
    parameters = signature(import_runner(kind.name).run_task).parameters
    assert parameters["payload"].annotation is kind.payload_model
