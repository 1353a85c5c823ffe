"""What a drafter proposes, and the distributions from which it drew that."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# What to add to the scores of some candidates [blocks, labels, k] before the best is taken. With
# Gumbel noise times a temperature, that is a draw from their softmax at that temperature.
Noise = Callable[[Tensor], Tensor | float]


def no_noise(candidates: Tensor) -> float:
    """Greedy drafting."""
    return 0


class Draft(NamedTuple):
    """The `tokens` [blocks, labels], each of them one of its slot's `candidates` [..., k].

    The candidates' `scores` [..., k] are those after the draft's own earlier tokens, without noise.
    """

    tokens: Tensor
    scores: Tensor
    candidates: Tensor


def whole_vocabulary(logits: Tensor) -> Tensor:
    """The candidates of slots that may propose any token."""
    return torch.arange(logits.shape[-1], device=logits.device).expand_as(logits)


def walk(scores: Tensor, candidates: Tensor, noise: Noise) -> Draft:
    """Slot by slot, the best of `candidates` [blocks, labels, k] after the one before.

    `scores` [blocks, labels, k, k] has a row for each candidate of the slot before. The first slot
    follows the anchor, and reads row 0. Only look-ups are left to do in turn.
    """
    best = (scores.movedim(2, 0) + noise(candidates)).argmax(-1)
    path = [torch.zeros_like(candidates[:, :1, 0])]
    for successors in best.permute(2, 1, 0):
        path.append(successors.gather(1, path[-1]))
    places = torch.stack(path, 1)
    rows = places[:, :-1, :, None].expand(-1, -1, 1, scores.shape[-1])
    tokens = candidates.gather(2, places[:, 1:])[..., 0]
    return Draft(tokens, scores.gather(2, rows)[:, :, 0], candidates)
