"""What earlier runs left in their folders: what they trained on, held out and had as replies."""

import filecmp
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from asyncdflash.config.settings import Settings, TargetSettings
from asyncdflash.config.sources import read_saved
from asyncdflash.data.chat.encoder import Chat
from asyncdflash.data.split.held_out import History
from asyncdflash.data.split.live import live_folder, live_history
from asyncdflash.data.split.questions import ids_key
from asyncdflash.data.store import migrations, prepared
from asyncdflash.data.store.journal import Journal, provenance
from asyncdflash.data.store.tokens import SampleStore, mapped
from asyncdflash.errors import InputError
from asyncdflash.target.identity import identity, is_own


def starting_history(settings: Settings, chat: Chat | None = None) -> History:
    """That of the weights that a run begins with. `chat` reads the tokens of older formats."""
    if run := settings.continue_from:
        history = run_history(run, chat)
        return replace(history, runs=history.runs + 1)
    if name := settings.drafter.model:
        return drafter_history(name, settings, chat)
    return History()


def drafter_history(name: str, settings: Settings, chat: Chat | None = None) -> History:
    """A drafter tells of it only by the run that it is from."""
    folder = Path(name).resolve()
    is_copy = folder.name == "origin" or folder.name.startswith("ancestor-")
    if is_copy and folder.parent.name == "checkpoints":
        for data in (folder.parents[1] / "data" / "ready", live_folder(folder.parents[1])):
            if (data / "history.npz").exists():
                return History.load(data)
    run = _run_of(folder, settings)
    return run_history(run, chat) if run else History(unknown=(name,))


def run_history(run: Path, chat: Chat | None = None) -> History:
    """What a run and all before it trained on and held out, its own held-out prompts first."""
    has_files = (run / "data" / "ready").exists()
    if not live_folder(run).exists():
        return _files_history(run, chat) if has_files else unrecorded_history(run)
    # A folder has both if a run of one kind ended before its first checkpoint.
    return live_history(run) | _files_history(run, chat) if has_files else live_history(run)


def _files_history(run: Path, chat: Chat | None) -> History:
    ready = run / "data" / "ready"
    manifest = prepared.read_manifest(ready)
    if not manifest or prepared.damaged_files(ready, manifest):
        return History(unknown=(str(run),)) | History.load(ready)
    with np.load(ready / "index.npz") as index, (ready / "tokens.bin").open("rb") as tokens:
        kept = SampleStore([(mapped(tokens), index["kept"])])
        pending = set(index["pending"].tolist())
    samples = map(kept.__getitem__, range(len(kept)))
    as_tokens = [ids_key(x.ids[: x.mask.argmax()].tolist()) for x in samples]
    as_tokens += _replied(run / "replies.jsonl", pending)
    return own_history(ready, manifest, chat) | History.of(as_tokens) | History.load(ready)


def own_history(ready: Path, manifest: prepared.Manifest, chat: Chat | None) -> History:
    """What this prepared data alone trains on and holds out."""
    if prepared.is_older(ready, manifest):
        return migrations.own_history(ready, manifest, chat)
    with np.load(ready / "index.npz") as index:
        return History(index["trained_keys"], tuple(index["held_keys"].tolist()))


def unrecorded_history(run: Path) -> History:
    """That of a live run from before they kept a record. Only the share it held out is known."""
    with suppress(InputError, LookupError):
        return History(unknown=(str(run),), held_share=read_saved(run)["live"]["held_out"])
    return History(unknown=(str(run),))


def earlier_replies(settings: Settings, chat: Chat) -> tuple[Path | None, str]:
    """The file of `continue_from`, if a run that has none can begin with it; or else why not."""
    run = settings.continue_from
    if not run or (settings.output / "replies.jsonl").exists():
        return None, ""
    try:
        journal = Journal(run / "replies.jsonl", provenance(settings, chat, replies=True))
    except InputError as error:
        return None, str(error).partition(". ")[0]
    manifest = prepared.read_manifest(run / "data" / "ready")
    if not len(journal) and manifest and not has_its_target(settings, run, manifest):
        return None, f"those in the data of {run} are another target's"
    return journal.path if len(journal) else None, ""


def has_its_target(settings: Settings, run: Path, manifest: prepared.Manifest) -> bool:
    """The first manifests did not record their target."""
    then = manifest.get("target") or identity(TargetSettings(**read_saved(run)["target"]))
    return is_own(then, identity(settings.target))


def _replied(replies: Path, ids: set[int]) -> Iterator[int]:
    with suppress(FileNotFoundError), replies.open("rb") as lines:
        for line in lines:
            with suppress(ValueError, LookupError, TypeError):
                if int((record := json.loads(line))["id"], 16) in ids:
                    for sample in record["samples"]:
                        yield ids_key(sample["input_ids"][: sample["loss_mask"].index(1)])


def _run_of(folder: Path, settings: Settings) -> Path | None:
    """The run that it lies in or, for a copy, one whose files are among the data."""
    weights = "model.safetensors"
    if folder.name == "drafter" and (folder.parent / "data").is_dir():
        return folder.parent
    if folder.parent.name == "drafters" and (folder.parents[1] / "data").is_dir():
        return folder.parents[1]
    for run in (Path(name).parent for name in (*settings.data.path, *settings.eval.path)):
        with suppress(OSError):
            if filecmp.cmp(folder / weights, run / "drafter" / weights, shallow=False):
                return run
    return None
