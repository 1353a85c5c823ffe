"""Which conversations are held out. It depends on their content, and not on their order."""

import json
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from asyncdflash.data.chat.dialogue import Prompt, first_history, first_prompt
from asyncdflash.data.chat.encoder import Chat
from asyncdflash.data.formats.messages import is_trained
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.split.questions import (
    Question,
    context_of,
    from_question,
    ids_key,
    questions_of,
)
from asyncdflash.data.split.stock import Reading, StockTurns
from asyncdflash.storage.files import writing

_HISTORY_FORMAT = 2


@dataclass(frozen=True, eq=False)
class History:
    """The keys of the questions that a drafter was `trained` on, sorted, and of those `held_out`.

    Both cover every run in its past. `unknown` names the drafters and runs there that left no
    record. `runs` counts those that it has been continued through. A live run that left no record
    held out each first question whose exact key is within `held_share`.
    """

    trained: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    held_out: tuple[int, ...] = ()
    unknown: tuple[str, ...] = ()
    runs: int = 0
    held_share: float = 0.0

    def __or__(self, other: "History") -> "History":
        return History(
            trained=np.union1d(self.trained, other.trained),
            held_out=tuple(dict.fromkeys(self.held_out + other.held_out)),
            unknown=tuple(dict.fromkeys(self.unknown + other.unknown)),
            runs=max(self.runs, other.runs),
            held_share=max(self.held_share, other.held_share),
        )

    @classmethod
    def of(cls, trained: Iterable[int] = (), held_out: Iterable[int] = ()) -> "History":
        return cls(np.unique(np.fromiter(trained, np.int64)), tuple(dict.fromkeys(held_out)))

    def count(self, prompts: Sequence[Prompt]) -> int:
        """How many of these were trained on."""
        return sum(self.has_trained([*x.keys, ids_key(x.ids)]) for x in prompts)

    def has_trained(self, keys: Sequence[int]) -> bool:
        if not self.trained.size:
            return False
        places = self.trained.searchsorted(keys)
        return bool((self.trained.take(places, mode="clip") == keys).any())

    def bars(self, reading: Reading) -> bool:
        """Whether the record is of a conversation that was held out."""
        if reading.root == 0 and in_share(reading.questions[0].exact, self.held_share):
            return True
        return not self.held_places.keys().isdisjoint(reading.own_keys())

    def bars_opening(self, reading: Reading) -> bool:
        """Whether the record trains a reply to a held-out prompt in its shared opening."""
        return not self.held_places.keys().isdisjoint(reading.answered_keys(reading.opening))

    @cached_property
    def held_places(self) -> dict[int, int]:
        """Each key's place in `held_out`."""
        return {key: place for place, key in enumerate(self.held_out)}

    def save(self, folder: Path) -> None:
        with writing(folder / "history.npz") as draft, draft.open("wb") as file:
            np.savez(
                file,
                format=_HISTORY_FORMAT,
                trained=self.trained,
                held_out=np.array(self.held_out, np.int64),
                unknown=np.array(self.unknown, str),
                runs=self.runs,
                held_share=self.held_share,
            )

    @classmethod
    def load(cls, folder: Path) -> "History":
        """Format 1 had only exact keys, which still match, and no `held_share`."""
        try:
            with np.load(folder / "history.npz") as stored:
                return cls(
                    trained=stored["trained"],
                    held_out=tuple(stored["held_out"].tolist()),
                    unknown=tuple(stored["unknown"].tolist()),
                    runs=int(stored["runs"]),
                    held_share=float(stored.get("held_share", 0)),
                )
        except FileNotFoundError:
            return cls()
        except Exception:  # A broken archive fails in zipfile, zlib or numpy.
            return cls(unknown=(str(folder),))


