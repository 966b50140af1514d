"""Measure the service on real PostgreSQL and Redis.

load          50 clients poll 10,000 sweeps of 30 layers; then Chromium loads the front page.
workers       One single-threaded worker against two, on the six layers of distilgpt2.
deep-workers  The same on a small random model of 24 layers.
overhead      Three layers of distilgpt2 through the service and in process.
upload        A 1 GB corpus is uploaded and swept, and the API's peak memory is read.
"""

import json
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright
from sqlalchemy import insert, text

import phi_core
from benchmarks.common import build_argument_parser, print_result, time_call
from phi_common.settings import Settings
from phi_core.models.loading import ModelLoader
from phi_store.db.engine import Database
from phi_store.db.tables import Base, Job, Json, Task
from phi_store.repositories import bands, jobs
from phisweep import Client
from tests.support import tiny
from tests.support.servers import Postgres, Redis, Service, require_executable, wait_until

SWEEP_COUNT = 10_000
MODEL_COUNT = 1_000
CLIENT_COUNT = 50
LOAD_DURATION_SECONDS = 20
PREPARATION_TIMEOUT_SECONDS = 600
UPLOAD_BYTES = 10**9
PRETRAINED_MODEL = "distilbert/distilgpt2"
SHORT_SWEEP = {"budget": "quick", "context": 64, "steps": 30}


def get_column_values(row: Base) -> Json:
    """Return the values of `row` by column name, without its primary key."""
    columns = [column for column in row.__table__.columns if not column.primary_key]
    return {column.name: getattr(row, column.name) for column in columns}


def insert_sweep_copies(database: Database, sweep_id: str) -> list[str]:
    """Insert SWEEP_COUNT copies of a sweep under MODEL_COUNT model names, and return their ids."""
    job_ids = [jobs.generate_job_id() for _ in range(SWEEP_COUNT)]
    with database.write() as session:
        job = jobs.get_job(session, "sweep", sweep_id)
        job_values = get_column_values(job) | {"idempotency_key": None}
        job_rows = [
            job_values | {"id": job_id, "band_key": str(index % MODEL_COUNT)}
            for index, job_id in enumerate(job_ids)
        ]
        session.execute(insert(Job), job_rows)

        preparation_values = get_column_values(job.tasks[0])
        preparation_json = json.dumps(preparation_values["result"])
        preparation_results = [
            json.loads(preparation_json.replace(job.spec["model"], f"model-{index}"))
            for index in range(MODEL_COUNT)
        ]
        preparation_rows = [
            preparation_values
            | {"job_id": job_id, "result": preparation_results[index % MODEL_COUNT]}
            for index, job_id in enumerate(job_ids)
        ]
        session.execute(insert(Task), preparation_rows)

        # Layer tasks are identical in every copy, so the database duplicates them itself.
        columns = [column for column in preparation_values if column != "job_id"]
        source_columns = ", ".join(f"t.{column}" for column in columns)
        copy_layer_tasks = (
            f"INSERT INTO tasks (job_id, {', '.join(columns)}) SELECT j.id, {source_columns} "
            "FROM jobs j, tasks t WHERE t.job_id = :sweep AND t.layer IS NOT NULL "
            "AND j.id != :sweep ORDER BY j.id, t.id"
        )
        session.execute(text(copy_layer_tasks), {"sweep": sweep_id})
        session.execute(text("ANALYZE"))
        for band_key in range(MODEL_COUNT):
            bands.refresh_band(session, str(band_key))
    return job_ids


def measure_polling_latency(service: Service, sweep_ids: list[str]) -> None:
    latencies_ms_by_route = defaultdict(list)
    http_clients = [service.make_http_client() for _ in range(CLIENT_COUNT)]

    def poll_routes(client_index: int) -> None:
        """Send one request per second, which is the rate of the command and the dashboard."""
        rng = random.Random(client_index)
        start_time = time.monotonic()
        for second in range(LOAD_DURATION_SECONDS):
            request_time = start_time + second + rng.random()
            time.sleep(max(0, request_time - time.monotonic()))
            paths = {
                "status": f"sweeps/{rng.choice(sweep_ids)}",
                "list": "sweeps",
                "bands": "bands",
            }
            route = rng.choice(list(paths))
            response, seconds = time_call(
                partial(http_clients[client_index].get, f"/v1/{paths[route]}")
            )
            response.raise_for_status()
            latencies_ms_by_route[route].append(1000 * seconds)

    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        list(pool.map(poll_routes, range(CLIENT_COUNT)))
    for route, latencies_ms in latencies_ms_by_route.items():
        print_result(
            route=route,
            requests=len(latencies_ms),
            p50_ms=np.median(latencies_ms),
            p95_ms=np.quantile(latencies_ms, 0.95),
        )


def measure_front_page(service: Service) -> None:
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=require_executable("chromium")).new_page()

        def load_front_page() -> None:
            page.goto(service.sign_in_url)
            page.wait_for_selector(".strip")

        _, seconds = time_call(load_front_page)
        print_result(front_page_s=seconds, rows=page.locator(".strip").count())


