"""The folder of prepared data, and reading its files.

- `records.jsonl` has each usable record as a Sample.
- `tokens.bin` has the tokens of the records whose replies are kept.
- `index.npz` says where all of those lie, and which are trained on: see `Index`.
- `manifest.json` says what they were made from, and has the held-out prompts: see `Manifest`.
- `history.npz`, after a warm start, has the `History` of the run's initial weights.
"""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from asyncdflash.data.chat.prompt import EvalPrompt
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.io.fingerprints import size_and_crc
from asyncdflash.data.split.history import History
from asyncdflash.data.store.tokens import memory_map
from asyncdflash.errors import InputError
from asyncdflash.events import Census, Skipped
from asyncdflash.storage.migrations.prepared import (
    FORMAT,
    INDEX_FORMAT,
    has_expected_size,
    manifest_format,
    migrate_index,
    migrate_manifest,
)
from asyncdflash.storage.run_dir import PREPARED_FOLDER

RECORDS_FILE = "records.jsonl"
TOKENS_FILE = "tokens.bin"
INDEX_FILE = "index.npz"
MANIFEST_FILE = "manifest.json"
CHECKSUMMED_FILES = (RECORDS_FILE, TOKENS_FILE, INDEX_FILE)


class DataFault(Enum):
    """Why a run's data is refused as a whole."""

    NO_DATA = auto()
    NO_RECORDS = auto()
    TOO_MANY_UNUSABLE = auto()
    UNKNOWN_COLUMN = auto()
    ALL_HELD_OUT = auto()
    NEWER_FORMAT = auto()
    # The prepared data is damaged, and its sources no longer give the same.
    SOURCES_CHANGED = auto()
    # The prepared data is damaged, and was split by an earlier release's rule.
    OLDER_SPLIT = auto()


class DataFile(NamedTuple):
    """A file that records were read from."""

    absolute_path: str
    # The path from the run's folder, in case a project is moved or copied whole.
    path_from_run: str | None
    # Its `stat_fingerprint` when it was read.
    stamp: str
    # The data settings that decided which sample each line gave.
    read_with: dict[str, Any]


class Legacy(NamedTuple):
    """What a manifest of formats 1 to 3 has in the place of today's facts."""

    # The opening keys of the held-out conversations. Format 1 did not record them.
    held_openings: list[int] | None
    # The `stat_fingerprint` of each source.
    stamps_by_name: dict[str, str]
    # Whether the manifest's `data_stamps` go on with those of eval.path.
    stamps_include_eval_path: bool


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The contents of manifest.json. None stands for what an earlier format did not record."""

    # Everything that the prepared data depends on, as JSON. While it is the same, so is the data.
    recipe: str
    # The identity of the target, and its context length.
    target: dict[str, Any] | None = None
    context: int
    eval_path: list[str]
    eval_limit: int
    # For each source of data.path: its `stat_fingerprint`, and a fingerprint that survives a copy.
    data_stamps: list[str] | None
    contents: list[Any] | None
    # By name: the files of data.path, and those of the records taken over from `continue_from`.
    data_files: dict[str, DataFile]
    # The names that `Index.sources` refers to. "" stands for a file that is not known.
    sources: list[str]

    census: Census
    held_out: list[EvalPrompt]
    # Whether the target has yet to write data.self_prompts.
    awaits_prompts: bool
    # These two are as in `Split`.
    inherited: int | None
    lost_to_openings: int
    # The records taken over from `continue_from`, and those of data.path that repeat one of them.
    carried: int
    repeated: int
    # The number of replies that each other model wrote.
    authors: dict[str, int]
    notices: list[str]

    # By file name: [size in bytes, CRC-32].
    checksums: dict[str, list[int]] | None
    legacy: Legacy | None = None

    def save(self, folder: Path) -> None:
        (folder / MANIFEST_FILE).write_text(json.dumps({"format": FORMAT, **asdict(self)}))


@dataclass(frozen=True, kw_only=True)
class Index:
    """The arrays of index.npz. A pending record is one whose replies the target has to write."""

    # [records + 1]: the byte offsets of the lines of records.jsonl.
    ends: np.ndarray
    # [records], bool: which records are trained on.
    training: np.ndarray
    # [kept samples, 3]: each trained sample's start in tokens.bin, its length and its hash.
    kept: np.ndarray
    # [kept samples], bool: which of them a length limit has cut short.
    kept_cut: np.ndarray
    # [pending]: the ids of their lines in replies.jsonl, and their records' numbers.
    pending: np.ndarray
    pending_records: np.ndarray
    # [pending, 2]: the length of the first prompt, and the number of turns to train.
    pending_shapes: np.ndarray
    # [records]: the number of each record's source, in `Manifest.sources`.
    sources: np.ndarray
    # The keys of the questions that are trained on, sorted, and of those held out.
    trained_keys: np.ndarray
    held_keys: np.ndarray

    @property
    def history(self) -> History:
        """Return what this data alone trains on and holds out."""
        return History(self.trained_keys, tuple(self.held_keys.tolist()))

    def save(self, folder: Path) -> None:
        np.savez(folder / INDEX_FILE, format=INDEX_FORMAT, **vars(self))

    @classmethod
    def load(cls, folder: Path) -> "Index":
        with np.load(folder / INDEX_FILE) as archive:
            stored = migrate_index(dict(archive))
        return cls(**{field.name: stored[field.name] for field in fields(cls)})


class StoredRecords:
    """Random access to records.jsonl. `line_offsets` is `Index.ends`."""

    def __init__(self, folder: Path, line_offsets: np.ndarray) -> None:
        self._line_offsets = line_offsets
        self._content = map_file(folder / RECORDS_FILE)

    def __len__(self) -> int:
        return len(self._line_offsets) - 1

    def __getitem__(self, number: int) -> Sample:
        line = self._content[self._line_offsets[number] : self._line_offsets[number + 1]]
        return Sample(**json.loads(line.tobytes()))


def prepared_folder(data_folder: Path) -> Path:
    """Return where prepared data lies within a run's `data` folder, or within a temporary one."""
    return data_folder / PREPARED_FOLDER


