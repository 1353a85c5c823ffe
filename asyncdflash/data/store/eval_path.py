"""Reading the prompts of eval.path."""

from collections.abc import Generator
from contextlib import closing
from itertools import chain, zip_longest
from typing import NamedTuple

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.chat.prompt import EvalPrompt
from asyncdflash.data.io.listing import list_files
from asyncdflash.data.split.history import History
from asyncdflash.data.split.prompts import held_out_prompt
from asyncdflash.data.split.records import RecordQuestions
from asyncdflash.data.store.checking import UsableRecord
from asyncdflash.data.store.intake import Intake
from asyncdflash.data.store.notices import skipped_as_passed_over


class EvalPath(NamedTuple):
    """What eval.path gives."""

    # At most eval.limit prompts: the first of each file, then the second of each, and so on.
    prompts: list[EvalPrompt]
    # A history that holds out all of its questions, also those past eval.limit.
    history: History
    # The files, lines and records that could not be used, as (place, reason).
    passed_over: list[tuple[str, str]]


def read_eval_path(settings: Settings, chat: ChatEncoder) -> Generator[int, None, EvalPath]:
    """Read eval.path, yielding 0 after each batch so that the caller can stop."""
    if not settings.eval.path:
        return EvalPath([], History(), [])
    limit = settings.eval.limit
    questions = RecordQuestions(chat)
    # Only prompts are wanted, so a record is checked as if its reply were to be rewritten.
    intake = Intake(settings, chat, setting="eval.path", replies="regenerate")
    listing = list_files(settings, "eval")
    # By source: its first records, each with its number among all records.
    first_records: dict[str, list[tuple[int, UsableRecord]]] = {}
    with closing(intake.read_rows(listing.sources)) as rows:
        for batch in intake.check(rows):
            for record in batch:
                of_source = first_records.setdefault(record.source, [])
                # Each earlier source takes at least one of the places.
                if len(first_records) + len(of_source) <= limit:
                    of_source.append((len(questions), record))
                questions.add(record.sample)
            yield 0
    intake.verify_enough_usable()

    interleaved = [
        entry for entry in chain.from_iterable(zip_longest(*first_records.values())) if entry
    ]
    prompts = [
        held_out_prompt(chat, record.sample, questions.keyed(number), record.source)
        for number, record in interleaved[:limit]
    ]
    table = questions.table
    # Each record holds out the one question that it would be evaluated on.
    history = History.from_keys(held_out=table.keys[table.measured_row].ravel().tolist())
    passed_over = listing.passed_over + intake.passed_over + skipped_as_passed_over(intake.skipped)
    return EvalPath(prompts, history, passed_over)
