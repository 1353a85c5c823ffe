"""Replies that loop: the target repeats itself, and would go on until a length limit.

A loop is trivial to draft. It would fill the training data, and flatter the acceptance length.

Tables and code repeat themselves too, so a reply that ends by itself is never judged. One that is
still running is stopped only after a long, exact repetition. One that was stopped, for that or by
a limit, loses the loop at its end.
"""

from array import array
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

# A running reply is checked whenever its length is a multiple of this.
LOOP_CHECK_TOKENS = 64

_MAX_PERIOD = 512
# A loop repeats its period at least this often, so a passage that is quoted once is none.
_MIN_REPEATS = 2
# The repeated tokens that stop a running reply. A 12 x 12 matrix of zeros has fewer.
_TOKENS_TO_STOP = 512
# For a stopped reply: the share of the tokens that must repeat, and the fewest tokens. The second
# pair finds a loop that counts, such as an endless numbered list of one step.
_REPEATED_SHARES_AND_TOKENS = ((1.0, 128), (7 / 8, 256))
# A period is tried only if most of this many last tokens follow it.
_PROBE_TOKENS = 64
# A reply that loops from its start still has something to train on, and to measure.
_MIN_KEPT_TOKENS = 16

# A loop without a period shows in the n-grams of a reply's last tokens.
_NGRAM_TOKENS = 16
_NGRAM_WINDOW_TOKENS = 1024


def is_stuck(reply: list[int]) -> bool:
    """Return whether a running reply has repeated itself exactly for so long that it must stop."""
    if len(reply) <= _TOKENS_TO_STOP:
        return False
    recent = array("I", reply[-(_TOKENS_TO_STOP + _MAX_PERIOD) :]).tobytes()
    token_bytes = array("I").itemsize
    tail = recent[-_TOKENS_TO_STOP * token_bytes :]
    earlier = recent.rfind(tail, 0, -token_bytes)
    if earlier < 0:
        return False
    period = (len(recent) - len(tail) - earlier) // token_bytes
    count = max(_TOKENS_TO_STOP, _MIN_REPEATS * period)
    return reply[-count:] == reply[-count - period : -period]


def loop_start(reply: Sequence[int]) -> int | None:
    """Return where the loop at the end of a stopped reply begins to repeat, or None without one.

    The tokens before that index include the first round of the loop.
    """
    tokens = np.array(reply)
    longest = 0
    for period in _likely_periods(tokens):
        repeats = tokens[period:] == tokens[:-period]
        for share, min_tokens in _REPEATED_SHARES_AND_TOKENS:
            count = _repeating_tail(repeats, share)
            if count >= max(min_tokens, _MIN_REPEATS * period):
                longest = max(longest, count)
    longest = longest or _irregular_loop_tokens(reply)
    return max(len(reply) - longest, _MIN_KEPT_TOKENS) if longest else None


def _likely_periods(tokens: np.ndarray) -> list[int]:
    """Return the distances at which most of the last tokens have occurred before."""
    if len(tokens) <= _PROBE_TOKENS:
        return []
    # Row p has the last tokens as they were p tokens earlier.
    stretches = sliding_window_view(tokens, _PROBE_TOKENS)[::-1][: 1 + _MAX_PERIOD]
    equal_shares = (stretches[1:] == stretches[0]).mean(axis=1)
    periods: list[int] = (1 + np.flatnonzero(equal_shares >= 3 / 4)).tolist()
    return periods


def _repeating_tail(repeats: np.ndarray, share: float) -> int:
    """Return the length of the end of the mask `repeats` that has the most True beyond `share`."""
    excess = np.cumsum(np.append(0, repeats[::-1] - share))
    return int(np.flatnonzero(excess == excess.max())[-1])


def _irregular_loop_tokens(reply: Sequence[int]) -> int:
    """Return the length of a loop without a period, in which most of the last n-grams recur."""
    if len(reply) < _NGRAM_WINDOW_TOKENS:
        return 0
    window = tuple(reply[-_NGRAM_WINDOW_TOKENS:])
    first_starts: dict[tuple[int, ...], int] = {}
    repeats = np.array(
        [
            first_starts.setdefault(window[start : start + _NGRAM_TOKENS], start) < start
            for start in range(len(window) - _NGRAM_TOKENS + 1)
        ]
    )
    return _repeating_tail(repeats, 1 / 2) if repeats.mean() > 1 / 2 else 0
