"""Judging whether replies that are kept, and not regenerated, look like the target's own."""

import math
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from asyncdflash.data.store.tokens import SampleStore
from asyncdflash.data.store.tree import Tokens

_SAMPLES_JUDGED = 8
# A judged prompt is read in one pass. If all are longer than this, only the shortest is judged.
_MAX_PROMPT_TOKENS = 8192
_TOKENS_JUDGED_PER_SAMPLE = 256
# Replies are taken for another author's above this excess cross-entropy, in nats per token. The
# target's own sampling at a temperature of 1 stays well under it.
_MAX_EXCESS_NATS = 0.3
_MIN_PROBABILITY = 1e-30  # This keeps the logarithm finite.


class ScoredReply(NamedTuple):
    """The part of a sample whose likelihood is measured, from the start of its first reply.

    Attributes:
        context: The target's input, whose last `len(ids)` positions predict `ids`.
        ids: The tokens to score, with 0 for those of later prompts.
        mask: For each of `ids`, whether it is in a reply and not in a later prompt.
    """

    context: list[int]
    ids: list[int]
    mask: np.ndarray

    @classmethod
    def from_sample(cls, sample: Tokens) -> Self:
        """Cut the scored part out of a tokenised sample."""
        # Nothing predicts a sample's very first token, so the search begins after it.
        reply_start = 1 + int(sample.mask[1:].argmax())
        mask = sample.mask[reply_start : reply_start + _TOKENS_JUDGED_PER_SAMPLE]
        end = reply_start + len(mask)
        return cls(
            context=sample.ids[: end - 1].tolist(),
            # A later prompt may have an image, whose ids are past the vocabulary.
            ids=np.where(mask, sample.ids[reply_start:end], 0).tolist(),
            mask=mask,
        )


def samples_to_judge(store: SampleStore, kept: int) -> list[Tokens]:
    """Pick a few evenly spaced samples whose replies came with the data, for `judge_replies`.

    The store begins with such samples, and `kept` is their number.
    """
    stride = math.ceil(kept / _SAMPLES_JUDGED)
    sequences = [next(store[index].trained_sequences()) for index in range(0, kept, stride)]
    short = [sequence for sequence in sequences if sequence.mask[:_MAX_PROMPT_TOKENS].any()]
    return short or [min(sequences, key=lambda sequence: sequence.mask.argmax())]


def judge_replies(replies: Iterable[ScoredReply], logits: Iterable[Tensor]) -> str | None:
    """Return a warning if another model or a person seems to have written the replies.

    `logits` has the target's [reply tokens, vocab] for each reply. The measure is the replies'
    cross-entropy under them, less the target's own entropy there. That is about 0 for replies
    that the target sampled, and below 0 for its greedy ones.
    """
    excess_by_reply = []
    for reply, reply_logits in zip(replies, logits, strict=True):
        probs = reply_logits.float().softmax(-1)
        token_ids = torch.tensor(reply.ids, device=reply_logits.device)
        nll = -probs.gather(-1, token_ids[:, None])[:, 0].clamp(min=_MIN_PROBABILITY).log()
        excess = nll - torch.special.entr(probs).sum(-1)
        excess_by_reply.append(excess.cpu().numpy()[reply.mask])
    mean_excess = float(np.concatenate(excess_by_reply).mean())
    if mean_excess > _MAX_EXCESS_NATS:
        return (
            f"the target finds the kept replies unlikely, by {mean_excess:.1f} nats a token beyond "
            "its own; the drafter will do better with data.replies=regenerate"
        )
    return None
