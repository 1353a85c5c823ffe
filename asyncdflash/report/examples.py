"""The users' text that a report quotes under `report.examples`."""

import json
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from asyncdflash.data.chat.prompt import EvalPrompt
from asyncdflash.data.formats.image_marks import without_marks

# A function from token ids to text.
Detokenize = Callable[[Sequence[int]], str]

_OPENING_CHARACTERS = 70
# A tokenizer gives this for the first bytes of a character whose other bytes are still to come.
_INCOMPLETE_CHARACTER = "\ufffd"


class Example(NamedTuple):
    """A prompt, and its reply as spans of (text, whether the drafter proposed it)."""

    prompt: str
    reply: list[tuple[str, bool]]


def make_example(
    detokenize: Detokenize, prompt_ids: list[int], ids_by_verification: list[list[int]]
) -> Example:
    """Turn a speculatively decoded reply into text, and mark the parts that the drafter proposed.

    Each verification gives the accepted draft tokens, and then one token of the target's own.
    """
    reply_ids = [token for ids in ids_by_verification for token in ids]

    def complete_characters(tokens: int) -> int:
        """Count the characters that the reply's first `tokens` tokens spell out in full."""
        return len(detokenize(reply_ids[:tokens]).rstrip(_INCOMPLETE_CHARACTER))

    # The spans between these offsets alternate: the drafter's tokens, then the target's token.
    offsets = [0]
    for end in accumulate(len(ids) for ids in ids_by_verification):
        offsets += [complete_characters(end - 1), complete_characters(end)]
    # A further token can shorten the decoded text, so each offset is raised to the highest so far.
    offsets = list(accumulate(offsets, max))

    reply = detokenize(reply_ids)
    texts = [reply[start:stop] for start, stop in pairwise(offsets)]
    spans = [(text, index % 2 == 0) for index, text in enumerate(texts) if text]
    return Example(detokenize(prompt_ids), spans)


def prompt_opening(detokenize: Detokenize, prompt: EvalPrompt) -> str:
    """Return the first words of a prompt's last user message, or of its text if it has none."""
    messages = json.loads(prompt.line)["messages"] if prompt.line else []
    questions = [message["content"] for message in messages if message["role"] == "user"]
    text = without_marks(questions[-1], " [image] ") if questions else detokenize(prompt.ids)
    one_line = " ".join(text.split())
    if len(one_line) > _OPENING_CHARACTERS:
        return one_line[:_OPENING_CHARACTERS] + "…"
    return one_line
