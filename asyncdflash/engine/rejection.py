"""Rejection sampling of draft tokens (Leviathan et al., arXiv 2211.17192).

A draft token is drawn from the drafter's distribution q, and accepted with probability
min(1, p / q), where p is the target's. As in the serving runtimes, q has the target's temperature,
and only p has the target's other filters.
"""

import torch
from torch import Tensor

from asyncdflash.config.settings import Drafting
from asyncdflash.drafter.dflash import DFlash
from asyncdflash.drafter.draft import Draft, Noise
from asyncdflash.engine.noise import gumbel_noise, uniform_noise
from asyncdflash.engine.sampler import Sampler
from asyncdflash.engine.sampling_params import SamplingParams

# Each use of random numbers at a position has its own stream. The target's token uses stream 0.
_DRAFT_STREAM = 1
_ACCEPTANCE_STREAM = 2
# The residual max(p - q, 0) is at least this share of p. Where rounding alone rejected a draft
# token, the residual would be all zero, and p then stands in for it.
_RESIDUAL_FLOOR = 1e-12


def uses_rejection_sampling(
    drafter: DFlash, sampling: SamplingParams, drafting: Drafting | None
) -> bool:
    """Return whether draft tokens are sampled, and so need rejection sampling.

    `drafting` overrides the variant's default. At a temperature of 0, drafting is always greedy.
    """
    return sampling.temperature > 0 and (drafting or drafter.drafting) == "probabilistic"


def draft_noise(sampler: Sampler, seq_indices: Tensor, anchor_positions: Tensor) -> Noise:
    """Make the Gumbel noise that turns a drafter's argmax into a draw at the target's temperature.

    Both tensors are [seqs]. An anchor is the last token before a sequence's draft tokens.
    """

    def noise(candidates: Tensor) -> Tensor:
        """Return seeded Gumbel noise for the candidate token ids [seqs, draft_len, k]."""
        offsets = torch.arange(candidates.shape[1], device=seq_indices.device)
        positions = anchor_positions[:, None] + offsets
        keys = sampler.noise_keys(seq_indices[:, None], positions, _DRAFT_STREAM)
        return sampler.sampling.temperature * gumbel_noise(keys[..., None] + candidates)

    return noise


def draft_distribution(draft: Draft, temperature: float) -> Tensor:
    """Return the drafter's distribution q [seqs, draft_len, k] over each slot's k candidates."""
    return (draft.scores.float() / temperature).softmax(-1)


def draft_probability_of(tokens: Tensor, draft: Draft, q: Tensor) -> Tensor:
    """Look up the drafter's probability of `tokens` [seqs, draft_len]: 0 for a non-candidate.

    `q` [seqs, draft_len, k] is its distribution over `draft.candidates`.
    """
    return (q * (draft.candidates == tokens[..., None])).sum(-1)


def acceptance_uniforms(sampler: Sampler, seq_indices: Tensor, positions: Tensor) -> Tensor:
    """Return the seeded uniform numbers that accept or reject the tokens after `positions`.

    `seq_indices` and `positions` broadcast to the shape of the result.
    """
    return uniform_noise(sampler.noise_keys(seq_indices, positions, _ACCEPTANCE_STREAM))


def rejection_sample(
    sampler: Sampler,
    draft: Draft,
    logits: Tensor,
    seq_indices: Tensor,
    positions: Tensor,
    may_accept: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return how many draft tokens each sequence accepts [seqs], and the token after them [seqs].

    After a rejection that token is recovered from max(p - q, 0). If all draft tokens are accepted,
    it is a bonus token from p.

    Args:
        draft: The draft tokens [seqs, query_len - 1], with each slot's candidates and scores.
        logits: [seqs * query_len, vocab], the target's at `positions`.
        seq_indices: [seqs].
        positions: [seqs, query_len], of the anchor and then of the draft tokens.
        may_accept: [seqs]. Where False, the draft is ignored, and the token is drawn from p.
    """
    num_seqs, query_len = positions.shape
    draft_len = query_len - 1
    seqs = torch.arange(num_seqs, device=seq_indices.device)
    p = sampler.probabilities(logits, seq_indices.repeat_interleave(query_len), positions.flatten())
    p = p.view(num_seqs, query_len, -1)
    q = draft_distribution(draft, sampler.sampling.temperature)

    p_of_draft = p[:, :-1].gather(2, draft.tokens[..., None])[..., 0]
    uniforms = acceptance_uniforms(sampler, seq_indices[:, None], positions[:, :-1])
    accepted = (uniforms * draft_probability_of(draft.tokens, draft, q) < p_of_draft) & may_accept[
        :, None
    ]
    num_accepted = accepted.cumprod(1).sum(1)

    rejected_slot = num_accepted.clamp(max=draft_len - 1)
    has_rejection = may_accept & (num_accepted < draft_len)
    p = p[seqs, num_accepted]
    q = q[seqs, rejected_slot] * has_rejection[:, None]
    residual = torch.maximum(
        p.scatter_add(1, draft.candidates[seqs, rejected_slot], -q), _RESIDUAL_FLOOR * p
    )
    keys = sampler.noise_keys(seq_indices, positions[seqs, num_accepted])
    residual_logits = residual.log().nan_to_num()
    return num_accepted, SamplingParams().sample_at(residual_logits, keys, temperature=1)
