"""Finding the long system prompts that samples or requests have in common."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from asyncdflash.data.store.tokens import short_hash
from asyncdflash.data.store.tree import shared_length

# Sequences that begin with this many equal tokens are taken to share a system prompt.
_MIN_SHARED_PREFIX = 256


def by_shared_prefix(
    ids_of: Callable[[int], np.ndarray], indexes: Iterable[int]
) -> Iterator[tuple[np.ndarray, int]]:
    """Sort sequences by their system prompt. Yield each set's indexes, and the tokens it shares.

    `ids_of` returns the token ids of the sequence with an index. The sequences that share their
    prompt with no other form one set, with 0 tokens.
    """
    unshared = []
    indexes_by_start = defaultdict(list)
    for index in indexes:
        start = ids_of(index)[:_MIN_SHARED_PREFIX]
        if len(start) == _MIN_SHARED_PREFIX:
            indexes_by_start[short_hash(start.tobytes())].append(index)
        else:
            unshared.append(index)
    for first, *others in indexes_by_start.values():
        if not others:
            unshared.append(first)
            continue
        prefix = ids_of(first)
        for index in others:
            prefix = prefix[: shared_length(prefix, ids_of(index))]
        yield np.array([first, *others]), len(prefix)
    yield np.array(unshared, np.int64), 0


def shared_prefix_lengths(ids_of: Callable[[int], np.ndarray], count: int) -> list[int]:
    """Return the length of the system prompt of each of `count` sequences, or 0 if no other has it.

    `ids_of` returns the token ids of the sequence with an index.
    """
    lengths = np.zeros(count, np.int64)
    for indexes, length in by_shared_prefix(ids_of, range(count)):
        lengths[indexes] = length
    return [int(length) for length in lengths]
