"""Writing a folder of prepared data from the sources. `prepared` describes its files."""

import time
from array import array
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.chat.prompt import EvalPrompt
from asyncdflash.data.io.fingerprints import content_fingerprints, size_and_crc, stat_fingerprint
from asyncdflash.data.io.listing import Listing
from asyncdflash.data.split.held_out import Split, hold_out
from asyncdflash.data.split.history import History
from asyncdflash.data.split.prompts import held_out_prompt
from asyncdflash.data.split.records import RecordQuestions
from asyncdflash.data.store.carried import CarriedRecords, describe_files
from asyncdflash.data.store.checking import UsableRecord
from asyncdflash.data.store.eval_path import read_eval_path
from asyncdflash.data.store.intake import Intake, PlacedRow
from asyncdflash.data.store.prepared import (
    CHECKSUMMED_FILES,
    RECORDS_FILE,
    TOKENS_FILE,
    DataFault,
    Index,
    Manifest,
    StoredRecords,
)
from asyncdflash.data.store.tokens import StoreWriter, memory_map
from asyncdflash.errors import InputError
from asyncdflash.events import Census
from asyncdflash.target.identity import identity

_PROGRESS_SECONDS = 0.2
_MAX_AUTHORS = 8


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


class _RecordFacts(NamedTuple):
    """The numbers about one record from which the index is made. They wait on disk as int64."""

    line_bytes: int
    source_number: int
    sequence_count: int
    trained_tokens: int
    is_cut: bool
    is_finished: bool
    conversation_id: int
    prompt_length: int
    turn_count: int


class _WrittenRecords(NamedTuple):
    """What is known of all records once they are in records.jsonl and tokens.bin."""

    # [records], with the fields of `_RecordFacts`.
    facts: np.ndarray
    # [sequences, 3]: the start, length and hash of each sequence in tokens.bin.
    sequences: np.ndarray
    questions: RecordQuestions
    source_names: list[str]

    @property
    def line_offsets(self) -> np.ndarray:
        """Return where each line of records.jsonl starts, and then the file's size."""
        return np.cumsum(np.r_[0, self.facts["line_bytes"]])


def write_prepared(
    settings: Settings,
    chat: ChatEncoder,
    inputs: Inputs,
    folder: Path,
    records_by_source: Mapping[str, int] | None = None,
) -> Generator[int, None, Manifest]:
    """Read, check and split all records into the new `folder`, and yield the count read so far.

    The manifest is returned, and not saved. `records_by_source` caps the records read from each
    file, so that a rebuild gives the same data though a log has grown.
    """
    sources = inputs.listing.sources
    awaits_prompts = inputs.self_prompts is None
    # These are taken before the reading, so that a file that grows meanwhile counts as changed.
    data_stamps = [stat_fingerprint(source) for source in sources]
    data_contents = content_fingerprints(sources)
    own_files = describe_files(settings, sources)

    eval_path = yield from read_eval_path(settings, chat)
    intake = Intake(settings, chat, "data.path", settings.data.replies)
    intake.passed_over += inputs.listing.passed_over + eval_path.passed_over
    carried = CarriedRecords(settings, chat, sources)
    folder.mkdir()
    with closing(intake.read_rows(sources, records_by_source)) as file_rows:
        limited_rows = islice(file_rows, settings.data.limit)
        rows = chain(carried.read(), limited_rows, inputs.self_prompts or ())
        written = yield from _write_records(chat, intake, rows, folder)
    intake.verify_columns()
    if intake.record_count or not awaits_prompts:
        intake.verify_enough_usable()

    limit = 0 if settings.eval.path else settings.eval.limit
    split = hold_out(written.questions, limit, eval_path.history | inputs.history)
    if settings.eval.path:
        if not (split.is_training.any() or awaits_prompts):
            raise _all_held_out_error(inputs.history)
        prompts = eval_path.prompts
        held_keys = list(eval_path.history.held_out)
    else:
        prompts = _chosen_prompts(chat, written, split, folder)
        held_keys = list(dict.fromkeys(key for prompt in prompts for key in prompt.keys))
    index = _make_index(written, split.is_training, held_keys)
    index.save(folder)
    if settings.continue_from or settings.drafter.model:
        inputs.history.save(folder)

    unread = {str(source): 0 for source in sources if str(source) not in intake.records_by_source}
    census = Census(
        records=intake.record_count,
        samples=len(index.kept),
        tokens=int(index.kept[:, 1].sum()),  # Column 1 has the lengths.
        trained_tokens=int(written.facts["trained_tokens"][split.is_training].sum()),
        to_regenerate=len(index.pending) + (settings.data.self_prompts if awaits_prompts else 0),
        held_out=len(prompts),
        cut=int(written.facts["is_cut"].sum()),
        skipped=intake.skipped,
        files=tuple((intake.records_by_source | unread).items()),
        passed_over=tuple(intake.passed_over),
        ignored_keys=tuple(intake.ignored_keys),
        prompt_tokens=int(index.pending_shapes[:, 0].sum()),
    )
    return Manifest(
        recipe=inputs.recipe,
        target=identity(settings.target),
        context=chat.vocabulary.context_length,
        eval_path=list(settings.eval.path),
        eval_limit=settings.eval.limit,
        data_stamps=data_stamps,
        contents=data_contents,
        data_files=carried.files | own_files,
        sources=written.source_names,
        census=census,
        held_out=prompts,
        awaits_prompts=awaits_prompts,
        inherited=split.inherited,
        lost_to_openings=split.lost_to_openings,
        carried=intake.carried_count,
        repeated=intake.repeated_count,
        authors=dict(intake.replies_by_other_author.most_common(_MAX_AUTHORS)),
        notices=carried.notices,
        checksums={name: size_and_crc(folder / name) for name in CHECKSUMMED_FILES},
    )


