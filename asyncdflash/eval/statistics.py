"""Acceptance lengths and their 95% intervals, by a bootstrap over conversations.

A verification's "gain" is the number of tokens that it adds: the accepted draft tokens and the
bonus token. The acceptance length is the mean gain.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, median
from typing import TypeVar

import numpy as np

from asyncdflash.data.chat.prompt import EvalPrompt
from asyncdflash.eval.measure import Decoded
from asyncdflash.events import Acceptance, PromptResult

Group = TypeVar("Group", str, int)

_BOOTSTRAP_RESAMPLES = 2000
_RESAMPLES_AT_ONCE = 100
_INTERVAL_QUANTILES = [0.025, 0.975]
# The first range of context lengths is 0 to 127. Each later one ends at the next power of two.
_FIRST_CONTEXT_BUCKET = 128


def estimate(gains_by_conversation: Sequence[Sequence[int]]) -> Acceptance:
    """Return the acceptance length and its interval, given the tokens each verification added.

    The verifications of one conversation are correlated, so the bootstrap resamples whole ones.
    """
    totals = np.array([(sum(gains), len(gains)) for gains in gains_by_conversation if gains])
    totals = totals.reshape(-1, 2)
    tokens, passes = totals.sum(0).tolist()
    low = high = None
    if len(totals) > 1:
        drawn_tokens, drawn_passes = _bootstrap_sums(totals).T
        low, high = np.quantile(drawn_tokens / drawn_passes, _INTERVAL_QUANTILES).tolist()
    return Acceptance(length=tokens / passes if passes else 1.0, low=low, high=high, passes=passes)


def overall(drafted: Decoded) -> Acceptance:
    """Return the acceptance length over all replies."""
    return estimate(drafted.gains_by_conversation)


def difference(ours: Decoded, theirs: Decoded) -> tuple[float, float | None, float | None]:
    """Return our acceptance length minus theirs, and the two ends of its interval.

    The bootstrap is paired: a conversation is drawn for both drafters or for neither.
    """
    gap = ours.acceptance_length - theirs.acceptance_length
    totals = np.hstack([conversation_totals(ours), conversation_totals(theirs)])
    # The columns are our tokens, our verifications, their tokens and their verifications.
    both_drafted = (totals[:, 1] > 0) & (totals[:, 3] > 0)
    totals = totals[both_drafted]
    if len(totals) < 2:
        return gap, None, None
    our_tokens, our_passes, their_tokens, their_passes = _bootstrap_sums(totals).T
    gaps = our_tokens / our_passes - their_tokens / their_passes
    low, high = np.quantile(gaps, _INTERVAL_QUANTILES).tolist()
    return gap, low, high


def by_prompt(
    prompts: Sequence[EvalPrompt], drafted: Decoded, baselines: Sequence[Decoded]
) -> tuple[PromptResult, ...]:
    """Return each prompt's lengths, and its acceptance with the drafter and each baseline."""

    def acceptance_on(decoded: Decoded, index: int) -> float:
        return Decoded([decoded.pieces[index]]).acceptance_length

    return tuple(
        PromptResult(
            source=prompt.source,
            prompt_tokens=len(prompt.ids),
            reply_tokens=sum(len(piece) for piece in pieces),
            passes=len(pieces[1:]),
            acceptance_length=acceptance_on(drafted, index),
            others=tuple(acceptance_on(baseline, index) for baseline in baselines),
            turn=prompt.turn,
        )
        for index, (prompt, pieces) in enumerate(zip(prompts, drafted.pieces, strict=True))
    )


def by_source(drafted: Decoded, sources: Sequence[str]) -> dict[str, Acceptance]:
    """Return the acceptance for each data file. `sources` has the file of each prompt."""
    return _estimate_by_reply(drafted, sources)


def by_turn(drafted: Decoded, turns: Sequence[int]) -> dict[str, Acceptance]:
    """Return the acceptance by turn, under the keys "1", "2-3", "4-7" and so on."""
    bucket_starts = [1 << (turn.bit_length() - 1) for turn in turns]
    return {
        "1" if start == 1 else f"{start}-{2 * start - 1}": acceptance
        for start, acceptance in _estimate_by_reply(drafted, bucket_starts).items()
    }


