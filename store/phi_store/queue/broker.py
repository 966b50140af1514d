"""The Celery application, and the reconciler that publishes its messages.

The database is the source of truth. A message identifies no task: it wakes a worker, which then
claims a task from the database. A lost message only causes a delay, and a duplicate has no effect.
"""

import logging
import threading

from celery import Celery
from filelock import FileLock
from kombu.transport import sqlalchemy as sqlite_transport

from phi_common.settings import Settings
from phi_store.db.engine import Database, get_database_time
from phi_store.db.tables import Task
from phi_store.queue import leases
from phi_store.repositories import workers

log = logging.getLogger(__name__)

WAKE_TASK_NAME = "phisweep.wake"
QUEUE_NAME = "phisweep"
RECONCILE_INTERVAL_SECONDS = 1.0


def create_celery_app(settings: Settings) -> Celery:
    """Configure Celery for `settings.broker_url`, and create the queue of a SQLite broker."""
    app = Celery("phisweep", set_as_current=False)
    is_embedded = settings.broker_url.startswith("sqla")
    app.conf.update(
        # These two override CELERY_BROKER_URL, which another project on the host may have set.
        broker_read_url=settings.broker_url,
        broker_write_url=settings.broker_url,
        broker_transport_options=(
            {"connect_args": {"timeout": 30}}
            if is_embedded
            else {"socket_timeout": 5, "socket_connect_timeout": 5}
        ),
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        task_default_queue=QUEUE_NAME,
        task_ignore_result=True,
        task_publish_retry=False,
        worker_prefetch_multiplier=1,
        worker_disable_prefetch=not is_embedded,
        worker_enable_remote_control=False,
    )
    if is_embedded:
        sqlite_transport.Transport.polling_interval = 0.1
        # Simultaneous first connections race to create the transport's tables.
        with FileLock(settings.home / "broker.lock"), app.connection_for_write() as connection:
            app.amqp.queues[QUEUE_NAME].bind(connection).declare()
    return app


class Reconciler(threading.Thread):
    """Requeues expired leases, and wakes idle workers while tasks wait.

    The API and every worker run one, so reconciliation has no single point of failure.
    """

    def __init__(self, settings: Settings, database: Database) -> None:
        super().__init__(name="reconciler", daemon=True)
        self.settings, self.database = settings, database
        self.celery = create_celery_app(settings)
        self._wakeup_event = threading.Event()
        self._is_stopped = False

    def request_reconcile(self) -> None:
        """Start the next iteration immediately. This never blocks, even if the broker is down."""
        self._wakeup_event.set()

    def stop(self) -> None:
        self._is_stopped = True
        self.request_reconcile()

    def run(self) -> None:
        last_error = ""
        while not self._is_stopped:
            try:
                self._requeue_expired_leases()
                self._wake_idle_workers()
                last_error = ""
            except Exception as error:  # The thread must survive a database or broker outage.
                if repr(error) != last_error:  # An outage is logged once, not at each iteration.
                    log.warning("Cannot reconcile the queue: %r", error)
                last_error = repr(error)
            self._wakeup_event.wait(RECONCILE_INTERVAL_SECONDS)
            self._wakeup_event.clear()

    def _requeue_expired_leases(self) -> None:
        while True:
            # One transaction for each group, so that it holds one job's lock at a time.
            with self.database.write() as session:
                is_expired = Task.lease_until < get_database_time(session)
                if not leases.requeue_one_group(session, is_expired, self.settings.max_attempts):
                    return

    def _wake_idle_workers(self) -> None:
        with self.database.read() as session:
            idle_count = sum(worker.job is None for worker in workers.list_live_workers(session))
            if not idle_count or not leases.list_ready_jobs(session):
                return
        with self.celery.producer_or_acquire() as producer:
            # Earlier messages are obsolete, and the SQL transport keeps even delivered ones.
            producer.channel.queue_purge(QUEUE_NAME)
            for _ in range(idle_count):
                self.celery.send_task(WAKE_TASK_NAME, ignore_result=True, producer=producer)
