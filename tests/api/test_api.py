"""The REST API and the client, against a running `phisweep serve`."""

import csv
import io
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import phi_core
from phisweep import ServiceError
from tests.support import tiny
from tests.support.servers import Service, wait_until


@pytest.fixture
def http(service):
    with service.make_http_client() as http_client:
        yield http_client


def get_deterministic_results(sweep):
    return [tiny.get_deterministic_fields(result) for result in sweep.layers]


def export_csv_rows(client, job):
    csv_text = client.export(job, "csv").decode("utf-8-sig")
    return list(csv.DictReader(io.StringIO(csv_text)))


def list_artifact_files(service):
    return {path for path in (service.home / "artifacts").rglob("*") if path.is_file()}


def test_service_sweep_matches_local_sweep(completed_sweep, model, corpus):
    local_sweep = phi_core.sweep(model, corpus, **tiny.SWEEP).result
    assert [result.layer for result in completed_sweep.layers] == [0, 1, 2]
    assert completed_sweep.progress == 1
    assert get_deterministic_results(completed_sweep) == get_deterministic_results(local_sweep)
    assert completed_sweep.provenance.corpus_hash == corpus.info.id
    assert "torch" in completed_sweep.provenance.versions


def test_resolved_spec_reproduces_sweep(client, completed_sweep):
    resolved_spec = completed_sweep.spec
    assert resolved_spec.layers == [0, 1, 2]
    assert resolved_spec.precision == "fp32"
    assert resolved_spec.revision
    repeated_sweep = client.sweep(**resolved_spec.model_dump())
    assert get_deterministic_results(repeated_sweep) == get_deterministic_results(completed_sweep)


def test_sweep_without_corpus_uses_and_labels_builtin_corpus(client, request_body):
    sweep = client.sweep(**request_body | {"corpus": None, "layers": [0]})
    assert sweep.status == "succeeded"
    assert sweep.provenance.builtin_corpus
    assert [row.latest_sweep for row in client.bands("BUILT-IN")] == [sweep.id]


@pytest.mark.parametrize(
    ("overrides", "expected_status_code", "expected_message"),
    [
        ({"layres": [1]}, 422, "layres"),
        ({"kl_weight": float("nan")}, 422, "kl_weight"),
        ({"layers": [-1]}, 422, "layers"),
        ({"layers": "3-1"}, 422, "rising range"),
        ({"steps": 10**9}, 422, "200000"),
        ({"name": "\ud800"}, 422, "name"),
        ({"model": "/somewhere/else"}, 422, "PHISWEEP_MODEL_DIRS"),
        ({"corpus": "abc"}, 404, "no corpus"),
    ],
)
def test_invalid_sweep_request_is_rejected_with_cause(
    http, request_body, overrides, expected_status_code, expected_message
):
    body = json.dumps(request_body | overrides)  # httpx's `json=` rejects NaN and surrogates.
    response = http.post("/v1/sweeps", content=body, headers={"content-type": "application/json"})
    assert response.status_code == expected_status_code
    assert expected_message in response.json()["detail"]


def test_input_error_in_worker_fails_job_with_cause(client, request_body, tmp_path):
    (tmp_path / "small.txt").write_text("Too little text.")
    small_corpus_id = client.upload(tmp_path / "small.txt").id
    for overrides, expected_message in (
        ({"layers": [7]}, "layers 0 to 2"),
        ({"corpus": small_corpus_id}, "too small"),
    ):
        sweep = client.sweep(**request_body | overrides)
        assert sweep.status == "failed"
        assert expected_message in sweep.error


def test_upload_of_same_content_returns_same_corpus_id(http, client, corpus_file, request_body):
    response = http.post("/v1/corpora", files={"file": ("other.jsonl", corpus_file.read_bytes())})
    assert (response.status_code, response.json()["id"]) == (201, request_body["corpus"])
    assert client.upload(corpus_file.parent).id == request_body["corpus"]


def test_empty_upload_is_rejected(http):
    assert "empty" in http.post("/v1/corpora", files={"file": ("a.txt", b"")}).json()["detail"]


def test_unused_corpus_can_be_deleted(http):
    corpus_id = http.post("/v1/corpora", files={"file": ("a.txt", b"unused")}).json()["id"]
    assert http.delete(f"/v1/corpora/{corpus_id}").status_code == 204
    assert http.get(f"/v1/corpora/{corpus_id}").status_code == 404


