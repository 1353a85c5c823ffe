"""Deciding whether a run's prepared data is reused, made anew, or rebuilt after damage."""

import json
from collections.abc import Generator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.encoder import ChatEncoder, Vocabulary
from asyncdflash.data.chat.limits import long_limits
from asyncdflash.data.images.folder import ImageFolder, any_changed
from asyncdflash.data.io.fingerprints import size_and_crc, stat_fingerprint
from asyncdflash.data.io.listing import list_files
from asyncdflash.data.split.history import HISTORY_FILE, History
from asyncdflash.data.store.changes import has_changed
from asyncdflash.data.store.earlier_runs import starting_history
from asyncdflash.data.store.intake import PlacedRow
from asyncdflash.data.store.journal import prompt_journal
from asyncdflash.data.store.prepared import (
    CHECKSUMMED_FILES,
    DataFault,
    Manifest,
    damaged_files,
    prepared_folder,
    read_manifest,
)
from asyncdflash.data.store.reading import FirstReading, Inputs, Reading
from asyncdflash.data.store.tokens import short_hash
from asyncdflash.data.store.writer import write_prepared
from asyncdflash.errors import InputError
from asyncdflash.storage.files import atomic_write, remove, write_text
from asyncdflash.storage.migrations.prepared import FORMAT
from asyncdflash.storage.run_dir import IMAGES_FOLDER, RunDir
from asyncdflash.target.identity import identity

# One process prepares, and leaves what it found in these files for all processes to read.
_NOTICES_FILE = "notices.json"
_DATA_CHANGED_FILE = "changed"


def prepare(
    settings: Settings,
    tokenizer: Any,
    vocabulary: Vocabulary,
    folder: Path,
    frozen: bool = False,
    history: History | None = None,
    images: ImageFolder | None = None,
    first_reading: FirstReading | None = None,
) -> Generator[int]:
    """Read and check all data into `folder`, yielding the count of records read so far.

    A finished preparation is reused while the settings and the files are the same, and is replaced
    only by another finished one.

    Args:
        frozen: Keep the preparation whatever has become of the settings or the files, as a run that
            has begun to train must.
        history: The questions to hold out again, and those not to hold out, as they were trained
            on. By default, the history of the run's initial weights.
        images: Where the images go. By default, they are copied into `folder`.
        first_reading: If two calls share one, the call after data.self_prompts are written does not
            read the files again.
    """
    if not has_data(settings) and not frozen:
        raise InputError(
            "there is no data: set data.path, or data.self_prompts", cause=DataFault.NO_DATA
        )
    ready = prepared_folder(folder)
    manifest = read_manifest(ready)
    if frozen:
        vocabulary = with_prepared_context_length(settings, vocabulary, manifest)
    chat = ChatEncoder(settings, tokenizer, vocabulary)
    damaged = damaged_files(ready, manifest)
    if manifest and not ImageFolder.of_prepared(ready).is_whole(manifest.census.images):
        damaged.append(f"../{IMAGES_FOLDER}")
    images = images or ImageFolder(folder / IMAGES_FOLDER)
    notices = []
    if damaged and ready.exists():
        notices.append(f"{ready}: {', '.join(damaged)} had been damaged, and was rebuilt.")

    if manifest:
        is_final = not manifest.awaits_prompts
    else:
        is_final = any((ready / name).exists() for name in CHECKSUMMED_FILES)
    data_changed = False
    if frozen and is_final:
        if damaged:
            yield from _rebuild(settings, chat, ready, manifest, images)
        data_changed = manifest is not None and has_changed(settings, chat, ready, manifest)
    else:
        if history is None:
            # A run that has begun no longer needs the folder that its initial weights came from.
            has_copy = frozen and (ready / HISTORY_FILE).exists()
            history = History.load(ready) if has_copy else starting_history(settings, chat)
        inputs = _gather_inputs(settings, chat, history, images)
        intact = None if damaged else manifest
        yield from _update(settings, chat, ready, intact, inputs, first_reading or FirstReading())
    _write_findings(ready, notices, data_changed)


def has_data(settings: Settings) -> bool:
    """Return whether the settings give any records: by files, by self-prompts or by a past run."""
    if settings.data.path or settings.data.self_prompts:
        return True
    return bool(settings.continue_from and RunDir(settings.continue_from).prepared_data.exists())


def with_prepared_context_length(
    settings: Settings, vocabulary: Vocabulary, manifest: Manifest | None
) -> Vocabulary:
    """Restore the context length that data was prepared for, so that it keeps its length limit."""
    if manifest is None:
        return vocabulary
    if manifest.has_trees:
        return replace(vocabulary, context_length=manifest.context)
    # The earlier formats cut every sample where regeneration still cuts one with a short prompt.
    return replace(vocabulary, context_length=long_limits(settings, manifest.context).sample)


def read_findings(ready: Path) -> tuple[list[str], bool]:
    """Return the notices of the latest `prepare`, and whether it found that data.path changed."""
    notices: list[str] = []
    with suppress(OSError, ValueError):
        notices = json.loads((ready / _NOTICES_FILE).read_bytes())
    return notices, (ready / _DATA_CHANGED_FILE).exists()


def _write_findings(ready: Path, notices: list[str], data_changed: bool) -> None:
    """Leave what `prepare` found in files, for other processes. No file means no finding."""
    for name, finding in ((_NOTICES_FILE, notices), (_DATA_CHANGED_FILE, data_changed)):
        if finding:
            write_text(ready / name, json.dumps(finding))
        else:
            remove(ready / name)


