"""Measuring a drafter by real decoding: all prompts at once for what it gains, a few for speed."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain
from statistics import median

from asyncdflash.engine.scheduler import Request
from asyncdflash.engine.speculative import SpeculativeEngine

_TIMED_PROMPTS = 4
_TIMED_PASSES = {"cuda": 9, "cpu": 2}


@dataclass
class Decoded:
    """The replies of one way of decoding, each as the pieces that its passes gave.

    A reply's first piece comes from the prompt's own pass, which drafting leaves as it is, and so
    counts in no result. `seconds` has those of a pass on each timed prompt, by the tokens verified.
    """

    pieces: list[list[list[int]]] = field(default_factory=list)
    seconds: dict[int, list[float]] = field(default_factory=dict)

    @property
    def replies(self) -> list[list[int]]:
        return [list(chain(*reply)) for reply in self.pieces]

    @property
    def gains(self) -> list[int]:
        return [len(piece) for reply in self.pieces for piece in reply[1:]]

    @property
    def acceptance_length(self) -> float:
        return sum(self.gains) / len(self.gains) if self.gains else 1.0

    def reached(self, slot: int) -> float:
        """The share of the passes that accepted the proposal in this slot."""
        return sum(gain > slot for gain in self.gains) / max(len(self.gains), 1)


class Measurement:
    """Each method is long work, and keeps yielding how many prompts are done."""

    def __init__(self, engine: SpeculativeEngine, prompts: Sequence[list[int]], limit: int) -> None:
        self.drafted, self.plain = Decoded(), Decoded()
        self._engine, self._prompts, self._limit = engine, prompts, limit
        self._block = engine.width

    def draft(self) -> Iterator[int]:
        return self._decode(self._block, self.drafted)

    def decode_plainly(self) -> Iterator[int]:
        return self._decode(1, self.plain)

    def time_passes(self) -> Iterator[int]:
        """One sequence at a time, as where speculation pays; plainly, and with several blocks."""
        engine, seconds = self._engine, self.drafted.seconds
        for size in block_sizes(self._block):
            engine.warm_up(size, sequences=1)
            seconds[size] = []
        step = max(1, len(self._prompts) // _TIMED_PROMPTS)
        for done, prompt in enumerate(self._prompts[::step][:_TIMED_PROMPTS]):
            engine.add([request := Request(prompt, limit=2**62)])
            engine.step()
            passes: dict[int, list[float]] = {size: [] for size in seconds}
            # In turns, so that a machine's changing load falls on all sizes alike.
            for _ in range(_TIMED_PASSES[engine.graphs.device.type]):
                for engine.width in passes:
                    began = time.perf_counter()
                    engine.step()
                    passes[engine.width].append(time.perf_counter() - began)
                    yield done
            engine.scheduler.remove(request)
            for size, each in passes.items():
                seconds[size].append(median(each))

    def _decode(self, width: int, decoded: Decoded) -> Iterator[int]:
        engine, done = self._engine, 0
        requests = [
            Request(ids, self._limit, engine.end_ids, seed)
            for seed, ids in enumerate(self._prompts)
        ]
        engine.width = width
        engine.warm_up()
        engine.add(requests)
        while not engine.idle:
            yield (done := done + len(engine.step()))
        for request in requests:
            ends = zip(accumulate(request.gains), request.gains, strict=True)
            decoded.pieces.append([request.reply[end - gain : end] for end, gain in ends])


def block_sizes(whole: int) -> list[int]:
    """Those that are timed. 1 is plain decoding."""
    return [size for size in (1, 2, 4, 8) if size < whole] + [whole]


def longest_reply(limit: int, block_size: int) -> int:
    """Of a measurement, whose timed passes have no limit."""
    return max(limit, 1 + max(_TIMED_PASSES.values()) * sum(block_sizes(block_size)))
