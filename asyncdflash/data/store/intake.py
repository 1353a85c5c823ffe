"""Reading and checking records on several threads, and counting those that cannot be used."""

import json
import os
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.causes import ChatCause
from asyncdflash.data.chat.dialogue import Dialogue, unserved
from asyncdflash.data.chat.encoder import Chat
from asyncdflash.data.chat.pretemplated import as_templated
from asyncdflash.data.formats.columns import KNOWN, Row, listed
from asyncdflash.data.formats.grouping import read_rows
from asyncdflash.data.formats.messages import is_blank, is_trained
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.formats.shapes import has_roles, to_sample
from asyncdflash.data.io.listing import Source
from asyncdflash.data.io.readers import read_records
from asyncdflash.data.io.tables import PassedOver
from asyncdflash.data.store.journal import provenance, read_line
from asyncdflash.data.store.tokens import Tokens, short_hash
from asyncdflash.errors import InputError, UnusableRecord
from asyncdflash.events import Skipped

# Reading stops after so many unusable records in a row, if their share is too large by then; and
# after a hundred times as many, whatever it is.
LONGEST_RUN = 10_000

_BATCH = 32
_MOST_NAMED = 200  # causes, keys, and parts of files
# Tokenizers release the GIL, and templates do not: more threads than this only wait for it.
_THREADS = min(os.cpu_count() or 1, 4)


class Usable(NamedTuple):
    """A record that passed. With no `samples`, the target has yet to write its replies."""

    sample: Sample
    line: bytes  # the sample as JSON
    identity: int  # a hash of all that its regenerated replies depend on
    samples: list[Tokens]
    cut: bool
    prompt_length: int = 0  # of the first reply to be written
    turns: int = 0  # that regeneration trains
    source: str = ""
    ignored: tuple[str, ...] = ()  # keys
    author: str = ""  # of its replies, if that is known to be another model
    carried: bool = False  # from a run's own records

    @property
    def trained(self) -> int:
        return sum(int(sample.mask.sum()) for sample in self.samples)


