"""The records that a run takes over from `continue_from`: all but those deleted from its files."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from asyncdflash.config.settings import Settings
from asyncdflash.config.sources import read_saved
from asyncdflash.data.chat.dialogue import unserved
from asyncdflash.data.chat.encoder import Chat
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.io.listing import Source, stamp
from asyncdflash.data.store import prepared
from asyncdflash.data.store.history import has_its_target
from asyncdflash.data.store.intake import Intake
from asyncdflash.data.store.tokens import short_hash
from asyncdflash.errors import InputError

# The source of a record whose file is not known, as after a repair of the index.
UNKNOWN_SOURCE = "data.path"
# The data settings that decide which sample a line of a file gives.
_READING = ("prompt_column", "reply_column", "roles", "replies")


class DataFile(NamedTuple):
    """A file that records were read from, as a manifest has it under the file's name.

    `from_run` leads to it from the run's folder, in case a project is moved or copied whole.
    `reading` has the data settings that it was read with.
    """

    path: str
    from_run: str | None
    stamp: str
    reading: dict[str, Any]


def data_files(settings: Settings, sources: Iterable[Source]) -> dict[str, DataFile]:
    """Those of this run's own sources."""
    reading = settings.data.model_dump(include=set(_READING))
    return {str(x): _data_file(x, settings, reading) for x in sources if isinstance(x, Path)}


def content_keys(
    settings: Settings, chat: Chat, sources: Iterable[Source], limit: int | None = None
) -> Counter[int]:
    """The `content_key` of each usable record that these sources have now."""
    intake = Intake(settings, chat, "data.path", settings.data.replies)
    with closing(intake.rows(sources)) as rows:
        batches = intake.read(islice(rows, limit))
        return Counter(content_key(record.sample) for batch in batches for record in batch)


def content_key(sample: Sample) -> int:
    """A hash of a record's words or tokens, whatever else is stored with them."""
    turns = [(message["role"], message["content"]) for message in sample.messages]
    return short_hash(json.dumps(turns or [sample.text, sample.tokens]).encode())


class Carried:
    """Once `records` has been read, `files` has their files by name, and `notices` is complete.

    `named` are the sources of this run's own data.path.
    """

    def __init__(self, settings: Settings, chat: Chat, named: Iterable[Source]) -> None:
        self.files: dict[str, DataFile] = {}
        self._settings = settings
        self._chat = chat
        self._named = set(map(str, named))
        self._deleted: Counter[str] = Counter()

    @property
    def notices(self) -> list[str]:
        return [
            f"{count:,} records of {self._settings.continue_from} are no longer in {name}, and "
            "are left out"
            for name, count in self._deleted.items()
        ]

    def records(self) -> Iterator[tuple[str, Sample]]:
        """Each with its place. Another target's replies are not kept."""
        run = self._settings.continue_from
        if not run or not (ready := run / "data" / "ready").exists():
            return
        manifest = prepared.read_manifest(ready)
        if not manifest or not prepared.is_whole(ready, "records.jsonl", manifest):
            raise InputError(
                f"{ready} is damaged; that run's own command rebuilds it", setting="continue_from"
            )
        is_own = has_its_target(self._settings, run, manifest)
        files = _files_then(run, manifest)
        names: dict[str, str] = {}
        remaining: dict[str, Counter[int]] = {}
        for name, file in files.items():
            names[name], contents = self._look_at(run, name, file)
            if contents is not None:
                remaining[name] = contents
        sources = prepared.source_names(ready, manifest)
        # Where records do not name their file, one is known to be deleted only if all were read.
        all_read = remaining.keys() == files.keys() and not _had_own_prompts(run)
        fallback = next(iter(files), str(run)) if all_read else str(run)
        for number, sample in enumerate(prepared.samples(ready), 1):
            key = content_key(sample) if remaining else 0
            source = sources[number - 1] if sources else UNKNOWN_SOURCE
            if source == UNKNOWN_SOURCE:
                source = next((name for name in remaining if remaining[name][key] > 0), fallback)
            if source in remaining:
                remaining[source][key] -= 1
                if remaining[source][key] < 0:
                    self._deleted[names[source]] += 1
                    continue
            yield f"{names.get(source, source)}:{number}", sample if is_own else unserved(sample)

    def _look_at(self, run: Path, name: str, file: DataFile) -> tuple[str, Counter[int] | None]:
        """The file's name from here and, if it has changed, the records that it has now.

        A file that is gone takes nothing away, unless data.path names the folder or glob it was in.
        """
        places = [Path(file.path)]
        if file.from_run:
            places.insert(0, run / file.from_run)
        if name in self._named:
            places.append(Path(name))
        path = next((place.resolve() for place in places if place.is_file()), None)
        if path is None:
            if any(self._is_covered(place.resolve()) for place in places):
                return name, Counter()
            return (file.path if name in self._named else name), None
        if Path(name).resolve() != path:
            name = os.path.relpath(path) if file.from_run else str(path)
        self.files[name] = _data_file(Path(name), self._settings, file.reading)
        if stamp(path) == file.stamp:
            return name, None
        data = self._settings.data.model_copy(update=file.reading)
        try:
            settings = self._settings.model_copy(update={"data": data})
            return name, content_keys(settings, self._chat, [path])
        except InputError as error:
            raise InputError(
                f"{name} has changed since {run} read it, and cannot be read now. "
                f"Mend it, or move it away to keep all of that run's records: {error}",
                setting="continue_from",
            ) from error

    def _is_covered(self, file: Path) -> bool:
        for name in self._settings.data.path:
            pattern = str(Path(name).expanduser().resolve())
            is_deep = "**" in pattern and fnmatch(str(file), pattern.replace("**/", "*"))
            if is_deep or file.match(pattern) or file.is_relative_to(pattern):
                return True
        return False


def _data_file(file: Path, settings: Settings, reading: dict[str, Any]) -> DataFile:
    path = file.resolve()
    from_run = None if file.is_absolute() else os.path.relpath(path, settings.output.resolve())
    return DataFile(str(path), from_run, stamp(file), reading)


def _files_then(run: Path, manifest: prepared.Manifest) -> dict[str, DataFile]:
    if "data_files" in manifest:
        return {name: DataFile(*fields) for name, fields in manifest["data_files"].items()}
    if manifest["files"] is None:  # It was rebuilt, and no longer says.
        return {}
    # Formats 1 to 3 have a stamp for each source of data.path, and then of eval.path.
    saved = read_saved(run)
    stamps = json.loads(manifest["files"])[1:]
    paths = [each.rsplit(" ", 2)[0] for each in stamps]
    names = [name for name, _ in manifest["census"].get("files", ())]
    if "files" not in manifest["census"]:
        names = [x for x in paths if x not in prepared.eval_then(manifest)["path"]]
    reading = {key: saved["data"].get(key) for key in _READING if key != "roles"}
    output = Path(saved["output"])
    files = {}
    for name, path, then in zip(names, paths, stamps, strict=False):
        is_relative = not (Path(name).is_absolute() or output.is_absolute())
        from_run = os.path.relpath(name, output) if is_relative else None
        if not name.startswith("hub:"):
            files[name] = DataFile(path, from_run, then, reading)
    return files


def _had_own_prompts(run: Path) -> bool:
    """Whether a run had records that were in none of its files."""
    saved = read_saved(run)
    return bool(saved.get("continue_from") or saved["data"].get("self_prompts"))