def measure_load(service: Service, directory: Path) -> None:
    model_directory = tiny.save_model(
        directory / "deep", tiny.make_tokenizer(), num_hidden_layers=30
    )
    service.serve()
    client = service.make_client()
    corpus = client.upload(tiny.write_corpus(directory / "corpus.jsonl"))
    sweep = client.sweep(str(model_directory), corpus=corpus.id, **tiny.SWEEP | {"steps": 6})
    settings = Settings(home=service.home, database_url=service.env["PHISWEEP_DATABASE_URL"])
    sweep_ids = insert_sweep_copies(Database(settings), sweep.id)
    measure_polling_latency(service, sweep_ids)
    measure_front_page(service)


def time_layer_training(client: Client, model_name: str, worker_count: int) -> float:
    """Return the seconds that a sweep takes after preparation, once `worker_count` workers run."""
    wait_until(
        lambda: (
            sum(worker.device != "starting" for worker in client.queue().workers) == worker_count
        )
    )
    # Warm-up: each worker loads the model.
    client.sweep(model_name, **SHORT_SWEEP | {"layers": [0, 1], "steps": 1})
    sweep = client.submit(model_name, **SHORT_SWEEP)
    wait_until(lambda: client.get(sweep.id).layers, PREPARATION_TIMEOUT_SECONDS)
    prepared_time = time.time()
    return client.wait(sweep).finished_at.timestamp() - prepared_time


def measure_worker_scaling(
    service: Service, _directory: Path, model_name: str = PRETRAINED_MODEL
) -> None:
    service.serve(workers=0)
    client = service.make_client()
    service.start("worker")
    one_worker_seconds = time_layer_training(client, model_name, worker_count=1)
    service.start("worker")
    two_worker_seconds = time_layer_training(client, model_name, worker_count=2)
    print_result(
        one_worker_s=one_worker_seconds,
        two_workers_s=two_worker_seconds,
        ratio=one_worker_seconds / two_worker_seconds,
    )


def measure_deep_model_worker_scaling(service: Service, directory: Path) -> None:
    sizes = {"num_hidden_layers": 24, "hidden_size": 64, "intermediate_size": 192, "head_dim": 32}
    model_directory = tiny.save_model(directory / "deep", tiny.make_tokenizer(), **sizes)
    measure_worker_scaling(service, directory, str(model_directory))


def measure_service_overhead(service: Service, _directory: Path) -> None:
    service.serve()
    client = service.make_client()
    model = ModelLoader().load(PRETRAINED_MODEL)
    options = SHORT_SWEEP | {"layers": [3, 4, 5]}
    # Warm-up: the worker loads the model. The timed sweep has a different `context`, so it cannot
    # reuse this sweep's preparation.
    client.sweep(PRETRAINED_MODEL, **options | {"layers": [5], "steps": 1, "context": 16})
    sweep, service_seconds = time_call(lambda: client.sweep(PRETRAINED_MODEL, **options))
    assert sweep.status == "succeeded", sweep.error
    _, in_process_seconds = time_call(lambda: phi_core.sweep(model, **options))
    print_result(
        service_s=service_seconds,
        in_process_s=in_process_seconds,
        ratio=service_seconds / in_process_seconds,
    )


def write_large_corpus(path: Path) -> Path:
    lines = tiny.make_documents(20_000)
    rng = random.Random(0)
    with path.open("w") as file:
        while file.tell() < UPLOAD_BYTES:
            file.write(json.dumps({"text": "\n".join(rng.choices(lines, k=20))}) + "\n")
    return path


def read_peak_memory_mb(pid: int) -> int:
    """Return the peak resident set size of a process, in MiB. Linux only."""
    process_status = Path(f"/proc/{pid}/status").read_text()
    peak_kib = process_status.split("VmHWM:")[1].split()[0]
    return int(peak_kib) // 1024


def measure_large_upload(service: Service, directory: Path) -> None:
    model_directory = tiny.save_model(directory / "model", tiny.make_tokenizer())
    corpus_file = write_large_corpus(directory / "large.jsonl")
    api_process = service.serve()
    client = service.make_client()
    corpus, upload_seconds = time_call(lambda: client.upload(corpus_file))
    sweep, sweep_seconds = time_call(
        lambda: client.sweep(str(model_directory), corpus=corpus.id, **tiny.SWEEP)
    )
    assert sweep.status == "succeeded" and sweep.provenance, sweep.error
    print_result(
        upload_s=upload_seconds,
        sweep_s=sweep_seconds,
        api_peak_mb=read_peak_memory_mb(api_process.pid),
        train_tokens=sweep.provenance.plan.train_tokens,
    )


BENCHMARKS: dict[str, Callable[[Service, Path], None]] = {
    "load": measure_load,
    "workers": measure_worker_scaling,
    "deep-workers": measure_deep_model_worker_scaling,
    "overhead": measure_service_overhead,
    "upload": measure_large_upload,
}


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    run_benchmark = BENCHMARKS[parser.parse_args().benchmark]
    with tempfile.TemporaryDirectory() as directory, Postgres() as postgres, Redis() as redis:
        urls = {"database_url": postgres.create_database(), "broker_url": redis.url}
        with Service(Path(directory) / "home", model_dirs=directory, **urls) as service:
            run_benchmark(service, Path(directory))


if __name__ == "__main__":
    main()
