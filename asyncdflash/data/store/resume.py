"""A resumed run's data must be what it began with, whatever has become of the files since."""

import json
from collections.abc import Generator
from contextlib import closing
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.encoder import Chat
from asyncdflash.data.io.listing import Source, contents, list_files, stamp
from asyncdflash.data.split.held_out import History
from asyncdflash.data.store import prepared
from asyncdflash.data.store.carried import UNKNOWN_SOURCE, Carried, content_key, content_keys
from asyncdflash.data.store.intake import Intake
from asyncdflash.data.store.migrations import split_as_then
from asyncdflash.data.store.prepared import Manifest, eval_then
from asyncdflash.errors import InputError
from asyncdflash.storage.files import writing

# The parts of a manifest that describe the other files, and are rebuilt with them.
_OF_THE_INDEX = ("checksums", "sources")


def has_changed(settings: Settings, chat: Chat, folder: Path, manifest: Manifest) -> bool:
    """Whether data.path would now give other records than those in `folder`.

    Files that are gone, or only copied or touched, have not changed.
    """
    if manifest["files"] is None:  # It was rebuilt, and no longer says.
        return False
    try:
        sources = list_files(settings, "data").sources
    except InputError:
        return False
    try:
        return _differ(settings, chat, folder, manifest, sources)
    except (InputError, OSError):
        return True


def _differ(
    settings: Settings, chat: Chat, folder: Path, manifest: Manifest, sources: list[Source]
) -> bool:
    # The stamps of eval.path follow those of data.path. Format 1 does not say how many they are.
    stamps = json.loads(manifest["files"])[1:]
    if "contents" in manifest or eval_then(manifest)["path"]:
        stamps = stamps[: len(manifest.get("contents", sources))]
    now = [*map(stamp, sources)]
    if stamps == now or manifest.get("contents") == contents(sources):
        return False
    if settings.data.limit is None and _sizes(stamps) != _sizes(now):
        return True
    stored = {content_key(sample) for sample in prepared.samples(folder)}
    found = content_keys(settings, chat, sources, settings.data.limit).keys()
    has_others = manifest.get("carried") or settings.data.self_prompts
    return not found <= stored if has_others else found != stored


def _sizes(stamps: list[str]) -> list[list[str]]:
    return sorted(each.split(" ")[-2:-1] for each in stamps)


def repair(
    settings: Settings,
    chat: Chat,
    folder: Path,
    manifest: Manifest | None,
    own: list[tuple[str, Any]],
) -> Generator[int]:
    """Make the folder again from its own records or, failing those, from as much of each file."""
    if manifest:
        held = settings.eval.model_copy(update=eval_then(manifest))
        settings = settings.model_copy(update={"eval": held})
    intake = Intake(settings, chat, "data.path", settings.data.replies)
    advice = "restore the folder to resume, or choose another output"
    history = History.load(folder)
    older_split = None
    if prepared.is_older(folder, manifest):
        older_split = partial(split_as_then, settings, chat, history)
    rows = _rows(settings, chat, intake, folder, manifest, own)
    try:
        with writing(folder) as draft, closing(rows):
            made = yield from prepared.write(
                settings, chat, intake, rows, draft, history, older_split=older_split
            )
            if manifest and not _is_same(manifest, made):
                raise InputError("the data has changed since the run began")
            split = json.dumps([settings.eval.path, settings.eval.limit])
            kept = manifest or made | {"recipe": split, "files": None}
            prepared.write_manifest(draft, kept | {key: made[key] for key in _OF_THE_INDEX})
    except InputError as error:
        raise InputError(
            f"{folder} is damaged, and cannot be rebuilt; {advice}: {error}"
        ) from error


def _is_same(manifest: Manifest, made: Manifest) -> bool:
    """As far as the old manifest can tell. The checkpoint has a digest of the samples too."""
    counts = ("samples", "tokens", "to_regenerate")
    sums = manifest.get("checksums") or made["checksums"]
    return all(manifest["census"][key] == made["census"][key] for key in counts) and all(
        sums[name] == made["checksums"][name] for name in ("records.jsonl", "tokens.bin")
    )


def _rows(
    settings: Settings,
    chat: Chat,
    intake: Intake,
    folder: Path,
    manifest: Manifest | None,
    own: list[tuple[str, Any]],
) -> Generator[tuple[str, Any]]:
    if prepared.is_whole(folder, "records.jsonl", manifest):
        names = prepared.source_names(folder, manifest)
        for number, sample in enumerate(prepared.samples(folder)):
            yield f"{names[number] if names else UNKNOWN_SOURCE}:{number + 1}", sample
        return
    assert manifest
    census = prepared.census_of(manifest)
    sources = list_files(settings, "data").sources
    with closing(intake.rows(sources, dict(census.files))) as rows:
        given = chain(Carried(settings, chat, sources).records(), rows)
        yield from chain(islice(given, census.records - len(own)), own)