def map_file(path: Path) -> np.ndarray:
    """Return a file's bytes as a read-only memory map."""
    with path.open("rb") as file:
        return memory_map(file)


def read_manifest(folder: Path) -> Manifest | None:
    """Read the manifest of prepared data, or return None if it is missing or damaged."""
    try:
        stored = dict(json.loads((folder / MANIFEST_FILE).read_bytes()))
        if manifest_format(stored) <= FORMAT:
            return _parse_manifest(migrate_manifest(stored))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
    raise InputError(
        f"{folder} was written by a newer version of asyncdflash; upgrade to use this run",
        cause=DataFault.NEWER_FORMAT,
    )


def damaged_files(folder: Path, manifest: Manifest | None) -> list[str]:
    """Return the names of the folder's files that are missing, cut short or changed."""
    if manifest is None:
        return [MANIFEST_FILE]
    return [name for name in CHECKSUMMED_FILES if not is_intact(folder, name, manifest)]


def is_intact(folder: Path, name: str, manifest: Manifest) -> bool:
    """Return whether the folder's file of this name is as the manifest says it was written."""
    if manifest.checksums is None:
        skipped_count = sum(skipped.count for skipped in manifest.census.skipped)
        return has_expected_size(folder, name, manifest.census.records - skipped_count)
    try:
        return size_and_crc(folder / name) == manifest.checksums[name]
    except (OSError, LookupError):
        return False


def read_samples(folder: Path) -> Iterator[Sample]:
    """Yield all of the folder's records in order, without needing its index."""
    path = folder / RECORDS_FILE
    with path.open("rb") as lines:
        for line_number, line in enumerate(lines, 1):
            try:
                yield Sample(**json.loads(line))
            except (ValueError, TypeError) as error:
                raise InputError(
                    f"{path}:{line_number} is damaged; restore the file, or choose another output"
                ) from error


def _parse_manifest(stored: dict[str, Any]) -> Manifest:
    """Turn the JSON of a manifest in today's format into a Manifest."""
    values = {field.name: stored[field.name] for field in fields(Manifest) if field.name in stored}
    values["census"] = _parse_census(stored["census"])
    values["held_out"] = [
        EvalPrompt(ids, source, tuple(keys), line) for ids, source, keys, line in stored["held_out"]
    ]
    values["data_files"] = {name: DataFile(*file) for name, file in stored["data_files"].items()}
    values["legacy"] = stored["legacy"] and Legacy(**stored["legacy"])
    return Manifest(**values)


def _parse_census(stored: dict[str, Any]) -> Census:
    """Turn the JSON of a census into a Census, in which every list is a tuple."""

    def with_tuples(value: Any) -> Any:
        return tuple(with_tuples(item) for item in value) if isinstance(value, list) else value

    values = {name: with_tuples(value) for name, value in stored.items()}
    values["skipped"] = tuple(
        Skipped(**entry | {"places": tuple(entry["places"])}) for entry in stored["skipped"]
    )
    return Census(**values)
