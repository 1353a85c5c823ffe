"""Reading and checking records on several threads, and counting those that cannot be used."""

import json
import os
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from enum import StrEnum
from itertools import islice
from typing import Any, TypeVar

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.dialogue import without_logged_facts
from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.formats.columns import quote_names
from asyncdflash.data.formats.grouping import record_hints, split_into_conversations
from asyncdflash.data.formats.served_names import ServedNames
from asyncdflash.data.images.folder import ImageFolder
from asyncdflash.data.io.listing import DataSource
from asyncdflash.data.io.readers import read_source
from asyncdflash.data.io.records import PassedOver
from asyncdflash.data.store.checking import (
    MAX_NAMES,
    OtherModel,
    RecordChecker,
    Rejection,
    UsableRecord,
)
from asyncdflash.data.store.notices import count_list, spells_target
from asyncdflash.data.store.prepared import DataFault
from asyncdflash.data.store.tokens import short_hash
from asyncdflash.errors import InputError, UnusableRecord
from asyncdflash.events import Skipped

Item = TypeVar("Item")
Result = TypeVar("Result")
# A place in the form "file:line", and what was read there.
PlacedRow = tuple[str, Any]

# Reading stops after this many unusable records in a row, if their share is too large by then.
MAX_UNUSABLE_IN_A_ROW = 10_000
# After this many times as many in a row, it stops whatever their share.
_HOPELESS_RUN_FACTOR = 100

_BATCH_SIZE = 32
# A batch also ends once reading it has taken this long, which bounds its size in bytes.
_BATCH_READING_SECONDS = 0.01
# Images at paths and URLs are read only later. So the last batch's decide the next one's size.
_BATCH_IMAGE_BYTES = 4 << 20
# How long to wait for a batch before giving the caller a chance to stop, and again after it has.
_WAIT_SECONDS = 0.2
# Tokenizers release the GIL, and templates do not: more threads than this only wait for it.
_THREADS = min(os.cpu_count() or 1, 4)
_PLACES_PER_CAUSE = 3
_CAUSES_IN_A_MESSAGE = 8
_MAX_KEY_CHARACTERS = 60


class _Overflow(StrEnum):
    """The names under which records are counted once there are too many different ones."""

    OTHER_CAUSES = "other causes"
    OTHER_MODELS = "other models"


