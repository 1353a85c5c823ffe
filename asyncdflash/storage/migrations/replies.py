"""Reading the lines of replies.jsonl and prompts.jsonl in each format that has been written.

These files are only appended to, so one file may have lines of several formats.
"""

import operator
from itertools import pairwise
from typing import Any

JournalLine = dict[str, Any]

# Format 2 identifies the target by all of its files. `target.identity` compares either form.
# In format 3, a sample may have a `fork`: that many first tokens are those of the sample before it.
# In format 4, messages may have images, and ids past the vocabulary are those images' tokens.
FORMAT = 4
READABLE_FORMATS = (1, 2, 3, FORMAT)

# Within format 1, `made_with` gained this key when lines began to say whether they were cut.
_KEY_SINCE_CUTS_ARE_RECORDED = "the target's config.json"


def migrate_line(line: JournalLine) -> JournalLine:
    """Return a line as it is read today: with `final_tokens`, and its `version` as it was.

    Early lines do not say whether they were cut short. For those, `final_tokens` has the last token
    of each reply: if one is no end token, the conversation was cut. For other lines it is empty.
    """
    if line["version"] == 1:
        return _from_format_1(line)
    return line | {"final_tokens": frozenset()}


def forks_of(line: JournalLine) -> list[int]:
    """Return the `fork` of each of a line's samples. Raises ValueError if one cannot be."""
    forks = []
    previous_length = 0
    for sample in line["samples"]:
        fork = operator.index(sample.get("fork", 0))
        if not 0 <= fork <= previous_length:
            raise ValueError("a sample forks past the end of the one before it")
        forks.append(fork)
        previous_length = fork + len(sample["input_ids"])
    return forks


def _from_format_1(line: JournalLine) -> JournalLine:
    """Note the last token of each reply, if the line is from before cuts were recorded."""
    final_tokens = set()
    if _KEY_SINCE_CUTS_ARE_RECORDED not in line["made_with"]:
        for sample in line.get("samples", ()):
            flags = pairwise([*sample["loss_mask"], 0])
            for token, (is_trained, next_is_trained) in zip(
                sample["input_ids"], flags, strict=False
            ):
                if is_trained and not next_is_trained:
                    final_tokens.add(token)
    return line | {"final_tokens": frozenset(final_tokens)}
