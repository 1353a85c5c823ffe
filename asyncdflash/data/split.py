"""Which conversations are held out. It depends on their content, and not on their order."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from asyncdflash.data.chat import Chat
from asyncdflash.data.dialogue import Prompt, first_history, first_prompt
from asyncdflash.data.store import short_hash
from asyncdflash.messages import is_trained
from asyncdflash.sample import Sample


@dataclass(frozen=True, eq=False)
class History:
    """The keys of the prompts that a drafter was `trained` on, and of those that were `held_out`.

    `unknown` names the drafters and runs in its past that left no record of theirs. `runs` counts
    those that it has been continued through.
    """

    trained: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    held_out: tuple[int, ...] = ()
    unknown: tuple[str, ...] = ()
    runs: int = 0

    def __or__(self, other: "History") -> "History":
        held_out = tuple(dict.fromkeys(self.held_out + other.held_out))
        trained = np.union1d(self.trained, other.trained)
        return History(trained, held_out, self.unknown + other.unknown, self.runs)

    def count(self, prompts: Sequence[Prompt]) -> int:
        """How many of these were trained on."""
        keys = np.array([(x.key, ids_key(x.ids)) for x in prompts], np.int64).reshape(-1, 2)
        return int(np.isin(keys, self.trained).any(1).sum())

    def save(self, folder: Path) -> None:
        np.savez(folder / "history.npz", **vars(self))

    @classmethod
    def load(cls, folder: Path) -> "History":
        try:
            with np.load(folder / "history.npz") as stored:
                held_out, unknown = (tuple(stored[x].tolist()) for x in ("held_out", "unknown"))
                return cls(stored["trained"], held_out, unknown, int(stored["runs"]))
        except FileNotFoundError:
            return cls()
        except Exception:  # A broken archive fails in zipfile, zlib or numpy.
            return cls(unknown=(str(folder),))


def prompt_keys(sample: Sample) -> list[int]:
    """For each of the user's turns, a hash of all that was asked up to it.

    The first names the conversation: its duplicates share it, whatever their replies, spacing and
    letter case, and so do the records of a log that holds it again at every turn.
    """
    if not sample.messages:
        ids, mask = sample.tokens[0] if sample.tokens else ((), ())
        prompt = ids[: mask.index(1)] if 1 in mask[2:] and 1 not in mask[:2] else ids
        if sample.prompt_ids and not sample.text[0]:
            return [ids_key(sample.prompt_ids)]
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


def ids_key(prompt: Sequence[int]) -> int:
    return _key(0, json.dumps(list(prompt)))


def held_prompt(chat: Chat, sample: Sample, source: str) -> Prompt:
    """What evaluation takes from this sample."""
    ids = first_prompt(chat, sample)
    record: dict[str, Any] = {
        # A weight makes an earlier reply context, so that the prompt goes on past it.
        "messages": [x | {"weight": 0} if is_trained(x) else x for x in first_history(sample)],
        "tools": sample.tools,
        "chat_template_kwargs": sample.template_args,
        "continue_final_message": sample.prefilled,
    }
    record = {key: value for key, value in record.items() if value} if sample.messages else {}
    line = json.dumps(record, ensure_ascii=False, default=str) if record else ""
    return Prompt(ids, source, eval_key(sample), line)


def held_out_text(prompts: Sequence[Prompt]) -> str:
    """`held-out.jsonl`. A prompt that is no conversation is given by its tokens."""
    lines = (
        x.line or json.dumps({"input_ids": x.ids, "loss_mask": [0] * len(x.ids)}) for x in prompts
    )
    return "".join(f"{line}\n" for line in lines)


def hold_out(keys: np.ndarray, limit: int, history: History | None = None) -> list[int]:
    """Choose at most `limit` of the records' conversation keys, and at least one.

    The lowest win, so more data changes the choice little. They cover at most a tenth of the
    records, which passes over an opening as common as "Hi". Those that `history` held out stay
    so, and those that it trained on are chosen only if there are no others.
    """
    history = history or History()
    unseen = keys[~np.isin(keys, history.trained)]
    earlier = np.array(history.held_out, np.int64)
    chosen: list[int] = earlier[np.isin(earlier, unseen)].tolist()
    keys = unseen[~np.isin(unseen, chosen)] if len(unseen) else keys
    unique, counts = np.unique(keys, return_counts=True)
    room = len(keys) // 10
    for key, count in zip(unique, counts, strict=True):
        if len(chosen) >= limit or not room:
            break
        if count <= room:
            chosen.append(int(key))
            room -= count
    return chosen or unique[np.argsort(counts, kind="stable")[:1]].tolist()


def spread(
    keys: np.ndarray, sources: np.ndarray, held: Sequence[int], limit: int, history: History
) -> list[int]:
    """The numbers of at most `limit` records to measure on, from their sources in turn.

    They are of the `held` keys and, if `history` is whole, of any that it did not train on. A
    source with none of those gives one that is not known to have been trained on.
    """
    unique, firsts = np.unique(keys, return_index=True)
    others = firsts[~np.isin(unique, history.trained) & ~np.isin(unique, held)].tolist()
    own = firsts[np.searchsorted(unique, held)].tolist()
    is_whole = history.trained.size and not history.unknown
    taken: Counter[int] = Counter()
    turns: dict[int, int] = {}
    for place, number in enumerate(own + others):
        source = sources[number]
        if taken[source] < (limit if is_whole or place < len(own) else 1):
            turns[number] = taken[source]
            taken[source] += 1
    chosen = set(sorted(turns, key=turns.__getitem__)[:limit])
    return [number for number in turns if number in chosen]


def in_share(key: int, share: float) -> bool:
    """Whether a stream holds this conversation out. The same ones are, after a restart too."""
    return key < share * 2**62


def _key(earlier: int, text: str) -> int:
    return short_hash(f"{earlier} {' '.join(text.casefold().split())}".encode())
