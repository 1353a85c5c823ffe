"""Choosing the next token, on the device.

A draw depends on its request's seed and its position alone, and not on the rest of the batch.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncdflash.engine.scheduler import Request
from asyncdflash.ops.hashing import mix
from asyncdflash.ops.logits import TiledLogits
from asyncdflash.runtime.streams import upload

# Finite, so that a tile that is all excluded still has a logsumexp.
_EXCLUDED = -1e30
_SORTED_ROWS = 64
# llama.cpp's seed has 32 bits, and a retry adds to it.
_SERVER_SEEDS = 2**31
# llama.cpp penalises only the last 64 tokens unless told otherwise.
_LLAMA_PENALTY_WINDOW = 32768


@dataclass(frozen=True)
class Sampling:
    """vLLM's sampling parameters, with its defaults for all but the temperature. 0 is greedy.

    They apply in vLLM's order: the penalties, the temperature, min-p, top-k and top-p.
    """

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0

    @classmethod
    def of(cls, generation: Any, temperature: float | None) -> "Sampling":
        """As a target's generation config asks, at another temperature if one is given.

        Like vLLM, this samples with a config's parameters whatever its `do_sample` says.
        A config that says nothing of sampling is greedy.
        """
        values = {field.name: getattr(generation, field.name, None) for field in fields(cls)}
        stated: dict[str, Any] = {name: x for name, x in values.items() if x is not None}
        if temperature is None:
            samples = generation.do_sample or stated.keys() & {"top_k", "top_p", "min_p"}
            temperature = stated.get("temperature", 1.0 if samples else 0.0)
        stated["temperature"] = temperature
        stated["top_k"] = max(stated.get("top_k", 0), 0)  # Both 0 and -1 turn it off.
        return cls(**stated)

    @property
    def penalises(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    def request_fields(self, seed: int) -> dict[str, Any]:
        """The fields of a request to vLLM, SGLang or llama.cpp.

        Every parameter is named, because each server fills in other defaults.
        """
        request = asdict(self)
        request["top_k"] = self.top_k or -1  # SGLang refuses 0.
        request["seed"] = seed % _SERVER_SEEDS
        # llama.cpp has its own names, and by default filters before it applies the temperature.
        request["samplers"] = ["penalties", "temperature", "min_p", "top_k", "top_p"]
        request["repeat_penalty"] = self.repetition_penalty
        if self.penalises:
            request["repeat_last_n"] = _LLAMA_PENALTY_WINDOW
        return request

    def penalise(self, logits: Tensor, tokens: Tensor, seen: Tensor, written: Tensor) -> Tensor:
        """Apply the penalties to `logits` [count, vocabulary].

        `tokens`, `seen` and `written` are [count, length]. `seen` marks the prompt and the reply
        so far, which the repetition penalty counts. `written` marks the reply, for the others.
        """
        size = logits.shape[1]

        def present(marked: Tensor) -> Tensor:
            marks = logits.new_zeros(len(logits), size + 1, dtype=torch.bool)
            return marks.scatter_(1, torch.where(marked, tokens, size), True)[:, :size]

        if self.repetition_penalty != 1:
            logits, factor = logits.float(), self.repetition_penalty
            lowered = torch.where(logits < 0, logits * factor, logits / factor)
            logits = torch.where(present(seen), lowered, logits)
        if self.presence_penalty:
            logits = logits - self.presence_penalty * present(written)
        if self.frequency_penalty:
            counts = logits.new_zeros(logits.shape, dtype=torch.float32)
            counts.scatter_add_(1, torch.where(written, tokens, 0), written.float())
            logits = logits - self.frequency_penalty * counts
        return logits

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
        if self.min_p > 0:
            least = scores.amax(-1, keepdim=True) + float(np.log(self.min_p))
            scores.masked_fill_(scores < least, _EXCLUDED)
        if self.top_p < 1:
            parts = [scores] if descending else scores.split(_SORTED_ROWS)
            ranked = (x if descending else x.sort(descending=True).values for x in parts)
            scores.masked_fill_(scores < torch.cat([*map(self._least, ranked)]), _EXCLUDED)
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
        if not self.sampling.penalises:
            return logits
        index = torch.arange(self.tokens.shape[1], device=rows.device)
        seen = index <= positions[:, None]
        written = seen & (index >= self.prompt_lengths[rows, None])
        return self.sampling.penalise(logits, self.tokens[rows], seen, written)
