"""Run tiny sweeps under seeded fault injection, and compare them with a fault-free run.

Full run: python -m tests.support.faults --sweeps 200 --faults 50

Results must equal the reference exactly. With --max-group-size above 1 a layer's rounding depends
on its group, so the verdict must be equal, and each of COMPARED_METRICS within GROUP_TOLERANCE.
"""

import argparse
import json
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import pytest
import redis as redis_client

import phi_core
from phi_core.models.loading import ModelLoader
from tests.support import tiny
from tests.support.servers import (
    Postgres,
    Redis,
    Service,
    get_process_tree,
    send_signal,
    wait_until,
)

LEASE_SECONDS = 3
SEED_COUNT = 4
SWEEP_OPTIONS = tiny.SWEEP | {"layers": [0, 2], "steps": 20}
COMPARED_METRICS = ("loss_delta", "mean_kl")
GROUP_TOLERANCE = 1e-3
"""In nats per token, or relative to the reference where that is larger."""


class DistributedDeployment:
    """Redis, PostgreSQL, the API and three workers. Each of FAULTS names a method."""

    FAULTS = (
        "kill_worker",
        "pause_worker",
        "kill_api",
        "restart_redis",
        "flush_redis",
        "restart_postgres",
    )

    def __init__(self, stack, home, settings, rng):
        self.rng = rng
        self.postgres = stack.enter_context(Postgres())
        self.redis = stack.enter_context(Redis())
        urls = {"database_url": self.postgres.create_database(), "broker_url": self.redis.url}
        self.service = stack.enter_context(Service(home, **settings, **urls))
        self.api_process = self.service.serve(workers=0)
        self.workers = [self.service.start("worker") for _ in range(3)]

    def _choose_busy_worker(self):
        """Wait until at least one worker is running a task, and return the process of one."""

        def list_busy_workers():
            busy_pids = {
                worker.name.split(":")[-1] for worker in client.queue().workers if worker.job
            }
            return [process for process in self.workers if str(process.pid) in busy_pids]

        with self.service.make_client() as client:
            return self.rng.choice(wait_until(list_busy_workers))

    def kill_worker(self):
        process = self._choose_busy_worker()
        process.kill()
        self.workers[self.workers.index(process)] = self.service.start("worker")

    def pause_worker(self):
        processes = get_process_tree(self._choose_busy_worker())
        send_signal(processes, signal.SIGSTOP)
        time.sleep(LEASE_SECONDS + 2)
        send_signal(processes, signal.SIGCONT)

    def kill_api(self):
        self.api_process.kill()
        self.api_process.wait()
        self.api_process = self.service.serve(workers=0)

    def restart_redis(self):
        self.redis.kill()
        time.sleep(1)
        self.redis.start()

    def flush_redis(self):
        redis_client.from_url(self.redis.url).flushall()

    def restart_postgres(self):
        self.postgres.crash()
        self.postgres.start()


class EmbeddedDeployment:
    """`phisweep serve` on SQLite. Each of FAULTS names a method."""

    FAULTS = ("kill_all_processes", "kill_api", "kill_training_process", "terminate_api")

    def __init__(self, stack, home, settings, rng):
        self.service = stack.enter_context(Service(home, **settings))
        self.api_process = self.service.serve()

    def _wait_for_busy_processes(self):
        """Wait until a task is running, and return the API process followed by its descendants."""

        def is_task_running():
            workers = client.queue().workers
            return any(worker.job and worker.device != "starting" for worker in workers)

        with self.service.make_client() as client:
            wait_until(is_task_running)
        return get_process_tree(self.api_process)

    def _restart_api(self):
        self.api_process.wait()
        self.api_process = self.service.serve()

    def kill_all_processes(self):
        send_signal(self._wait_for_busy_processes(), signal.SIGKILL)
        self._restart_api()

    def kill_api(self):
        send_signal(self._wait_for_busy_processes()[:1], signal.SIGKILL)
        self._restart_api()

    def kill_training_process(self):
        # The training process has PyTorch loaded, so it has the largest resident set.
        largest_process = max(
            self._wait_for_busy_processes(), key=lambda process: process.memory_info().rss
        )
        send_signal([largest_process], signal.SIGKILL)

    def terminate_api(self):
        send_signal(self._wait_for_busy_processes()[:1], signal.SIGTERM)
        self._restart_api()


