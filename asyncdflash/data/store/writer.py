"""Writing a folder of prepared data from the sources. `prepared` describes its files."""

import time
from array import array
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple

import numpy as np

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.chat.prompt import EvalPrompt, by_conversation, image_keys, trained_indexes
from asyncdflash.data.images.folder import ImageFolder
from asyncdflash.data.io.fingerprints import content_fingerprints, size_and_crc, stat_fingerprint
from asyncdflash.data.io.listing import UNNAMED_IMAGES, Listing
from asyncdflash.data.split.held_out import Split, hold_out
from asyncdflash.data.split.history import History
from asyncdflash.data.split.prompts import HeldConversation, conversation_prompts
from asyncdflash.data.split.records import RecordQuestions
from asyncdflash.data.store.carried import CarriedRecords, describe_files
from asyncdflash.data.store.checking import UsableRecord
from asyncdflash.data.store.conversations import (
    RecordFacts,
    Records,
    plan_pending,
    write_kept,
)
from asyncdflash.data.store.eval_path import EvalPath, read_eval_path
from asyncdflash.data.store.intake import Intake, PlacedRow
from asyncdflash.data.store.merging import Merged, SequencePool
from asyncdflash.data.store.prepared import (
    CHECKSUMMED_FILES,
    RECORDS_FILE,
    TOKENS_FILE,
    DataFault,
    Index,
    Manifest,
)
from asyncdflash.data.store.progress import PROGRESS_SECONDS, reporting
from asyncdflash.data.store.records_file import RecordsWriter, StoredRecords
from asyncdflash.data.store.tokens import StoreWriter, memory_map
from asyncdflash.errors import InputError
from asyncdflash.events import Census
from asyncdflash.target.identity import identity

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
    # Where the records' images go. None is listed there yet.
    images: ImageFolder


class _WrittenRecords(NamedTuple):
    """What is known of all records once they are in records.jsonl."""

    # [records], with the fields of `RecordFacts`.
    facts: np.ndarray
    questions: RecordQuestions
    source_names: list[str]
    # The tokens of the records whose replies are kept, unless they branch.
    pool: SequencePool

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
    folder.mkdir()
    images = inputs.images
    with TemporaryFile(dir=folder) as pool_file, chat.finding_images_in(images):
        # The reading starts over if it finds that the logs have the replies of several models.
        for mix_models in (False, True):
            carried = CarriedRecords(settings, chat, sources)
            replies = settings.data.replies
            intake = Intake(settings, chat, "data.path", replies, mix_models, carried.images)
            with closing(intake.read_rows(sources, records_by_source)) as file_rows:
                limited_rows = islice(file_rows, settings.data.limit)
                rows = chain(carried.read(), limited_rows, inputs.self_prompts or ())
                written = yield from _write_records(chat, intake, rows, folder, pool_file, images)
            if not intake.must_start_over:
                break
        intake.verify_columns()
        if intake.record_count or intake.other_model_count or not awaits_prompts:
            intake.verify_enough_usable()
        indexing = _split_and_index(settings, chat, inputs, eval_path, written, folder)
        index, split, prompts, merged = yield from reporting(indexing, intake.record_count)
        for key in image_keys(eval_path.prompts):
            images.add(chat.images.file(key), chat.images.size(key))
        image_tokens = [chat.images.layout(key).image_tokens for key in images.listed]
    images.origins = carried.image_origins | intake.image_origins
    images.eval_stamps = eval_path.image_stamps
    images.save_list(folder)
    index.save(folder)
    if settings.continue_from or settings.drafter.model:
        inputs.history.save(folder)

    unread = {str(source): 0 for source in sources if str(source) not in intake.records_by_source}
    passed_over = [*inputs.listing.passed_over, *eval_path.passed_over, *intake.passed_over]
    if images.origins.stamps or images.eval_stamps:  # The records do name images' files.
        passed_over = [(place, reason) for place, reason in passed_over if reason != UNNAMED_IMAGES]
    census = Census(
        records=intake.record_count,
        samples=len(index.kept),
        tokens=int(index.kept[:, 1].sum()),  # Column 1 has the lengths.
        trained_tokens=merged.trained_tokens,
        to_regenerate=len(index.pending) + (settings.data.self_prompts if awaits_prompts else 0),
        held_out=len(by_conversation(prompts)),
        cut=int(written.facts["is_cut"].sum()),
        skipped=intake.skipped,
        files=tuple((intake.records_by_source | unread).items()),
        passed_over=tuple(passed_over),
        ignored_keys=tuple(intake.ignored_keys),
        prompt_tokens=int(index.pending_shapes[:, 0].sum()),
        record_tokens=merged.sequence_tokens,
        unique_tokens=merged.unique_tokens,
        models=tuple(intake.records_by_model.most_common()),
        image_records=intake.image_record_count,
        images=len(images.listed),
        image_bytes=sum(listed.size_in_bytes for listed in images.listed.values()),
        image_tokens=sum(image_tokens),
        largest_image_tokens=max(image_tokens, default=0),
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
    chat: ChatEncoder,
    intake: Intake,
    rows: Iterator[PlacedRow],
    folder: Path,
    pool_file: IO[bytes],
    images: ImageFolder,
) -> Generator[int, None, _WrittenRecords]:
    """Check the rows into records.jsonl, `pool_file` and `images`, and yield the count."""
    questions = RecordQuestions(chat)
    source_numbers: dict[str, int] = {}
    pool_file.seek(0)
    pool_file.truncate()
    pool = SequencePool(pool_file)
    next_report = 0.0
    with (
        (folder / RECORDS_FILE).open("wb") as records_file,
        TemporaryFile(dir=folder) as facts_file,
        closing(intake.check(rows)) as batches,
    ):
        records_writer = RecordsWriter(records_file)
        for batch in batches:
            batch_facts = array("q")
            for record in batch:
                if record.tree is not None and not len(record.tree.branches):
                    lacks_end = record.is_cut or not record.sample.finished
                    pool.add_tree(record.tree, len(questions), lacks_end)
                for image in record.sample.images:
                    images.add(image, chat.images.size(image.key))
                questions.add(record.sample)
                line_bytes = records_writer.add(record.sample, record.line)
                source_number = source_numbers.setdefault(record.source, len(source_numbers))
                batch_facts.extend(_facts_of(record, line_bytes, source_number))
            facts_file.write(batch_facts)
            if time.monotonic() >= next_report:
                next_report = time.monotonic() + PROGRESS_SECONDS
                yield intake.record_count
        facts_file.flush()
        facts = memory_map(facts_file).view([(name, np.int64) for name in RecordFacts._fields])
    yield intake.record_count
    return _WrittenRecords(facts, questions, list(source_numbers), pool)


