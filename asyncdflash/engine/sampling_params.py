"""The sampling parameters, and what each of them does to logits."""

import math
from dataclasses import asdict, dataclass, fields
from typing import Any

import torch
from torch import Tensor

from asyncdflash.engine.noise import gumbel_argmax
from asyncdflash.ops.logits import TiledLogits
from asyncdflash.ops.top_p import sorted_top_p_cutoff, top_p_cutoff

# Finite, so that a tile of the vocabulary whose tokens are all masked still has a logsumexp.
_MASKED_LOGIT = -1e30
# Seeds sent to a server stay below this: llama.cpp's seed has 32 bits, and a retry adds to it.
_SERVER_SEED_LIMIT = 2**31
# llama.cpp penalises only the last 64 tokens unless told otherwise.
_LLAMA_CPP_PENALTY_WINDOW = 32768


@dataclass(frozen=True)
class SamplingParams:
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
    def from_generation_config(cls, generation: Any, temperature: float | None) -> "SamplingParams":
        """Read the parameters from a model's generation config. A `temperature` overrides its own.

        Like vLLM, this samples with a config's parameters whatever its `do_sample` says.
        A config that says nothing of sampling is greedy.
        """
        values = {field.name: getattr(generation, field.name, None) for field in fields(cls)}
        stated: dict[str, Any] = {
            name: value for name, value in values.items() if value is not None
        }
        if temperature is None:
            implies_sampling = generation.do_sample or stated.keys() & {"top_k", "top_p", "min_p"}
            temperature = stated.get("temperature", 1.0 if implies_sampling else 0.0)
        stated["temperature"] = temperature
        stated["top_k"] = max(stated.get("top_k", 0), 0)  # Both 0 and -1 turn it off.
        return cls(**stated)

    @property
    def has_penalties(self) -> bool:
        """Whether any of the three penalties is on."""
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    def request_fields(self, seed: int) -> dict[str, Any]:
        """Return the sampling fields of an HTTP request to vLLM, SGLang or llama.cpp.

        Every parameter is named, because each server fills in other defaults.
        """
        request = asdict(self)
        request["top_k"] = self.top_k or -1  # SGLang refuses 0.
        request["seed"] = seed % _SERVER_SEED_LIMIT
        # llama.cpp has its own names, and by default filters before it applies the temperature.
        request["samplers"] = ["penalties", "temperature", "min_p", "top_k", "top_p"]
        request["repeat_penalty"] = self.repetition_penalty
        if self.has_penalties:
            request["repeat_last_n"] = _LLAMA_CPP_PENALTY_WINDOW
        return request

    def apply_penalties(
        self, logits: Tensor, token_ids: Tensor, context_mask: Tensor, reply_mask: Tensor
    ) -> Tensor:
        """Apply the repetition, presence and frequency penalties to `logits` [n, vocab].

        `token_ids` and both masks are [n, length]. `context_mask` marks the prompt and the reply so
        far, which the repetition penalty counts. `reply_mask` marks only the reply so far, which
        the other two count.
        """
        vocab_size = logits.shape[1]

        def occurs(mask: Tensor) -> Tensor:
            """Return [n, vocab]: whether each token occurs where `mask` [n, length] is True."""
            # Positions outside the mask write to an extra column, which is then cut off.
            found = logits.new_zeros(len(logits), vocab_size + 1, dtype=torch.bool)
            return found.scatter_(1, torch.where(mask, token_ids, vocab_size), True)[:, :vocab_size]

        if self.repetition_penalty != 1:
            logits = logits.float()
            penalty = self.repetition_penalty
            lowered = torch.where(logits < 0, logits * penalty, logits / penalty)
            logits = torch.where(occurs(context_mask), lowered, logits)
        if self.presence_penalty:
            logits = logits - self.presence_penalty * occurs(reply_mask)
        if self.frequency_penalty:
            counts = logits.new_zeros(logits.shape, dtype=torch.float32)
            counts.scatter_add_(1, torch.where(reply_mask, token_ids, 0), reply_mask.float())
            logits = logits - self.frequency_penalty * counts
        return logits

    def sample_at(self, logits: Tensor, noise_keys: Tensor, temperature: float | Tensor) -> Tensor:
        """Sample a token [n] from each row of `logits` [n, vocab], after temperature and filters.

        A row's randomness is a hash of its int64 key in `noise_keys` [n].
        `temperature` is above 0. If it is a tensor, one compilation serves every temperature.
        """
        if 0 < self.top_k < logits.shape[1]:
            logits, token_ids = TiledLogits.of(logits).topk(self.top_k)
            top_logits = self._scale_and_filter(logits, temperature, is_sorted=True)
            column = gumbel_argmax(top_logits, noise_keys, token_ids)
            return token_ids.gather(1, column)[:, 0]
        # Sample a tile of the vocabulary and then a token in it, so that few entries need noise.
        tiles = TiledLogits.of(self._scale_and_filter(logits, temperature, is_sorted=False))
        tile_ids = torch.arange(tiles.maxima.shape[1], device=logits.device)
        # Negative ids keep the tiles' noise independent of the tokens'.
        tile = gumbel_argmax(tiles.logsumexps(), noise_keys, ~tile_ids)
        token_ids, tile_logits = (part[:, 0] for part in tiles.gather_tiles(tile))
        return token_ids.gather(1, gumbel_argmax(tile_logits, noise_keys, token_ids))[:, 0]

    def probabilities(self, logits: Tensor) -> Tensor:
        """Turn `logits` [n, vocab] into the distribution [n, vocab] that `sample_at` draws from.

        The temperature must be above 0.
        """
        if not 0 < self.top_k < logits.shape[1]:
            return self._scale_and_filter(logits, self.temperature, is_sorted=False).softmax(-1)
        top_logits, token_ids = TiledLogits.of(logits).topk(self.top_k)
        top_probs = self._scale_and_filter(top_logits, self.temperature, is_sorted=True).softmax(-1)
        return top_probs.new_zeros(logits.shape).scatter_(1, token_ids, top_probs)

    def top_tokens(self, logits: Tensor, max_tokens: int) -> tuple[Tensor, Tensor]:
        """Return the likeliest tokens of `logits` [n, vocab], and their sampling probabilities.

        Both are [n, k], with k at most `max_tokens`, and 1 if greedy. The probabilities are
        normalised over those k tokens.
        """
        k = min(max_tokens, self.top_k or max_tokens, logits.shape[1]) if self.temperature else 1
        logits, token_ids = TiledLogits.of(logits).topk(k)
        if self.temperature:
            logits = self._scale_and_filter(logits, self.temperature, is_sorted=True)
        return token_ids, logits.softmax(-1)

    def _scale_and_filter(
        self, logits: Tensor, temperature: float | Tensor, *, is_sorted: bool
    ) -> Tensor:
        """Divide `logits` [n, k] by the temperature, and mask what min-p and top-p exclude.

        `is_sorted` says that each row already descends, so that top-p need not sort it.
        """
        scaled = logits.float() / temperature
        if self.min_p > 0:
            min_p_cutoff = scaled.amax(-1, keepdim=True) + math.log(self.min_p)
            scaled.masked_fill_(scaled < min_p_cutoff, _MASKED_LOGIT)
        if self.top_p < 1:
            find_cutoff = sorted_top_p_cutoff if is_sorted else top_p_cutoff
            scaled.masked_fill_(scaled < find_cutoff(scaled, self.top_p), _MASKED_LOGIT)
        return scaled
