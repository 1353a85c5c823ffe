"""Reading and checking records on several threads, and counting those that cannot be used."""

import json
import os
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any, NamedTuple

from asyncdflash.data.chat import NO_REPLY, Chat
from asyncdflash.data.dialogue import Dialogue
from asyncdflash.data.shapes import columns, listed, to_sample
from asyncdflash.data.split import prompt_keys
from asyncdflash.data.store import Tokens, short_hash
from asyncdflash.errors import InputError
from asyncdflash.events import Skipped
from asyncdflash.sample import Sample
from asyncdflash.settings import DataSettings

_BATCH = 32
# Tokenizers release the GIL, and templates do not: more threads than this only wait for it.
_THREADS = min(os.cpu_count() or 1, 4)


class Usable(NamedTuple):
    """A record that passed. With no `samples`, the target has yet to write its replies."""

    sample: Sample
    line: bytes  # the sample as JSON
    keys: list[int]
    identity: int  # a hash of all that its regenerated replies depend on
    samples: list[Tokens]
    cut: bool
    prompt_length: int = 0  # of the first reply to be written
    turns: int = 0  # that regeneration trains
    source: str = ""

    @property
    def trained(self) -> int:
        return sum(int(sample.mask.sum()) for sample in self.samples)


class Intake:
    """Checks the records of one setting's sources. `replies` is as `data.replies`."""

    def __init__(self, settings: DataSettings, chat: Chat, setting: str, replies: str) -> None:
        self.records = 0
        self._settings, self._chat, self._setting, self._replies = settings, chat, setting, replies
        self._tokenizer = chat.digests["tokenizer"]
        self._causes: Counter[str] = Counter()
        self._places: dict[str, list[str]] = defaultdict(list)
        self._columns: dict[str, None] = {}

    @property
    def skipped(self) -> tuple[Skipped, ...]:
        return tuple(
            Skipped(cause=cause, count=count, places=tuple(self._places[cause]))
            for cause, count in self._causes.most_common()
        )

    def read(self, records: Iterator[tuple[str, Any]]) -> Generator[list[Usable]]:
        """Yield the usable records in order, a small batch at a time."""
        batches = iter(lambda: list(islice(records, _BATCH)), [])
        for batch in _in_parallel(self._check_all, batches):
            self.records += len(batch)
            for place, result in batch:
                if isinstance(result, str):
                    self._causes[result] += 1
                    self._places[result] += [place] * (self._causes[result] <= 3)
            yield [result for _, result in batch if isinstance(result, Usable)]

    def verify(self) -> None:
        """Raise InputError if too little of what was read can be used."""
        if not self.records:
            raise InputError(f"{self._setting} holds no records")
        skipped, allowed = self._causes.total(), self._settings.max_skipped
        if skipped == self.records or skipped > allowed * self.records:
            causes = [f"\n  {s.count} x {s.cause}, at {', '.join(s.places)}" for s in self.skipped]
            more = f", more than data.max_skipped ({allowed:g}) allows" * (skipped < self.records)
            raise InputError(
                f"{self._setting}: {skipped} of {self.records} records cannot be used{more}:"
                + "".join(causes[:8])
            )

    def verify_columns(self) -> None:
        """A source may lack a named column; if all do, its name is misspelt."""
        for setting in ("prompt_column", "reply_column"):
            name = getattr(self._settings, setting)
            if name and self._columns and name.strip().lower() not in self._columns:
                found = listed(self._columns)
                raise InputError(f"data.{setting}: no record has {name!r} (columns: {found})")

    def _check_all(self, batch: list[tuple[str, Any]]) -> list[tuple[str, Usable | str]]:
        results: list[tuple[str, Usable | str]] = []
        for place, record in batch:
            try:
                usable = self._check(record)._replace(source=place.rpartition(":")[0])
                results.append((place, usable))
            except InputError as error:
                results.append((place, str(error)))
            except UnicodeEncodeError:
                results.append((place, "not UTF-8 text"))
        return results

    def _check(self, record: Any) -> Usable:
        if isinstance(record, InputError):
            raise record
        row = columns(record)
        self._columns.update(dict.fromkeys(row))
        sample = to_sample(row, self._settings, self._tokenizer)
        line = json.dumps(vars(sample), ensure_ascii=False, default=str).encode()
        if self._replies == "keep" or (self._replies == "auto" and sample.served):
            try:
                return Usable(sample, line, prompt_keys(sample), 0, *self._chat.measure(sample))
            except InputError as error:
                if str(error) == NO_REPLY and not sample.served:
                    raise InputError(f"{error}, and data.replies is keep") from error
                raise
        dialogue = Dialogue(self._chat, sample)
        shape = len(dialogue.prompt or ()), len(dialogue.turns) + dialogue.turns_left
        return Usable(sample, line, prompt_keys(sample), _identity(sample), [], False, *shape)


def _identity(sample: Sample) -> int:
    """The same for every shape of one conversation, whatever replies are to be replaced."""
    messages = [*sample.messages, {"role": "assistant"}]
    kept = [
        message
        for i, message in enumerate(messages[:-1])
        if message["role"] != "assistant"
        or i < sample.first_reply
        or messages[i + 1]["role"] == "tool"
    ]
    ready = [] if sample.messages else [sample.text, sample.tokens]
    parts = [kept, sample.tools, sample.template_args, ready]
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
