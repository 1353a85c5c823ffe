"""Reading the prompts of eval.path."""

from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import chain, zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.chat.prompt import EvalPrompt, keep_images
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.images.folder import ImageFolder
from asyncdflash.data.io.listing import list_files
from asyncdflash.data.split.held_out import conversation_numbers
from asyncdflash.data.split.history import History
from asyncdflash.data.split.prompts import HeldConversation, conversation_prompts, turn_number
from asyncdflash.data.split.records import RecordQuestions
from asyncdflash.data.store.intake import Intake
from asyncdflash.data.store.notices import skipped_as_passed_over
from asyncdflash.data.store.prepared import RECORDS_FILE
from asyncdflash.data.store.progress import reporting
from asyncdflash.data.store.records_file import RecordsWriter, StoredRecords
from asyncdflash.storage.run_dir import IMAGES_FOLDER


class EvalPath(NamedTuple):
    """What eval.path gives."""

    # The turns of at most eval.limit conversations: the first of each file, then the second, ...
    prompts: list[EvalPrompt]
    # A history that holds out all of its questions, also those past eval.limit.
    history: History
    # The files, lines and records that could not be used, as (place, reason).
    passed_over: list[tuple[str, str]]
    # The `image_stamp` of each path that its records name as an image's.
    image_stamps: dict[str, str]


def read_eval_path(settings: Settings, chat: ChatEncoder) -> Generator[int, None, EvalPath]:
    """Read eval.path, yielding 0 now and then so that the caller can stop.

    The prompts' images are kept in memory.
    """
    if not settings.eval.path:
        return EvalPath([], History(), [], {})
    limit = settings.eval.limit
    questions = RecordQuestions(chat)
    # Only prompts are wanted, so a record is checked as if its reply were to be rewritten.
    # Whichever model answered it, its prompt is measured.
    any_model = settings.data.model_copy(update={"served_model": None})
    intake = Intake(
        settings.model_copy(update={"data": any_model}), chat, "eval.path", "regenerate"
    )
    listing = list_files(settings, "eval")
    line_sizes = [0]
    sources = []
    depths = []
    with TemporaryDirectory() as folder:
        image_folder = ImageFolder(Path(folder, IMAGES_FOLDER), is_temporary=True)
        with (
            Path(folder, RECORDS_FILE).open("wb") as file,
            closing(intake.read_rows(listing.sources)) as rows,
        ):
            writer = RecordsWriter(file)
            for batch in intake.check(rows):
                for record in batch:
                    for image in record.sample.images:
                        image_folder.add(image, chat.images.size(image.key))
                    questions.add(record.sample)
                    line_sizes.append(writer.add(record.sample, record.line))
                    sources.append(record.source)
                    depths.append(_depth(chat, record.sample))
                yield 0
        intake.verify_enough_usable()
        records = StoredRecords(Path(folder), np.cumsum(line_sizes))
        conversations = _conversations(questions, sources, depths)[:limit]
        with chat.finding_images_in(image_folder):
            drawing = conversation_prompts(chat, conversations, records, questions, limit)
            prompts = yield from reporting(drawing, 0)
            keep_images(chat, prompts)

    table = questions.table
    # Each record holds out the questions that it could be evaluated on.
    is_asked = np.arange(len(table.keys)) >= table.measured_row[table.record]
    history = History.from_keys(held_out=table.keys[is_asked & table.is_answered].ravel().tolist())
    passed_over = listing.passed_over + intake.passed_over + skipped_as_passed_over(intake.skipped)
    return EvalPath(prompts, history, passed_over, intake.image_origins.stamps)


def _depth(chat: ChatEncoder, sample: Sample) -> int:
    """Return which reply of its conversation a record's last one is, from 1."""
    if not sample.messages:
        return turn_number(chat, sample)
    return 1 + sum(message["role"] == "assistant" for message in sample.messages[:-1])


def _conversations(
    questions: RecordQuestions, sources: Sequence[str], depths: Sequence[int]
) -> list[HeldConversation]:
    """Group the records, and return the first conversation of each source, the second, and so on.

    A record that asks the same turn as an earlier one is measured too, as another conversation.
    """
    copies: Counter[tuple[int, int, int]] = Counter()
    records_by_conversation: dict[tuple[int, int], list[int]] = {}
    for number, conversation in enumerate(conversation_numbers(questions.table).tolist()):
        turn = (conversation, depths[number], questions.questions(number)[-1].text_key)
        records_by_conversation.setdefault((conversation, copies[turn]), []).append(number)
        copies[turn] += 1
    by_source: dict[str, list[HeldConversation]] = {}
    for records in records_by_conversation.values():
        records.sort(key=lambda number: depths[number])
        source = sources[records[0]]
        by_source.setdefault(source, []).append(HeldConversation(records, source))
    return [entry for entry in chain.from_iterable(zip_longest(*by_source.values())) if entry]