def test_concurrent_requests_with_same_idempotency_key_create_one_job(client, request_body):
    body = request_body | {"layers": [0], "idempotency_key": "once"}
    with ThreadPoolExecutor(6) as pool:
        job_ids = set(pool.map(lambda _: client.submit(**body).id, range(6)))
    assert len(job_ids) == 1
    with pytest.raises(ServiceError, match="different request"):
        client.submit(**body | {"seed": 1})


def test_scoring_with_flagged_layer_requires_allow_flagged(client, completed_sweep, tmp_path):
    texts = [{"text": "one two", "level": 3}, {"prompt": "one", "text": " two"}]
    verdict = completed_sweep.layers[1].verdict
    with pytest.raises(ServiceError, match="no usable layer"):
        client.score(completed_sweep.id, texts)
    with pytest.raises(ServiceError, match=verdict):
        client.score(completed_sweep.id, texts, layer=1)
    results = client.score(completed_sweep.id, texts, layer=1, allow_flagged=True)
    client.download_instrument(completed_sweep.id, 1, tmp_path)
    assert results == phi_core.Instrument.load(tmp_path).score(texts, allow_flagged=True)
    assert results[0].level == 3
    assert results[1].verdict == verdict


def test_scoring_has_priority_over_queued_layers(client, completed_sweep, request_body):
    slow_sweep = client.submit(**request_body | {"steps": 150})
    wait_until(lambda: client.get(slow_sweep.id).layers)
    client.score(completed_sweep.id, ["one"], layer=0, allow_flagged=True)
    assert client.cancel(slow_sweep).layers[-1].status == "cancelled"


def test_cancel_frees_worker_and_retry_completes_job(client, request_body):
    running_sweep = client.submit(**request_body | {"steps": 200_000})
    wait_until(lambda: any(result.progress for result in client.get(running_sweep.id).layers))
    queued_sweep = client.submit(**request_body, layers=[0])
    assert running_sweep.id in client.get(queued_sweep.id).waiting
    assert client.cancel(queued_sweep).status == "cancelled"
    assert client.cancel(running_sweep).status == "cancelled"
    assert client.wait(client.retry(queued_sweep)).status == "succeeded"


def test_scoring_csv_escapes_formulas_but_not_numbers(client, completed_sweep):
    text = {"text": "one", "note": "=SUM(A1)", "@odd": " -1+2", "minus": -1.5}
    scoring = client.submit_scoring(completed_sweep.id, [text], layer=0, allow_flagged=True)
    [row] = export_csv_rows(client, client.wait(scoring))
    assert (row["note"], row["'@odd"], row["minus"]) == ("'=SUM(A1)", "' -1+2", "-1.5")


def test_sweep_csv_has_exact_metrics_of_each_layer(client, completed_sweep):
    loss_deltas = [float(row["loss_delta"]) for row in export_csv_rows(client, completed_sweep)]
    assert loss_deltas == [result.loss_delta for result in completed_sweep.layers]


def test_delete_job_removes_its_artifacts(client, service, request_body):
    wait_until(lambda: not client.queue().jobs)
    initial_files = list_artifact_files(service)
    sweep = client.sweep(**request_body | {"context": 24, "layers": [0]})
    assert list_artifact_files(service) > initial_files
    client.delete(sweep)
    assert list_artifact_files(service) == initial_files
    with pytest.raises(ServiceError, match="no job"):
        client.job(sweep.id)


def test_health_and_metrics_report_workers_and_jobs(http, completed_sweep):
    assert http.get("/healthz").json() == {"status": "ok", "workers": 1}
    assert 'phisweep_jobs{kind="sweep",status="succeeded"}' in http.get("/metrics").text


def test_docs_page_loads_no_external_resources(http):
    assert "https://" not in http.get("/docs").text


def test_log_is_json_lines_with_job_id(service, completed_sweep):
    log_lines = service.log_path.read_text().splitlines()
    assert any(json.loads(line).get("job") == completed_sweep.id for line in log_lines)


def test_schemathesis_finds_no_server_error_or_schema_violation(tmp_path):
    checks = [
        "not_a_server_error",
        "status_code_conformance",
        "content_type_conformance",
        "response_schema_conformance",
    ]
    # Without a worker, no generated model name is looked up on the Hub.
    with Service(tmp_path) as service:
        service.serve(workers=0)
        command = [
            *(sys.executable, "-m", "schemathesis.cli", "run", f"{service.url}/openapi.json"),
            f"--header=Authorization: Bearer {service.token}",
            f"--checks={','.join(checks)}",
            "--max-examples=15",
            "--seed=1",
            "--generation-database=none",
        ]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    output = process.stdout + process.stderr
    assert process.returncode == 0, output
    assert "passed" in process.stdout, output