def assert_same_result(actual, expected, max_group_size):
    if max_group_size == 1:
        assert tiny.get_deterministic_fields(actual) == tiny.get_deterministic_fields(expected)
        return
    assert (actual.layer, actual.verdict) == (expected.layer, expected.verdict)
    for name in COMPARED_METRICS:
        expected_value = pytest.approx(
            getattr(expected, name), rel=GROUP_TOLERANCE, abs=GROUP_TOLERANCE
        )
        assert getattr(actual, name) == expected_value, name


@dataclass(frozen=True)
class FaultRunStatistics:
    """Faults counted by name, and recorded task results by attempt number and by group size."""

    faults: Counter[str]
    attempts: Counter[int]
    group_sizes: Counter[int]


def assert_sweeps_match_reference(sweeps, model_directory, corpus_file, max_group_size):
    """Compare each layer of `sweeps` with an in-process sweep of the same seed."""
    model = ModelLoader("cpu").load(str(model_directory))
    expected_layers_by_seed = {
        seed: phi_core.sweep(model, corpus_file, **SWEEP_OPTIONS, seed=seed).result.layers
        for seed in range(SEED_COUNT)
    }
    for sweep in sweeps:
        assert sweep.status == "succeeded", sweep.error
        expected_layers = expected_layers_by_seed[sweep.spec.seed]
        for actual, expected in zip(sweep.layers, expected_layers, strict=True):
            assert_same_result(actual, expected, max_group_size)


def read_recorded_attempts(log_path):
    """Return the log records of the attempts whose outcome was written to the database."""
    lines = log_path.read_text().splitlines()
    records = [json.loads(line) for line in lines if line.startswith("{")]
    return [record for record in records if record.get("recorded")]


def run_fault_test(deployment_class, directory, sweep_count, fault_count, seed=0, max_group_size=1):
    """Submit `sweep_count` sweeps while injecting `fault_count` faults in a seeded order.

    Returns:
        The run's FaultRunStatistics.

    Raises:
        AssertionError: A sweep was lost, failed or differs from the reference, or a task's outcome
            was recorded twice.
    """
    rng = random.Random(seed)
    model_directory = tiny.save_model(directory / "model", tiny.make_tokenizer())
    corpus_file = tiny.write_corpus(directory / "corpus.jsonl")
    settings = {
        "model_dirs": model_directory,
        "lease_seconds": LEASE_SECONDS,
        "checkpoint_seconds": 0.2,
        "max_group_size": max_group_size,
    }
    with ExitStack() as stack:
        deployment = deployment_class(stack, directory / "home", settings, rng)
        client = stack.enter_context(deployment.service.make_client())
        corpus_id = client.upload(corpus_file).id
        request_body = {"model": str(model_directory), "corpus": corpus_id, **SWEEP_OPTIONS}
        fault_names = list(islice(cycle(deployment_class.FAULTS), fault_count))
        rng.shuffle(fault_names)
        submitted_sweeps = []
        for fault_number, fault_name in enumerate(fault_names, 1):
            # Spread the submissions evenly, so that there is work to interrupt at each fault.
            while len(submitted_sweeps) < sweep_count * fault_number / fault_count:
                sweep_seed = len(submitted_sweeps) % SEED_COUNT
                submitted_sweeps.append(client.submit(**request_body, seed=sweep_seed))
            time.sleep(rng.uniform(0.1, 0.6))
            getattr(deployment, fault_name)()
        finished_sweeps = [client.wait(sweep) for sweep in submitted_sweeps]
        assert len(list(client.sweeps())) == len(submitted_sweeps) == sweep_count

    assert_sweeps_match_reference(finished_sweeps, model_directory, corpus_file, max_group_size)
    attempts = read_recorded_attempts(deployment.service.log_path)
    record_counts = Counter((attempt["job"], attempt["task"]) for attempt in attempts)
    assert max(record_counts.values()) == 1
    return FaultRunStatistics(
        faults=Counter(fault_names),
        attempts=Counter(attempt["attempt"] for attempt in attempts),
        group_sizes=Counter(len(attempt["group"]) for attempt in attempts),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=200)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-group-size", type=int, default=1)
    parser.add_argument("--embedded", action="store_true")
    options = parser.parse_args()
    deployment_class = EmbeddedDeployment if options.embedded else DistributedDeployment
    with tempfile.TemporaryDirectory() as temporary_directory:
        statistics = run_fault_test(
            deployment_class,
            Path(temporary_directory),
            options.sweeps,
            options.faults,
            options.seed,
            options.max_group_size,
        )
    print(statistics)


if __name__ == "__main__":
    main()