class Records:
    """The questions of all records, which are known by their numbers. Add all before reading."""

    def __init__(self, chat: Chat | None) -> None:
        self.stock = StockTurns()
        self._chat = chat
        self._fields = array("q")
        self._ends = array("q", [0])
        self._counted = False

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, number: int) -> Reading:
        if not self._counted:
            for each in range(len(self)):
                self.stock.count_follow_ups(self._questions(each))
            self._counted = True
        return self.stock.read(self._questions(number))

    def __iter__(self) -> Iterator[Reading]:
        return map(self.__getitem__, range(len(self)))

    def add(self, sample: Sample) -> None:
        questions = questions_of(sample, self._chat)
        self.stock.count(questions, partial(context_of, sample, self._chat))
        for question in questions:
            self._fields.extend(question)
        self._ends.append(len(self._fields))

    def trained_keys(self, training: np.ndarray) -> np.ndarray:
        """Those of all that the records in the mask `training` answer, sorted."""
        readings = map(self.__getitem__, np.flatnonzero(training).tolist())
        return History.of(key for x in readings for key in x.answered_keys()).trained

    def _questions(self, number: int) -> list[Question]:
        size = len(Question._fields)
        starts = range(self._ends[number], self._ends[number + 1], size)
        return [Question._make(self._fields[start : start + size]) for start in starts]


class Split(NamedTuple):
    """`training` is a mask of the records, and the other lists have their numbers.

    Each `chosen` record gives a held-out prompt, and the first `inherited` of them did so in an
    earlier run. Each of the `others` stands for a conversation that no earlier run trained on.
    `lost_to_openings` counts the records that are left out only for their shared opening.
    """

    training: np.ndarray
    chosen: Sequence[int]
    others: Sequence[int] = ()
    inherited: int = 0
    lost_to_openings: int = 0


def hold_out(records: Records, limit: int, history: History) -> Split:
    """Choose at most `limit` conversations, and at least one unless `limit` is 0.

    Those that `history` held out are never trained on, and are chosen first. Of the rest the
    lowest keys win, so more data changes the choice little. They cover at most a tenth of the
    records. One that `history` trained on is chosen only if there are no others.
    """
    conversations = _conversations(records)
    barred, lost_to_openings = _barred(records, conversations, history)
    if not limit or not len(records):
        return Split(~barred, [], lost_to_openings=lost_to_openings)
    candidates = _candidates(records, conversations, history)
    unseen = [x for x in candidates if not x.is_trained]
    earlier = sorted((x for x in unseen if x.held_place >= 0), key=lambda x: x.held_place)
    chosen = earlier[:limit]
    inherited = len(chosen)
    fresh = [x for x in unseen or candidates if x.held_place < 0 or not unseen]
    room = sum(x.size for x in fresh) // 10
    for candidate in fresh:
        if len(chosen) < limit and candidate.size <= room and not candidate.is_stock:
            chosen.append(candidate)
            room -= candidate.size
    chosen = chosen or [min(fresh, key=lambda x: (x.is_stock, x.size))]
    numbers = [x.record for x in chosen]
    held = History.of(held_out=(key for n in numbers for key in measured_keys(records[n])))
    barred |= _barred(records, conversations, held)[0]
    taken = set(numbers)
    others = [x.record for x in unseen if x.record not in taken]
    return Split(~barred, numbers, others, inherited, lost_to_openings)


def measured_keys(reading: Reading) -> tuple[int, ...]:
    """Those of the prompt that evaluation takes from this record."""
    return tuple(dict.fromkeys(reading.keys[reading.measured]))


def held_prompt(chat: Chat, sample: Sample, reading: Reading, source: str) -> Prompt:
    """What evaluation takes from this sample: its first question that is not stock."""
    sample = from_question(sample, reading.questions[reading.measured])
    record: dict[str, Any] = {
        # A weight makes an earlier reply context, so that the prompt goes on past it.
        "messages": [x | {"weight": 0} if is_trained(x) else x for x in first_history(sample)],
        "tools": sample.tools,
        "chat_template_kwargs": sample.template_args,
        "continue_final_message": sample.prefilled,
    }
    record = {key: value for key, value in record.items() if value} if sample.messages else {}
    line = json.dumps(record, ensure_ascii=False, default=str) if record else ""
    return Prompt(first_prompt(chat, sample), source, measured_keys(reading), line)


def held_out_text(prompts: Sequence[Prompt]) -> str:
    """`held-out.jsonl`. A prompt that is no conversation is given by its tokens."""
    lines = (
        x.line or json.dumps({"input_ids": x.ids, "loss_mask": [0] * len(x.ids)}) for x in prompts
    )
    return "".join(f"{line}\n" for line in lines)


