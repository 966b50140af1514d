"""Send the owner's token to the service of the home directory, and to no other server."""

from pathlib import Path

import httpx

from phi_common.owner_token import read_owner_token
from phisweep.address import read_address

LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost")


class OwnerCredentials:
    """The owner's token of `home`, for a client whose base URL is `url`.

    The server is verified before each request, because a service may stop and another account may
    bind its port at any time. The client must not use an HTTP proxy for `url`.
    """

    def __init__(self, home: Path, url: httpx.URL) -> None:
        self._home, self._url = home, url
        self.is_home_service = self._find_service_url() is not None
        """Whether the service of `home` has listened at `url` since the client was created."""

    def _find_service_url(self) -> httpx.URL | None:
        """Return the numeric URL of the home's service, if it now listens at the client's URL."""
        address = read_address(self._home)
        if address is None:
            return None
        service_url = httpx.URL(address.url)
        is_alias = self._url.host == "localhost" and service_url.host in LOOPBACK_HOSTS
        is_same_origin = (
            self._url.scheme == service_url.scheme
            and self._url.port == service_url.port
            and (self._url.host == service_url.host or is_alias)
        )
        return service_url if is_same_origin and address.is_listening() else None

    def authorize_request(self, request: httpx.Request) -> None:
        """Add the owner's token to `request` if the home's service will receive it.

        Raises `httpx.ConnectError` if that service has stopped, so that a server which has since
        bound its port receives neither the token nor the request.
        """
        if service_url := self._find_service_url():
            self.is_home_service = True
            # `localhost` may resolve to the other IP version, where another server may listen.
            request.url = request.url.copy_with(host=service_url.host)
            request.headers["Authorization"] = f"Bearer {read_owner_token(self._home)}"
        elif self.is_home_service:
            raise httpx.ConnectError(f"The service on {self._home} no longer listens at this URL.")
