"""Measuring a drafter by real decoding: acceptance on all prompts, and speed on a few."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain
from statistics import median

from asyncdflash.data.chat.loops import loop_start
from asyncdflash.engine.request import Request
from asyncdflash.engine.speculative import SpeculativeEngine

_TIMED_PROMPTS = 4
# The engine steps that are timed for each prompt and block size, by the type of device.
_TIMED_PASSES = {"cuda": 9, "cpu": 2}
_NO_LIMIT = 2**62


@dataclass
class Decoded:
    """The replies of one way of decoding, split by the target's forward passes.

    `pieces[i][j]` has the tokens that pass j added to reply i. Pass 0 is the prefill, which
    drafting does not change, so it counts in no result.
    `seconds[block_size]` has the time of one verification on each timed prompt.
    `later_turns` has the indexes of the replies that are of one conversation with the one before.
    `loops` counts the replies that have lost a loop at their end.
    """

    pieces: list[list[list[int]]] = field(default_factory=list)
    seconds: dict[int, list[float]] = field(default_factory=dict)
    later_turns: frozenset[int] = frozenset()
    loops: int = 0

    def without_loops(self, end_ids: Sequence[int]) -> "Decoded":
        """Cut each reply that lacks an end token where its loop, if any, begins to repeat."""
        kept = []
        loops = 0
        for pieces, reply in zip(self.pieces, self.replies, strict=True):
            start = loop_start(reply) if reply and reply[-1] not in end_ids else None
            loops += start is not None
            kept.append(pieces if start is None else _first_tokens(pieces, start))
        return replace(self, pieces=kept, loops=loops)

    @property
    def conversations(self) -> list[int]:
        """For each reply, the number of its conversation, from 1."""
        return list(accumulate(int(i not in self.later_turns) for i in range(len(self.pieces))))

    @property
    def replies(self) -> list[list[int]]:
        return [list(chain(*reply)) for reply in self.pieces]

    @property
    def gains_by_reply(self) -> list[list[int]]:
        """For each reply, the tokens that each verification added, the bonus token included."""
        return [[len(piece) for piece in reply[1:]] for reply in self.pieces]

    @property
    def gains_by_conversation(self) -> list[list[int]]:
        """For each conversation, the tokens that each verification of its replies added."""
        gains: dict[int, list[int]] = {}
        for conversation, of_reply in zip(self.conversations, self.gains_by_reply, strict=True):
            gains.setdefault(conversation, []).extend(of_reply)
        return list(gains.values())

    @property
    def gains(self) -> list[int]:
        """The tokens that each verification added, over all replies."""
        return list(chain(*self.gains_by_reply))

    @property
    def acceptance_length(self) -> float:
        """The mean tokens that a verification added, the bonus token included; 1 without any."""
        gains = self.gains
        return sum(gains) / len(gains) if gains else 1.0

    def acceptance_rate_at(self, slot: int) -> float:
        """Return the share of verifications that accepted draft token number `slot`, from 1."""
        gains = self.gains
        return sum(gain > slot for gain in gains) / max(len(gains), 1)


class Measurement:
    """Fills in `drafted` and `plain` by decoding the prompts on one engine.

    Each method is a generator that takes one engine step at a time, so that its executor can be
    interrupted. It yields the number of prompts that are done.

    `later_turns` is as in `Decoded`. Such a prompt reuses the cache of the one before it.
    """

    def __init__(
        self,
        engine: SpeculativeEngine,
        prompts: Sequence[list[int]],
        max_new_tokens: int,
        later_turns: frozenset[int] = frozenset(),
    ) -> None:
        self.drafted = Decoded(later_turns=later_turns)
        self.plain = Decoded()
        self._engine = engine
        self._prompts = prompts
        self._max_new_tokens = max_new_tokens
        self._block_size = engine.query_len

    def decode_with_drafter(self) -> Iterator[int]:
        """Decode all prompts with the drafter."""
        return self._decode(self._block_size, self.drafted)

    def decode_plainly(self) -> Iterator[int]:
        """Decode all prompts without the drafter."""
        return self._decode(1, self.plain)

    def time_steps(self) -> Iterator[int]:
        """Time an engine step at several block sizes, with a single sequence in the batch.

        Each timed prompt's median goes into `drafted.seconds`.
        """
        engine = self._engine
        block_sizes = _timed_block_sizes(self._block_size)
        for block_size in block_sizes:
            engine.warm_up(block_size, max_num_seqs=1)
            self.drafted.seconds[block_size] = []
        stride = max(1, len(self._prompts) // _TIMED_PROMPTS)
        for done, prompt in enumerate(self._prompts[::stride][:_TIMED_PROMPTS]):
            request = Request(prompt, max_tokens=_NO_LIMIT)
            engine.add([request])
            engine.step()  # This step includes the prefill, so it is not timed.
            timings: dict[int, list[float]] = {block_size: [] for block_size in block_sizes}
            # The sizes take turns, so that a change in the machine's load affects them all alike.
            for _ in range(_TIMED_PASSES[engine.graphs.device.type]):
                for block_size in block_sizes:
                    engine.query_len = block_size
                    start = time.perf_counter()
                    engine.step()
                    timings[block_size].append(time.perf_counter() - start)
                    yield done
            engine.scheduler.remove(request)
            for block_size in block_sizes:
                self.drafted.seconds[block_size].append(median(timings[block_size]))

    def _decode(self, block_size: int, result: Decoded) -> Iterator[int]:
        """Decode all conversations as one batch, and append the replies to `result`.

        A step verifies `block_size` tokens of each sequence, so 1 is plain decoding.
        """
        engine = self._engine
        requests = [
            Request(ids, self._max_new_tokens, engine.end_ids, seed)
            for seed, ids in enumerate(self._prompts)
        ]
        engine.query_len = block_size
        engine.warm_up()
        later_turns = self.drafted.later_turns
        next_turns = {requests[index - 1]: requests[index] for index in later_turns}
        for request, next_turn in next_turns.items():
            request.keeps_cache = True
            next_turn.follows = request
        engine.add(request for index, request in enumerate(requests) if index not in later_turns)
        finished_count = 0
        while not engine.idle:
            finished = engine.step()
            engine.add(next_turns[request] for request in finished if request in next_turns)
            finished_count += len(finished)
            yield finished_count
        for request in requests:
            ends_and_gains = zip(
                accumulate(request.tokens_per_step), request.tokens_per_step, strict=True
            )
            result.pieces.append([request.reply[end - gain : end] for end, gain in ends_and_gains])


def _first_tokens(pieces: list[list[int]], count: int) -> list[list[int]]:
    """Return a reply's pieces as they would be if it had been limited to `count` tokens."""
    starts = accumulate(map(len, pieces), initial=0)
    pairs = zip(starts, pieces, strict=False)
    return [piece[: count - start] for start, piece in pairs if start < count]


def longest_reply(max_new_tokens: int, block_size: int) -> int:
    """Return the most tokens that a `Measurement` generates for one prompt, to size the KV cache.

    The timed steps ignore `max_new_tokens`, and so may go past it.
    """
    timed_tokens = 1 + max(_TIMED_PASSES.values()) * sum(_timed_block_sizes(block_size))
    return max(max_new_tokens, timed_tokens)


def _timed_block_sizes(full_block_size: int) -> list[int]:
    """Return the block sizes to time, in rising order. A size of 1 is plain decoding."""
    return [size for size in (1, 2, 4, 8) if size < full_block_size] + [full_block_size]
