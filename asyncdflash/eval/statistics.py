"""From the passes of speculative decoding to acceptance lengths, each with its interval."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from statistics import median
from typing import TypeVar

import numpy as np

from asyncdflash.events import Acceptance

K = TypeVar("K", str, int)

_RESAMPLES = 2000
_SHORTEST_CONTEXT = 128


@dataclass
class Decoded:
    """The replies of one way of decoding, each as the pieces that its passes gave.

    A reply's first piece comes from the prompt's own pass, which drafting leaves as it is, and so
    counts in no statistic. `passes` has the seconds of a few more, by the block size verified.
    """

    pieces: list[list[list[int]]] = field(default_factory=list)
    seconds: float = 0
    passes: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))

    @property
    def replies(self) -> list[list[int]]:
        return [list(chain(*reply)) for reply in self.pieces]

    @property
    def gains(self) -> list[int]:
        return [len(piece) for reply in self.pieces for piece in reply[1:]]

    @property
    def rate(self) -> float:
        """Tokens a second."""
        return self.seconds and sum(self.gains) / self.seconds

    @property
    def acceptance_length(self) -> float:
        return sum(self.gains) / len(self.gains) if self.gains else 1.0

    def reached(self, slot: int) -> float:
        """The share of the passes that accepted the proposal in this slot."""
        return sum(gain > slot for gain in self.gains) / max(len(self.gains), 1)

    def take(self, pieces: Iterator[list[int]]) -> Iterator[None]:
        self.pieces.append([next(pieces)])
        began = time.perf_counter()
        for piece in pieces:
            self.seconds += time.perf_counter() - began
            self.pieces[-1].append(piece)
            yield
            began = time.perf_counter()


def estimate(replies: Sequence[Sequence[int]]) -> Acceptance:
    """Of each reply's gains. A reply's passes are alike, so whole replies are resampled."""
    totals = np.array([(sum(gains), len(gains)) for gains in replies if gains]).reshape(-1, 2)
    tokens, passes = totals.sum(0).tolist()
    low = high = None
    if len(totals) > 1:
        generator = np.random.default_rng(0)
        drawn = (generator.choice(totals, len(totals)).sum(0) for _ in range(_RESAMPLES))
        low, high = np.quantile([x / y for x, y in drawn], [0.025, 0.975]).tolist()
    return Acceptance(length=tokens / passes if passes else 1.0, low=low, high=high, passes=passes)


def overall(drafted: Decoded) -> Acceptance:
    return estimate([list(map(len, reply[1:])) for reply in drafted.pieces])


def by_source(drafted: Decoded, sources: Sequence[str]) -> dict[str, Acceptance]:
    return _grouped(
        (sources[number], number, len(piece))
        for number, reply in enumerate(drafted.pieces)
        for piece in reply[1:]
    )


def by_context(drafted: Decoded, prompt_lengths: Sequence[int]) -> dict[str, Acceptance]:
    """By the tokens before a pass, in ranges that double."""

    def passes() -> Iterator[tuple[int, int, int]]:
        for number, reply in enumerate(drafted.pieces):
            length = prompt_lengths[number] + len(reply[0])
            for piece in reply[1:]:
                yield max(1 << length.bit_length(), _SHORTEST_CONTEXT), number, len(piece)
                length += len(piece)

    return {
        f"{stop // 2 * (stop > _SHORTEST_CONTEXT)}-{stop - 1}": acceptance
        for stop, acceptance in _grouped(passes()).items()
    }


def best_block_size(drafted: Decoded) -> int:
    """The one with the most tokens a second, were each pass's gain cut to it."""
    gains = drafted.gains

    def speed(size: int) -> float:
        return sum(min(gain, size) for gain in gains) / median(drafted.passes[size][1:])

    return max(drafted.passes, key=speed)


def _grouped(passes: Iterable[tuple[K, int, int]]) -> dict[K, Acceptance]:
    """Each pass is its group, its reply's number and its gain."""
    groups: dict[K, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for group, reply, gain in passes:
        groups[group][reply].append(gain)
    return {group: estimate(list(groups[group].values())) for group in sorted(groups)}
