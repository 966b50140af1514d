"""The order in which workers serve jobs."""

import pytest

from phi_store.queue import leases


def set_worker_seconds(store, job_id, seconds):
    store.update_task(store.get_tasks(job_id)[0].id, seconds=seconds)


def test_jobs_are_ordered_by_priority_then_owner_usage_then_task_count(store):
    long_sweep = store.prepare_sweep(owner="heavy")
    short_sweep = store.prepare_sweep(owner="heavy", layers=[0])
    light_owner_sweep = store.prepare_sweep(owner="light")
    scoring = store.submit_scoring(owner="heavy")
    set_worker_seconds(store, long_sweep, 500)
    set_worker_seconds(store, light_owner_sweep, 100)
    expected_order = [scoring, light_owner_sweep, short_sweep, long_sweep]
    assert store.run_transaction(leases.list_ready_jobs) == expected_order


@pytest.mark.parametrize(("owner_seconds", "keeps_job"), [(190, True), (210, False)])
def test_worker_keeps_last_job_until_its_owner_has_twice_the_usage(store, owner_seconds, keeps_job):
    last_job = store.prepare_sweep(owner="heavy")
    other_job = store.prepare_sweep(owner="light")
    set_worker_seconds(store, last_job, owner_seconds)
    set_worker_seconds(store, other_job, 100)
    next_job, _ = store.run_transaction(leases.list_ready_jobs, last_job)
    assert next_job == (last_job if keeps_job else other_job)
