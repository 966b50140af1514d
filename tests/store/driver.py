"""Performs the store operations of the API and of a worker, each in its own transaction."""

import json
from pathlib import Path

from sqlalchemy import update

from phi_core.schemas.sweep_results import LayerResult
from phi_core.schemas.sweep_specs import SweepSpec
from phi_store.db.tables import Task
from phi_store.queue import leases
from phi_store.repositories import jobs, views, workers

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
LEASE_SECONDS = 60
PREPARED_KEY = "key"


def create_preparation(block_count):
    """Return the result of a preparation task, for a model with `block_count` blocks."""
    metadata = json.loads((STORED_DIRECTORY / "instrument-2/instrument.json").read_text())
    provenance = metadata["provenance"]
    provenance["model"]["blocks"] = block_count
    return {"key": PREPARED_KEY, "baseline_loss": 2.0, "provenance": provenance}


class StoreDriver:
    def __init__(self, database):
        self.database = database

    def run_transaction(self, operation, *arguments, **options):
        """Return `operation(session, *arguments, **options)`, and commit it."""
        with self.database.write() as session:
            return operation(session, *arguments, **options)

    def apply_to_job(self, operation, job_id):
        """Return `operation(session, job)` for the locked job, and commit it."""
        with self.database.write() as session:
            return operation(session, jobs.lock_job(session, job_id))

    def get_job(self, job_id):
        return self.apply_to_job(views.serialize_job, job_id)

    def get_tasks(self, job_id):
        return self.apply_to_job(lambda _session, job: list(job.tasks), job_id)

    def update_task(self, task_id, **values):
        self.run_transaction(
            lambda session: session.execute(update(Task).where(Task.id == task_id).values(values))
        )

    def submit_job(self, kind, payload, owner="local", **columns):
        """Create a job with the JSON `payload`, and return its id."""
        job_id = jobs.generate_job_id()
        columns |= {"id": job_id, "owner": owner, "request_hash": "", "spec": payload}
        self.run_transaction(jobs.create_job, kind, **columns)
        return job_id

    def submit_sweep(self, owner="local", **spec_options):
        spec = SweepSpec(model="model", **spec_options)
        return self.submit_job("sweep", spec.model_dump(mode="json"), owner)

    def submit_scoring(self, owner="local"):
        payload = {"options": {"sweep": "abc"}, "instrument": "jobs/abc/layer-0.1", "texts": 1}
        summary = {"layer": 0, "verdict": "usable", "texts": 1}
        return self.submit_job("scoring", payload, owner, summary=summary)

    def prepare_sweep(self, block_count=3, **options):
        """Submit a sweep and finish its preparation, which queues its layers. Returns its id."""
        job_id = self.submit_sweep(**options)
        lease = self.claim_task(job_id)
        results = {lease.task_id: create_preparation(block_count)}
        assert self.run_transaction(leases.finish_task, [lease], results)
        return job_id

    def register_workers(self, *names):
        for name in names:
            self.run_transaction(
                workers.record_heartbeat, name, device="cpu", memory_gb=1, ttl_seconds=600
            )

    def claim_task(self, job_id, worker="worker", max_group_size=1):
        return self.run_transaction(
            leases.claim_task, job_id, worker, LEASE_SECONDS, max_group_size
        )

    def claim_group(self, job_id, worker="worker", fitting_count=None):
        """Claim a layer, and start the first `fitting_count` candidates (None for all)."""
        lease = self.claim_task(job_id, worker, max_group_size=None)
        layers = lease.candidate_layers[:fitting_count]
        return self.run_transaction(leases.start_group, lease, layers)

    def renew_group(self, group, progress=0.0):
        progress_by_task = {lease.task_id: progress for lease in group}
        return self.run_transaction(leases.renew_lease, group, LEASE_SECONDS, progress_by_task)

    def finish_layer(self, lease, verdict="usable"):
        return self.finish_group([lease], verdict)

    def finish_group(self, group, verdict="usable"):
        results = {
            lease.task_id: LayerResult(layer=lease.layer, verdict=verdict).model_dump(mode="json")
            for lease in group
        }
        return self.run_transaction(leases.finish_task, group, results)
