"""The parent's side of one attempt at a task or a group: lease renewal and stop requests."""

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from phi_common.settings import Settings
from phi_store.db.engine import Database
from phi_store.queue import groups, leases
from phi_store.queue.leases import Lease
from phi_store.repositories import prepared
from phi_worker.messages import (
    GroupLeased,
    GroupSelected,
    Outcome,
    PreparedDataUsed,
    Progress,
    Saving,
    Stop,
    Stopped,
)
from phi_worker.process import POLL_INTERVAL_SECONDS, ChildProcess

log = logging.getLogger(__name__)

RENEW_INTERVAL_SECONDS = 1.0
STOP_GRACE_SECONDS = 2.5
"""The child is killed if it neither stops nor begins a checkpoint this long after a request."""
STOP_REQUEST = Stop(checkpoint_timeout_seconds=0.2)
YIELD_REQUEST = Stop(checkpoint_timeout_seconds=30)
"""Preempts for a high-priority job. A stage without checkpoints gets time to finish."""

Result = TypeVar("Result")


@dataclass(frozen=True)
class WorkerContext:
    """The state that all attempts of one worker share."""

    name: str
    settings: Settings
    database: Database
    stopping: threading.Event
    on_saving: Callable[[], None]
    """Called several times a second while the child writes a checkpoint."""

    def try_transaction(self, action: Callable[[Session], Result]) -> Result | None:
        """Return the result of `action` in a transaction, or None if the database is down."""
        try:
            with self.database.write() as session:
                return action(session)
        except SQLAlchemyError as error:
            log.warning("The database is not answering: %r", error)
            return None


class Attempt:
    """Starts with the claimed `lease`, and holds the leases of the group that the child selects.

    `on_group_started` is called once the unselected candidates are free for other workers.
    """

    def __init__(
        self, worker: WorkerContext, lease: Lease, on_group_started: Callable[[], None]
    ) -> None:
        self.worker, self.on_group_started = worker, on_group_started
        self.leases = [lease]
        self.prepared_keys: set[str] = set()
        """Keys of the prepared data that this attempt used or replaced."""
        self._unrecorded_key: str | None = None
        self._selected_layers: list[int] | None = None
        self._progress: dict[int, float] = {}
        self._last_renewal_time = time.monotonic()
        self._is_lease_lost = self._is_saving = self._should_yield = False
        self._sent_request: Stop | None = None
        self._kill_deadline = math.inf

    def run(self, child: ChildProcess) -> Outcome:
        """Send the task to `child`, renew the leases while it runs, and return its outcome."""
        child.send(self.leases[0])
        while True:
            message = child.receive(POLL_INTERVAL_SECONDS)
            if isinstance(message, Progress):
                self._progress, self._is_saving = message.fractions, False
            elif isinstance(message, Saving):
                self._is_saving = True
            elif isinstance(message, GroupSelected):
                self._selected_layers = message.layer_indices
            elif isinstance(message, PreparedDataUsed) and message.key not in self.prepared_keys:
                self._unrecorded_key = message.key
            self.record_prepared_key()
            if isinstance(message, Outcome):
                return message
            self._start_group(child)
            self.renew_if_due()
            self._request_stop_if_due(child)
            if self._is_saving:  # The watchdog still aborts a save that has stalled.
                self.worker.on_saving()
                grace_deadline = time.monotonic() + STOP_GRACE_SECONDS
                self._kill_deadline = max(self._kill_deadline, grace_deadline)
            # An unread message may be the outcome, or the start of a checkpoint.
            if time.monotonic() > self._kill_deadline and not child.pipe.poll():
                child.kill()
                return Stopped()

    def record_prepared_key(self) -> None:
        """Store the key that the child reported, unless that is done or the database is down."""
        key = self._unrecorded_key
        if not key:
            return
        affected_keys = self.worker.try_transaction(
            lambda session: prepared.record_key(session, self.leases[0], key)
        )
        if affected_keys:
            self.prepared_keys |= affected_keys
            self._unrecorded_key = None

    def _start_group(self, child: ChildProcess) -> None:
        """Lease the layers that the child selected, if it is waiting for them."""
        layer_indices = self._selected_layers
        if layer_indices is None or self._sent_request:
            return
        child.watchdog.reset()  # The child is idle until this process replies.
        group_leases = self.worker.try_transaction(
            lambda session: leases.start_group(session, self.leases[0], layer_indices)
        )
        if group_leases is None:  # The database is down, so the next iteration retries.
            return
        if not group_leases:
            self._is_lease_lost = True
            return
        self.leases, self._selected_layers = group_leases, None
        child.send(GroupLeased(group_leases))
        self.on_group_started()

    def renew_if_due(self) -> None:
        """Renew the leases if the renewal interval has elapsed.

        If the database is down, the task continues: fencing rejects the result of a lost lease.
        """
        lease_seconds = self.worker.settings.lease_seconds
        if time.monotonic() - self._last_renewal_time < min(
            RENEW_INTERVAL_SECONDS, lease_seconds / 4
        ):
            return

        def renew_leases(session: Session) -> None:
            if not leases.renew_lease(session, self.leases, lease_seconds, self._progress):
                self._is_lease_lost = True
            elif len(self.leases) > 1:
                self._should_yield = groups.should_yield(session, self.worker.name)

        self.worker.try_transaction(renew_leases)
        self._last_renewal_time = time.monotonic()

    def _request_stop_if_due(self, child: ChildProcess) -> None:
        must_stop = self._is_lease_lost or self.worker.stopping.is_set()
        if must_stop and self._sent_request != STOP_REQUEST:
            self._sent_request = STOP_REQUEST
            self._kill_deadline = time.monotonic() + STOP_GRACE_SECONDS
            child.send(STOP_REQUEST)
        elif self._should_yield and self._sent_request is None:
            self._sent_request = YIELD_REQUEST
            child.send(YIELD_REQUEST)