class Intake:
    """The reading of one setting's sources, with counts of what was found.

    `setting` is "data.path" or "eval.path". `replies` is "keep", "regenerate" or "auto", as in
    data.replies. `mix_models` and `earlier_images` are as in `RecordChecker`.
    """

    def __init__(
        self,
        settings: Settings,
        chat: ChatEncoder,
        setting: str,
        replies: str,
        mix_models: bool = False,
        earlier_images: ImageFolder | None = None,
    ) -> None:
        # All records that were checked, usable or not.
        self.record_count = 0
        # The records taken over from an earlier run, and those left out for repeating one of them.
        self.carried_count = 0
        self.repeated_count = 0
        self.image_record_count = 0
        self.records_by_source: dict[str, int] = {}
        self.replies_by_other_author: Counter[str] = Counter()
        # By model name: the usable records of logs, and those that data.served_model leaves out.
        self.records_by_model: Counter[str] = Counter()
        self.other_model_count = 0
        # The parts of files that hold no record, as (place, reason).
        self.passed_over: list[tuple[str, str]] = []
        self.ignored_keys: dict[str, None] = {}
        self._data_settings = settings.data
        self._setting = setting
        self._may_start_over = replies != "regenerate" and not mix_models
        self._settings = settings
        # The first few models that the logs show, and whether any logged reply was to be kept.
        self._models: set[str] = set()
        self._has_logged_reply = False
        self._checker = RecordChecker(settings, chat, replies, mix_models, earlier_images)
        self.image_origins = self._checker.image_origins
        self._rejections: Counter[Rejection] = Counter()
        self._places: dict[Rejection, list[str]] = defaultdict(list)
        # By content: the carried records that no record of a file has repeated yet.
        self._unrepeated: Counter[int] = Counter()

    @property
    def skipped(self) -> tuple[Skipped, ...]:
        """Return the counts of the unusable records by cause, the most common first."""
        return tuple(
            Skipped(
                cause=str(UnusableRecord(rejection.cause, rejection.details)),
                reason=rejection.cause.value,
                count=count,
                places=tuple(self._places[rejection]),
            )
            for rejection, count in self._rejections.most_common()
        )

    @property
    def must_start_over(self) -> bool:
        """Return whether logs that show several models have been read as the target's alone."""
        return len(self._models) > 1 and self._has_logged_reply and self._may_start_over

    def read_rows(
        self, sources: Iterable[DataSource], limits: Mapping[str, int] | None = None
    ) -> Generator[PlacedRow]:
        """Yield the rows of these sources, for `check`.

        `limits`, if not empty, has the most records to read by source. One that it lacks gives 0.
        """

        def records() -> Iterator[PlacedRow]:
            for source in sources:
                limit = limits.get(str(source), 0) if limits else None
                yield from self._read_source(source, limit)

        return split_into_conversations(records(), self._data_settings)

    def check(self, rows: Iterator[PlacedRow]) -> Generator[list[UsableRecord]]:
        """Check rows on several threads, and yield the usable ones in order, in small batches.

        An empty batch comes now and then while a record takes long, so that the caller can stop.
        The batches end early if the intake `must_start_over`.
        """
        batch_size = 1
        batches = iter(lambda: _next_batch(rows, batch_size), [])
        unusable_in_a_row = 0
        for results in _ordered_map(self._check_batch, batches):
            usable = []
            for place, result in results:
                if isinstance(result, OtherModel):
                    self.other_model_count += 1
                    _count_name(self.records_by_model, result.model)
                    continue
                self.record_count += 1
                if isinstance(result, Rejection):
                    unusable_in_a_row += 1
                    self._count_rejection(place, result)
                    self._stop_if_hopeless(unusable_in_a_row)
                else:
                    unusable_in_a_row = 0
                    self._count_usable(result)
                    usable.append(result)
            if results:
                batch_size = _batch_size_after(usable)
            if self.must_start_over:
                return
            yield [record for record in usable if not self._repeats_carried(record)]

    def verify_enough_usable(self) -> None:
        """Raise InputError if there were no records, or too many that cannot be used."""
        if self.other_model_count and not self.record_count:
            raise InputError(
                f"no record of {self._setting} is for {self._data_settings.served_model!r}; its "
                f"models are {count_list(self.records_by_model.most_common())}",
                setting="data.served_model",
                cause=DataFault.UNKNOWN_MODEL,
            )
        if not self.record_count:
            raise InputError(f"{self._setting} holds no records", cause=DataFault.NO_RECORDS)
        if self._rejections.total() == self.record_count:
            raise self._too_many_unusable_error("")
        if self._has_too_many_unusable:
            allowed = self._data_settings.max_skipped
            raise self._too_many_unusable_error(
                f", more than data.max_skipped ({allowed:g}) allows"
            )

    def verify_columns(self) -> None:
        """Raise InputError if no record at all has a column that the settings name."""
        seen_columns = self._checker.seen_columns
        named_columns = {
            "data.prompt_column": self._data_settings.prompt_column,
            "data.reply_column": self._data_settings.reply_column,
        }
        for setting, name in named_columns.items():
            if name and seen_columns and name.strip().lower() not in seen_columns:
                raise InputError(
                    f"no record has {name!r} (columns: {quote_names(seen_columns)})",
                    setting=setting,
                    cause=DataFault.UNKNOWN_COLUMN,
                )

    @property
    def _has_too_many_unusable(self) -> bool:
        return self._rejections.total() > self._data_settings.max_skipped * self.record_count

    def _stop_if_hopeless(self, unusable_in_a_row: int) -> None:
        """Raise InputError after too many unusable records in a row."""
        # Another model's replies may be why they are unusable.
        if unusable_in_a_row < MAX_UNUSABLE_IN_A_ROW or self.must_start_over:
            return
        factor = 1 if self._has_too_many_unusable else _HOPELESS_RUN_FACTOR
        if unusable_in_a_row >= MAX_UNUSABLE_IN_A_ROW * factor:
            self.verify_columns()
            stop = f", and reading stopped after {unusable_in_a_row:,} of them in a row"
            raise self._too_many_unusable_error(stop)

    def _read_source(self, source: DataSource, limit: int | None) -> Iterator[PlacedRow]:
        """Yield at most `limit` records of one source, and note the lines that hold no record."""
        name = str(source)
        self.records_by_source[name] = 0
        passed_over_in_a_row = 0
        for place, record in read_source(source, record_hints(self._data_settings)):
            if isinstance(record, PassedOver):
                passed_over_in_a_row += 1
                if passed_over_in_a_row > MAX_UNUSABLE_IN_A_ROW:
                    raise InputError(
                        f"{place}: {passed_over_in_a_row:,} lines in a row hold no record"
                    )
                if len(self.passed_over) < MAX_NAMES:
                    self.passed_over.append((place, record.reason))
                continue
            if self.records_by_source[name] == limit:
                return
            passed_over_in_a_row = 0
            self.records_by_source[name] += 1
            yield place, record

    def _check_batch(
        self, batch: list[PlacedRow]
    ) -> list[tuple[str, UsableRecord | Rejection | OtherModel]]:
        """Check each row of a batch, and return the results with their places."""
        results = []
        for place, row in batch:
            source, _, _line_number = place.rpartition(":")
            results.append((place, self._checker.check(row, source)))
        return results

    def _count_rejection(self, place: str, rejection: Rejection) -> None:
        """Count an unusable record under its cause, and keep the first few places of each cause."""
        if rejection.names:
            self._count_model(rejection.names, is_logged_reply=True)
            rejection = rejection._replace(names=None)
        if rejection not in self._rejections and len(self._rejections) >= MAX_NAMES:
            rejection = Rejection(_Overflow.OTHER_CAUSES)
        self._rejections[rejection] += 1
        if self._rejections[rejection] <= _PLACES_PER_CAUSE:
            self._places[rejection].append(place)

    def _count_usable(self, record: UsableRecord) -> None:
        """Note for the user a record's unused keys, and whether another model wrote its replies."""
        if len(self.ignored_keys) < MAX_NAMES:
            for key in record.ignored_keys[:MAX_NAMES]:
                self.ignored_keys[key[:_MAX_KEY_CHARACTERS]] = None
        self.image_record_count += bool(record.sample.images)
        if record.other_author:
            _count_name(self.replies_by_other_author, record.other_author)
        is_logged_reply = record.sample.served and not (record.is_carried or record.sample.tokens)
        self._count_model(record.names, is_logged_reply)

    def _count_model(self, names: ServedNames, is_logged_reply: bool) -> None:
        """Note the model of a record. A logged reply that names none is of one more model."""
        if names.author:
            _count_name(self.records_by_model, names.author)
        self._has_logged_reply |= is_logged_reply
        if len(self._models) > 1 or not (names.author or is_logged_reply):
            return
        self._models.add(names.author)
        # A gateway may have sent a request for the target to another model.
        if spells_target(self._settings, names.requested):
            self._models.add(names.requested)

    def _repeats_carried(self, record: UsableRecord) -> bool:
        """Count a record, and return whether it repeats one taken over from an earlier run.

        Those from `continue_from` are read first. Each cancels one equal record of data.path.
        """
        if not (record.is_carried or self.carried_count):
            return False
        sample = without_logged_facts(record.sample)
        fields = {name: value for name, value in vars(sample).items() if value}
        fields.pop("images", None)  # The messages or the tokens name them.
        content_hash = short_hash(json.dumps(fields, default=str).encode())
        if record.is_carried:
            self.carried_count += 1
            self._unrepeated[content_hash] += 1
            return False
        if self._unrepeated[content_hash]:
            self.repeated_count += 1
            self._unrepeated[content_hash] -= 1
            return True
        return False

    def _too_many_unusable_error(self, added_clause: str) -> InputError:
        """Make the error that lists the commonest causes of skipping, with their first places."""
        causes = "".join(
            f"\n  {skipped.count} x {skipped.cause}, at {', '.join(skipped.places)}"
            for skipped in self.skipped[:_CAUSES_IN_A_MESSAGE]
        )
        return InputError(
            f"{self._rejections.total()} of {self.record_count} records cannot be used"
            f"{added_clause}:{causes}",
            setting=self._setting,
            cause=DataFault.TOO_MANY_UNUSABLE,
        )


