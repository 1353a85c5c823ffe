"""What earlier runs left in their folders: their records, and which prompts they trained on."""

import filecmp
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from asyncdflash.data import prepared
from asyncdflash.data.chat import Chat
from asyncdflash.data.dialogue import unserved
from asyncdflash.data.journal import Journal, identity, is_own, provenance
from asyncdflash.data.split import History, hold_out, ids_key, prompt_keys
from asyncdflash.data.store import SampleStore, mapped
from asyncdflash.errors import InputError
from asyncdflash.sample import Sample
from asyncdflash.settings import Settings, TargetSettings
from asyncdflash.settings_sources import read_saved


def starting_history(settings: Settings) -> History:
    """That of the weights that a run begins with."""
    if run := settings.continue_from:
        history = run_history(run)
        return replace(history, runs=history.runs + 1)
    return drafter_history(name, settings) if (name := settings.drafter.model) else History()


def drafter_history(name: str, settings: Settings) -> History:
    """A drafter tells of it only by the run that it is from."""
    folder = Path(name).resolve()
    if folder.parts[-2:] == ("checkpoints", "origin"):
        ready = folder.parents[1] / "data" / "ready"
        if (ready / "history.npz").exists():
            return History.load(ready)
    run = _run_of(folder, settings)
    return run_history(run) if run else History(unknown=(name,))


def run_history(run: Path) -> History:
    """What a run and those before it trained on: as text, and as the tokens of each prompt."""
    ready = run / "data" / "ready"
    manifest = prepared.read_manifest(ready)
    if not manifest or prepared.damaged_files(ready, manifest):  # A stream is not kept.
        return History(unknown=(str(run),))
    keys = [prompt_keys(sample) for sample in prepared.samples(ready)]
    firsts = np.array([each[0] for each in keys])
    held = _held_keys(manifest, firsts)
    with np.load(ready / "index.npz") as index, (ready / "tokens.bin").open("rb") as tokens:
        training = index.get("training", ~np.isin(firsts, held))
        kept, pending = SampleStore([(mapped(tokens), index["kept"])]), index["pending"]
    trained = [key for each, on in zip(keys, training, strict=True) if on for key in each]
    trained += [
        ids_key(x.ids[: x.mask.argmax()].tolist()) for x in map(kept.__getitem__, range(len(kept)))
    ]
    trained += _replied(run / "replies.jsonl", set(pending.tolist()))
    before = History.load(ready)
    own = History(trained=np.array(trained, np.int64), held_out=tuple(held), runs=before.runs)
    return own | replace(before, held_out=())


def carried_records(settings: Settings) -> Iterator[tuple[str, Sample]]:
    """Those of `continue_from`, each with its place. Another target's replies are not kept."""
    if not (run := settings.continue_from) or not (ready := run / "data" / "ready").exists():
        return
    manifest = prepared.read_manifest(ready)
    if not manifest or not prepared.is_whole(ready, "records.jsonl", manifest):
        raise InputError(f"continue_from: {ready} is damaged; that run's own command rebuilds it")
    same = _has_its_target(settings, run, manifest)
    firsts = np.array([prompt_keys(sample)[0] for sample in prepared.samples(ready)])
    held = zip(_held_keys(manifest, firsts), manifest["held_out"], strict=False)
    sources = {key: prompt[1] for key, prompt in held}
    for number, (key, sample) in enumerate(zip(firsts, prepared.samples(ready), strict=True), 1):
        yield f"{sources.get(key, run)}:{number}", sample if same else unserved(sample)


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
    if not len(journal) and manifest and not _has_its_target(settings, run, manifest):
        return None, f"those in the data of {run} are another target's"
    return journal.path if len(journal) else None, ""


def _held_keys(manifest: prepared.Manifest, keys: np.ndarray) -> list[int]:
    """In the order of the held-out prompts. The first manifests did not record them."""
    *_, path, _ = json.loads(manifest["recipe"])
    if "held_keys" in manifest or path:
        return list(manifest.get("held_keys", ()))
    return hold_out(keys, len(manifest["held_out"]))


def _has_its_target(settings: Settings, run: Path, manifest: prepared.Manifest) -> bool:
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