def spread(split: Split, sources: np.ndarray, limit: int, history: History) -> list[int]:
    """The numbers of at most `limit` records to measure on, from their sources in turn.

    They are the chosen ones and, if `history` is whole, any that it did not train on. A source
    with none of those gives one that is not known to have been trained on.
    """
    is_whole = history.trained.size and not history.unknown
    taken: Counter[int] = Counter()
    turns: dict[int, int] = {}
    for place, number in enumerate([*split.chosen, *split.others]):
        source = sources[number]
        if taken[source] < (limit if is_whole or place < len(split.chosen) else 1):
            turns[number] = taken[source]
            taken[source] += 1
    chosen = set(sorted(turns, key=turns.__getitem__)[:limit])
    return [number for number in turns if number in chosen]


def in_share(key: int, share: float) -> bool:
    """Whether a key is among the lowest `share` of all keys."""
    return key < share * 2**62


class _Candidate(NamedTuple):
    """A conversation of `size` records, and the `record` that would give its prompt."""

    record: int
    size: int
    is_stock: bool  # Its question is also answered, as a stock turn, in other conversations.
    is_trained: bool
    held_place: int  # Its place among the history's held-out keys, or -1.


def _conversations(records: Records) -> np.ndarray:
    """Each record's conversation, numbered from 0 in the order of their keys.

    A record that has another's root among its later questions is of the same conversation, as
    when a client drops the oldest turns from its requests.
    """
    roots = np.fromiter((x.conversation for x in records), np.int64, len(records))
    keys, numbers = np.unique(roots, return_inverse=True)
    parents = np.arange(len(keys))

    def find(number: int) -> int:
        while parents[number] != number:
            parents[number] = parents[parents[number]]
            number = parents[number]
        return number

    for own, reading in zip(numbers, records, strict=True):
        for key, *_ in reading.keys[reading.root + 1 :]:
            other = int(keys.searchsorted(key))
            if other < len(keys) and keys[other] == key:
                low, high = sorted((find(own), find(other)))
                parents[high] = low
    joined = np.array([find(number) for number in range(len(keys))], np.int64)
    return np.unique(joined, return_inverse=True)[1][numbers]


def _barred(
    records: Records, conversations: np.ndarray, history: History
) -> tuple[np.ndarray, int]:
    """The mask of the records that may not be trained, and how many for their opening alone."""
    whole = np.zeros(len(records), bool)
    opening = np.zeros(len(records), bool)
    if history.held_out or history.held_share:
        for number, reading in enumerate(records):
            whole[number] = history.bars(reading)
            opening[number] = history.bars_opening(reading)
            whole[number] |= opening[number] and reading.is_all_opening
    whole = np.isin(conversations, conversations[whole])
    return whole | opening, int((opening & ~whole).sum())


def _candidates(records: Records, conversations: np.ndarray, history: History) -> list[_Candidate]:
    """All conversations, in the order of their numbers."""
    sizes = np.bincount(conversations)
    trained = np.zeros(len(sizes), bool)
    # Of a conversation's records, the first of the lowest rank gives its prompt.
    ranks = np.zeros((len(records), 3), np.int64)
    in_openings: set[int] = set()
    not_held = len(history.held_out)
    for number, reading in enumerate(records):
        keys = measured_keys(reading)
        in_openings.update(reading.answered_keys(reading.opening))
        if history.has_trained(reading.keys[reading.root]):
            trained[conversations[number]] = True
        # The last key is the exact one, by which an earlier run's very prompt is found again.
        places = [history.held_places[key] for key in keys if key in history.held_places]
        is_same = keys[-1] in history.held_places
        ranks[number] = min(places, default=not_held), not is_same, reading.measured > reading.root
    order = np.lexsort((*ranks.T[::-1], conversations))
    firsts = order[np.cumsum(sizes) - sizes].tolist()
    candidates = []
    for conversation, number in enumerate(firsts):
        keys = measured_keys(records[number])
        place = int(ranks[number, 0])
        candidate = _Candidate(
            record=number,
            size=int(sizes[conversation]),
            is_stock=keys[0] in in_openings or records.stock.is_follow_up(keys[0]),
            is_trained=bool(trained[conversation]) or history.has_trained(keys),
            held_place=-1 if place == not_held else place,
        )
        candidates.append(candidate)
    return candidates
