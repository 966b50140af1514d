"""Pooling of verdicts over sweeps."""

from phi_common.resources import ModelBands
from phi_store.repositories import bands, jobs, prepared
from tests.store.driver import PREPARED_KEY


def run_sweep(store, verdict_by_layer, **spec_options):
    job_id = store.prepare_sweep(layers=list(verdict_by_layer), **spec_options)
    while lease := store.claim_task(job_id):
        store.finish_layer(lease, verdict_by_layer[lease.layer])
    return job_id


def list_model_bands(store, search=""):
    """Return the matching rows, starting with the one that pools the most sweeps."""
    rows = store.run_transaction(
        bands.list_bands, offset=0, limit=10, search=search, recipe=None, usable=None
    )
    return sorted(map(ModelBands.model_validate_json, rows), key=lambda row: -row.sweeps)


def test_bands_pool_only_comparable_sweeps_and_mark_disagreement(store):
    run_sweep(store, {0: "usable", 1: "usable"})
    disagreeing_sweep = run_sweep(store, {1: "degraded", 2: "usable"}, seed=1)
    run_sweep(store, {1: "usable"}, recipe="paper")
    run_sweep(store, {1: "usable"}, limits={"loss_delta": 3})
    rows = list_model_bands(store)
    assert [row.sweeps for row in rows] == [2, 1, 1]
    assert rows[0].bands == [(0, 0), (2, 2)]
    assert [layer.disagreement for layer in rows[0].layers] == [False, True, False]
    assert list_model_bands(store, search="%") == []

    store.apply_to_job(jobs.delete_job, disagreeing_sweep)
    assert [(0, 1)] in [row.bands for row in list_model_bands(store)]
    keys = [PREPARED_KEY, "other"]
    assert store.run_transaction(prepared.find_unused_directories, keys) == ["prepared/other"]
