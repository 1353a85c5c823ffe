"""Distillation: the target's own next-token distribution as the drafter's label.

It is computed from the target's final hidden states, with the LM head that both models share.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from asyncdflash.config.settings import Settings
from asyncdflash.drafter.head import FrozenHead
from asyncdflash.drafter.loss_terms import TargetLogits, TeacherDistribution
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.ops.logits import scale_and_softcap
from asyncdflash.target.spec import TargetSpec
from asyncdflash.train.loss import CHUNK_LOGITS, LossConfig


class Distillation(NamedTuple):
    """The rules by which the raw output of the target's LM head becomes the served distribution.

    The logits are scaled by `multiplier`, soft-capped at `softcap`, and then go through `sampling`.
    """

    sampling: SamplingParams
    multiplier: float = 1
    softcap: float | None = None

    @classmethod
    def from_settings(cls, settings: Settings, spec: TargetSpec) -> Self | None:
        """Return the target's rules if the run distils, or None if it learns the samples' tokens.

        By default only a target that samples is distilled. A greedy one's replies are its argmax.
        """
        sampling = SamplingParams.from_generation_config(
            spec.generation, settings.generate.temperature
        )
        distills = settings.train.distill
        if distills is None:
            distills = sampling.temperature > 0
        if not distills:
            return None
        return cls(sampling, spec.logit_multiplier, spec.logit_softcap)


class Teacher:
    """The source of soft labels: the target's `top_k` likeliest tokens, with their probabilities.

    It works chunk by chunk, as the loss does, so a row's logits never exist at once. It uses the
    LM head's unquantised weight even in FP8, whose rounding would change the likeliest token.
    """

    def __init__(
        self,
        head: FrozenHead,
        distillation: Distillation,
        compile: Callable[[Any], Any] = lambda function: function,
        top_k: int = LossConfig.teacher_top_k,
    ) -> None:
        self._lm_head = head.weight
        self._distillation = distillation
        self._top_k = top_k
        self._run_chunk = compile(self._chunk)

    def __call__(
        self, final_states: Tensor, tokens: Tensor, anchors: Tensor, label_count: int
    ) -> TeacherDistribution:
        """Return the target's distributions [blocks, label_count, k] for each block's labels.

        `final_states` [length, hidden] are the input of the target's LM head. `tokens` [2, length]
        and `anchors` [3, blocks] are as in a `MicroBatch`.
        """
        sampling, multiplier, softcap = self._distillation
        # The index of the state that predicts each label: [blocks, label_count].
        indexes = anchors[0, :, None] + torch.arange(label_count, device=anchors.device)
        indexes = indexes.clamp(max=len(final_states) - 1)
        spans = _penalty_spans(tokens[1], anchors) if sampling.has_penalties else None
        # Blocks overlap, so a row usually has fewer tokens than labels. Compute whichever is less.
        if len(final_states) <= indexes.numel():
            top_ids, top_probs = self._top_tokens(final_states, tokens[0], spans)
            top_ids = top_ids[indexes]
            top_probs = top_probs[indexes]
        else:
            flat_indexes = indexes.flatten()
            top_ids, top_probs = self._top_tokens(
                final_states[flat_indexes],
                tokens[0],
                None if spans is None else spans[flat_indexes],
            )
            top_ids = top_ids.unflatten(0, indexes.shape)
            top_probs = top_probs.unflatten(0, indexes.shape)
        logits = TargetLogits(final_states, indexes, self._lm_head, multiplier, softcap)
        return TeacherDistribution(top_ids, top_probs, logits)

    def _top_tokens(self, states: Tensor, row_ids: Tensor, spans: Tensor | None) -> list[Tensor]:
        """Return the ids and probabilities [n, k] of the top tokens after `states` [n, hidden].

        Sampling penalties need `row_ids` [length], and each state's `spans` [n, 3] from
        `_penalty_spans`.
        """
        logit_count = len(states) * len(self._lm_head)
        chunk_count = math.ceil(logit_count / CHUNK_LOGITS[states.device.type])
        if spans is None:
            results = [self._run_chunk(chunk) for chunk in states.chunk(chunk_count)]
        else:
            chunks = zip(states.chunk(chunk_count), spans.chunk(chunk_count), strict=True)
            results = [
                self._run_chunk(chunk, (row_ids, chunk_spans)) for chunk, chunk_spans in chunks
            ]
        return [torch.cat(pieces) for pieces in zip(*results, strict=True)]

    def _chunk(
        self, states: Tensor, penalty_context: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the ids and probabilities [n, k] of the top tokens after `states` [n, hidden].

        If sampling has penalties, `penalty_context` has the row's ids [length], and for each state
        the start of its sample, the start of its reply and its own index [n, 3].
        """
        sampling, multiplier, softcap = self._distillation
        logits = scale_and_softcap(F.linear(states, self._lm_head).float(), multiplier, softcap)
        if penalty_context is not None:
            row_ids, spans = penalty_context
            sample_start, reply_start, own_index = spans[:, :, None].unbind(1)
            index = torch.arange(len(row_ids), device=row_ids.device)
            in_context = (index >= sample_start) & (index <= own_index)
            in_reply = in_context & (index >= reply_start)
            logits = sampling.apply_penalties(
                logits, row_ids.expand_as(in_context), in_context, in_reply
            )
        return sampling.top_tokens(logits, self._top_k)


def _penalty_spans(positions: Tensor, anchors: Tensor) -> Tensor:
    """Return [length, 3]: where each token's sample starts, where its reply starts, and its index.

    `positions` [length] restart with each sample, or jump at an excerpt of a long one. Such an
    excerpt's start stands for its sample's. `anchors` [3, blocks] has each anchor's index first,
    and its offset in its reply last. A reply's start is right only for the tokens at or after one
    of that reply's anchors, which are all that labels need.
    """
    index = torch.arange(len(positions), device=positions.device)
    reply_start_at_anchors = torch.zeros_like(index).scatter(0, anchors[0], anchors[0] - anchors[2])
    is_first = positions != positions.roll(1) + 1
    sample_start = (index * is_first).cummax(0).values
    reply_start = reply_start_at_anchors.cummax(0).values
    return torch.stack([sample_start, reply_start, index], 1)
