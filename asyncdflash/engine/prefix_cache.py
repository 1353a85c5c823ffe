"""Prefix caching: requests whose prompts begin alike share those pages of the KV cache."""

import hashlib
from collections.abc import Iterable, Sequence
from itertools import takewhile
from weakref import WeakKeyDictionary

import numpy as np

from asyncdflash.engine.request import Request
from asyncdflash.target.image_ids import FIRST_IMAGE_ID


class PrefixCache:
    """The full pages of prompts that sequences hold, by a hash of all tokens up to a page's end.

    Unlike vLLM's, it forgets a page once no sequence holds it. Requests come without a pause, so
    some sequence always holds a common system prompt.

    Unless it `is_enabled`, it stays empty.
    """

    def __init__(self, page_size: int, is_enabled: bool) -> None:
        self._page_size = page_size
        self._is_enabled = is_enabled
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}
        self._hashes_by_request: WeakKeyDictionary[Request, list[bytes]] = WeakKeyDictionary()

    def find(self, request: Request) -> list[int]:
        """Return the cached pages with which the request's prompt begins."""
        cached = takewhile(self._page_by_hash.__contains__, self._hashes(request))
        return [self._page_by_hash[page_hash] for page_hash in cached]

    def add(self, request: Request, pages: Sequence[int]) -> None:
        """Offer the pages of the request's prompt to later requests. `pages` are its sequence's."""
        for page_hash, page in zip(self._hashes(request), pages, strict=False):
            if page_hash not in self._page_by_hash:
                self._page_by_hash[page_hash] = page
                self._hash_by_page[page] = page_hash

    def forget(self, pages: Iterable[int]) -> None:
        """Drop those of the pages that are cached, because they are about to be overwritten."""
        for page in pages:
            if page in self._hash_by_page:
                del self._page_by_hash[self._hash_by_page.pop(page)]

    def _hashes(self, request: Request) -> list[bytes]:
        """Return a hash for each page of the request's prompt that may be shared."""
        if not self._is_enabled:
            return []
        if request not in self._hashes_by_request:
            self._hashes_by_request[request] = _hash_pages(request.prompt, self._page_size)
        return self._hashes_by_request[request]


def _hash_pages(prompt: list[int], page_size: int) -> list[bytes]:
    """Hash the prompt up to the end of each full page that may be shared.

    The first decode step writes the prompt's last token, so its page is left out. So are all pages
    from the first image on, because some targets cannot begin a prefill within an image.
    """
    ids = np.array(prompt, np.int64)
    length = int(np.flatnonzero(ids >= FIRST_IMAGE_ID).min(initial=len(ids) - 1))
    hasher = hashlib.sha256()
    hashes = []
    for end in range(page_size, length + 1, page_size):
        hasher.update(ids[end - page_size : end].tobytes())
        hashes.append(hasher.digest())
    return hashes
