"""Whether replies look like the target's own."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from asyncdflash.data.store.tokens import SampleStore, Tokens

_TOKENS = 256
# In nats a token, over so many samples. Sampling at a temperature of 1 stays well under it.
_FOREIGN, _JUDGED = 0.3, 8


class Reply(NamedTuple):
    """A sample's tokens from its first reply on. The target's pass on `context` predicts them."""

    context: list[int]
    ids: list[int]
    mask: np.ndarray

    @classmethod
    def of(cls, sample: Tokens) -> Self:
        first = 1 + int(sample.mask[1:].argmax())
        ids = sample.ids[: first + _TOKENS].tolist()
        return cls(ids[:-1], ids[first:], sample.mask[first : len(ids)])


def to_judge(store: SampleStore, kept: int) -> list[Tokens]:
    """A few of the first `kept` samples."""
    return [store[i] for i in range(0, kept, -(-kept // _JUDGED))]


def judge_replies(replies: Iterable[Reply], logits: Iterable[Tensor]) -> str | None:
    """A warning, if another model or a person seems to have written them.

    The measure is their cross-entropy under the target's `logits` [ids, vocabulary], less the
    target's entropy there. It is about 0 for replies that it sampled, and below for greedy ones.
    """
    excesses = []
    for reply, own in zip(replies, logits, strict=True):
        probabilities, ids = own.float().softmax(-1), torch.tensor(reply.ids, device=own.device)
        cross_entropy = -probabilities.gather(-1, ids[:, None])[:, 0].clamp(min=1e-30).log()
        beyond = cross_entropy - torch.special.entr(probabilities).sum(-1)
        excesses.append(beyond.cpu().numpy()[reply.mask])
    if not (excess := float(np.concatenate(excesses).mean())) > _FOREIGN:
        return None
    return (
        f"the target finds the kept replies unlikely, by {excess:.1f} nats a token beyond its "
        "own; the drafter will do better with data.replies=regenerate"
    )
