"""Reading and checking the sources into records.jsonl, in one go or with self-prompts later."""

import json
import time
from array import array
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import numpy as np

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.chat.prompt import trained_indexes
from asyncdflash.data.images.folder import ImageFolder
from asyncdflash.data.io.fingerprints import content_fingerprints, stat_fingerprint
from asyncdflash.data.io.listing import Listing
from asyncdflash.data.split.history import History
from asyncdflash.data.split.records import RecordQuestions
from asyncdflash.data.store.carried import CarriedRecords, carried_images, describe_files
from asyncdflash.data.store.checking import UsableRecord
from asyncdflash.data.store.conversations import RecordFacts
from asyncdflash.data.store.eval_path import EvalPath, read_eval_path
from asyncdflash.data.store.intake import Intake, PlacedRow, data_intakes
from asyncdflash.data.store.merging import SequencePool, Sequences
from asyncdflash.data.store.prepared import RECORDS_FILE
from asyncdflash.data.store.progress import PROGRESS_SECONDS
from asyncdflash.data.store.records_file import RecordsWriter
from asyncdflash.data.store.tokens import memory_map

_FACTS_DTYPE = np.dtype([(name, np.int64) for name in RecordFacts._fields])


class Inputs(NamedTuple):
    """What data is prepared from, beside the settings."""

    # The files of data.path.
    listing: Listing
    # The prompts that the target wrote for data.self_prompts, or None if it has yet to write them.
    self_prompts: list[PlacedRow] | None
    # What the run's initial weights were trained on, and what was held out from them.
    history: History
    # A JSON text that changes when any of the above, or a setting that matters, does.
    recipe: str
    # Where the records' images go. None is listed there yet.
    images: ImageFolder


class CheckedRecords:
    """What is known of the records that `intake` has passed so far. It holds no file open.

    Attributes:
        facts: [records], with the fields of `RecordFacts`.
        source_numbers: The number by which `facts` knows each source.
    """

    def __init__(self, chat: ChatEncoder, intake: Intake, images: ImageFolder) -> None:
        self.intake = intake
        self.facts = np.empty(0, _FACTS_DTYPE)
        self.questions = RecordQuestions(chat)
        self.source_numbers: dict[str, int] = {}
        self._chat = chat
        self._images = images
        self._writer: RecordsWriter | None = None
        # The bytes of records.jsonl, as a memory map.
        self._lines = np.empty(0, np.uint8)

    @property
    def line_offsets(self) -> np.ndarray:
        """Return where each line of records.jsonl starts, and then the file's size."""
        return np.cumsum(np.r_[0, self.facts["line_bytes"]])

    def add(self, rows: Iterator[PlacedRow], folder: Path, pool: SequencePool) -> Generator[int]:
        """Check further rows, write all records into `folder`, and yield the count read so far.

        `pool` gets the new records' tokens, if their replies are kept and they do not branch.
        """
        next_report = 0.0
        with (
            (folder / RECORDS_FILE).open("w+b") as records_file,
            TemporaryFile(dir=folder) as facts_file,
            closing(self.intake.check(rows)) as batches,
        ):
            records_file.write(self._lines.data)
            facts_file.write(self.facts.view(np.uint8).data)
            self._writer = writer = self._writer or RecordsWriter(records_file)
            writer.file = records_file
            for batch in batches:
                batch_facts = array("q")
                for record in batch:
                    batch_facts.extend(self._add_record(record, writer, pool))
                facts_file.write(batch_facts)
                if time.monotonic() >= next_report:
                    next_report = time.monotonic() + PROGRESS_SECONDS
                    yield self.intake.record_count
            self._lines = memory_map(records_file)
            self.facts = memory_map(facts_file).view(_FACTS_DTYPE)
        yield self.intake.record_count

    def _add_record(
        self, record: UsableRecord, writer: RecordsWriter, pool: SequencePool
    ) -> RecordFacts:
        sample = record.sample
        is_branched = record.tree is not None and len(record.tree.branches) > 0
        if record.tree is not None and not is_branched:
            lacks_end = record.is_cut or not sample.finished
            pool.add_tree(record.tree, len(self.questions), lacks_end)
        for image in sample.images:
            self._images.add(image, self._chat.images.size(image.key))
        self.questions.add(sample)
        earlier_roles = (message["role"] for message in sample.messages[:-1])
        return RecordFacts(
            line_bytes=writer.add(sample, record.line),
            source_number=self.source_numbers.setdefault(record.source, len(self.source_numbers)),
            has_earlier_replies="assistant" in earlier_roles,
            trains_earlier_replies=len(trained_indexes(sample)) > 1,
            is_kept=record.tree is not None,
            is_branched=is_branched,
            is_cut=record.is_cut,
            conversation_id=record.conversation_id,
            **record.shape._asdict(),
        )


