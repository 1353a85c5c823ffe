"""Which conversations are held out. It depends on their content, and not on their order."""

import json

import numpy as np

from asyncdflash.data.dialogue import first_history
from asyncdflash.data.store import short_hash
from asyncdflash.sample import Sample


def prompt_keys(sample: Sample) -> list[int]:
    """For each of the user's turns, a hash of all that was asked up to it.

    The first names the conversation: its duplicates share it, whatever their replies, spacing and
    letter case, and so do the records of a log that holds it again at every turn.
    """
    if not sample.messages:
        ids, mask = sample.tokens[0] if sample.tokens else ((), ())
        prompt = ids[: mask.index(1)] if 1 in mask[2:] and 1 not in mask[:2] else ids
        if sample.prompt_ids and not sample.text[0]:
            return [_key(0, json.dumps(list(sample.prompt_ids)))]
        return [_key(0, next(filter(None, sample.text), json.dumps(list(prompt))))]
    key, keys = 0, []
    for message in sample.messages:
        if message["role"] in ("system", "user"):
            key = _key(key, message["content"])
            keys += [key] * (message["role"] == "user")
    return keys or [key]


def eval_key(sample: Sample) -> int:
    """The key of the prompt that evaluation takes from this sample."""
    asked = sum(message["role"] == "user" for message in first_history(sample))
    return prompt_keys(sample)[max(asked - 1, 0)]


def hold_out(keys: np.ndarray, limit: int) -> np.ndarray:
    """Choose at most `limit` of the records' conversation keys, and at least one.

    The lowest win, so more data changes the choice little. They cover at most a tenth of the
    records, which passes over an opening as common as "Hi".
    """
    unique, counts = np.unique(keys, return_counts=True)
    chosen: list[int] = []
    room = len(keys) // 10
    for key, count in zip(unique, counts, strict=True):
        if len(chosen) == limit or not room:
            break
        if count <= room:
            chosen.append(key)
            room -= count
    return np.array(chosen) if chosen else unique[np.argsort(counts, kind="stable")[:1]]


def in_share(key: int, share: float) -> bool:
    """Whether a stream holds this conversation out. The same ones are, after a restart too."""
    return key < share * 2**62


def _key(earlier: int, text: str) -> int:
    return short_hash(f"{earlier} {' '.join(text.casefold().split())}".encode())
