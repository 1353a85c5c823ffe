"""Replies that loop: the target repeats itself, and would go on until a length limit.

A loop is trivial to draft. It would fill the training data, and flatter the acceptance length.

The rows of a table, or the records of a JSON list, may differ in only one token of thirty. So only
an exact repetition is a loop, and a reply that ends by itself is never judged. One that is still
running is stopped after a long repetition. One that was stopped, for that or by a limit, loses the
loop at its end.
"""

from array import array
from collections.abc import Sequence

import numpy as np

# A running reply is checked whenever its length is a multiple of this.
LOOP_CHECK_TOKENS = 64

_MAX_PERIOD = 512
# A loop repeats its period at least this often, so a passage that is quoted once is none.
_MIN_REPEATS = 2
# The repeated tokens that stop a running reply. A 12 x 12 matrix of zeros has fewer.
_TOKENS_TO_STOP = 512
# The repeated tokens that make the end of a stopped reply a loop.
_TOKENS_TO_CUT = 128
# A reply that loops from its start still has something to train on, and to measure.
_MIN_KEPT_TOKENS = 16

_NGRAM_TOKENS = 16
_NGRAM_WINDOW_TOKENS = 1024
_TOKEN_BYTES = array("q").itemsize


def is_stuck(reply: list[int], prompt: Sequence[int] = ()) -> bool:
    """Return whether a running reply has repeated itself for so long that it must stop.

    A repetition that it copies from its `prompt`, such as the blank rows of a grid, does not count.
    """
    if len(reply) <= _TOKENS_TO_STOP:
        return False
    recent = _as_bytes(reply[-(_TOKENS_TO_STOP + _MAX_PERIOD) :])
    tail = recent[-_TOKENS_TO_STOP * _TOKEN_BYTES :]
    earlier = recent.rfind(tail, 0, -_TOKEN_BYTES)
    if earlier < 0 or tail in _as_bytes(prompt):
        return False
    period = (len(recent) - len(tail) - earlier) // _TOKEN_BYTES
    count = max(_TOKENS_TO_STOP, _MIN_REPEATS * period)
    return reply[-count:] == reply[-count - period : -period]


def loop_start(reply: Sequence[int]) -> int | None:
    """Return where the loop at the end of a stopped reply begins to repeat, or None without one.

    The tokens before that index include the first round of the loop.
    """
    backwards = np.array(reply)[::-1]
    longest = 0
    # A period is a distance at which the last token has occurred before.
    for period in 1 + np.flatnonzero(backwards[1 : 1 + _MAX_PERIOD] == backwards[:1]):
        repeats = backwards[:-period] == backwards[period:]
        count = len(repeats) if repeats.all() else int(repeats.argmin())
        if count >= max(_TOKENS_TO_CUT, _MIN_REPEATS * period):
            longest = max(longest, count)
    return max(len(reply) - longest, _MIN_KEPT_TOKENS) if longest else None


def is_repetitive(reply: Sequence[int]) -> bool:
    """Return whether over half of the n-grams near the end of a reply are repeats.

    That may be a loop that counts, such as an endless numbered list, or just a long table.
    """
    window = tuple(reply[-_NGRAM_WINDOW_TOKENS:])
    starts = range(len(window) - _NGRAM_TOKENS)
    ngrams = [window[start : start + _NGRAM_TOKENS] for start in starts]
    return 2 * len(set(ngrams)) < len(ngrams)


def _as_bytes(tokens: Sequence[int]) -> bytes:
    """Return tokens in a form that is quick to search."""
    return array("q", tokens).tobytes()
