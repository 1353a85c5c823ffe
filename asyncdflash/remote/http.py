"""The HTTP client and the retry loop for `target.server`, `generate.server` and `bench`.

The library is aiohttp because `bench` reads tens of thousands of streamed chunks a second on one
thread, and httpx takes two to three times the CPU time for each.
"""

import ipaddress
import socket
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from typing import Any, NamedTuple, Self, TypeVar
from urllib.parse import urlsplit

import aiohttp
import anyio
from pydantic import SecretStr

from asyncdflash.errors import hide_api_key
from asyncdflash.remote.faults import Fault, FaultCause

T = TypeVar("T")
StreamedResponse = aiohttp.ClientResponse

# The statuses by which a server refuses a missing or wrong API key.
KEY_REFUSED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
NO_SUCH_ENDPOINT = (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED)
# The 4xx statuses that ask the client to try again.
TRY_AGAIN = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS)
# The values of `finish_reason` by which a server gives up on a completion.
FAILED_FINISH_REASONS = ("abort", "error")

_MAX_QUOTED_CHARACTERS = 300
_EVENT_PREFIX = b"data:"


class Response(NamedTuple):
    """A response that has been read whole. `retry_after` is in seconds, and 0 if not given."""

    status: int
    text: str
    retry_after: float

    @property
    def is_success(self) -> bool:
        return HTTPStatus.OK <= self.status < HTTPStatus.MULTIPLE_CHOICES

    @property
    def is_server_error(self) -> bool:
        return self.status >= HTTPStatus.INTERNAL_SERVER_ERROR


class HttpClient:
    """A client whose only credential is `api_key`, and whose only proxy is `proxy`.

    It reads neither `.netrc` nor the environment. It has no timeout, so callers set their own.
    Make it inside the event loop that will use it.
    """

    def __init__(self, api_key: SecretStr | None = None, proxy: str | None = None) -> None:
        self._key = api_key.get_secret_value() if api_key else ""
        # These go with each request, because aiohttp sends a session's headers to the proxy too.
        self._headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._proxy = proxy
        # Each request gets a new connection. A kept one would hold one of llama.cpp's few HTTP
        # threads, and starve the other requests.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self._session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close all connections, even if the caller is cancelled."""
        with anyio.CancelScope(shield=True):
            await self._session.close()

    @asynccontextmanager
    async def stream(
        self, url: str, body: dict[str, Any] | None = None, *, follow_redirects: bool = False
    ) -> AsyncIterator[StreamedResponse]:
        """POST `body` as JSON, or GET if there is none, and yield the response before it is read.

        Raises a Fault if the connection cannot be made, or is lost inside the block.
        """
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                url,
                json=body,
                headers=self._headers,
                proxy=self._proxy,
                allow_redirects=follow_redirects,
            ) as response:
                yield response
        except (aiohttp.ClientConnectorError, aiohttp.InvalidURL, UnicodeError) as error:
            raise Fault(FaultCause.UNREACHABLE, details=self._describe(error)) from None
        except aiohttp.ClientError as error:
            raise Fault(FaultCause.CONNECTION_LOST, details=self._describe(error)) from None

    async def fetch(
        self, url: str, body: dict[str, Any] | None = None, *, follow_redirects: bool = False
    ) -> Response:
        """POST `body` as JSON, or GET if there is none, and read the whole response.

        Raises a Fault if the connection fails. An error status is returned like any other.
        """
        async with self.stream(url, body, follow_redirects=follow_redirects) as response:
            content = await response.read()
        retry_after = 0.0
        with suppress(ValueError):  # The header may be missing, or be a date.
            retry_after = float(response.headers.get("Retry-After", ""))
        return Response(response.status, content.decode(errors="replace"), retry_after)

    def quote(self, answer: str | bytes) -> str:
        """Return the start of a server's answer on one line, with the API key hidden.

        The result may still repeat a prompt, so it must not be stored in a report.
        """
        text = answer if isinstance(answer, str) else answer.decode(errors="replace")
        one_line = " ".join(hide_api_key(self._key, text).split())
        return one_line[:_MAX_QUOTED_CHARACTERS]

    def _describe(self, error: Exception) -> str:
        """Return what the HTTP library says of a failed connection, without any secret."""
        # The full text of this kind has a URL, which for a proxy may hold its password.
        text = error.message if isinstance(error, aiohttp.ClientResponseError) else str(error)
        return self.quote(text) or type(error).__name__


async def retry(
    attempt: Callable[[], Awaitable[T]],
    pauses: Sequence[float],
    before_retry: Callable[[Fault], None] | None = None,
) -> T:
    """Return the result of `attempt`, calling it again after each Fault.

    `pauses` has the seconds to wait before each retry, so there are `len(pauses) + 1` tries. The
    last try's Fault is raised, and `before_retry` is told of each earlier one.

    The back-off for generate.server is in generate_server.py, and for target.server in failover.py.
    """
    for scheduled_seconds in pauses:
        try:
            return await attempt()
        except Fault as fault:
            if before_retry:
                before_retry(fault)
            await anyio.sleep(fault.pause_before_retry(scheduled_seconds))
    return await attempt()


async def server_sent_events(response: StreamedResponse) -> AsyncIterator[bytes]:
    """Yield the data of each server-sent event as it arrives, except for the final `[DONE]`.

    Each event must be on one line, as those of vLLM, SGLang and llama.cpp are.
    """
    unfinished_line = b""
    async for received in response.content.iter_any():
        *lines, unfinished_line = (unfinished_line + received).split(b"\n")
        for line in lines:
            if line.startswith(_EVENT_PREFIX):
                data = line.removeprefix(_EVENT_PREFIX).strip()
                if data not in (b"", b"[DONE]"):
                    yield data


def proxy_from_environment(url: str) -> str | None:
    """Return the proxy that `http_proxy` and its like name for `url`, or None for this machine.

    This may block, to look up the host. Raises ValueError if the proxy cannot be used.
    """
    address = urlsplit(url)
    proxies = urllib.request.getproxies()
    proxy = proxies.get(address.scheme) or proxies.get("all")
    if not proxy or is_loopback(url):
        return None
    # An entry of `no_proxy` may be with or without the port.
    if any(urllib.request.proxy_bypass(host) for host in (address.netloc, address.hostname or "")):
        return None
    if "://" not in proxy:
        proxy = f"http://{proxy}"
    with suppress(ValueError):  # Such an error might quote the proxy's password.
        parts = urlsplit(proxy)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return proxy
    raise ValueError("it is not an http:// or https:// URL")


def is_loopback(url: str) -> bool:
    """Return whether the URL leads to this machine, under any name or spelling of the address."""
    host = (urlsplit(url).hostname or "").rstrip(".")
    if host == "localhost" or host.endswith(".localhost"):
        return True
    try:
        lookups = socket.getaddrinfo(host, None)
    except (OSError, UnicodeError):  # Behind a proxy, only the proxy may know the name.
        return False
    for *_, socket_address in lookups:
        address = ipaddress.ip_address(socket_address[0])
        if isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped:
            address = address.ipv4_mapped
        # Servers log their address as 0.0.0.0, which also leads here.
        if address.is_loopback or address.is_unspecified:
            return True
    return False


def root_url(url: str) -> str:
    """Return a server's URL without its final /v1."""
    return url.rstrip("/").removesuffix("/v1")
