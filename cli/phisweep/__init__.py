"""The `phisweep` command and the Python client."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from phisweep.client import Client, ServiceError

__all__ = ["Client", "ServiceError"]


def __getattr__(name: str) -> Any:
    # Imported on use, so that `phisweep --help` does not load httpx and pydantic.
    if name in __all__:
        from phisweep import client

        return getattr(client, name)
    raise AttributeError(name)
