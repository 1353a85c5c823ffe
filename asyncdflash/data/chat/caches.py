"""Remembering the work done on a conversation's earlier turns, which its later records repeat."""

import json
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import wraps
from hashlib import blake2b
from typing import Any, Generic, TypeVar

from asyncdflash.data.formats.sample import Sample

Value = TypeVar("Value")

# Roughly what Python needs for an entry, beside its value's own data.
_ENTRY_BYTES = 200
_TEXT_CACHE_BYTES = 16 << 20
_MIN_CACHED_CHARACTERS = 256


class BoundedCache(Generic[Value]):
    """A mapping that forgets what it has not used lately. Threads may share one.

    It has two generations. Once the newer holds half of `max_bytes`, it replaces the older.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._newer: dict[Hashable, tuple[Value, int]] = {}
        self._older: dict[Hashable, tuple[Value, int]] = {}
        self._newer_bytes = 0

    def get(self, key: Hashable) -> Value | None:
        entry = self._newer.get(key)
        if entry is None and (entry := self._older.get(key)):
            self.put(key, *entry)
        return entry[0] if entry else None

    def put(self, key: Hashable, value: Value, size: int = 0) -> None:
        """Remember a value. `size` counts its bytes and its key's."""
        if 2 * self._newer_bytes > self._max_bytes:
            self._older = self._newer
            self._newer = {}
            self._newer_bytes = 0
        self._newer[key] = (value, size)
        self._newer_bytes += size + _ENTRY_BYTES


def cached_for_long_texts(function: Callable[[str], Value]) -> Callable[[str], Value]:
    """Remember a function's recent results, each about as large as its text, and never None."""
    results: BoundedCache[Value] = BoundedCache(_TEXT_CACHE_BYTES)

    @wraps(function)
    def cached(text: str) -> Value:
        if len(text) < _MIN_CACHED_CHARACTERS:
            return function(text)
        result = results.get(text)
        if result is None:
            result = function(text)
            results.put(text, result, size=2 * len(text))
        return result

    return cached


def chained_hashes(items: Iterable[Any]) -> Iterator[tuple[bytes, int]]:
    """Yield, after each item, a hash of all items so far and their size as JSON."""
    state = blake2b(digest_size=16)
    size = 0
    for item in items:
        encoded = json.dumps(item, default=str).encode()
        state.update(encoded)
        size += len(encoded)
        yield state.digest(), size


def prompt_hashes(sample: Sample) -> list[bytes]:
    """Hash what precedes each message of a conversation, and then all of it: [messages + 1]."""
    settings = [sample.tools, dict(sample.template_args)]
    return [digest for digest, _ in chained_hashes([settings, *sample.messages])]
