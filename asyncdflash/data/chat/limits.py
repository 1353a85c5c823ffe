"""Where replies and samples are cut, if the settings leave that to the replies.

Limits begin short, which keeps decoding and the rows small, and rise only if too many replies would
be cut. A reply that is caught in a loop is no reason for that.
"""

from collections.abc import Sequence
from typing import NamedTuple

from asyncdflash.config.settings import SHORT_SAMPLE, Settings

# The default limit on a reply's tokens, until the limits rise.
SHORT_REPLY_TOKENS = 2048
# The default limit on a sample's tokens, once they have risen.
_LONG_SAMPLE = 16384
# The share of conversations, or of samples, that short limits may cut.
MAX_CUT_SHARE = 0.05

# Why a conversation was cut. These values are stored in replies.jsonl.
CUT_BY_REPLY_LIMIT = "generate.max_new_tokens"
CUT_BY_SAMPLE_LIMIT = "data.max_length"
CUT_BY_LOOP = "loop"

_LOOP_WINDOW_TOKENS = 1024
_LOOP_NGRAM_TOKENS = 16


class Limits(NamedTuple):
    """The most tokens in a reply, and in a sample."""

    reply: int
    sample: int


def longest_sample(settings: Settings, context_length: int) -> int:
    """Return `data.max_length`, or else the most tokens that a sample may have once limits rise."""
    wanted = max(_LONG_SAMPLE, _reply_and_prompt_tokens(settings))
    return settings.data.max_length or max(SHORT_SAMPLE, min(context_length, wanted))


def short_limits(settings: Settings, max_length: int) -> Limits:
    """Return the limits with which regeneration begins. A limit that the user set is kept."""
    default_sample = min(max_length, max(SHORT_SAMPLE, _reply_and_prompt_tokens(settings)))
    return Limits(
        reply=settings.generate.max_new_tokens or SHORT_REPLY_TOKENS,
        sample=settings.data.max_length or default_sample,
    )


def long_limits(settings: Settings, max_length: int) -> Limits:
    """Return the limits that regeneration rises to if the short ones cut too many replies."""
    return Limits(reply=settings.generate.max_new_tokens or max_length, sample=max_length)


def ends_in_loop(reply: Sequence[int]) -> bool:
    """Return whether over half of the n-grams near the end of a reply are repeats."""
    window = tuple(reply[-_LOOP_WINDOW_TOKENS:])
    starts = range(len(window) - _LOOP_NGRAM_TOKENS)
    ngrams = [window[start : start + _LOOP_NGRAM_TOKENS] for start in starts]
    return 2 * len(set(ngrams)) < len(ngrams)


def _reply_and_prompt_tokens(settings: Settings) -> int:
    """Return the tokens of a sample that holds the longest reply and a prompt of default room."""
    prompt_room = SHORT_SAMPLE - SHORT_REPLY_TOKENS
    return (settings.generate.max_new_tokens or SHORT_REPLY_TOKENS) + prompt_room