def _update(
    settings: Settings,
    chat: ChatEncoder,
    ready: Path,
    manifest: Manifest | None,
    inputs: Inputs,
    first_reading: FirstReading,
) -> Generator[int]:
    """Prepare the data anew into the folder `ready`, unless its `manifest` is up to date."""
    if manifest and manifest.recipe == inputs.recipe and _files_are_unchanged(ready, manifest):
        return
    earlier_run = settings.continue_from
    if (
        earlier_run
        and manifest
        and manifest.carried
        and not RunDir(earlier_run).prepared_data.exists()
    ):
        raise InputError(
            f"{earlier_run} is gone, and this run has yet to finish preparing its data from it; "
            "put it back",
            setting="continue_from",
        )
    reading = first_reading.take(inputs) or Reading(settings, chat, inputs)
    with atomic_write(ready) as draft:
        new_manifest = yield from write_prepared(settings, reading, inputs, draft)
        new_manifest.save(draft)
    if new_manifest.awaits_prompts:
        first_reading.keep(reading)


def _rebuild(
    settings: Settings,
    chat: ChatEncoder,
    ready: Path,
    manifest: Manifest | None,
    images: ImageFolder,
) -> Generator[int]:
    """Prepare a begun run's damaged data again from its sources, if that gives the same bytes.

    The new files must have the manifest's checksums or, if the manifest is what was lost, those of
    the files that are left. Otherwise the run is refused, and its folder stays as it is.
    """
    if manifest and not manifest.has_trees:
        raise InputError(
            f"{ready} is damaged, and cannot be rebuilt, because an earlier release split its "
            "records by another rule. Restore the folder to resume, or choose another output.",
            cause=DataFault.OLDER_SPLIT,
        )
    records_by_source = None
    if manifest:
        expected = manifest.checksums or {}
        # A log may have grown, and eval's settings may have changed, since the run began.
        records_by_source = dict(manifest.census.files)
        first_eval = {"path": manifest.eval_path, "limit": manifest.eval_limit}
        settings = settings.model_copy(update={"eval": settings.eval.model_copy(update=first_eval)})
    else:
        paths = [ready / name for name in CHECKSUMMED_FILES]
        expected = {path.name: size_and_crc(path) for path in paths if path.exists()}

    try:
        inputs = _gather_inputs(settings, chat, History.load(ready), images)
        reading = Reading(settings, chat, inputs)
        with atomic_write(ready) as draft:
            rebuilt = yield from write_prepared(settings, reading, inputs, draft, records_by_source)
            if any(size_and_crc(draft / name) != expected[name] for name in expected):
                raise InputError("the data is no longer what the run began with")
            (manifest or rebuilt).save(draft)
    except InputError as error:
        raise InputError(
            f"{ready} is damaged, and cannot be rebuilt from its sources: {error}. To resume, "
            "restore that folder, or the files that it was made from; or choose another output.",
            cause=DataFault.SOURCES_CHANGED,
        ) from error


def _gather_inputs(
    settings: Settings, chat: ChatEncoder, history: History, images: ImageFolder
) -> Inputs:
    """List the sources, and build the `recipe`: a cache key of all that the result depends on."""
    listing = list_files(settings, "data")
    eval_sources = list_files(settings, "eval").sources
    self_prompts = _read_self_prompts(settings, chat)
    vocabulary = chat.vocabulary
    recipe = {
        "format": FORMAT,
        "data": settings.data.model_dump(),
        "eval": [settings.eval.path, settings.eval.limit],
        "continue_from": settings.continue_from,
        # The target decides which replies in the data are its own.
        "target": identity(settings.target),
        "tokenizer": [chat.digests, vocabulary.size, vocabulary.end_ids, vocabulary.context_length],
        "takes_images": bool(vocabulary.images and not settings.target.server),
        "history": [short_hash(history.trained.tobytes()), hash(history.held_out), history.unknown],
        "self_prompts": short_hash(json.dumps(self_prompts).encode()),
        "stamps": [stat_fingerprint(source) for source in (*listing.sources, *eval_sources)],
        "passed_over": listing.passed_over,
    }
    return Inputs(listing, self_prompts, history, json.dumps(recipe, default=str), images)


def _read_self_prompts(settings: Settings, chat: ChatEncoder) -> list[PlacedRow] | None:
    """Return data.self_prompts as records, or None until the target has written them all."""
    ids = np.arange(settings.data.self_prompts)
    if not len(ids):
        return []
    journal = prompt_journal(settings, chat)
    if journal.missing(ids).any():
        return None
    return [
        (f"data.self_prompts:{number}", {"prompt": record["prompt"]})
        for number, record in enumerate(journal.read(ids), 1)
        if record["prompt"]
    ]


def _files_are_unchanged(ready: Path, manifest: Manifest) -> bool:
    """Return whether each data file and image, also of `continue_from`, is unchanged or gone."""
    images = ImageFolder.of_prepared(ready)
    if any_changed(images.origins.stamps) or any_changed(images.eval_stamps):
        return False
    for file in manifest.data_files.values():
        path = Path(file.absolute_path)
        if path.exists() and stat_fingerprint(path) != file.stamp:
            return False
    return True
