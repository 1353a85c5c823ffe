"""The length limits on replies and samples, where the settings give none.

Regeneration begins with `short_limits`, which keep the KV cache and the training rows small. If
those cut over `MAX_CUT_SHARE` of the conversations, the cut ones are written again under
`long_limits`. A reply that is cut while it repeats itself does not count, but is written again
too. Under either, a sample has room for the longest prompt of the data.
"""

from typing import NamedTuple

from asyncdflash.config.settings import DEFAULT_MAX_SAMPLE_TOKENS, Settings

# The default limit on a reply's tokens in `short_limits`.
SHORT_REPLY_TOKENS = 2048
# The default limit on a reply's tokens in `long_limits`, and on a sample's with a short prompt.
_LONG_SAMPLE = 16384
# The share of conversations, or of samples, that may be cut before a default limit is raised.
MAX_CUT_SHARE = 0.05

# Why a conversation was cut. These values are stored in replies.jsonl.
CUT_BY_REPLY_LIMIT = "generate.max_new_tokens"
CUT_BY_SAMPLE_LIMIT = "data.max_length"
CUT_BY_LOOP = "loop"

# A prompt of up to this many tokens fits in the default limits on a sample.
_PROMPT_ROOM = DEFAULT_MAX_SAMPLE_TOKENS - SHORT_REPLY_TOKENS


class Limits(NamedTuple):
    """The most tokens in a reply, and in a sample."""

    reply: int
    sample: int


def longest_sample(settings: Settings, context_length: int) -> int:
    """Return the hard limit on a path's tokens: `data.max_length`, or the target's context length.

    The default is at least `DEFAULT_MAX_SAMPLE_TOKENS`.
    """
    return settings.data.max_length or max(DEFAULT_MAX_SAMPLE_TOKENS, context_length)


def short_limits(settings: Settings, max_length: int, longest_prompt: int = 0) -> Limits:
    """Return the length limits with which regeneration begins. A limit that the user set is kept.

    `max_length` is the hard limit on a sample, from `longest_sample`.
    """
    reply = settings.generate.max_new_tokens or SHORT_REPLY_TOKENS
    sample = max(reply, SHORT_REPLY_TOKENS) + max(longest_prompt, _PROMPT_ROOM)
    return Limits(reply, settings.data.max_length or min(max_length, sample))


def long_limits(settings: Settings, max_length: int, longest_prompt: int = 0) -> Limits:
    """Return the length limits for writing again, if `short_limits` cut too many replies.

    `max_length` is the hard limit on a sample, from `longest_sample`.
    """
    reply_limit = settings.generate.max_new_tokens
    reply_room = max(reply_limit or 0, _LONG_SAMPLE - _PROMPT_ROOM)
    sample = min(max_length, reply_room + max(longest_prompt, _PROMPT_ROOM))
    return Limits(
        reply=reply_limit or settings.data.max_length or min(max_length, _LONG_SAMPLE),
        sample=settings.data.max_length or sample,
    )
