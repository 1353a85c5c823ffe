"""The records that a run takes over from `continue_from`: all but those deleted from its files."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from asyncdflash.config.saved import read_saved
from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.dialogue import without_logged_facts
from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.formats.image_files import Origins
from asyncdflash.data.formats.image_marks import keys_in_messages
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.images.folder import ImageFolder, any_changed
from asyncdflash.data.io.fingerprints import image_stamp, stat_fingerprint
from asyncdflash.data.io.listing import DataSource
from asyncdflash.data.store.changes import content_key, count_content_keys
from asyncdflash.data.store.earlier_runs import has_same_target
from asyncdflash.data.store.older_formats import read_run_manifest
from asyncdflash.data.store.prepared import (
    INDEX_FILE,
    RECORDS_FILE,
    DataFile,
    Index,
    Manifest,
    is_intact,
)
from asyncdflash.data.store.records_file import read_samples
from asyncdflash.errors import InputError
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.target.image_ids import keys_in_ids

# The data settings that decide which sample a line of a file gives.
_READING_SETTINGS = {"prompt_column", "reply_column", "roles", "replies", "served_model"}


def describe_files(settings: Settings, sources: Iterable[DataSource]) -> dict[str, DataFile]:
    """Describe the files among this run's own sources, so that a later run can find them again."""
    read_with = settings.data.model_dump(include=_READING_SETTINGS)
    if settings.data.image_hosts:
        read_with["image_hosts"] = settings.data.image_hosts
    if image_folder := settings.data.image_folder:
        read_with["image_folder"] = str(image_folder.resolve())
    return {
        str(source): _describe_file(source, settings.output, read_with)
        for source in sources
        if isinstance(source, Path)
    }


def carried_images(settings: Settings) -> ImageFolder:
    """Return the images of `continue_from`, or an empty folder if there is no such run."""
    if not settings.continue_from:
        return ImageFolder(None)
    return ImageFolder.of_prepared(RunDir(settings.continue_from).prepared_data)


