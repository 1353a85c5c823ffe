"""Probabilistic drafting: a proposal is drawn from the drafter's q, and kept with chance p / q.

As in the runtimes, q has the target's temperature, and only the target's p has its other filters.
"""

import torch
from torch import Tensor

from asyncdflash.config.settings import Drafting
from asyncdflash.drafter.dflash import DFlash
from asyncdflash.drafter.draft import Draft, Noise
from asyncdflash.engine.sampler import Sampler, Sampling, gumbel, uniform

# Each use of random numbers at a position has its own stream.
_DRAFTING, _KEEPING = 1, 2


def applies(drafter: DFlash, sampling: Sampling, drafting: Drafting | None) -> bool:
    """At a temperature of 0, both ways of drafting are the same."""
    return sampling.temperature > 0 and (drafting or drafter.drafting) == "probabilistic"


def draft_noise(sampler: Sampler, rows: Tensor, anchors: Tensor) -> Noise:
    """For the blocks at the positions `anchors` of `rows`."""

    def noise(candidates: Tensor) -> Tensor:
        positions = anchors[:, None] + torch.arange(candidates.shape[1], device=rows.device)
        keys = sampler.keys(rows[:, None], positions, _DRAFTING)
        return sampler.sampling.temperature * gumbel(keys[..., None] + candidates)

    return noise


def distribution(draft: Draft, temperature: float) -> Tensor:
    """q, over the draft's candidates."""
    return (draft.scores.float() / temperature).softmax(-1)


def chance_of(tokens: Tensor, draft: Draft, q: Tensor) -> Tensor:
    """That of `tokens` [blocks, labels]: 0 for one that is no candidate."""
    return (q * (draft.candidates == tokens[..., None])).sum(-1)


def keeping_draws(sampler: Sampler, rows: Tensor, positions: Tensor) -> Tensor:
    """Uniform numbers, which decide on the proposals that follow `positions` of `rows`."""
    return uniform(sampler.keys(rows, positions, _KEEPING))


def verify(
    sampler: Sampler, draft: Draft, logits: Tensor, rows: Tensor, positions: Tensor, drafted: Tensor
) -> tuple[Tensor, Tensor]:
    """How many proposals each block keeps, and the token after them, which is drawn from p - q.

    `logits` [blocks · width, vocabulary] are the target's at `positions` [blocks, width]. A block
    that is not `drafted` keeps none, and draws from p.
    """
    (blocks, width), each = positions.shape, torch.arange(len(rows), device=rows.device)
    p = sampler.probabilities(logits, rows.repeat_interleave(width), positions.flatten())
    p, q = p.view(blocks, width, -1), distribution(draft, sampler.sampling.temperature)
    wanted = p[:, :-1].gather(2, draft.tokens[..., None])[..., 0]
    draws = keeping_draws(sampler, rows[:, None], positions[:, :-1])
    agreed = (draws * chance_of(draft.tokens, draft, q) < wanted) & drafted[:, None]
    kept = agreed.cumprod(1).sum(1)

    slot, rejected = kept.clamp(max=width - 2), drafted & (kept < width - 1)
    p, q = p[each, kept], q[each, slot] * rejected[:, None]
    # Where rounding alone rejected a proposal, nothing is left, and p stands in.
    left = torch.maximum(p.scatter_add(1, draft.candidates[each, slot], -q), 1e-12 * p)
    keys = sampler.keys(rows, positions[each, kept])
    return kept, Sampling(temperature=1).choose(left.log().nan_to_num(), keys)
