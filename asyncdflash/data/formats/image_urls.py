"""Fetching a record's image from one of the hosts that `data.image_hosts` names."""

import string
import time
from functools import lru_cache
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, urlsplit

from asyncdflash.data.formats.causes import ImageCause
from asyncdflash.data.io.limits import MAX_IMAGE_BYTES
from asyncdflash.errors import UnusableRecord

_TIMEOUT_SECONDS = 30
_READ_BYTES = 1 << 16
# The requests of one conversation repeat its images.
_CACHED_IMAGES = 32


def is_on_hosts(url: str, hosts: tuple[str, ...]) -> bool:
    """Tell whether this is an HTTP(S) URL whose host, with any port, is exactly one of `hosts`."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and parts.netloc.lower() in map(str.lower, hosts)


@lru_cache(_CACHED_IMAGES)
def fetch(url: str, hosts: tuple[str, ...]) -> bytes:
    """Return the bytes at `url`, which may stop anywhere past the limit on an image's file.

    Neither `url` nor a redirect may lead to any other than the `hosts`. An error quotes no URL,
    since a signed one is a secret.
    """
    if not is_on_hosts(url, hosts):
        raise UnusableRecord(ImageCause.AT_URL)
    from urllib.request import HTTPRedirectHandler, build_opener

    class RedirectsWithinHosts(HTTPRedirectHandler):
        def redirect_request(self, *arguments: Any) -> Any:
            if not is_on_hosts(arguments[-1], hosts):
                raise UnusableRecord(ImageCause.AT_URL)
            return super().redirect_request(*arguments)

    url = quote(url, safe=string.punctuation)  # As browsers do for spaces and accents.
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    content = bytearray()
    try:
        with build_opener(RedirectsWithinHosts).open(url, timeout=_TIMEOUT_SECONDS) as response:
            while len(content) <= MAX_IMAGE_BYTES and (piece := response.read1(_READ_BYTES)):
                content += piece
                if time.monotonic() > deadline:
                    raise TimeoutError
    except UnusableRecord:
        raise
    except HTTPError as error:
        raise UnusableRecord(ImageCause.NOT_FETCHED, f"status {error.code}") from None
    except (OSError, HTTPException, ValueError) as error:
        reason = getattr(error, "reason", error)
        raise UnusableRecord(ImageCause.NOT_FETCHED, type(reason).__name__) from None
    return bytes(content)
