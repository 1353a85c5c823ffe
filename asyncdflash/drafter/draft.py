"""What a drafter proposes, and the distributions from which it drew that."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# Maps candidate token ids [blocks, draft_len, k] to what is added to their scores before the
# argmax. Gumbel noise times a temperature makes that a draw from their softmax at that temperature.
Noise = Callable[[Tensor], Tensor | float]


def no_noise(candidates: Tensor) -> float:
    """Add nothing to the candidates' scores, so that the drafter's argmax is greedy."""
    return 0


class Draft(NamedTuple):
    """The draft tokens of some blocks, with the candidates that each slot chose among."""

    tokens: Tensor  # [blocks, draft_len]
    # [blocks, draft_len, k]: each candidate's logit given the earlier draft tokens, without noise.
    scores: Tensor
    candidates: Tensor  # [blocks, draft_len, k]: token ids.

    def truncate(self, draft_len: int) -> "Draft":
        """Keep only each block's first `draft_len` draft tokens."""
        return Draft(
            self.tokens[:, :draft_len], self.scores[:, :draft_len], self.candidates[:, :draft_len]
        )


def whole_vocabulary(logits: Tensor) -> Tensor:
    """Return every token id as each slot's candidates, in the shape of `logits` [..., vocab]."""
    return torch.arange(logits.shape[-1], device=logits.device).expand_as(logits)


def walk_lattice(transition_scores: Tensor, candidates: Tensor, noise: Noise) -> Draft:
    """Choose a draft from left to right: each slot takes its best candidate after the one before.

    Args:
        transition_scores: [blocks, draft_len, k, k]. Entry [b, s, i, j] scores candidate j of slot
            s after candidate i of slot s - 1. The first slot follows the anchor, and reads i = 0.
        candidates: [blocks, draft_len, k], token ids.
        noise: Gives what to add to the candidates' scores before each argmax.
    """
    # Every argmax is taken at once, so that only look-ups are left to run one after another.
    # [k, blocks, draft_len]: each slot's best candidate after each candidate of the slot before.
    best_after = (transition_scores.movedim(2, 0) + noise(candidates)).argmax(-1)
    path = [torch.zeros_like(candidates[:, :1, 0])]
    for best_in_slot in best_after.permute(2, 1, 0):
        path.append(best_in_slot.gather(1, path[-1]))
    chosen = torch.stack(path, 1)  # [blocks, 1 + draft_len, 1], the anchor's 0 first.
    predecessors = chosen[:, :-1, :, None].expand(-1, -1, 1, transition_scores.shape[-1])
    tokens = candidates.gather(2, chosen[:, 1:])[..., 0]
    return Draft(tokens, transition_scores.gather(2, predecessors)[:, :, 0], candidates)
