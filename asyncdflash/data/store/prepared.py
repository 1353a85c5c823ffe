"""The folder of prepared data, and reading its files.

- `records.jsonl` has each usable record as a Sample: see `records_file`.
- `tokens.bin` has the trained samples whose replies are kept: see `tokens`.
- `index.npz` says where all of those lie, and which are trained on: see `Index`.
- `manifest.json` says what they were made from, and has the held-out prompts: see `Manifest`.
- `images.json`, if the records name any images, lists them: see `images.folder`.
- `history.npz`, after a warm start, has the `History` of the run's initial weights.
"""

import json
from dataclasses import asdict, dataclass, fields, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from asyncdflash.data.chat.delimiters import common_prefix_length
from asyncdflash.data.chat.dialogue import DialogueShape
from asyncdflash.data.chat.prompt import EvalPrompt
from asyncdflash.data.io.fingerprints import size_and_crc
from asyncdflash.data.split.history import History
from asyncdflash.data.store.tokens import IndexColumns, memory_map
from asyncdflash.data.store.tree import shared_length
from asyncdflash.errors import InputError
from asyncdflash.events import Census, Skipped
from asyncdflash.storage.migrations.prepared import (
    FORMAT,
    INDEX_FORMAT,
    UNRELEASED_FORMATS,
    has_expected_size,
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
    UNKNOWN_MODEL = auto()
    ALL_HELD_OUT = auto()
    NEWER_FORMAT = auto()
    UNRELEASED_FORMAT = auto()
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
    """What a manifest of format 1 or 3 has in the place of today's facts."""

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

    @property
    def has_trees(self) -> bool:
        """Return False for format 1 or 3, whose runs resume on samples without branches."""
        return self.legacy is None

    def save(self, folder: Path) -> None:
        stored = asdict(replace(self, held_out=[])) | {"held_out": _pack_prompts(self.held_out)}
        (folder / MANIFEST_FILE).write_text(json.dumps({"format": FORMAT, **stored}))


@dataclass(frozen=True, kw_only=True)
class Index:
    """The arrays of index.npz. A pending record is one whose replies the target has to write."""

    # [records + 1]: the byte offsets of the lines of records.jsonl.
    ends: np.ndarray
    # [records], bool: which records are trained on.
    training: np.ndarray
    # [kept samples, 5]: each trained sample in tokens.bin, as from `StoreWriter.take_index`.
    kept: np.ndarray
    # [kept samples]: the share of each one's records that a length limit has cut short.
    kept_cut: np.ndarray
    # [pending]: the ids of their lines in replies.jsonl, and their records' numbers.
    pending: np.ndarray
    pending_records: np.ndarray
    # [pending, 4]: the fields of each one's `DialogueShape`.
    pending_shapes: np.ndarray
    # [pending]: the number of each one's conversation.
    pending_conversations: np.ndarray
    # [rows, 4]: the rows of `TurnPlan.rows` for the pending records that have a plan, by record.
    turn_plans: np.ndarray
    # [records]: the number of each record's source, in `Manifest.sources`.
    sources: np.ndarray
    # The keys of the questions that are trained on, sorted, and of those held out.
    trained_keys: np.ndarray
    held_keys: np.ndarray

    @property
    def kept_columns(self) -> IndexColumns:
        return IndexColumns(*self.kept.T)

    @property
    def pending_columns(self) -> dict[str, np.ndarray]:
        """Return the columns of `pending_shapes`, by the names of `DialogueShape`'s fields."""
        return dict(zip(DialogueShape._fields, self.pending_shapes.T, strict=True))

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
        if "format" not in stored:
            return _parse_manifest(migrate_manifest(stored))
        version = int(stored["format"])
        if version <= FORMAT and version not in UNRELEASED_FORMATS:
            return _parse_manifest(stored)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
    if version in UNRELEASED_FORMATS:
        raise InputError(
            f"{folder} has format {version}, which only a development version of asyncdflash "
            "wrote; finish the run with that version, or choose another output. There, the run's "
            "replies.jsonl can be given as data.path.",
            cause=DataFault.UNRELEASED_FORMAT,
        )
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


def _parse_manifest(stored: dict[str, Any]) -> Manifest:
    """Turn the JSON of a manifest in today's format into a Manifest."""
    values = {field.name: stored[field.name] for field in fields(Manifest) if field.name in stored}
    values["census"] = _parse_census(stored["census"])
    values["held_out"] = _unpack_prompts(stored["held_out"])
    values["data_files"] = {name: DataFile(*file) for name, file in stored["data_files"].items()}
    values["legacy"] = stored["legacy"] and Legacy(**stored["legacy"])
    return Manifest(**values)


def _pack_prompts(prompts: list[EvalPrompt]) -> list[list[Any]]:
    """Return the fields of each prompt, and then the counts of first ids and characters left out.

    Those are the ones that it shares with the turn before it.
    """
    packed = []
    for previous, prompt in zip([None, *prompts], prompts, strict=False):
        id_count = character_count = 0
        if previous and prompt.continues:
            id_count = shared_length(np.array(previous.ids), np.array(prompt.ids))
            character_count = common_prefix_length(previous.line, prompt.line)
        rest = prompt._replace(ids=prompt.ids[id_count:], line=prompt.line[character_count:])
        packed.append([*rest, id_count, character_count])
    return packed


def _unpack_prompts(packed: list[list[Any]]) -> list[EvalPrompt]:
    """Undo `_pack_prompts`."""
    prompts = []
    prompt = EvalPrompt([], "")
    for ids, source, keys, line, turn, continues, id_count, character_count in packed:
        ids = prompt.ids[:id_count] + ids
        line = prompt.line[:character_count] + line
        prompt = EvalPrompt(ids, source, tuple(keys), line, turn, continues)
        prompts.append(prompt)
    return prompts


def _parse_census(stored: dict[str, Any]) -> Census:
    """Turn the JSON of a census into a Census, in which every list is a tuple."""

    def with_tuples(value: Any) -> Any:
        return tuple(with_tuples(item) for item in value) if isinstance(value, list) else value

    values = {name: with_tuples(value) for name, value in stored.items()}
    values["skipped"] = tuple(
        Skipped(**entry | {"places": tuple(entry["places"])}) for entry in stored["skipped"]
    )
    return Census(**values)
