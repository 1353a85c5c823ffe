"""Measuring a drafter by real decoding, beside plain decoding of the same prompts."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import torch

from asyncdflash.model.decoding import decode_plainly, speculate, until_end
from asyncdflash.model.drafter import Drafter
from asyncdflash.model.sampling import Sampling
from asyncdflash.model.target import Target

_WARM_UP_TOKENS = 4


@dataclass
class Decoded:
    """The replies of one way of decoding. `gains` has each pass's tokens after the prompt's."""

    replies: list[list[int]] = field(default_factory=list)
    gains: list[int] = field(default_factory=list)
    seconds: float = 0

    @property
    def rate(self) -> float:
        """Tokens a second, without the prompts' own passes, which drafting leaves as they are."""
        return self.seconds and sum(self.gains) / self.seconds

    @property
    def acceptance_length(self) -> float:
        return sum(self.gains) / len(self.gains) if self.gains else 1.0

    def reached(self, slot: int) -> float:
        """The share of the passes that accepted the proposal in this slot."""
        return sum(gain > slot for gain in self.gains) / max(len(self.gains), 1)

    def take(self, pieces: Iterator[list[int]]) -> Iterator[None]:
        self.replies.append(next(pieces))
        began = time.perf_counter()
        for piece in pieces:
            self.seconds += time.perf_counter() - began
            self.replies[-1] += piece
            self.gains.append(len(piece))
            yield
            began = time.perf_counter()


def measure(
    target: Target,
    drafter: Drafter,
    prompts: list[list[int]],
    limit: int,
    sampling: Sampling,
    drafted: Decoded,
    plain: Decoded | None,
) -> Iterator[int]:
    """Decode each prompt speculatively and, if asked, plainly; keep yielding how many are done."""
    borrowed = target.lend(drafter.config, target.device, drafter.fc.weight.dtype)
    choose = partial(sampling.choose, generator=torch.Generator(target.device).manual_seed(0))

    def decode(ids: list[int], limit: int, *results: Decoded | None) -> Iterator[None]:
        prompt = torch.tensor(ids, device=target.device)
        plainly = decode_plainly(target, prompt, choose)
        speculatively = speculate(target, drafter, borrowed, prompt, choose)
        for result, pieces in zip(results, (plainly, speculatively), strict=True):
            if result is not None:
                yield from result.take(until_end(pieces, limit, target.spec.end_ids))

    # The first calls of a kernel are slow, and belong to neither side.
    yield from (0 for _ in decode(prompts[0], _WARM_UP_TOKENS, Decoded(), Decoded()))
    for done, ids in enumerate(prompts):
        yield from (done for _ in decode(ids, limit, plain, drafted))
    yield len(prompts)
