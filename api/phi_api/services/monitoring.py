"""Report the state of the queue and the workers."""

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from phi_api.context import AppContext
from phi_common.resources import Queue
from phi_store.repositories import metrics, views, workers


def get_queue(context: AppContext) -> Queue:
    with context.database.read() as session:
        return views.get_queue(session)


def count_live_workers(context: AppContext) -> int:
    with context.database.read() as session:
        return len(workers.list_live_workers(session))


def render_metrics(context: AppContext) -> bytes:
    """Return the current metrics in the Prometheus text format."""
    with context.database.read() as session:
        queue_metrics = metrics.get_queue_metrics(session)
    registry = CollectorRegistry()

    def add_gauge(name: str, description: str, *label_names: str) -> Gauge:
        return Gauge(f"phisweep_{name}", description, label_names, registry=registry)

    job_gauge = add_gauge("jobs", "Jobs stored.", "kind", "status")
    for kind, status, job_count in queue_metrics.job_counts:
        job_gauge.labels(kind, status).set(job_count)
    task_gauge = add_gauge("tasks", "Unfinished tasks.", "status")
    for status, task_count in queue_metrics.active_task_counts.items():
        task_gauge.labels(status).set(task_count)
    age_gauge = add_gauge("oldest_queued_seconds", "Age of the oldest job that has not started.")
    age_gauge.set(queue_metrics.oldest_queued_seconds)
    add_gauge("workers", "Live workers.").set(queue_metrics.live_worker_count)
    return generate_latest(registry)