class CarriedRecords:
    """The records of `continue_from`. The attributes are complete once `read` has ended.

    `own_sources` are those of this run's data.path. `images` are the `carried_images`.
    """

    def __init__(
        self,
        settings: Settings,
        chat: ChatEncoder,
        own_sources: Iterable[DataSource],
        images: ImageFolder,
    ) -> None:
        # The earlier run's files that still exist, by their paths from this working directory.
        self.files: dict[str, DataFile] = {}
        self._images = images
        # The origins of the earlier run's images, with the paths' present stamps.
        self.image_origins = Origins()
        self._has_changed_images = False
        self._settings = settings
        self._chat = chat
        self._own_names = {str(source) for source in own_sources}
        self._deleted_counts: Counter[str] = Counter()

    @property
    def notices(self) -> list[str]:
        """Return a sentence for each file from which records have been deleted."""
        return [
            f"{count:,} records of {self._settings.continue_from} are no longer in {name}, and "
            "are left out"
            for name, count in self._deleted_counts.items()
        ]

    def read(self) -> Iterator[tuple[str, Sample]]:
        """Yield the earlier run's records as ("file:number", sample), except the deleted ones.

        If that run had another target, its logged replies no longer count as the target's own.
        """
        if not self._settings.continue_from:
            return
        run = RunDir(self._settings.continue_from)
        if not run.prepared_data.exists():
            return
        manifest = _intact_manifest(run, self._images)
        keeps_replies = has_same_target(self._settings, manifest)
        origins = self._images.origins
        present_stamps = {path: image_stamp(Path(path)) for path in origins.stamps}
        self.image_origins = Origins(present_stamps, origins.keys)
        self._has_changed_images = any_changed(origins.stamps)

        new_names: dict[str, str] = {}
        # For each file that has changed: its present records that no old one has matched yet.
        unmatched: dict[str, Counter[int]] = {}
        for name, file in manifest.data_files.items():
            new_names[name], present_records = self._find_again(run.root, name, file)
            if present_records is not None:
                unmatched[name] = present_records

        # A record whose file is not known counts as deleted only if every file was read again.
        default_source = str(run.root)
        if unmatched.keys() == manifest.data_files.keys() and _had_only_files(run):
            default_source = next(iter(unmatched), default_source)

        sources = _source_of_each_record(run, manifest)
        for number, sample in enumerate(read_samples(run.prepared_data)):
            key = content_key(sample) if unmatched else 0
            source = sources[number] if sources else ""
            if not source:
                holders = (name for name, records in unmatched.items() if records[key] > 0)
                source = next(holders, default_source)
            if source in unmatched:
                if unmatched[source][key] == 0:
                    self._deleted_counts[new_names[source]] += 1
                    continue
                unmatched[source][key] -= 1
            place = f"{new_names.get(source, source)}:{number + 1}"
            if manifest.census.images:
                sample = _with_files(sample, self._images)
            yield place, sample if keeps_replies else without_logged_facts(sample)

    def _find_again(self, run: Path, name: str, file: DataFile) -> tuple[str, Counter[int] | None]:
        """Look for a file that the earlier `run` read, and add it to `files` if it still exists.

        Returns:
            The file's path from this working directory; and a count of its present records by
            `content_key`, or None to keep all that `run` had from it. The records of a file that is
            gone are kept, unless data.path names it, or the folder or the glob that it was in.
        """
        candidates = [Path(file.absolute_path)]
        if file.path_from_run:
            candidates.insert(0, run / file.path_from_run)
        if name in self._own_names:
            candidates.append(Path(name))
        path = next((path.resolve() for path in candidates if path.is_file()), None)
        if path is None:
            if any(self._is_covered_by_data_path(path.resolve()) for path in candidates):
                return name, Counter()
            return file.absolute_path if name in self._own_names else name, None

        if Path(name).resolve() != path:
            name = os.path.relpath(path) if file.path_from_run else str(path)
        self.files[name] = _describe_file(Path(name), self._settings.output, file.read_with)
        if stat_fingerprint(path) == file.stamp and not self._has_changed_images:
            return name, None
        data_settings = self._settings.data.model_copy(
            update={"served_model": None, "image_folder": None, "image_hosts": []} | file.read_with
        )
        settings = self._settings.model_copy(update={"data": data_settings})
        try:
            return name, count_content_keys(settings, self._chat, [path], self._images)
        except InputError as error:
            raise InputError(
                f"{name} has changed since {run} read it, and cannot be read now. "
                f"Fix it, or move it away to keep all of that run's records: {error}",
                setting="continue_from",
            ) from error

    def _is_covered_by_data_path(self, file: Path) -> bool:
        """Return whether data.path names this file, or a folder or glob that would include it."""
        for name in self._settings.data.path:
            pattern = str(Path(name).expanduser().resolve())
            # Path.match takes ** for one folder, and fnmatch's * spans any number.
            matches_deep = "**" in pattern and fnmatch(str(file), pattern.replace("**/", "*"))
            if matches_deep or file.match(pattern) or file.is_relative_to(pattern):
                return True
        return False


def _with_files(sample: Sample, folder: ImageFolder) -> Sample:
    """Give a stored sample the files of its images, which the earlier run has in `folder`."""
    keys = keys_in_messages(sample.messages)
    keys += [key for ids, _ in sample.tokens for key in keys_in_ids(ids)]
    files = (folder.read(key) for key in dict.fromkeys(keys))
    return replace(sample, images=tuple(filter(None, files)))


def _describe_file(file: Path, output: Path, read_with: dict[str, Any]) -> DataFile:
    """Note where a file is, and the data settings that it was `read_with`.

    A relative path is also stored relative to the run's folder `output`, in case both are moved.
    """
    path = file.resolve()
    path_from_run = None if file.is_absolute() else os.path.relpath(path, output.resolve())
    return DataFile(str(path), path_from_run, stat_fingerprint(file), read_with)


def _intact_manifest(run: RunDir, images: ImageFolder) -> Manifest:
    """Read the manifest of the run to continue, and refuse the run if its data is damaged."""
    manifest = read_run_manifest(run)
    if not (
        manifest
        and is_intact(run.prepared_data, RECORDS_FILE, manifest)
        and images.is_whole(manifest.census.images)
    ):
        raise InputError(
            f"{run.data} is damaged; restore it, or repeat that run's own command to rebuild it",
            setting="continue_from",
        )
    return manifest


def _source_of_each_record(run: RunDir, manifest: Manifest) -> list[str]:
    """Return the name of each prepared record's file, or [] if the index cannot tell."""
    if not manifest.sources or not is_intact(run.prepared_data, INDEX_FILE, manifest):
        return []
    source_numbers = Index.load(run.prepared_data).sources.tolist()
    return [manifest.sources[number] for number in source_numbers]


def _had_only_files(run: RunDir) -> bool:
    """Return whether all of a run's records came from its own data.path."""
    saved = read_saved(run.root)
    return not (saved.get("continue_from") or saved["data"].get("self_prompts"))
