"""Task planning, progress and serialization for each kind of job."""

import pytest

from phi_common.resources import JOB_KINDS
from phi_store.repositories import views


def submit_one_job_of_each_kind(store):
    return {
        "sweep": store.submit_sweep(),
        "scoring": store.submit_scoring(),
        "study": store.submit_job("study", {"options": {"kind": "automata"}}),
        "probe": store.submit_job("probe", {"options": {"model": "model"}, "texts": 0}),
    }


def test_each_job_has_the_first_task_and_resource_models_of_its_kind(store):
    job_ids = submit_one_job_of_each_kind(store)
    for kind in JOB_KINDS.values():
        job_id = job_ids[kind.name]
        assert [task.name for task in store.get_tasks(job_id)] == [kind.first_task]
        resource = store.apply_to_job(views.serialize_job, job_id)
        summary = store.apply_to_job(views.summarize_job, job_id)
        assert (type(resource), type(summary)) == (kind.resource_model, kind.summary_model)
        assert (resource.id, resource.spec) == (job_id, summary.spec)
        assert "No worker" in resource.waiting
        assert summary.waiting == (resource.waiting if kind.name == "scoring" else None)


def test_band_search_adds_layers_in_rounds_and_reports_progress(store):
    job_id = store.prepare_sweep(block_count=30, layers="auto")
    progress_values = []
    while lease := store.claim_task(job_id):
        store.finish_layer(lease, "usable" if 12 <= lease.layer <= 24 else "degraded")
        progress_values.append(store.get_job(job_id).progress)
    sweep = store.get_job(job_id)
    assert (sweep.status, sweep.bands) == ("succeeded", [(12, 23)])  # The tolerance is one layer.
    assert [result.layer for result in sweep.layers] == [5, 10, 12, 15, 20, 22, 23, 25]
    assert progress_values == sorted(set(progress_values))
    assert progress_values == pytest.approx([count / 8 for count in range(1, 9)], abs=0.15)


def test_remaining_time_is_extrapolated_by_layer_cost(store):
    job_id = store.prepare_sweep(block_count=30, layers=[3, 28])
    lease = store.claim_task(job_id)
    assert store.get_job(job_id).seconds_left is None
    store.renew_group([lease], progress=0.5)
    store.update_task(lease.task_id, seconds=10.0)
    measured_cost_ratio = 95 / 408  # The training time of layer 28, relative to layer 3.
    expected_seconds = 10 + 20 * measured_cost_ratio
    assert store.get_job(job_id).seconds_left == pytest.approx(expected_seconds, abs=0.5)
