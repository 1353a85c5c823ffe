"""Writing a folder of prepared data from the sources. `prepared` describes its files."""

from collections.abc import Generator, Mapping
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.prompt import EvalPrompt, by_conversation, image_keys
from asyncdflash.data.io.fingerprints import size_and_crc
from asyncdflash.data.io.listing import UNNAMED_IMAGES
from asyncdflash.data.split.held_out import Split, hold_out
from asyncdflash.data.split.history import History
from asyncdflash.data.split.prompts import HeldConversation, conversation_prompts
from asyncdflash.data.store.conversations import Records, plan_pending, write_kept
from asyncdflash.data.store.merging import Merged, SequencePool
from asyncdflash.data.store.prepared import (
    CHECKSUMMED_FILES,
    TOKENS_FILE,
    DataFault,
    Index,
    Manifest,
)
from asyncdflash.data.store.progress import reporting
from asyncdflash.data.store.reading import Inputs, Reading
from asyncdflash.data.store.records_file import StoredRecords
from asyncdflash.data.store.tokens import StoreWriter
from asyncdflash.errors import InputError
from asyncdflash.events import Census
from asyncdflash.target.identity import identity

_MAX_AUTHORS = 8


def write_prepared(
    settings: Settings,
    reading: Reading,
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
    chat = reading.chat
    images = reading.images
    folder.mkdir()
    with TemporaryFile(dir=folder) as pool_file:
        pool = yield from reading.read(inputs.self_prompts, folder, pool_file, records_by_source)
        eval_path = reading.eval_path
        carried = reading.carried
        written = reading.records
        intake = written.intake
        intake.verify_columns()
        if intake.record_count or intake.other_model_count or not awaits_prompts:
            intake.verify_enough_usable()
        with chat.finding_images_in(images):
            indexing = _split_and_index(settings, reading, inputs, pool, folder)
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
        tokens=int(index.kept_columns.lengths.sum()),
        trained_tokens=merged.trained_tokens,
        to_regenerate=len(index.pending) + (settings.data.self_prompts if awaits_prompts else 0),
        held_out=len(by_conversation(prompts)),
        cut=int(written.facts["is_cut"].sum()),
        skipped=intake.skipped,
        files=tuple((intake.records_by_source | unread).items()),
        passed_over=tuple(passed_over),
        ignored_keys=tuple(intake.ignored_keys),
        prompt_tokens=int(index.pending_columns["context_tokens"].sum()),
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
        data_stamps=reading.data_stamps,
        contents=reading.data_contents,
        data_files=carried.files | reading.own_files,
        sources=list(written.source_numbers),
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


def _split_and_index(
    settings: Settings, reading: Reading, inputs: Inputs, pool: SequencePool, folder: Path
) -> Generator[None, None, tuple[Index, Split, list[EvalPrompt], Merged]]:
    """Hold conversations out, join the rest into tokens.bin, and yield now and then."""
    chat = reading.chat
    eval_path = reading.eval_path
    written = reading.records
    source_names = list(written.source_numbers)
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
                split.records_with(number), source_names[facts["source_number"][number]]
            )
            for number in split.chosen
        ]
        prompts = yield from conversation_prompts(chat, held, samples, questions, limit)
        held_keys = list(dict.fromkeys(key for prompt in prompts for key in prompt.keys))

    records = Records(samples, facts, split.conversations, split.is_training)
    with (folder / TOKENS_FILE).open("wb") as tokens_file:
        token_writer = StoreWriter(tokens_file)
        merged = yield from write_kept(chat, records, pool, token_writer)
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
