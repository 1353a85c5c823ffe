"""Tokenising a late turn of a long conversation without its middle.

A template renders all earlier messages for each turn, which takes time quadratic in the turns. Yet
what a turn adds seldom depends on more than the conversation's opening and its latest messages.
"""

from collections.abc import Sequence

import numpy as np

from asyncdflash.data.formats.messages import Message
from asyncdflash.data.store.tree import Branch, shared_length

# An abridged turn is rendered twice, which does not pay for leaving out fewer messages.
_MIN_OMITTED_MESSAGES = 32


def abridge(messages: Sequence[Message], previous: int, index: int) -> list[Message] | None:
    """Return the messages up to the reply at `index`, without the middle, or None if that is short.

    The opening stays, up to the reply to the first question. So does all from the last reply before
    the one at `previous`, which is the trained turn before `index`.
    """

    def first(role: str, indexes: range) -> int:
        return next((number for number in indexes if messages[number]["role"] == role), 0)

    first_question = first("user", range(previous))
    opening_end = first("assistant", range(first_question, index))
    # At a new question, a template may drop the reasoning of every reply since the last one.
    has_new_question = first("user", range(previous, index))
    oldest_changed = first("user", range(previous, -1, -1)) if has_new_question else previous
    start = first("assistant", range(oldest_changed - 1, -1, -1))
    if start - opening_end < _MIN_OMITTED_MESSAGES:
        return None
    return [*messages[:opening_end], *messages[start : index + 1]]


def transplant(branch: Branch, abridged_path: np.ndarray, path: np.ndarray) -> Branch | None:
    """Move a branch from the previous turn's abridged tokens to its whole ones, both [tokens].

    The result is None if the omitted messages matter: if the two differ by more than one gap, or if
    the branch forks before that gap.
    """
    same_start = shared_length(abridged_path, path)
    same_end = shared_length(abridged_path[::-1], path[::-1])
    replaced_count = len(abridged_path) - branch.fork
    if same_start + same_end < len(abridged_path) or replaced_count >= same_end:
        return None
    return branch._replace(fork=len(path) - replaced_count)
