"""The target's distribution as the label, from its final states and the head that both share."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from asyncdflash.config.settings import Settings
from asyncdflash.drafter.dflash import Distribution, TargetLogits
from asyncdflash.drafter.head import FrozenHead
from asyncdflash.engine.sampler import Sampling
from asyncdflash.ops.logits import cap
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

    def __call__(self, final: Tensor, tokens: Tensor, anchors: Tensor, count: int) -> Distribution:
        """For the `count` tokens after each anchor.

        `final` is [row, width]. `tokens` [2, row] and `anchors` [3, places] are as in a `Row`.
        """
        places = anchors[0, :, None] + torch.arange(count, device=anchors.device)
        places = places.clamp(max=len(final) - 1)
        sampling, multiplier, softcap = self._distillation
        spans = _spans(tokens[1], anchors) if sampling.penalises else None
        # Blocks overlap, so a row usually has fewer tokens than labels.
        if len(final) <= places.numel():
            ids, shares = (x[places] for x in self._after(final, tokens[0], spans))
        else:
            chosen = places.flatten()
            found = self._after(final[chosen], tokens[0], None if spans is None else spans[chosen])
            ids, shares = (x.unflatten(0, places.shape) for x in found)
        logits = TargetLogits(final, places, self._head, multiplier, softcap)
        return Distribution(ids, shares, logits)

    def _after(self, states: Tensor, ids: Tensor, spans: Tensor | None) -> list[Tensor]:
        count = math.ceil(len(states) * len(self._head) / CHUNK_LOGITS[states.device.type])
        if spans is None:
            chunks = [self._run_chunk(chunk) for chunk in states.chunk(count)]
        else:
            pairs = zip(states.chunk(count), spans.chunk(count), strict=True)
            chunks = [self._run_chunk(chunk, (ids, own_spans)) for chunk, own_spans in pairs]
        return [torch.cat(each) for each in zip(*chunks, strict=True)]

    def _chunk(
        self, states: Tensor, context: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """For penalties, `context` has the row's ids [row] and these states' spans [states, 3]."""
        sampling, multiplier, softcap = self._distillation
        logits = cap(F.linear(states, self._head).float(), multiplier, softcap)
        if context is not None:
            ids, spans = context
            sample_start, reply_start, last = spans[:, :, None].unbind(1)
            index = torch.arange(len(ids), device=ids.device)
            seen = (index >= sample_start) & (index <= last)
            written = seen & (index >= reply_start)
            logits = sampling.penalise(logits, ids.expand_as(seen), seen, written)
        return sampling.likeliest(logits, LIKELIEST)


def _spans(positions: Tensor, anchors: Tensor) -> Tensor:
    """[row, 3]: where each token's sample starts, where its reply starts, and its own index.

    A reply's start is right for every token at or after one of that reply's anchors.
    """
    index = torch.arange(len(positions), device=positions.device)
    at_anchors = torch.zeros_like(index).scatter(0, anchors[0], anchors[0] - anchors[2])
    return torch.stack([index - positions, at_anchors.cummax(0).values, index], 1)