def by_context(drafted: Decoded, prompt_lengths: Sequence[int]) -> dict[str, Acceptance]:
    """Return the acceptance by context length, under keys such as "0-127" and "128-255"."""
    verifications = []
    replies = zip(drafted.conversations, prompt_lengths, drafted.pieces, strict=True)
    for conversation, prompt_length, pieces in replies:
        context_length = prompt_length + len(pieces[0])
        for piece in pieces[1:]:
            bucket_end = max(2 ** context_length.bit_length(), _FIRST_CONTEXT_BUCKET)
            verifications.append((bucket_end, conversation, len(piece)))
            context_length += len(piece)

    result = {}
    for bucket_end, acceptance in _estimate_by_group(verifications).items():
        bucket_start = 0 if bucket_end == _FIRST_CONTEXT_BUCKET else bucket_end // 2
        result[f"{bucket_start}-{bucket_end - 1}"] = acceptance
    return result


def acceptance_at_block_size(drafted: Decoded, block_size: int) -> float:
    """Estimate the acceptance length if no verification could add more than `block_size` tokens.

    A reply with long accepted drafts would then need more verifications than it had. So each
    reply's verifications are counted anew before the replies are pooled.
    """
    tokens = 0
    passes = 0.0
    for gains in drafted.gains_by_reply:
        if gains:
            tokens += sum(gains)
            passes += sum(gains) / fmean(min(gain, block_size) for gain in gains)
    return tokens / passes if passes else 1.0


def by_draft_tokens(drafted: Decoded, block_size: int) -> tuple[float, ...]:
    """Return the expected acceptance length with 1, 2, ..., `block_size` - 1 draft tokens."""
    return tuple(acceptance_at_block_size(drafted, size) for size in range(2, block_size + 1))


def best_block_size(drafted: Decoded) -> int:
    """Return the timed block size with the most tokens a second. 1 is plain decoding."""

    def tokens_per_second(block_size: int) -> float:
        return acceptance_at_block_size(drafted, block_size) / median(drafted.seconds[block_size])

    return max(drafted.seconds, key=tokens_per_second) if drafted.acceptance_length > 1 else 1


def speedup(
    acceptance: Acceptance, plain_seconds: Sequence[float], drafted_seconds: Sequence[float]
) -> tuple[float, tuple[float, float] | None]:
    """Return the speed-up for one sequence, and its range if the acceptance has an interval.

    The seconds are those of one engine step on each timed prompt. The range pairs the ends of the
    acceptance's interval with the least and the most favourable prompt.
    """
    step_ratios = [
        plain / drafted for plain, drafted in zip(plain_seconds, drafted_seconds, strict=True)
    ]
    typical = acceptance.length * median(step_ratios)
    if acceptance.low is None or acceptance.high is None:
        return typical, None
    return typical, (acceptance.low * min(step_ratios), acceptance.high * max(step_ratios))


def conversation_totals(drafted: Decoded) -> np.ndarray:
    """Return [conversations, 2]: the tokens that each gained, and its number of verifications."""
    return np.array([(sum(gains), len(gains)) for gains in drafted.gains_by_conversation])


def _bootstrap_sums(totals: np.ndarray) -> np.ndarray:
    """Resample the rows of `totals` [conversations, columns], and sum: [resamples, columns]."""
    generator = np.random.default_rng(0)
    size = (_RESAMPLES_AT_ONCE, len(totals))
    rounds = range(_BOOTSTRAP_RESAMPLES // _RESAMPLES_AT_ONCE)
    return np.concatenate(
        [totals[generator.integers(len(totals), size=size)].sum(1) for _ in rounds]
    )


def _estimate_by_reply(drafted: Decoded, groups: Sequence[Group]) -> dict[Group, Acceptance]:
    """Return each group's acceptance. `groups` has the group of each reply."""
    replies = zip(groups, drafted.conversations, drafted.gains_by_reply, strict=True)
    return _estimate_by_group(
        (group, conversation, gain) for group, conversation, gains in replies for gain in gains
    )


def _estimate_by_group(verifications: Iterable[tuple[Group, int, int]]) -> dict[Group, Acceptance]:
    """Return each group's acceptance. A verification is (group, conversation, tokens added)."""
    gains: dict[Group, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for group, conversation, gain in verifications:
        gains[group][conversation].append(gain)
    return {group: estimate(list(gains[group].values())) for group in sorted(gains)}
