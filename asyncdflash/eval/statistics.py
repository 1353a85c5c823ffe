"""From the passes of speculative decoding to acceptance lengths, each with its interval."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean, median
from typing import TypeVar

import numpy as np

from asyncdflash.data.chat.dialogue import Prompt
from asyncdflash.eval.measure import Decoded
from asyncdflash.events import Acceptance, PromptResult

K = TypeVar("K", str, int)

_RESAMPLES = 2000
_SHORTEST_CONTEXT = 128


def estimate(replies: Sequence[Sequence[int]]) -> Acceptance:
    """Of each reply's gains. A reply's passes are alike, so whole replies are resampled."""
    totals = np.array([(sum(gains), len(gains)) for gains in replies if gains]).reshape(-1, 2)
    tokens, passes = totals.sum(0).tolist()
    low = high = None
    if len(totals) > 1:
        low, high = np.quantile([x / y for x, y in _resampled(totals)], [0.025, 0.975]).tolist()
    return Acceptance(length=tokens / passes if passes else 1.0, low=low, high=high, passes=passes)


def overall(drafted: Decoded) -> Acceptance:
    return estimate([list(map(len, reply[1:])) for reply in drafted.pieces])


def difference(ours: Decoded, theirs: Decoded) -> tuple[float, float | None, float | None]:
    """Of the acceptance lengths, and its interval. A prompt is drawn for both or for neither."""
    totals = np.hstack([reply_totals(ours), reply_totals(theirs)])
    totals, gap = totals[totals[:, 1::2].all(1)], ours.acceptance_length - theirs.acceptance_length
    if len(totals) < 2:
        return gap, None, None
    low, high = np.quantile([a / b - c / d for a, b, c, d in _resampled(totals)], [0.025, 0.975])
    return gap, float(low), float(high)


def by_prompt(
    prompts: Sequence[Prompt], drafted: Decoded, others: Sequence[Decoded]
) -> tuple[PromptResult, ...]:
    return tuple(
        PromptResult(
            source=prompt.source,
            prompt_tokens=len(prompt.ids),
            reply_tokens=sum(map(len, reply)),
            passes=len(reply[1:]),
            acceptance_length=Decoded([reply]).acceptance_length,
            others=tuple(Decoded([x.pieces[number]]).acceptance_length for x in others),
        )
        for number, (prompt, reply) in enumerate(zip(prompts, drafted.pieces, strict=True))
    )


def by_source(drafted: Decoded, sources: Sequence[str]) -> dict[str, Acceptance]:
    return _grouped(
        (sources[number], number, len(piece))
        for number, reply in enumerate(drafted.pieces)
        for piece in reply[1:]
    )


def by_context(drafted: Decoded, prompt_lengths: Sequence[int]) -> dict[str, Acceptance]:
    """By the tokens before a pass, in ranges that double."""

    def passes() -> Iterator[tuple[int, int, int]]:
        for number, reply in enumerate(drafted.pieces):
            length = prompt_lengths[number] + len(reply[0])
            for piece in reply[1:]:
                yield max(1 << length.bit_length(), _SHORTEST_CONTEXT), number, len(piece)
                length += len(piece)

    return {
        f"{stop // 2 * (stop > _SHORTEST_CONTEXT)}-{stop - 1}": acceptance
        for stop, acceptance in _grouped(passes()).items()
    }


def cut_acceptance(drafted: Decoded, block_size: int) -> float:
    """The acceptance length expected with a smaller block, which cuts each pass's gain short.

    A reply with long gains then needs more passes than it had. So each reply's passes are counted
    anew, and replies are pooled only after that.
    """
    tokens = 0
    passes = 0.0
    for reply in drafted.pieces:
        if gains := [len(piece) for piece in reply[1:]]:
            tokens += sum(gains)
            passes += sum(gains) / fmean(min(gain, block_size) for gain in gains)
    return tokens / passes if passes else 1.0


def by_draft_tokens(drafted: Decoded, block_size: int) -> tuple[float, ...]:
    """Entry k - 1 is the acceptance length expected with k draft tokens."""
    return tuple(cut_acceptance(drafted, size) for size in range(2, block_size + 1))


def best_block_size(drafted: Decoded) -> int:
    """The timed block size with the most tokens a second. 1 is plain decoding."""

    def speed(size: int) -> float:
        return cut_acceptance(drafted, size) / median(drafted.seconds[size])

    return max(drafted.seconds, key=speed) if drafted.acceptance_length > 1 else 1


def speedup(
    acceptance: Acceptance, plain: Sequence[float], drafted: Sequence[float]
) -> tuple[float, tuple[float, float] | None]:
    """From the seconds of a pass on some prompts, each way. Then its range, if there is one: the
    ends of the acceptance's interval, at the least and the most favourable of those prompts."""
    ratios = [one / block for one, block in zip(plain, drafted, strict=True)]
    if acceptance.low is None or acceptance.high is None:
        return acceptance.length * median(ratios), None
    ends = acceptance.low * min(ratios), acceptance.high * max(ratios)
    return acceptance.length * median(ratios), ends


def reply_totals(drafted: Decoded) -> np.ndarray:
    """[replies, 2]: the tokens that each gained, and its passes."""
    return np.array([(sum(map(len, reply[1:])), len(reply[1:])) for reply in drafted.pieces])


def _resampled(totals: np.ndarray) -> Iterator[np.ndarray]:
    generator = np.random.default_rng(0)
    return (generator.choice(totals, len(totals)).sum(0) for _ in range(_RESAMPLES))


def _grouped(passes: Iterable[tuple[K, int, int]]) -> dict[K, Acceptance]:
    """Each pass is its group, its reply's number and its gain."""
    groups: dict[K, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for group, reply, gain in passes:
        groups[group][reply].append(gain)
    return {group: estimate(list(groups[group].values())) for group in sorted(groups)}