class Reading:
    """One reading of eval.path, of an earlier run's records and of data.path.

    `read` does the work. If the target had yet to write data.self_prompts then, a second call with
    them checks only those.
    """

    # These exist once the files are read.
    eval_path: EvalPath
    carried: CarriedRecords
    records: CheckedRecords

    def __init__(self, settings: Settings, chat: ChatEncoder, inputs: Inputs) -> None:
        self.chat = chat
        self.images = inputs.images
        self._settings = settings
        self._sources = inputs.listing.sources
        self._basis = _apart_from_self_prompts(inputs)
        # These are taken before the reading, so that a file that grows meanwhile counts as changed.
        self.data_stamps = [stat_fingerprint(source) for source in self._sources]
        self.data_contents = content_fingerprints(self._sources)
        self.own_files = describe_files(settings, self._sources)
        # Between the two calls, the tokens of the files' records.
        self._sequences: Sequences | None = None

    def can_go_on_with(self, inputs: Inputs) -> bool:
        """Return whether this awaits self-prompts, and nothing else has changed in `inputs`."""
        return self._sequences is not None and self._basis == _apart_from_self_prompts(inputs)

    def read(
        self,
        self_prompts: list[PlacedRow] | None,
        folder: Path,
        pool_file: IO[bytes],
        records_by_source: Mapping[str, int] | None,
    ) -> Generator[int, None, SequencePool]:
        """Write all records into `folder`, and yield the count read so far.

        Returns a pool, in `pool_file`, of the tokens of the kept records that do not branch.
        `records_by_source` caps the records read from each file.
        """
        if self._sequences is None:
            pool = yield from self._read_all(self_prompts, folder, pool_file, records_by_source)
        else:
            pool = SequencePool(pool_file)
            pool.extend(self._sequences)
            self._sequences = None
            self.records.questions.reopen()
            with self.chat.finding_images_in(self.images):
                yield from self.records.add(iter(self_prompts or ()), folder, pool)
        if self_prompts is None:
            self._sequences = pool.take_all()
            pool.extend(self._sequences)
        return pool

    def _read_all(
        self,
        self_prompts: list[PlacedRow] | None,
        folder: Path,
        pool_file: IO[bytes],
        records_by_source: Mapping[str, int] | None,
    ) -> Generator[int, None, SequencePool]:
        settings = self._settings
        chat = self.chat
        self.eval_path = yield from read_eval_path(settings, chat)
        earlier_images = carried_images(settings)
        with chat.finding_images_in(self.images):
            for intake in data_intakes(settings, chat, earlier_images):
                self.carried = CarriedRecords(settings, chat, self._sources, earlier_images)
                self.records = CheckedRecords(chat, intake, self.images)
                pool_file.seek(0)
                pool_file.truncate()
                pool = SequencePool(pool_file)
                with closing(intake.read_rows(self._sources, records_by_source)) as file_rows:
                    limited_rows = islice(file_rows, settings.data.limit)
                    rows = chain(self.carried.read(), limited_rows, self_prompts or ())
                    yield from self.records.add(rows, folder, pool)
        return pool


class FirstReading:
    """A place to keep a `Reading` while the target writes data.self_prompts."""

    def __init__(self) -> None:
        self._reading: Reading | None = None

    def keep(self, reading: Reading) -> None:
        self._reading = reading

    def take(self, inputs: Inputs) -> Reading | None:
        """Give up the reading, and return it if it can go on with these `inputs`."""
        reading, self._reading = self._reading, None
        return reading if reading and reading.can_go_on_with(inputs) else None


def _apart_from_self_prompts(inputs: Inputs) -> tuple[dict[str, Any], Path | None]:
    """Return all that a reading of the files depends on."""
    return json.loads(inputs.recipe) | {"self_prompts": None}, inputs.images.path