def _write_records(
    chat: ChatEncoder, intake: Intake, rows: Iterator[PlacedRow], folder: Path
) -> Generator[int, None, _WrittenRecords]:
    """Check the rows into records.jsonl and tokens.bin, and yield the count read so far.

    Only the keys of the questions stay in memory. All other facts wait in temporary files.
    """
    questions = RecordQuestions(chat)
    source_numbers: dict[str, int] = {}
    next_report = 0.0
    with (
        (folder / RECORDS_FILE).open("wb") as records_file,
        (folder / TOKENS_FILE).open("wb") as tokens_file,
        TemporaryFile(dir=folder) as facts_file,
        TemporaryFile(dir=folder) as sequences_file,
    ):
        token_writer = StoreWriter(tokens_file)
        for batch in intake.check(rows):
            batch_facts = array("q")
            for record in batch:
                questions.add(record.sample)
                records_file.write(record.line)
                for sequence in record.sequences:
                    token_writer.add(sequence)
                source_number = source_numbers.setdefault(record.source, len(source_numbers))
                batch_facts.extend(_facts_of(record, source_number))
            facts_file.write(batch_facts)
            sequences_file.write(token_writer.take_index().tobytes())
            if time.monotonic() >= next_report:
                next_report = time.monotonic() + _PROGRESS_SECONDS
                yield intake.record_count
        facts = memory_map(facts_file).view([(name, np.int64) for name in _RecordFacts._fields])
        sequences = memory_map(sequences_file).view(np.int64).reshape(-1, 3)
    yield intake.record_count
    return _WrittenRecords(facts, sequences, questions, list(source_numbers))


def _facts_of(record: UsableRecord, source_number: int) -> _RecordFacts:
    return _RecordFacts(
        line_bytes=len(record.line),
        source_number=source_number,
        sequence_count=len(record.sequences),
        trained_tokens=sum(int(sequence.mask.sum()) for sequence in record.sequences),
        is_cut=record.is_cut,
        is_finished=record.sample.finished,
        conversation_id=record.conversation_id,
        prompt_length=record.prompt_length,
        turn_count=record.turn_count,
    )


def _chosen_prompts(
    chat: ChatEncoder, written: _WrittenRecords, split: Split, folder: Path
) -> list[EvalPrompt]:
    """Read back the records that the split chose for evaluation, and make their prompts."""
    records = StoredRecords(folder, written.line_offsets)
    prompts = []
    for number in split.chosen:
        source = written.source_names[written.facts["source_number"][number]]
        prompts.append(
            held_out_prompt(chat, records[number], written.questions.keyed(number), source)
        )
    return prompts


def _make_index(written: _WrittenRecords, is_training: np.ndarray, held_keys: list[int]) -> Index:
    """Index the records, given the mask `is_training` [records] and the held-out questions' keys.

    A trained record with no tokens of its own is pending: the target has to write its replies.
    """
    facts = written.facts
    sequence_counts = facts["sequence_count"]
    sequence_is_trained = np.repeat(is_training, sequence_counts)
    pending_records = np.flatnonzero(is_training & (sequence_counts == 0))
    pending_facts = facts[pending_records]

    # If a record was cut short, only its last sequence counts as cut.
    lacks_end = (sequence_counts > 0) & ((facts["is_cut"] == 1) | (facts["is_finished"] == 0))
    last_sequences = np.cumsum(sequence_counts) - 1
    sequence_is_cut = np.zeros(len(written.sequences), bool)
    sequence_is_cut[last_sequences[lacks_end]] = True
    return Index(
        ends=written.line_offsets,
        training=is_training,
        kept=written.sequences[sequence_is_trained],
        kept_cut=sequence_is_cut[sequence_is_trained],
        pending=_make_distinct(pending_facts["conversation_id"]),
        pending_records=pending_records,
        pending_shapes=np.stack([pending_facts["prompt_length"], pending_facts["turn_count"]], 1),
        sources=facts["source_number"],
        trained_keys=written.questions.table.trained_keys(is_training),
        held_keys=np.array(held_keys, np.int64),
    )


def _make_distinct(ids: np.ndarray) -> np.ndarray:
    """Add 0, 1, 2 and so on to the repeats of an id, so that each copy of a prompt gets a reply."""
    order = np.argsort(ids, kind="stable")
    sorted_ids = ids[order]
    earlier_copies = np.arange(len(ids)) - np.searchsorted(sorted_ids, sorted_ids)
    distinct = ids.copy()
    distinct[order] += earlier_copies
    return distinct


def _all_held_out_error(history: History) -> InputError:
    """Make the error for data of which eval.path, with earlier runs, leaves nothing to train on."""
    if history.held_out:
        holder = "eval.path and the earlier runs' held-out prompts have"
    else:
        holder = "eval.path has"
    return InputError(
        f"nothing to train on: {holder} all the prompts of data.path; add other prompts to "
        "data.path",
        cause=DataFault.ALL_HELD_OUT,
    )
