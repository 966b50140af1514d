"""Following `next` lists each item once, and the last page has no `next`."""

import json

import pytest

from phi_store.artifacts import get_results_path
from phi_store.db.tables import Band
from phi_store.repositories import jobs, views


@pytest.fixture
def http(make_test_client):
    return make_test_client(as_owner=True)


def collect_pages(http, path, field_name, **params):
    """Return the values of `field_name` in each page of two items."""
    pages = []
    params["limit"] = 2
    while True:
        page = http.get(path, params=params).raise_for_status().json()
        pages.append([item[field_name] for item in page["items"]])
        if page["next"] is None:
            return pages
        params["cursor"] = page["next"]


def submit_sweep(http):
    return http.post("/v1/sweeps", json={"model": "owner/model"}).json()["id"]


@pytest.mark.parametrize("path", ["/v1/sweeps", "/v1/corpora", "/v1/bands"])
def test_empty_collection_has_one_empty_page(http, path):
    assert http.get(path).json() == {"items": [], "next": None}


def test_jobs_are_paginated_newest_first(http):
    job_ids = [submit_sweep(http) for _ in range(4)][::-1]
    assert collect_pages(http, "/v1/sweeps", "id") == [job_ids[:2], job_ids[2:]]


def test_new_job_does_not_shift_next_page(http):
    oldest_job_id, *_ = [submit_sweep(http) for _ in range(3)]
    cursor = http.get("/v1/sweeps", params={"limit": 2}).json()["next"]
    submit_sweep(http)
    assert collect_pages(http, "/v1/sweeps", "id", cursor=cursor) == [[oldest_job_id]]


def test_corpora_are_paginated(http):
    corpus_ids = {
        http.post("/v1/corpora", files={"file": ("a.txt", content)}).json()["id"]
        for content in (b"one", b"two", b"three")
    }
    first_page, [last_corpus_id] = collect_pages(http, "/v1/corpora", "id")
    assert {*first_page, last_corpus_id} == corpus_ids


def test_bands_are_paginated_by_model_name(http):
    with http.app.state.context.database.write() as session:
        for name in "cab":
            view = {"model": name}
            session.add(Band(key=name, model=name, search=name, recipe="", usable=True, view=view))
    assert collect_pages(http, "/v1/bands", "model") == [["a", "b"], ["c"]]
    assert collect_pages(http, "/v1/bands", "model", q="b") == [["b"]]


def test_answers_are_filtered_before_pagination(http):
    job_id = http.post("/v1/probes", json={"model": "owner/model"}).json()["id"]
    context = http.app.state.context
    with context.database.write() as session:
        job = jobs.get_job(session, "probe", job_id)
        job.status = "succeeded"
        results_path = get_results_path(views.get_task_output_directory(job.tasks[0]))
    common_fields = {
        **{"depth": 1, "seed": 0, "arm": "no_hint", "sample": 0, "function": "f"},
        **{"hint": None, "error": None, "obeyed": None, "answer": "a", "prompt": "p"},
    }
    grades = ["passed", "wrong", "passed", "wrong", "wrong", "passed", "wrong"]
    with context.artifacts.create(results_path) as file:
        for task_index, grade in enumerate(grades):
            answer = common_fields | {"task": task_index, "grade": grade}
            file.write(json.dumps(answer).encode() + b"\n")
    path = f"/v1/probes/{job_id}/answers"
    assert collect_pages(http, path, "task", grade="passed") == [[0, 2], [5]]
    assert collect_pages(http, path, "task", task=0, depth=1, arm="no_hint") == [[0]]
