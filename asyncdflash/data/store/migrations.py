"""Prepared data of formats 1 to 3, which knew a conversation by its `opening_key` alone.

Such a folder is never rewritten, so that its run resumes on the same samples. What format 4 stores
about the split is worked out from its records.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path

import numpy as np

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.dialogue import Prompt
from asyncdflash.data.chat.encoder import Chat
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.split.held_out import History, Records, Split
from asyncdflash.data.split.questions import ids_key, opening_key, questions_of, text_key
from asyncdflash.data.store import prepared
from asyncdflash.errors import InputError


def held_prompts(folder: Path, manifest: prepared.Manifest, chat: Chat | None) -> list[Prompt]:
    """The held-out prompts, with today's keys. Format 1 stored only their tokens and sources."""
    openings = _opening_keys(folder)
    firsts = _first_records(folder, openings, _held_openings(manifest, openings))
    prompts = []
    for number, (ids, source, *rest) in enumerate(manifest["held_out"]):
        line = rest[1] if rest else ""
        if line:
            sample = Sample(messages=json.loads(line)["messages"])
        elif number < len(firsts) and not prepared.eval_then(manifest)["path"]:
            sample = firsts[number]
        else:
            sample = Sample(tokens=[(ids, [0] * len(ids))])
        prompts.append(Prompt(ids, source, _first_keys(sample, chat), line))
    return prompts


def own_history(folder: Path, manifest: prepared.Manifest, chat: Chat | None) -> History:
    """What the folder's run trains on and holds out. `chat` reads tokens as text."""
    records = Records(chat)
    for sample in prepared.samples(folder):
        records.add(sample)
    openings = _opening_keys(folder)
    held_openings = _held_openings(manifest, openings)
    held = [key for prompt in held_prompts(folder, manifest, chat) for key in prompt.keys]
    with np.load(folder / "index.npz") as index:
        training = index.get("training")
    if training is None and prepared.eval_then(manifest)["path"]:
        barred = History.of(held_out=held)
        training = np.array([not barred.bars(reading) for reading in records])
    elif training is None:
        training = ~np.isin(openings, held_openings)
    # The other untrained records have earlier runs' prompts, or eval.path's past eval.limit.
    # Where all records with one opening were left out, only the first had the prompt.
    is_asked = np.isin(openings, openings[training])
    is_asked[np.unique(openings, return_index=True)[1]] = True
    is_asked &= ~training & ~np.isin(openings, held_openings)
    for sample in compress(prepared.samples(folder), is_asked):
        held += _first_keys(sample, chat)
    return History.of(records.trained_keys(training), held)


def split_as_then(
    settings: Settings, chat: Chat, history: History, of_eval_path: History, folder: Path
) -> tuple[Split, list[int]]:
    """The split that these formats made of the records in `folder`, and its opening keys."""
    openings = _opening_keys(folder)
    held = {*of_eval_path.held_out, *(history.held_out if settings.continue_from else ())}
    training = np.array([held.isdisjoint(_chain(x, chat)) for x in prepared.samples(folder)])
    chosen = [] if settings.eval.path else _choose(openings, settings.eval.limit, history)
    training &= ~np.isin(openings, chosen)
    return Split(training, [int(np.argmax(openings == key)) for key in chosen]), chosen


def _opening_keys(folder: Path) -> np.ndarray:
    return np.fromiter(map(opening_key, prepared.samples(folder)), np.int64)


def _held_openings(manifest: prepared.Manifest, openings: np.ndarray) -> list[int]:
    """Those that the split chose, in the order of the prompts. Format 1 did not record them."""
    if prepared.eval_then(manifest)["path"]:
        return []
    if "held_keys" in manifest:
        return list(manifest["held_keys"])
    return _choose(openings, len(manifest["held_out"]), History())


def _first_records(folder: Path, openings: np.ndarray, keys: Sequence[int]) -> list[Sample]:
    """The first record of each of these opening keys."""
    wanted = set(keys)
    found: dict[int, Sample] = {}
    for key, sample in zip(openings.tolist(), prepared.samples(folder), strict=True):
        if key in wanted:
            found.setdefault(key, sample)
    return [found[key] for key in keys if key in found]


def _first_keys(sample: Sample, chat: Chat | None) -> tuple[int, ...]:
    """Those of the first question that the sample answers."""
    first = next(question for question in questions_of(sample, chat) if question.answered)
    return tuple(dict.fromkeys((first.text, first.in_context, first.exact)))


def _chain(sample: Sample, chat: Chat) -> list[int]:
    """The keys by which a prompt of eval.path kept the sample from training."""
    keys = [opening_key(sample)]
    key = 0
    for message in sample.messages:
        if message["role"] in ("system", "user"):
            key = text_key(message["content"], key)
        if message["role"] == "user":
            keys.append(key)
    if sample.text:
        with suppress(InputError):
            keys.append(ids_key(chat.opening(sample)))
    return keys


def _choose(openings: np.ndarray, limit: int, history: History) -> list[int]:
    """The history's held-out keys, then the lowest that cover at most a tenth of the records."""
    unseen = openings[~np.isin(openings, history.trained)]
    earlier = np.array(history.held_out, np.int64)
    chosen: list[int] = earlier[np.isin(earlier, unseen)].tolist()
    keys = unseen[~np.isin(unseen, chosen)] if len(unseen) else openings
    unique, counts = np.unique(keys, return_counts=True)
    room = len(keys) // 10
    for key, count in zip(unique, counts, strict=True):
        if len(chosen) >= limit or not room:
            break
        if count <= room:
            chosen.append(int(key))
            room -= count
    return chosen or unique[np.argsort(counts, kind="stable")[:1]].tolist()
