"""The resources that all requests share."""

from dataclasses import dataclass, field

from phi_common.settings import Settings
from phi_store.artifacts import ArtifactStore
from phi_store.db.engine import Database
from phi_store.queue.broker import Reconciler


@dataclass(frozen=True)
class AppContext:
    settings: Settings
    database: Database
    artifacts: ArtifactStore
    reconciler: Reconciler
    owner_token: str = field(repr=False)
    owner_session_token: str = field(repr=False)
    """Has the rights of `owner_token`, but only while this process runs. Browsers store it."""
