"""Where replies and samples are cut, if the settings leave that to the replies.

Limits begin short, which keeps decoding and the rows small, and rise only if too many replies would
be cut. A reply that is caught in a loop is no reason for that.
"""

from collections.abc import Sequence
from typing import NamedTuple

from asyncdflash.config.settings import SHORT_SAMPLE, Settings

SHORT_REPLY, _LONG_SAMPLE = 2048, 16384
# The share of conversations, or of samples, that short limits may cut.
MOST_CUT = 0.05
# Why a conversation was cut: the two settings, in the order of `Limits`, or a loop.
BY_REPLY, BY_SAMPLE, BY_LOOP = "generate.max_new_tokens", "data.max_length", "loop"
# A reply loops if most runs of so many tokens, among so many at its end, are repeats.
_RUN, _TAIL = 16, 1024


class Limits(NamedTuple):
    """The most tokens in a reply, and in a sample."""

    reply: int
    sample: int


def longest_sample(settings: Settings, context: int) -> int:
    """For a target that takes `context` tokens."""
    wanted = max(_LONG_SAMPLE, _with_prompt(settings))
    return settings.data.max_length or max(SHORT_SAMPLE, min(context, wanted))


def short_limits(settings: Settings, longest: int) -> Limits:
    sample = settings.data.max_length or min(longest, max(SHORT_SAMPLE, _with_prompt(settings)))
    return Limits(settings.generate.max_new_tokens or SHORT_REPLY, sample)


def long_limits(settings: Settings, longest: int) -> Limits:
    return Limits(settings.generate.max_new_tokens or longest, longest)


def loops(reply: Sequence[int]) -> bool:
    tail = tuple(reply[-_TAIL:])
    runs = [tail[start : start + _RUN] for start in range(len(tail) - _RUN)]
    return 2 * len(set(runs)) < len(runs)


def _with_prompt(settings: Settings) -> int:
    return (settings.generate.max_new_tokens or SHORT_REPLY) + SHORT_SAMPLE - SHORT_REPLY
