"""Choosing the next token."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 is greedy. The filters apply in this order, as in transformers."""

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0

    @classmethod
    def of(cls, generation: Any, temperature: float | None) -> "Sampling":
        """As a target's generation config asks, at another temperature if one is given."""
        if temperature is None:
            own = 1 if generation.temperature is None else generation.temperature
            temperature = own if generation.do_sample else 0
        return cls(temperature, generation.top_k or 0, generation.top_p or 1, generation.min_p or 0)

    def choose(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        """[..., vocabulary] to token ids [...]."""
        if self.temperature == 0:
            return logits.argmax(-1)
        ids, size = None, logits.shape[-1]
        if self.top_k > 0 or self.top_p < 1:
            logits, ids = logits.topk(min(self.top_k, size) if self.top_k > 0 else size)
        probabilities = (logits.float() / self.temperature).softmax(-1)
        if self.top_p < 1:
            probabilities *= probabilities.cumsum(-1) - probabilities < self.top_p
        if self.min_p > 0:
            probabilities *= probabilities >= self.min_p * probabilities.amax(-1, keepdim=True)
        # The Gumbel-max trick, which needs no sum.
        noise = torch.empty_like(probabilities).exponential_(generator=generator).clamp_(min=1e-30)
        chosen = (probabilities / noise).argmax(-1)
        return chosen if ids is None else ids.gather(-1, chosen[..., None])[..., 0]
