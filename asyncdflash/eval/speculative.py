"""Decoding one prompt, plainly and speculatively, on the target's stock attention and cache."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor

from asyncdflash.drafter.dflash import DFlash
from asyncdflash.drafter.head import FrozenHead
from asyncdflash.drafter.layers import LayerCache
from asyncdflash.ops.attention import make_mask
from asyncdflash.target.model import Target, tapping
from asyncdflash.target.scheduler import Choose, cut_reply


class Verifier:
    """The target's side of one sequence. Tokens are 1-dimensional throughout."""

    def __init__(self, target: Target, taps: tuple[int, ...] = ()) -> None:
        self._target = target
        self._taps = taps
        self._cache = target.new_cache()

    def read(self, tokens: Tensor, logits: int = 1) -> tuple[Tensor, list[Tensor]]:
        """Append tokens; return the last few logits, and each tap [1, tokens, width]."""
        with tapping(self._target.layers, self._taps) as taps:
            return self._target.logits(tokens[None], self._cache, logits)[0], taps

    def verify(self, block: Tensor, choose: Choose) -> tuple[Tensor, list[Tensor]]:
        """Keep the anchor and the proposals that the target would have chosen itself.

        Returns the tokens gained, of which the last is the next anchor, and the kept tokens' taps.
        When it samples, this is rejection sampling for proposals that were made with certainty.
        """
        # A recurrent state cannot be cut back, so it is restored, and reads the kept tokens again.
        before = copy.deepcopy(self._cache) if self._target.spec.other_layers else None
        if before is None:
            self._cache.activate_past_recording()
        logits, taps = self.read(block, len(block))
        chosen = choose(logits)
        kept = 1 + int((block[1:] == chosen[:-1]).cumprod(0).sum())
        if before is None:
            self._cache.crop(kept - len(block))
        elif kept < len(block):
            self._cache = before
            self.read(block[:kept])
        return chosen[:kept], [tap[:, :kept] for tap in taps]


class Proposer:
    """The drafter's side of one sequence."""

    def __init__(self, drafter: DFlash, head: FrozenHead) -> None:
        self._drafter = drafter
        self._head = head
        self._pasts = [LayerCache() for _ in drafter.layers]
        self._length = 0

    def propose(self, taps: list[Tensor], anchor: Tensor) -> Tensor:
        """Take in the taps of the tokens up to the anchor [1]; return the next [block - 1]."""
        states = self.states(taps, anchor)[None]
        return self._drafter.propose(states, self._head.logits(states), anchor)[0]

    def states(self, taps: list[Tensor], anchor: Tensor) -> Tensor:
        """Those [block - 1, width] that `propose` chooses from."""
        config = self._drafter.config
        context = torch.cat([x.to(anchor.device) for x in taps], -1)[0]
        first, self._length = self._length, self._length + len(context)
        keys = self._length + config.block_size
        positions = torch.arange(first, keys, device=anchor.device)
        masks = {}
        for kind in set(config.layer_masks):
            start, stop = kind.span(positions[None, -config.block_size :])
            masks[kind] = make_mask(start[None], stop[None], keys, flex=False)
        slots = self._head.embed(anchor)
        states: Tensor = self._drafter(
            context.to(slots.dtype), slots, positions, masks, self._pasts
        )
        return states[0, self._drafter.first_slot :]


def decode_plainly(target: Target, prompt: Tensor, choose: Choose) -> Iterator[list[int]]:
    """Yield the reply without end, a token at a time."""
    verifier, token = Verifier(target), prompt
    while True:
        token = choose(verifier.read(token)[0])
        yield token.tolist()


def speculate(
    target: Target,
    drafter: DFlash,
    head: FrozenHead,
    prompt: Tensor,
    choose: Choose,
    size: int | None = None,
) -> Iterator[list[int]]:
    """Yield the reply without end: its first token, and then what each verification gains.

    With a `size`, only so many of a block's slots are verified.
    """
    verifier, proposer = Verifier(target, drafter.config.taps), Proposer(drafter, head)
    logits, taps = verifier.read(prompt)
    gained = choose(logits)
    while True:
        yield gained.tolist()
        anchor = gained[-1:]
        proposals = proposer.propose(taps, anchor)
        gained, taps = verifier.verify(torch.cat([anchor, proposals])[:size], choose)


def until_end(
    pieces: Iterator[list[int]], limit: int, end_ids: tuple[int, ...]
) -> Iterator[list[int]]:
    """Cut a reply after its end token, or at `limit` tokens."""
    for piece in pieces:
        piece = cut_reply(piece, limit, end_ids)
        limit -= len(piece)
        yield piece
        if limit == 0 or piece[-1] in end_ids:
            return
