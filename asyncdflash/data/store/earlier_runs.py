"""What earlier runs left in their folders: what they trained on, held out and had as replies."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from asyncdflash.config.saved import read_saved
from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.split.history import HISTORY_FILE, History
from asyncdflash.data.split.live import live_history
from asyncdflash.data.split.questions import hash_ids
from asyncdflash.data.store.journal import Journal, UnusableJournal, provenance, tree_of_line
from asyncdflash.data.store.older_formats import read_run_manifest, read_split
from asyncdflash.data.store.prepared import (
    TOKENS_FILE,
    Manifest,
    damaged_files,
    map_file,
    read_manifest,
)
from asyncdflash.data.store.tokens import SampleStore
from asyncdflash.data.store.tree import Tokens
from asyncdflash.errors import InputError
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.storage.run_id import is_export_of
from asyncdflash.target.identity import identity, is_same_model

# Hashing every prompt of a long conversation would take time in the square of its length.
_MAX_HASHED_PROMPT_TOKENS = 16384


def starting_history(settings: Settings, chat: ChatEncoder | None = None) -> History:
    """Return what a run's initial weights were trained on and held out: nothing, from scratch.

    `chat` is needed only to read the tokens of prepared data in an earlier format.
    """
    if settings.continue_from:
        history = run_history(settings.continue_from, chat)
        return replace(history, runs=history.runs + 1)
    if settings.drafter.model:
        return drafter_history(settings.drafter.model, settings, chat)
    return History()


def drafter_history(name: str, settings: Settings, chat: ChatEncoder | None = None) -> History:
    """Return what a drafter was trained on, from the folder of the run that it came from.

    `name` is the drafter's folder or Hub id. Its run is the one that it lies in or, for a copy, the
    one that exported it, if that run's folder holds a file of data.path or of eval.path. The
    history of any other drafter is unknown.
    """
    folder = Path(name).resolve()
    run = RunDir.containing(folder)
    if run and folder in (run.origin, *run.ancestors()):
        # A run's copies of the drafters that it descends from have the history that it began with.
        for data_folder in (run.prepared_data, run.live_data):
            if (data_folder / HISTORY_FILE).exists():
                return History.load(data_folder)
    elif run and run.data.is_dir():
        return run_history(run.root, chat)
    for data_path in (*settings.data.path, *settings.eval.path):
        run = RunDir(Path(data_path).parent)
        if is_export_of(folder, run):
            return run_history(run.root, chat)
    return History(unknown=(name,))


def run_history(output: Path, chat: ChatEncoder | None = None) -> History:
    """Return what a run and all before it trained on and held out, its own held-out keys first."""
    run = RunDir(output)
    ran_on_files = run.prepared_data.exists()
    ran_live = run.live_data.exists()
    if ran_on_files and ran_live:  # One ended before its first checkpoint, and left its folder.
        return live_history(output) | _history_of_files(run, chat)
    if ran_on_files:
        return _history_of_files(run, chat)
    if ran_live:
        return live_history(output)
    return unrecorded_history(output)


def unrecorded_history(output: Path) -> History:
    """Return the history of a run that has no record of its data, such as an early live run.

    At most the share that it held out is known, from its settings.
    """
    history = History(unknown=(str(output),))
    with suppress(InputError, LookupError):
        return replace(history, held_share=read_saved(output)["live"]["held_out"])
    return history


def open_earlier_replies(settings: Settings, chat: ChatEncoder) -> tuple[Journal | None, str]:
    """Open the replies of `continue_from`, if this run has none yet and can begin with them.

    Returns:
        The journal and "", or None and the reason for the user. The reason is "" if there are
        simply no replies to take over.
    """
    if not settings.continue_from or RunDir(settings.output).replies.exists():
        return None, ""
    earlier_run = RunDir(settings.continue_from)
    try:
        journal = Journal(earlier_run.replies, provenance(settings, chat, replies=True))
    except UnusableJournal as error:
        return None, error.finding
    if len(journal):
        return journal, ""
    manifest = read_run_manifest(earlier_run)
    if manifest and not has_same_target(settings, manifest):
        return None, f"those in the data of {earlier_run.root} are another target's"
    return None, ""


def has_same_target(settings: Settings, manifest: Manifest) -> bool:
    """Return whether an earlier run's data was prepared for the model that is the target here."""
    assert manifest.target is not None, "read_run_manifest fills it in"
    return is_same_model(manifest.target, identity(settings.target))


def _history_of_files(run: RunDir, chat: ChatEncoder | None) -> History:
    """Return what a run on data files, not a live one, trained on and held out.

    The hash of each trained prompt's ids is added, so that a prompt given as tokens matches too.
    """
    folder = run.prepared_data
    manifest = read_manifest(folder)
    if not manifest or damaged_files(folder, manifest):
        return History(unknown=(str(run.root),)) | History.load(folder)
    _, index = read_split(folder, manifest, chat)
    kept_samples = SampleStore([(map_file(folder / TOKENS_FILE), index.kept)])
    prompt_keys: list[int] = []
    for number in range(len(kept_samples)):
        prompt_keys += _prompt_keys(kept_samples[number])
    prompt_keys += _regenerated_prompt_keys(run.replies, set(index.pending.tolist()))
    return index.history | History.from_keys(trained=prompt_keys) | History.load(folder)


def _prompt_keys(sample: Tokens) -> Iterator[int]:
    """Yield a hash of a sample's first prompt, and of each later one that is not very long."""
    is_first = True
    for sequence in sample.sequences():
        for start in sequence.replies[:, 0].tolist():
            if is_first or start <= _MAX_HASHED_PROMPT_TOKENS:
                is_first = False
                yield hash_ids(sequence.ids[:start].tolist())


def _regenerated_prompt_keys(replies: Path, line_ids: set[int]) -> Iterator[int]:
    """Yield the `_prompt_keys` of these lines of replies.jsonl.

    Damaged lines are passed over.
    """
    with suppress(FileNotFoundError), replies.open("rb") as lines:
        for line in lines:
            with suppress(ValueError, LookupError, TypeError, AttributeError, OverflowError):
                record = json.loads(line)
                if int(record["id"], 16) in line_ids:
                    yield from _prompt_keys(tree_of_line(record))