class Intake:
    """Checks the records of one setting's sources. `replies` is as `data.replies`.

    `files` counts the records that each source has given, and `authors` those of other models.
    `repeated` counts those that were left out as the same as one that was `carried` over.
    """

    def __init__(self, settings: Settings, chat: Chat, setting: str, replies: str) -> None:
        self.records = self.carried = self.repeated = 0
        self._unmatched: Counter[int] = Counter()
        self.files: dict[str, int] = {}
        self.passed_over: list[tuple[str, str]] = []
        self.ignored: dict[str, None] = {}
        self.authors: Counter[str] = Counter()
        self._all, self._settings = settings, settings.data
        self._chat, self._setting, self._replies = chat, setting, replies
        self._causes: Counter[str] = Counter()
        self._places: dict[str, list[str]] = defaultdict(list)
        self._columns: dict[str, None] = {}
        named = (settings.data.prompt_column, settings.data.reply_column)
        self._named = frozenset(name.strip().lower() for name in named if name)

    @property
    def skipped(self) -> tuple[Skipped, ...]:
        return tuple(
            Skipped(cause=cause, count=count, places=tuple(self._places[cause]))
            for cause, count in self._causes.most_common()
        )

    def rows(
        self, sources: Iterable[Source], most: Mapping[str, int] | None = None
    ) -> Generator[tuple[str, Any]]:
        """What `read` takes of these sources; of each, no more records than `most` has for it."""

        def records() -> Iterator[tuple[str, Any]]:
            for source in sources:
                self.files[name := str(source)] = run = 0
                for place, record in read_records([source], KNOWN | self._named):
                    run = run + 1 if isinstance(record, PassedOver) else 0
                    if run > LONGEST_RUN:
                        raise InputError(f"{place}: {run:,} lines in a row hold no record")
                    if run:
                        if len(self.passed_over) < _MOST_NAMED:
                            self.passed_over.append((place, record.reason))
                    elif most and self.files[name] == most.get(name, 0):
                        break
                    else:
                        self.files[name] += 1
                        yield place, record

        return read_rows(records(), self._settings)

    def read(self, rows: Iterator[tuple[str, Any]]) -> Generator[list[Usable]]:
        """Yield the usable ones of (place, row or Sample) in order, a small batch at a time."""
        batches, run = iter(lambda: list(islice(rows, _BATCH)), []), 0
        for batch in _in_parallel(self._check_all, batches):
            self.records += len(batch)
            for place, result in batch:
                run = 0 if isinstance(result, Usable) else run + 1
                self._count(place, result)
            if run >= LONGEST_RUN * (1 if self._too_many else 100):
                self.verify_columns()
                raise self._refusal(f", and reading stopped after {run:,} of them in a row")
            yield [x for _, x in batch if isinstance(x, Usable) and self._is_new(x)]

    def verify(self) -> None:
        """Raise InputError if too little of what was read can be used."""
        if not self.records:
            raise InputError(f"{self._setting} holds no records")
        if self._causes.total() == self.records:
            raise self._refusal("")
        if self._too_many:
            allowed = self._settings.max_skipped
            raise self._refusal(f", more than data.max_skipped ({allowed:g}) allows")

    def verify_columns(self) -> None:
        """A source may lack a named column; if all do, its name is misspelt."""
        for setting in ("prompt_column", "reply_column"):
            name = getattr(self._settings, setting)
            if name and self._columns and name.strip().lower() not in self._columns:
                found = listed(self._columns)
                raise InputError(f"data.{setting}: no record has {name!r} (columns: {found})")

    @property
    def _too_many(self) -> bool:
        return self._causes.total() > self._settings.max_skipped * self.records

    @cached_property
    def _made_with(self) -> dict[str, Any]:
        return provenance(self._all, self._chat, replies=True)

    def _is_new(self, record: Usable) -> bool:
        if not (record.carried or self.carried):
            return True
        fields = {name: value for name, value in vars(unserved(record.sample)).items() if value}
        key = short_hash(json.dumps(fields, default=str).encode())
        is_new = record.carried or not self._unmatched[key]
        self._unmatched[key] += record.carried if is_new else -1
        self.carried += record.carried
        self.repeated += not is_new
        return is_new

    def _refusal(self, why: str) -> InputError:
        causes = [f"\n  {s.count} x {s.cause}, at {', '.join(s.places)}" for s in self.skipped]
        return InputError(
            f"{self._causes.total()} of {self.records} records cannot be used"
            f"{why}:{''.join(causes[:8])}",
            setting=self._setting,
        )

    def _count(self, place: str, result: Usable | str) -> None:
        if isinstance(result, str):
            known = result in self._causes or len(self._causes) < _MOST_NAMED
            self._causes[cause := result if known else "other causes"] += 1
            if self._causes[cause] <= 3:
                self._places[cause].append(place)
            return
        if result.ignored and len(self.ignored) < _MOST_NAMED:
            self.ignored |= dict.fromkeys(key[:60] for key in result.ignored[:_MOST_NAMED])
        if result.author:
            self.authors[result.author] += 1

    def _check_all(self, batch: list[tuple[str, Any]]) -> list[tuple[str, Usable | str]]:
        results: list[tuple[str, Usable | str]] = []
        for place, row in batch:
            try:
                record = self._check(row, place.rpartition(":")[0])
                results.append((place, record._replace(carried=isinstance(row, Sample))))
            except InputError as error:
                results.append((place, str(error)))
            except UnicodeEncodeError:
                results.append((place, "not UTF-8 text"))
            except RecursionError:
                results.append((place, "nested too deeply"))
        return results

    def _check(self, row: Row | Sample | InputError, source: str) -> Usable:
        if isinstance(row, InputError):
            raise row
        sample, author, ignored = (row, "", ()) if isinstance(row, Sample) else self._sample(row)
        line = json.dumps(_fields(sample), ensure_ascii=False, default=str).encode()
        record = Usable(sample, line, 0, [], False, source=source, ignored=ignored, author=author)
        if self._replies == "keep" or (self._replies == "auto" and sample.served):
            if not (sample.served or _has_reply(sample)):
                raise UnusableRecord(ChatCause.NO_REPLY_TO_KEEP)
            samples, cut = self._chat.measure(sample)
            ignored += self._chat.unshown(sample)
            return record._replace(samples=samples, cut=cut, ignored=ignored)
        dialogue = Dialogue(self._chat, sample)
        return record._replace(
            identity=_identity(sample),
            prompt_length=len(dialogue.prompt or ()),
            turns=len(dialogue.turns) + dialogue.turns_left,
        )

    def _sample(self, row: Row) -> tuple[Sample, str, tuple[str, ...]]:
        """The row's sample, the other model that wrote it, and the keys that were not used."""
        if self._named:
            names = row if len(self._columns) < _MOST_NAMED else self._named.intersection(row)
            self._columns.update(dict.fromkeys(names))
        if "made_with" in row and "samples" in row:
            return *read_line(row, self._made_with, self._chat.vocabulary.end_ids), ()
        needs_template = not self._chat.template.exists and has_roles(row, self._settings)
        sample = to_sample(row, self._settings, keep=self._replies == "keep")
        # A user's turn alone is a plain prompt, as in held-out.jsonl.
        if needs_template and len(sample.messages) > 1:
            raise UnusableRecord(ChatCause.NO_TEMPLATE)
        ignored = tuple(key for key, value in row.items() if value != "")
        return as_templated(self._chat, sample), "", ignored


def _has_reply(sample: Sample) -> bool:
    replies = filter(is_trained, sample.messages[sample.first_reply :])
    return any(sample.text[1::2]) or bool(sample.tokens) or not all(map(is_blank, replies))


def _fields(sample: Sample, defaults: Mapping[str, Any] = vars(Sample())) -> dict[str, Any]:
    return {name: value for name, value in vars(sample).items() if value != defaults[name]}


def _identity(sample: Sample) -> int:
    """The same for every shape of one conversation, whatever replies are to be replaced.

    Stored replies are found by it, so for one and the same prompt it must never change.
    """
    messages = [*sample.messages, {"role": "assistant"}]
    kept = [
        message
        for i, message in enumerate(messages[:-1])
        if not is_trained(message) or i < sample.first_reply or messages[i + 1]["role"] == "tool"
    ]
    ready: list[Any] = [] if sample.messages else [sample.text, sample.tokens]
    ready += [sample.prompt_ids] * bool(sample.text and sample.prompt_ids and not sample.text[0])
    parts = [kept, sample.tools, sample.template_args, ready + ["prefilled"] * sample.prefilled]
    return short_hash(json.dumps(parts, default=str).encode())


def _in_parallel(work: Callable[[Any], Any], items: Iterator[Any]) -> Iterator[Any]:
    """An ordered map that, unlike the pool's own, reads only a few items ahead."""
    ahead: deque[Future[Any]] = deque()
    pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="check")
    try:
        for item in items:
            ahead.append(pool.submit(work, item))
            if len(ahead) > 2 * _THREADS:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
