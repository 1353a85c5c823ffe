"""Measuring a drafter by real decoding, beside plain decoding of the same prompts."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import torch

from asyncdflash.drafter.dflash import DFlash
from asyncdflash.drafter.head import FrozenHead
from asyncdflash.eval.speculative import decode_plainly, speculate, until_end
from asyncdflash.target.model import Target
from asyncdflash.target.sampler import Sampling

_WARM_UP_TOKENS = 4
_TIMED_PASSES = 7


@dataclass
class Decoded:
    """The replies of one way of decoding, each as the pieces that its passes gave.

    A reply's first piece comes from the prompt's own pass, which drafting leaves as it is, and so
    counts in no figure. `passes` has the seconds of a few more, by the block size verified.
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


def measure(
    target: Target,
    drafter: DFlash,
    prompts: list[list[int]],
    limit: int,
    sampling: Sampling,
    drafted: Decoded,
    plain: Decoded | None,
) -> Iterator[int]:
    """Decode each prompt speculatively and, if asked, plainly; keep yielding how many are done."""
    head = FrozenHead.of(target, drafter.config, target.device, drafter.fc.weight.dtype)
    choose = partial(sampling.choose, generator=torch.Generator(target.device).manual_seed(0))
    tensors = [torch.tensor(ids, device=target.device) for ids in prompts]
    draft = partial(speculate, target, drafter, head, choose=choose)

    def decode(prompt: torch.Tensor, limit: int, *results: Decoded | None) -> Iterator[None]:
        ways = (decode_plainly(target, prompt, choose), draft(prompt))
        for result, pieces in zip(results, ways, strict=True):
            if result is not None:
                yield from result.take(until_end(pieces, limit, target.spec.end_ids))

    # The first calls of a kernel are slow, and belong to neither side.
    yield from (0 for _ in decode(tensors[0], _WARM_UP_TOKENS, Decoded(), Decoded()))
    for done, prompt in enumerate(tensors):
        yield from (done for _ in decode(prompt, limit, plain, drafted))
    whole = drafter.config.block_size
    sizes = [size for size in (2, 4, 8) if size < whole] + [whole]
    # In turns, so that a machine's changing load falls on all sizes alike.
    rivals = {size: draft(tensors[0], size=size) for size in sizes if plain}
    for _ in range(_TIMED_PASSES):
        for size, pieces in rivals.items():
            began = time.perf_counter()
            next(pieces)
            drafted.passes[size].append(time.perf_counter() - began)
            yield len(prompts) - 1
    yield len(prompts)
