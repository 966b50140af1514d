"""Layer groups: their selection, interruption, worker time and preemption."""

import pytest
from sqlalchemy import true

from phi_store.db.tables import Task
from phi_store.queue import groups, leases
from phi_store.repositories import jobs, workers


def get_layers(group):
    return [lease.layer for lease in group]


def test_idle_workers_claim_adjacent_layers_of_equal_cost(store):
    job_id = store.prepare_sweep(block_count=30)
    store.register_workers("a", "b", "c")
    # All claim before any has loaded its model. The costs decrease from 36 to 7, and sum to 645.
    claims = [store.claim_task(job_id, worker, max_group_size=None) for worker in "abc"]
    expected_layers = [range(7), range(7, 16), range(16, 30)]
    assert [lease.candidate_layers for lease in claims] == list(map(tuple, expected_layers))
    assert store.run_transaction(leases.list_ready_jobs) == []


def test_candidates_that_do_not_fit_are_released_without_an_attempt(store):
    job_id = store.prepare_sweep()
    assert get_layers(store.claim_group(job_id, "a", fitting_count=1)) == [0]
    second_group = store.claim_group(job_id, "b")
    assert [(lease.layer, lease.attempt) for lease in second_group] == [(1, 1), (2, 1)]


@pytest.mark.parametrize("interruption", ["expiry", "release", "failure", "cancellation"])
def test_interrupted_group_is_leased_again_with_the_same_members(store, interruption):
    job_id = store.prepare_sweep(block_count=30)
    stale_group = store.claim_group(job_id, "a", fitting_count=3)
    assert store.renew_group(stale_group)
    if interruption == "expiry":
        assert store.run_transaction(leases.requeue_one_group, Task.layer == 1, max_attempts=5)
    elif interruption == "release":
        store.run_transaction(leases.release_lease, stale_group)
    elif interruption == "failure":
        store.run_transaction(leases.fail_task, stale_group, "Crashed.", max_attempts=5)
    else:
        store.apply_to_job(jobs.cancel_job, job_id)
        store.apply_to_job(jobs.retry_job, job_id)
    current_group = store.claim_group(job_id, "b")
    assert get_layers(current_group) == [0, 1, 2]
    assert not store.renew_group(stale_group)
    assert not store.finish_group(stale_group, "degraded")
    assert store.finish_group(current_group)
    assert store.get_job(job_id).bands == [(0, 2)]


def test_reserved_layers_are_released_when_the_lease_expires(store):
    job_id = store.prepare_sweep()
    assert store.claim_task(job_id, "a", max_group_size=None).candidate_layers == (0, 1, 2)
    assert store.claim_task(job_id) is None
    assert store.run_transaction(leases.requeue_one_group, true(), max_attempts=5)
    assert get_layers(store.claim_group(job_id, "b")) == [0, 1, 2]


def test_group_counts_its_worker_and_its_time_once(store):
    job_id = store.prepare_sweep()
    store.register_workers("worker")
    group = store.claim_group(job_id)
    for lease in group:
        store.update_task(lease.task_id, renewed_at=Task.renewed_at - 3000)
    store.renew_group(group, progress=0.5)
    _, *layer_tasks = store.get_tasks(job_id)
    assert [task.seconds for task in layer_tasks] == pytest.approx([1000] * 3, rel=0.02)
    assert store.get_job(job_id).seconds_left == pytest.approx(3000, rel=0.02)
    [worker] = store.run_transaction(workers.list_live_workers)
    assert worker.task == "layer-0, layer-1, layer-2"


def test_smallest_group_yields_to_a_scoring_unless_a_worker_is_idle(store):
    def list_yielding_workers():
        return [worker for worker in "abc" if store.run_transaction(groups.should_yield, worker)]

    store.claim_group(store.prepare_sweep(), "a")
    store.claim_group(store.prepare_sweep(layers=[0, 1]), "b")
    store.claim_group(store.prepare_sweep(layers=[0]), "c")
    store.register_workers("a", "b", "c")
    assert list_yielding_workers() == []
    store.submit_scoring()
    assert list_yielding_workers() == ["b"]
    store.register_workers("idle")
    assert list_yielding_workers() == []