def _facts_of(record: UsableRecord, line_bytes: int, source_number: int) -> RecordFacts:
    earlier_messages = record.sample.messages[:-1]
    return RecordFacts(
        line_bytes=line_bytes,
        source_number=source_number,
        has_earlier_replies=any(message["role"] == "assistant" for message in earlier_messages),
        trains_earlier_replies=len(trained_indexes(record.sample)) > 1,
        is_kept=record.tree is not None,
        is_branched=record.tree is not None and len(record.tree.branches) > 0,
        is_cut=record.is_cut,
        conversation_id=record.conversation_id,
        **record.shape._asdict(),
    )


def _split_and_index(
    settings: Settings,
    chat: ChatEncoder,
    inputs: Inputs,
    eval_path: EvalPath,
    written: _WrittenRecords,
    folder: Path,
) -> Generator[None, None, tuple[Index, Split, list[EvalPrompt], Merged]]:
    """Hold conversations out, join the rest into tokens.bin, and yield now and then."""
    questions = written.questions
    facts = written.facts
    samples = StoredRecords(folder, written.line_offsets)
    limit = 0 if settings.eval.path else settings.eval.limit
    split = hold_out(questions, limit, eval_path.history | inputs.history)
    if settings.eval.path:
        if not split.is_training.any() and inputs.self_prompts is not None:
            raise _all_held_out_error(inputs.history)
        prompts = eval_path.prompts
        held_keys = list(eval_path.history.held_out)
    else:
        held = [
            HeldConversation(
                split.records_with(number), written.source_names[facts["source_number"][number]]
            )
            for number in split.chosen
        ]
        prompts = yield from conversation_prompts(chat, held, samples, questions, limit)
        held_keys = list(dict.fromkeys(key for prompt in prompts for key in prompt.keys))

    records = Records(samples, facts, split.conversations, split.is_training)
    with (folder / TOKENS_FILE).open("wb") as tokens_file:
        token_writer = StoreWriter(tokens_file)
        merged = yield from write_kept(chat, records, written.pool, token_writer)
        kept = token_writer.take_index()
    pending = yield from plan_pending(chat, records)
    index = Index(
        ends=written.line_offsets,
        training=split.is_training,
        kept=kept,
        kept_cut=merged.cut_shares,
        pending=pending.ids,
        pending_records=pending.records,
        pending_shapes=pending.shapes,
        pending_conversations=split.conversations[pending.records],
        turn_plans=pending.turn_plans,
        sources=facts["source_number"],
        trained_keys=questions.table.trained_keys(split.is_training),
        held_keys=np.array(held_keys, np.int64),
    )
    return index, split, prompts, merged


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
