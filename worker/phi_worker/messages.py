"""Messages between the parent and child processes. A `Lease` from the parent starts a task."""

from dataclasses import dataclass
from enum import Enum, auto

from phi_store.db.tables import Json
from phi_store.queue.leases import Lease

TaskResults = dict[int, Json]
"""The result to store for each task id."""


@dataclass(frozen=True)
class Stop:
    """From the parent: save a checkpoint and abort the task."""

    checkpoint_timeout_seconds: float
    """After this timeout the child stops without a checkpoint."""


@dataclass(frozen=True)
class GroupLeased:
    """From the parent: the reply to `GroupSelected`."""

    leases: list[Lease]


@dataclass(frozen=True)
class Ready:
    """From the child: it has started, and its device works."""

    device: str
    memory_gb: float


@dataclass(frozen=True)
class GroupSelected:
    """From the child: a request to lease these layers as one group."""

    layer_indices: list[int]
    """The prefix of the lease's `candidate_layers` that fits the device."""


@dataclass(frozen=True)
class PreparedDataUsed:
    """Sent before each access to the directory of prepared data with this `key`."""

    key: str


@dataclass(frozen=True)
class Progress:
    fractions: dict[int, float]
    """The completed fraction, from 0 to 1, for each task id."""


@dataclass(frozen=True)
class Saving:
    """Sent repeatedly while a checkpoint is written. The next `Progress` marks its end."""


@dataclass(frozen=True)
class Done:
    results: TaskResults


class Cause(Enum):
    """The class of a failure, which decides how the task is retried."""

    INPUT = auto()
    """Permanent: another attempt would fail in the same way."""
    OUTAGE = auto()
    """The Hub or the artifact store is unavailable, and the child is intact."""
    MEMORY = auto()
    """An allocation failed, so a smaller group may succeed."""
    CRASH = auto()
    """Any other error. The child's state is unknown, and its device may be unavailable."""


@dataclass(frozen=True)
class Failed:
    error: str
    cause: Cause
    retry_after_seconds: float | None = None
    """For `Cause.OUTAGE`, the minimum delay before the next attempt."""


@dataclass(frozen=True)
class Stopped:
    """The task was interrupted, and is requeued without counting as a failure."""


Outcome = Done | Failed | Stopped
ParentMessage = Lease | Stop | GroupLeased
ChildMessage = Ready | GroupSelected | PreparedDataUsed | Progress | Saving | Outcome