def data_intakes(
    settings: Settings, chat: ChatEncoder, earlier_images: ImageFolder | None
) -> Iterator[Intake]:
    """Yield an intake to read data.path with, and a second one if the reading must start over.

    It must if the first has found that the logs have the replies of several models.
    """
    for mix_models in (False, True):
        replies = settings.data.replies
        intake = Intake(settings, chat, "data.path", replies, mix_models, earlier_images)
        yield intake
        if not intake.must_start_over:
            return


def _count_name(counts: Counter[str], model: str) -> None:
    """Count a model's name, or else one more of the others if too many are counted already."""
    has_room = model in counts or len(counts) < MAX_NAMES
    counts[model if has_room else _Overflow.OTHER_MODELS.value] += 1


def _batch_size_after(records: list[UsableRecord]) -> int:
    """Return how many rows to check together, if their images are like those of these records."""
    sizes = (sum(len(image.content) for image in record.sample.images) for record in records)
    return min(_BATCH_SIZE, 1 + _BATCH_IMAGE_BYTES // max([1, *sizes]))


def _next_batch(rows: Iterator[PlacedRow], size: int) -> list[PlacedRow]:
    """Read `size` rows, and fewer if they are large. The batch is empty at the rows' end."""
    deadline = time.monotonic() + _BATCH_READING_SECONDS
    batch = []
    for row in islice(rows, size):
        batch.append(row)
        if time.monotonic() > deadline:
            break
    return batch


def _ordered_map(
    function: Callable[[Item], list[Result]], items: Iterator[Item]
) -> Iterator[list[Result]]:
    """Map on a thread pool, in order, and yield [] while waiting.

    Unlike the pool's own map, this reads only a few items ahead.
    """
    pending: deque[Future[list[Result]]] = deque()
    pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="check")

    def next_result() -> Iterator[list[Result]]:
        while wait([pending[0]], _WAIT_SECONDS).not_done:
            yield []
        yield pending.popleft().result()

    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * _THREADS:
                yield from next_result()
        while pending:
            yield from next_result()
    finally:
        running = [future for future in pending if not future.cancel()]
        # A thread that is busy with a huge record is left to finish it alone.
        pool.shutdown(wait=not wait(running, _WAIT_SECONDS).not_done)
