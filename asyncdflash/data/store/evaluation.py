"""The prompts to measure a drafter on, for commands that prepare no data of their own."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.encoder import ChatEncoder, Vocabulary
from asyncdflash.data.chat.prompt import EvalPrompt, by_conversation, keep_images
from asyncdflash.data.images.folder import ImageFolder
from asyncdflash.data.split.held_out import hold_out, spread_over_sources
from asyncdflash.data.split.history import History
from asyncdflash.data.split.prompts import HeldConversation, conversation_prompts
from asyncdflash.data.split.records import RecordQuestions
from asyncdflash.data.store.earlier_runs import starting_history
from asyncdflash.data.store.eval_path import read_eval_path
from asyncdflash.data.store.notices import passed_over_notice, skipped_as_passed_over
from asyncdflash.data.store.preparation import has_data, prepare
from asyncdflash.data.store.prepared import (
    DataFault,
    Index,
    prepared_folder,
    read_manifest,
)
from asyncdflash.data.store.progress import run_to_end
from asyncdflash.data.store.records_file import StoredRecords, read_samples
from asyncdflash.errors import InputError
from asyncdflash.storage.run_dir import IMAGES_FOLDER


def eval_prompts(
    settings: Settings,
    tokenizer: Any,
    vocabulary: Vocabulary,
    history: History | None = None,
    warn: Callable[[str], None] = lambda message: None,
) -> list[EvalPrompt]:
    """Return the prompts of eval.path, or else some from each source of the data.

    The prompts that a run on the data would hold out come first. `history` says what the drafter to
    be measured was trained on, and by default is that of the weights that the settings name.
    """
    chat = ChatEncoder(settings, tokenizer, vocabulary)
    if settings.eval.path:
        prompts, _ = read_eval(settings, chat, warn)
        return prompts
    if not has_data(settings):
        raise InputError(
            "there are no prompts to evaluate on: set eval.path, such as to a run's "
            "held-out.jsonl, or data.path",
            cause=DataFault.NO_DATA,
        )
    history = history or starting_history(settings)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        images = ImageFolder(folder / IMAGES_FOLDER, is_temporary=True)
        run_to_end(prepare(settings, tokenizer, vocabulary, folder, history=history, images=images))
        ready = prepared_folder(folder)
        manifest = read_manifest(ready)
        assert manifest, "prepare has just written it"
        if manifest.awaits_prompts:
            raise InputError(
                f"no run has written them to {settings.output} yet", setting="data.self_prompts"
            )
        if manifest.census.skipped:
            warn(passed_over_notice(skipped_as_passed_over(manifest.census.skipped)))
        with chat.finding_images_in(images):
            prompts, not_held_out = _prompts_of_each_source(
                ready, manifest.sources, chat, settings.eval.limit, history
            )
            keep_images(chat, prompts)
    if not_held_out and (history.unknown or not history.trained.size):
        warn(
            f"so that each file has one, {not_held_out} of the {len(by_conversation(prompts))} "
            "prompts are not among those that a run on this data holds out; for a drafter of such "
            "a run, set eval.path to its held-out.jsonl"
        )
    return prompts


def read_eval(
    settings: Settings, chat: ChatEncoder, warn: Callable[[str], None]
) -> tuple[list[EvalPrompt], History]:
    """Return the prompts of eval.path, and a history that keeps all its questions from training."""
    eval_path = run_to_end(read_eval_path(settings, chat))
    if eval_path.passed_over:
        warn(passed_over_notice(eval_path.passed_over))
    return eval_path.prompts, eval_path.history


def _prompts_of_each_source(
    ready: Path, source_names: list[str], chat: ChatEncoder, limit: int, history: History
) -> tuple[list[EvalPrompt], int]:
    """Pick at most `limit` conversations of the prepared data in `ready`, from its sources in turn.

    Returns:
        Their prompts, and how many of the conversations a run on this data would not hold out.
    """
    questions = RecordQuestions(chat)
    for sample in read_samples(ready):
        questions.add(sample)
    index = Index.load(ready)
    records = StoredRecords(ready, index.ends)
    split = hold_out(questions, limit, history)
    numbers = spread_over_sources(split, index.sources, limit, history)
    held = [
        HeldConversation(split.records_with(number), source_names[index.sources[number]])
        for number in numbers
    ]
    prompts = run_to_end(conversation_prompts(chat, held, records, questions, limit))
    return prompts, len(set(numbers).difference(split.chosen))
