"""The target's distribution as the label, from its final states and the head that both share."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from asyncdflash.drafter.dflash import Distribution, TargetLogits
from asyncdflash.drafter.head import FrozenHead
from asyncdflash.ops.logits import cap
from asyncdflash.settings import Settings
from asyncdflash.target.sampler import Sampling
from asyncdflash.target.spec import TargetSpec
from asyncdflash.train.loss import CHUNK_LOGITS

# The target's likeliest tokens, among which all of a label's probability is shared.
LIKELIEST = 8


class Distillation(NamedTuple):
    """How the raw output of the target's head becomes the distribution that is served."""

    sampling: Sampling
    multiplier: float = 1
    softcap: float | None = None

    @classmethod
    def of(cls, settings: Settings, spec: TargetSpec) -> Self | None:
        """None if the run learns from the samples' own tokens.

        By default a greedy target's does: its replies are its argmax already.
        """
        sampling = Sampling.of(spec.generation, settings.generate.temperature)
        asked = settings.train.distill
        if not (sampling.temperature if asked is None else asked):
            return None
        return cls(sampling, spec.logit_multiplier, spec.logit_softcap)


class Teacher:
    """It works chunk by chunk, as the loss does, so a row's logits never exist at once.

    It takes the head's plain rows even in FP8, whose rounding would change the likeliest token.
    """

    def __init__(
        self,
        head: FrozenHead,
        distillation: Distillation,
        compile: Callable[[Any], Any] = lambda function: function,
    ) -> None:
        self._head, self._distillation = head.weight, distillation
        self._run_chunk = compile(self._chunk)

    def __call__(self, final: Tensor, anchors: Tensor, count: int) -> Distribution:
        """For the `count` tokens after each of `anchors`, which index `final` [row, width]."""
        places = anchors[:, None] + torch.arange(count, device=anchors.device)
        places = places.clamp(max=len(final) - 1)
        # Blocks overlap, so a row usually has fewer tokens than labels.
        if len(final) <= places.numel():
            tokens, shares = (x[places] for x in self._after(final))
        else:
            found = self._after(final[places.flatten()])
            tokens, shares = (x.unflatten(0, places.shape) for x in found)
        _, multiplier, softcap = self._distillation
        logits = TargetLogits(final, places, self._head, multiplier, softcap)
        return Distribution(tokens, shares, logits)

    def _after(self, states: Tensor) -> list[Tensor]:
        count = math.ceil(len(states) * len(self._head) / CHUNK_LOGITS[states.device.type])
        chunks = [self._run_chunk(chunk) for chunk in states.chunk(count)]
        return [torch.cat(each) for each in zip(*chunks, strict=True)]

    def _chunk(self, states: Tensor) -> tuple[Tensor, Tensor]:
        sampling, multiplier, softcap = self._distillation
        logits = cap(F.linear(states, self._head).float(), multiplier, softcap)
        return sampling.likeliest(logits, LIKELIEST)
