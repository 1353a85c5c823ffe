"""Choosing the next token, on the device.

A draw depends on its request's seed and its position alone, and not on the rest of the batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncdflash.ops.hashing import mix
from asyncdflash.ops.logits import TiledLogits
from asyncdflash.runtime.streams import upload
from asyncdflash.target.scheduler import Request

# Finite, so that a tile that is all excluded still has a logsumexp.
_EXCLUDED = -1e30
_SORTED_ROWS = 64


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 is greedy. The filters apply in this order, as in transformers.

    The penalties come before them, as in vLLM: that for repetition counts the prompt's tokens too.
    """

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0

    @classmethod
    def of(cls, generation: Any, temperature: float | None) -> "Sampling":
        """As a target's generation config asks, at another temperature if one is given."""
        if temperature is None:
            own = 1 if generation.temperature is None else generation.temperature
            temperature = own if generation.do_sample else 0
        names = ("top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty")
        return cls(temperature, **{x: value for x in names if (value := getattr(generation, x, 0))})

    def choose(self, logits: Tensor, keys: Tensor) -> Tensor:
        """[count, vocabulary] to tokens [count]. Each draw's noise is a hash of its key."""
        if self.temperature == 0:
            return logits.argmax(-1)
        if 0 < self.top_k < logits.shape[1]:
            logits, ids = TiledLogits.of(logits).topk(self.top_k)
            return ids.gather(1, _gumbel_max(self._filtered(logits, True), keys, ids))[:, 0]
        # First a tile, and then a token in it: only they need noise.
        tiles = TiledLogits.of(self._filtered(logits, False))
        numbers = torch.arange(tiles.maxima.shape[1], device=logits.device)
        ids, scores = (x[:, 0] for x in tiles.open(_gumbel_max(tiles.logsumexps(), keys, ~numbers)))
        return ids.gather(1, _gumbel_max(scores, keys, ids))[:, 0]

    def probabilities(self, logits: Tensor) -> Tensor:
        """Those with which `choose` draws, at a temperature above 0."""
        if not 0 < self.top_k < logits.shape[1]:
            return self._filtered(logits, False).softmax(-1)
        best, ids = TiledLogits.of(logits).topk(self.top_k)
        shares = self._filtered(best, True).softmax(-1)
        return shares.new_zeros(logits.shape).scatter_(1, ids, shares)

    def likeliest(self, logits: Tensor, most: int) -> tuple[Tensor, Tensor]:
        """The best tokens [count, at most `most`], and their chances if there were no others."""
        count = min(most, self.top_k or most, logits.shape[1]) if self.temperature else 1
        logits, ids = TiledLogits.of(logits).topk(count)
        return ids, (self._filtered(logits, True) if self.temperature else logits).softmax(-1)

    def _filtered(self, logits: Tensor, descending: bool) -> Tensor:
        scores = logits.float() / self.temperature
        if self.top_p < 1:
            parts = [scores] if descending else scores.split(_SORTED_ROWS)
            ranked = (x if descending else x.sort(descending=True).values for x in parts)
            scores.masked_fill_(scores < torch.cat([*map(self._least, ranked)]), _EXCLUDED)
        if self.min_p > 0:
            least = scores.amax(-1, keepdim=True) + float(np.log(self.min_p))
            scores.masked_fill_(scores < least, _EXCLUDED)
        return scores

    def _least(self, ranked: Tensor) -> Tensor:
        """The lowest of descending scores that `top_p` keeps."""
        before = (ranked.softmax(-1).cumsum(-1)[:, :-1] < self.top_p).sum(-1, keepdim=True)
        return ranked.gather(1, before)


def uniform(keys: Tensor) -> Tensor:
    """A hash of each, strictly between 0 and 1."""
    return ((mix(keys) >> 41) + (2**22 + 0.5)) / 2**23


def gumbel(keys: Tensor) -> Tensor:
    return -(-uniform(keys).log()).log()


def _gumbel_max(scores: Tensor, keys: Tensor, ids: Tensor) -> Tensor:
    """A draw [count, 1] from each softmax. Unlike with a cumulative sum, rounding in the scores
    changes it only where the two best all but tie."""
    return (scores + gumbel(keys[:, None] + ids)).argmax(-1, keepdim=True)


class Sampler:
    """Keeps the `tokens` [rows, length] of the sequences in flight on the device."""

    def __init__(self, sampling: Sampling, rows: int, length: int, device: torch.device) -> None:
        self.sampling = sampling
        self.tokens = torch.zeros(rows, length, dtype=torch.long, device=device)
        self.prompt_lengths, self._seeds = torch.zeros(2, rows, dtype=torch.long, device=device)

    def put(self, rows: Sequence[int], requests: Sequence[Request]) -> None:
        longest = max(len(request) for request in requests)
        lines = np.zeros((len(rows), 3 + longest), np.int64)
        for line, row, x in zip(lines, rows, requests, strict=True):
            line[: 3 + len(x)] = [row, len(x.prompt), x.seed, *x.prompt, *x.reply]
        sent = upload(lines, self.tokens.device)
        self.prompt_lengths[sent[:, 0]], self._seeds[sent[:, 0]] = sent[:, 1], mix(sent[:, 2])
        self.tokens[sent[:, 0], :longest] = sent[:, 3:]

    def sample(self, logits: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        """The tokens [count] that follow those at `positions` of `rows`, from their logits."""
        keys = self.keys(rows, positions) if self.sampling.temperature else positions
        return self.sampling.choose(self._penalised(logits, rows, positions), keys)

    def probabilities(self, logits: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        """Those [count, vocabulary] with which `sample` draws."""
        return self.sampling.probabilities(self._penalised(logits, rows, positions))

    def keys(self, rows: Tensor, positions: Tensor, stream: int = 0) -> Tensor:
        """Of the random numbers at `positions` of `rows`. Streams are independent."""
        return mix(self._seeds[rows] + positions + (stream << 32))

    def _penalised(self, logits: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        sampling, size = self.sampling, logits.shape[1]
        index = torch.arange(self.tokens.shape[1], device=rows.device)

        def seen(first: Tensor | int) -> Tensor:
            counted = (index >= first) & (index <= positions[:, None])
            marks = logits.new_zeros(len(logits), size + 1, dtype=torch.bool)
            return marks.scatter_(1, torch.where(counted, self.tokens[rows], size), True)[:, :size]

        if (factor := sampling.repetition_penalty) != 1:
            logits = logits.float()
            logits = torch.where(
                seen(0), (logits * factor).where(logits < 0, logits / factor), logits
            )
        if sampling.presence_penalty:
            logits = logits - sampling.presence_penalty * seen(self.prompt_lengths[rows, None])
        return logits
