"""The length limits on replies and samples, where the settings give none.

Regeneration begins with `short_limits`, which keep the KV cache and the training rows small. If
those cut over `MAX_CUT_SHARE` of the conversations, the cut ones are written again under
`long_limits`. A reply that is cut while it repeats itself does not count.
"""

from collections.abc import Sequence
from typing import NamedTuple

from asyncdflash.config.settings import DEFAULT_MAX_SAMPLE_TOKENS, Settings

# The default limit on a reply's tokens in `short_limits`.
SHORT_REPLY_TOKENS = 2048
# The default limit on a sample's tokens in `long_limits`.
_LONG_SAMPLE = 16384
# The share of conversations, or of samples, that may be cut before a default limit is raised.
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
    """Return the hard limit on a sample's tokens: `data.max_length`, or else a generous default.

    The default is capped by the target's `context_length`, but is at least
    `DEFAULT_MAX_SAMPLE_TOKENS`.
    """
    wanted = max(_LONG_SAMPLE, _reply_and_prompt_tokens(settings))
    return settings.data.max_length or max(DEFAULT_MAX_SAMPLE_TOKENS, min(context_length, wanted))


def short_limits(settings: Settings, max_length: int) -> Limits:
    """Return the length limits with which regeneration begins. A limit that the user set is kept.

    `max_length` is the hard limit on a sample, from `longest_sample`.
    """
    default_sample = min(
        max_length, max(DEFAULT_MAX_SAMPLE_TOKENS, _reply_and_prompt_tokens(settings))
    )
    return Limits(
        reply=settings.generate.max_new_tokens or SHORT_REPLY_TOKENS,
        sample=settings.data.max_length or default_sample,
    )


def long_limits(settings: Settings, max_length: int) -> Limits:
    """Return the length limits for writing again, if `short_limits` cut too many replies.

    `max_length` is the hard limit on a sample, from `longest_sample`.
    """
    return Limits(reply=settings.generate.max_new_tokens or max_length, sample=max_length)


def ends_in_loop(reply: Sequence[int]) -> bool:
    """Return whether over half of the n-grams near the end of a reply are repeats."""
    window = tuple(reply[-_LOOP_WINDOW_TOKENS:])
    starts = range(len(window) - _LOOP_NGRAM_TOKENS)
    ngrams = [window[start : start + _LOOP_NGRAM_TOKENS] for start in starts]
    return 2 * len(set(ngrams)) < len(ngrams)


def _reply_and_prompt_tokens(settings: Settings) -> int:
    """Return the limit on a reply's tokens, plus the room that the defaults leave for a prompt."""
    prompt_room = DEFAULT_MAX_SAMPLE_TOKENS - SHORT_REPLY_TOKENS
    return (settings.generate.max_new_tokens or SHORT_REPLY_TOKENS) + prompt_room
