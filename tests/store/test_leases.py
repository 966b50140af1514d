"""Task transitions: fencing, concurrent claims, failures and cancellation."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import true

from phi_store.db.engine import get_database_time
from phi_store.errors import ConflictError
from phi_store.queue import leases
from phi_store.repositories import jobs, prepared


def test_attempt_with_lost_lease_cannot_write(store):
    job_id = store.prepare_sweep(layers=[1])
    stale_lease = store.claim_task(job_id)
    assert store.run_transaction(leases.requeue_one_group, true(), max_attempts=5)
    current_lease = store.claim_task(job_id)
    assert not store.renew_group([stale_lease])
    assert not store.finish_layer(stale_lease, "degraded")
    assert store.finish_layer(current_lease)
    assert store.finish_layer(current_lease, "collapsed")  # A repeated call changes nothing.
    store.run_transaction(leases.fail_task, [stale_lease], "Stale error.", max_attempts=1)
    sweep = store.get_job(job_id)
    assert (sweep.status, sweep.layers[0].verdict) == ("succeeded", "usable")


def test_concurrent_workers_claim_each_task_once(store):
    job_id = store.prepare_sweep(layers=list(range(20)))
    claimed_layers = []

    def run_worker():
        while lease := store.claim_task(job_id):
            claimed_layers.append(lease.layer)
            store.finish_layer(lease)

    with ThreadPoolExecutor(max_workers=4) as executor:
        for future in [executor.submit(run_worker) for _ in range(4)]:
            future.result()
    assert sorted(claimed_layers) == list(range(20))
    sweep = store.get_job(job_id)
    assert (sweep.status, sweep.bands) == ("succeeded", [(0, 19)])


def test_failed_layer_keeps_other_results_and_is_retried_alone(store):
    job_id = store.prepare_sweep(layers=[0, 1])
    error = "Cannot reach redis://user:sesame@host."
    store.run_transaction(leases.fail_task, [store.claim_task(job_id)], error, max_attempts=2)
    assert store.get_job(job_id).layers[0].status == "queued"
    store.run_transaction(leases.fail_task, [store.claim_task(job_id)], error, max_attempts=2)
    store.finish_layer(store.claim_task(job_id))
    sweep = store.get_job(job_id)
    assert (sweep.status, sweep.bands) == ("failed", [(1, 1)])
    assert sweep.error == "Layer 0 failed: Cannot reach redis://***@host. It was tried 2 times."

    store.apply_to_job(jobs.retry_job, job_id)
    lease = store.claim_task(job_id)
    assert lease.layer == 0
    assert store.claim_task(job_id) is None
    assert store.finish_layer(lease)
    sweep = store.get_job(job_id)
    assert (sweep.status, sweep.error) == ("succeeded", None)


def test_cancel_fences_running_task_and_keeps_finished_layers(store):
    job_id = store.prepare_sweep()
    store.finish_layer(store.claim_task(job_id))
    running_lease = store.claim_task(job_id)
    with pytest.raises(ConflictError, match="Cancel it first"):
        store.apply_to_job(jobs.delete_job, job_id)
    store.apply_to_job(jobs.cancel_job, job_id)
    assert not store.finish_layer(running_lease)
    statuses = [result.status for result in store.get_job(job_id).layers]
    assert statuses == ["succeeded", "cancelled", "cancelled"]


def test_outage_backoff_is_exponential_and_respects_retry_after(store):
    job_id = store.submit_sweep()
    delays = []
    for retry_after_seconds in (0, 240, 0, 0):
        lease = store.claim_task(job_id)
        store.run_transaction(
            leases.fail_task,
            [lease],
            "No response.",
            max_attempts=5,
            retry_after_seconds=retry_after_seconds,
        )
        [task] = store.get_tasks(job_id)
        delays.append(task.not_before - store.run_transaction(get_database_time))
        store.update_task(task.id, not_before=0)
    assert delays == pytest.approx([10, 240, 160, 640], abs=5)


def test_new_prepared_key_releases_the_previous_key(store):
    job_id = store.submit_sweep()
    stale_lease = store.claim_task(job_id)
    store.run_transaction(prepared.record_key, stale_lease, "old")
    store.run_transaction(leases.release_lease, [stale_lease])
    keys = store.run_transaction(prepared.record_key, store.claim_task(job_id), "new")
    store.run_transaction(prepared.record_key, stale_lease, "old")
    assert store.run_transaction(prepared.find_unused_directories, keys) == ["prepared/old"]
