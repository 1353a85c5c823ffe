"""The HTTP client for generate.server and target.server, and helpers that bench's shares."""

import ipaddress
import socket
from urllib.parse import urlsplit

import httpx
from pydantic import SecretStr

from asyncdflash.errors import hide

_QUOTED_CHARACTERS = 300
# httpx looks at every idle connection for each request, which costs more than a new one.
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=0)


def make_client(api_key: SecretStr | None, proxied_url: str | None = None) -> httpx.AsyncClient:
    """A client without a timeout, whose only credential is `api_key`.

    The environment's proxy is used only for a `proxied_url` on another machine.
    This call blocks, as it reads certificates and may look up the host.
    """
    key = _revealed(api_key)
    use_proxy = proxied_url is not None and not is_loopback(proxied_url)
    return httpx.AsyncClient(
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=None,
        limits=_LIMITS,
        # Given a transport, httpx ignores the proxy variables.
        transport=None if use_proxy else httpx.AsyncHTTPTransport(limits=_LIMITS),
    )


def is_loopback(url: str) -> bool:
    """Whether the URL leads to this machine, under any name or spelling of the address."""
    host = (urlsplit(url).hostname or "").rstrip(".")
    if host == "localhost" or host.endswith(".localhost"):
        return True
    try:
        found = socket.getaddrinfo(host, None)
    except (OSError, UnicodeError):  # Behind a proxy, only the proxy may know the name.
        return False
    addresses = [ipaddress.ip_address(address[0]) for *_, address in found]
    addresses = [getattr(address, "ipv4_mapped", None) or address for address in addresses]
    # Servers log their address as 0.0.0.0, which also leads here.
    return any(address.is_loopback or address.is_unspecified for address in addresses)


def root_url(url: str) -> str:
    """A server's URL without its final /v1."""
    return url.rstrip("/").removesuffix("/v1")


def quoted(api_key: SecretStr | None, text: str) -> str:
    """The start of a server's answer on one line, with the key hidden. It may repeat a prompt."""
    return " ".join(hide(_revealed(api_key), text).split())[:_QUOTED_CHARACTERS]


def _revealed(api_key: SecretStr | None) -> str:
    return api_key.get_secret_value() if api_key else ""
