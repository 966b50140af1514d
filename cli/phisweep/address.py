"""The address file, in which a service records where it listens and which process it is."""

import os
import socket
from pathlib import Path

import httpx
import psutil
from pydantic import BaseModel, ValidationError

from phi_common.owner_token import write_private_file

ADDRESS_FILE = "service.json"
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class ServiceAddress(BaseModel, frozen=True):
    url: str
    on_demand: bool
    """The service stops when its last client closes."""
    hostname: str
    pid: int

    def is_listening(self) -> bool:
        """Whether process `pid` belongs to this account and listens at `url` on this host.

        The file alone proves nothing: it outlives a killed service, whose port any account may
        then bind, and other hosts see it in a shared home directory.
        """
        if self.hostname != socket.gethostname():
            return False
        try:
            process = psutil.Process(self.pid)
            if process.uids().effective != os.geteuid():
                return False
            connections = process.net_connections("tcp6" if "[" in self.url else "tcp4")
        except psutil.Error:
            return False
        return any(
            connection.status == psutil.CONN_LISTEN and format_url(*connection.laddr) == self.url
            for connection in connections
        )


def format_url(bound_host: str, port: int) -> str:
    """Return the URL at which this host reaches a socket bound to `bound_host` and `port`."""
    host = _LOOPBACK_BY_WILDCARD.get(bound_host, bound_host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def format_sign_in_url(service_url: str, token: str) -> str:
    """Return the URL that signs a browser in to the dashboard at `service_url` with `token`."""
    return str(httpx.URL(f"{service_url}/", params={"token": token}))


def write_address(home: Path, url: str, *, on_demand: bool) -> None:
    """Record in `home` that this process listens at `url`."""
    address = ServiceAddress(
        url=url, on_demand=on_demand, hostname=socket.gethostname(), pid=os.getpid()
    )
    write_private_file(home / ADDRESS_FILE, address.model_dump_json())


def read_address(home: Path) -> ServiceAddress | None:
    """Return the address recorded in `home`, which may be stale, or None if none is readable."""
    try:
        return ServiceAddress.model_validate_json((home / ADDRESS_FILE).read_bytes())
    except (OSError, ValidationError):
        return None


def remove_address(home: Path) -> None:
    """Delete the address file of `home`, so that no further client attaches to its service."""
    (home / ADDRESS_FILE).unlink(missing_ok=True)
