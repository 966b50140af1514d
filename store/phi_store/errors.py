"""Errors that depend on the stored state."""

from phi_core.errors import InputError


class NotFoundError(InputError):
    """The requested job, layer, corpus or token does not exist."""


class MissingArtifactError(InputError):
    """A file to which the database refers is not in the artifact store."""


class ArtifactStoreUnavailableError(ConnectionError):
    """The artifact store did not respond. The operation can be retried."""


class ConflictError(InputError):
    """The request is valid, but conflicts with the current state of the resource."""


class ForbiddenError(InputError):
    """The user is neither the resource's owner nor an admin."""


class QueueFullError(InputError):
    """The number of unfinished jobs has reached `Settings.max_queued_jobs`."""
