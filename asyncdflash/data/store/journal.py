"""What the target has written so far: a JSON Lines file that is only ever appended to."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any

import numpy as np

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.chat.limits import CUT_BY_LOOP
from asyncdflash.data.store.tree import Branch, Tokens, TreeBuilder
from asyncdflash.errors import InputError
from asyncdflash.storage.files import atomic_write, write_errors
from asyncdflash.storage.migrations.replies import FORMAT, forks_of, migrate_line
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.target.identity import PARTS, changes, identity, moved_folders

_LINE_START = b'{"version":'
# The start of a line that asyncdflash wrote, which tells its id even if the rest is damaged.
_LINE_HEADER = re.compile(rb'{"version":[1-4],"id":"(?P<id>[0-9a-f]{16})"')
# Under another value of these settings, a reply is still one that this target would give.
_HARMLESS_SETTINGS = ("train.seed", "data.max_length", "target.precision")


class JournalFault(Enum):
    """Why a journal is refused. If the target has changed, the cause is its `IdentityPart`."""

    NEWER_FORMAT = auto()
    FOREIGN_LINE = auto()
    DAMAGED_REPLY = auto()
    SETTING_CHANGED = auto()


class UnusableJournal(InputError):
    """A journal that this run cannot use. `finding` says why, without the advice."""

    def __init__(self, finding: str, advice: str, cause: Enum) -> None:
        super().__init__(f"{finding}. {advice}", cause=cause)
        self.finding = finding


def provenance(settings: Settings, chat: ChatEncoder, replies: bool) -> dict[str, Any]:
    """Collect all that shapes the target's replies or, if not `replies`, the prompts it writes.

    Each line of a journal stores this as `made_with`.
    """
    made_with = {
        **identity(settings.target),
        "target.precision": settings.target.precision,
        "generate.model": settings.generate.model,
        "tokenizer": chat.digests["tokenizer"],
        "data.chat_template": chat.digests["template"],
        "data.template_args": settings.data.template_args,
        "train.seed": settings.train.seed,
    }
    if replies:
        made_with["generate.temperature"] = settings.generate.temperature
        made_with["generate.max_new_tokens"] = settings.generate.max_new_tokens
        made_with["data.max_length"] = chat.max_length
        # Lines from before format 4 lack this key, which then reads as None.
        made_with["data.image_args"] = settings.data.image_args or None
    return made_with


class Journal:
    """A file of records by id, such as replies.jsonl, that survives a kill at any moment.

    `made_with` is this run's `provenance`: its target and settings. Opening the file checks that
    every line was made with the same, or with harmless changes. A damaged line counts as missing.
    """

    def __init__(self, path: Path, made_with: dict[str, Any]) -> None:
        self.path = path
        # The settings that differ, harmlessly, from those of some line.
        self.changed_settings: set[str] = set()
        # By id: what cut the conversation short.
        self.cut_by_id: dict[int, str] = {}
        # Whether some line was written under `long_limits`, after the first limits cut too many.
        self.has_long_limits = False
        # Whether some line is in format 1, whose release decoded some sampling targets greedily.
        self.has_format_1 = False
        self._made_with = made_with
        # The last provenance that passed the check. Most lines repeat it.
        self._last_accepted: dict[str, Any] = {}
        # By id: the byte offset of its line, and the number of its line if that is damaged.
        self._offsets: dict[int, int] = {}
        self._damaged_lines: dict[int, int] = {}
        # By id, for old lines that do not say whether they were cut: each reply's last token.
        self._final_tokens: dict[int, frozenset[int]] = {}
        # The bytes up to the end of the last whole line.
        self._size = 0
        self._lacks_final_newline = False
        if path.exists():
            self._scan()

    def __len__(self) -> int:
        return len(self._offsets)

    def missing(self, ids: np.ndarray) -> np.ndarray:
        """Return a mask over `ids`, true for each that has no record yet."""
        return ~np.isin(ids, np.fromiter(self._offsets, np.int64))

    def count_cut(self, ids: np.ndarray, end_ids: Iterable[int]) -> int:
        """Count the conversations among `ids` that were cut short. `end_ids` end a whole reply."""
        end_tokens = frozenset(end_ids)
        cut_ids = set(self.cut_by_id)
        for record_id, final_tokens in self._final_tokens.items():
            if not final_tokens <= end_tokens:
                cut_ids.add(record_id)
        return len(cut_ids.intersection(ids.tolist()))

    def count_loops(self, ids: np.ndarray) -> int:
        """Count the conversations among `ids` that were first cut short by a loop."""
        return sum(self.cut_by_id.get(record_id) == CUT_BY_LOOP for record_id in ids.tolist())

    def damaged_line_numbers(self, ids: np.ndarray) -> list[int]:
        """Return the line numbers of those of `ids` that have only a damaged line."""
        lost_ids = self._damaged_lines.keys() & set(ids[self.missing(ids)].tolist())
        return sorted(self._damaged_lines[record_id] for record_id in lost_ids)

    def verify_undamaged(self, ids: np.ndarray) -> None:
        """Raise InputError if one of `ids` has only a damaged line."""
        if line_numbers := self.damaged_line_numbers(ids):
            raise UnusableJournal(
                f"{self.path}:{line_numbers[0]} is damaged, and this run needs its reply",
                "Restore the line to resume, or choose another output.",
                JournalFault.DAMAGED_REPLY,
            )

    def append(self, records: Iterable[tuple[int, dict[str, Any]]]) -> None:
        """Write and sync each (id, record) pair whose id is not in the file yet."""
        with write_errors(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:
                file.truncate(self._size)  # This removes a last line that a kill tore.
                if self._lacks_final_newline:
                    self._size += file.write(b"\n")
                    self._lacks_final_newline = False
                for record_id, record in records:
                    if record_id not in self._offsets:
                        line = self._encode(record_id, record)
                        self._offsets[record_id] = self._size
                        self._note_limits(record_id, record)
                        self._size += file.write(line)
                file.flush()
                os.fsync(file.fileno())

    def without(self, ids: set[int]) -> "Journal":
        """Rewrite the file without the records of these ids, and return it opened anew."""
        with (
            atomic_write(self.path) as draft,
            self.path.open("rb") as file,
            draft.open("wb") as kept,
        ):
            for line in file:
                if _id_in_header(line) not in ids:
                    kept.write(line)
        return self.reopened()

    def read(self, ids: np.ndarray) -> Iterator[dict[str, Any]]:
        """Yield the records of those of `ids` that have one, in that order."""
        if not self._offsets:
            return
        with self.path.open("rb") as file:
            for record_id in ids[~self.missing(ids)].tolist():
                file.seek(self._offsets[record_id])
                yield json.loads(file.readline())

    def rank_part(self, rank: int) -> "Journal":
        """Open the hidden file in which the process of this rank appends, until it is merged."""
        return Journal(self.path.with_name(f".{self.path.name}.{rank}"), self._made_with)

    def merge_parts(self) -> None:
        """Move the records of every process's hidden file into this one, and delete those files."""
        if self._lacks_final_newline:
            self.append(())  # This ends the last line.
        for path in sorted(self.path.parent.glob(f".{self.path.name}.[0-9]*")):
            part = Journal(path, self._made_with)
            ids = np.fromiter(part._offsets, np.int64)
            self.append(zip(ids.tolist(), part.read(ids), strict=True))
            path.unlink()

    def reopened(self) -> "Journal":
        """Read the file again, with whatever other processes have added."""
        return Journal(self.path, self._made_with)

    def _encode(self, record_id: int, record: dict[str, Any]) -> bytes:
        """Return a record's line: its format and id first, and this run's provenance."""
        line = {"version": FORMAT, "id": f"{record_id:016x}", **record}
        line["made_with"] = self._made_with
        return json.dumps(line, ensure_ascii=False, separators=(",", ":")).encode() + b"\n"

    def _scan(self) -> None:
        """Check every line of the file, and note where each record starts."""
        with self.path.open("rb") as file:
            for line_number, line in enumerate(file, 1):
                if _is_torn(line):
                    break  # The next append writes over it.
                self._lacks_final_newline = not line.endswith(b"\n")
                if line.strip():
                    self._scan_line(line, line_number)
                self._size += len(line)

    def _scan_line(self, line: bytes, line_number: int) -> None:
        """Note a line's record or, if the line is ours and is damaged, its number.

        A line that is not ours, or is of a newer format, raises UnusableJournal.
        """
        try:
            record = json.loads(line)
            if record["version"] > FORMAT:
                raise UnusableJournal(
                    f"{self.path}:{line_number} has the format version {record['version']}, from a "
                    "newer asyncdflash",
                    "Upgrade asyncdflash, or choose another output.",
                    JournalFault.NEWER_FORMAT,
                )
            record_id = int(record["id"], 16)
            made_with = dict(record["made_with"])
        except UnusableJournal:
            raise
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            damaged_id = _id_in_header(line)
            if damaged_id is None:
                raise UnusableJournal(
                    f"{self.path}:{line_number} is damaged, or is not from asyncdflash",
                    "Delete the line, move the file away, or choose another output.",
                    JournalFault.FOREIGN_LINE,
                ) from error
            self._damaged_lines[damaged_id] = line_number
            return
        if not _is_well_formed(record):
            self._damaged_lines[record_id] = line_number
            return

        if made_with != self._last_accepted:
            self._verify_provenance(made_with)
        self.has_format_1 |= record["version"] == 1
        if final_tokens := migrate_line(record)["final_tokens"]:
            self._final_tokens[record_id] = final_tokens
        self._note_limits(record_id, record)
        self._offsets.setdefault(record_id, self._size)

    def _note_limits(self, record_id: int, record: dict[str, Any]) -> None:
        """Remember what cut a record short, and whether its length limits had been raised.

        Regeneration raises its default limits if they cut too many replies, and marks each line
        from then on as "long", so that a resumed run goes on with the raised ones.
        """
        self.has_long_limits |= "long" in record
        if "cut" in record:
            self.cut_by_id[record_id] = str(record["cut"])

    def _verify_provenance(self, stored: dict[str, Any]) -> None:
        """Raise UnusableJournal unless lines whose `made_with` is `stored` can serve this run.

        Settings that differ harmlessly are added to `changed_settings`.
        """
        current = self._made_with
        for part in changes(stored, current):
            raise self._mismatch(part.label, stored.get(part), current.get(part), cause=part)
        for name, value in current.items():
            if name in PARTS or stored.get(name) == value:
                continue
            # Without a limit on replies, those that were written under any limit will do.
            is_limit_lifted = name == "generate.max_new_tokens" and value is None
            if name not in _HARMLESS_SETTINGS and not is_limit_lifted:
                raise self._mismatch(name, stored.get(name), value, JournalFault.SETTING_CHANGED)
            self.changed_settings.add(name)
        self.changed_settings.update(
            f"path for the same {part.label}" for part in moved_folders(stored, current)
        )
        self._last_accepted = stored

    def _mismatch(self, label: str, stored: Any, current: Any, cause: Enum) -> UnusableJournal:
        """Make the error for lines that were made with another value of a setting or target."""
        return UnusableJournal(
            f"{self.path} was made with {label} = {json.dumps(stored)}, and it is now "
            f"{json.dumps(current)}",
            "Set it back, or choose another output; there, the file can be given as data.path.",
            cause,
        )


def prompt_journal(settings: Settings, chat: ChatEncoder) -> Journal:
    """Open the journal of data.self_prompts, whose ids are 0, 1, 2 and so on."""
    return Journal(RunDir(settings.output).self_prompts, provenance(settings, chat, replies=False))


def tree_of_line(line: dict[str, Any]) -> Tokens:
    """Lay out the samples of a line of replies.jsonl as one tree."""
    builder = TreeBuilder()
    for sample, fork in zip(line["samples"], forks_of(line), strict=True):
        ids = np.array(sample["input_ids"], np.int32)
        builder.add(Branch(fork, ids, np.array(sample["loss_mask"], bool)))
    return builder.build()


def _id_in_header(line: bytes) -> int | None:
    """Read a line's id from its start alone, or return None if asyncdflash did not write it."""
    header = _LINE_HEADER.match(line)
    return int(header["id"], 16) if header else None


def _is_torn(line: bytes) -> bool:
    """Return whether a kill cut this last line off.

    A missing newline is not enough to tell, as an editor may drop it or turn it into "\\r".
    """
    starts_as_ours = _LINE_START.startswith(line[: len(_LINE_START)])
    if not starts_as_ours or line.endswith(b"\n") or b"\r" in line:
        return False
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return True
    return False


def _is_well_formed(record: dict[str, Any]) -> bool:
    """Return whether a record has a prompt, or samples with one int flag for each int id."""
    if isinstance(record.get("prompt"), str):
        return True
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        forks_of(record)
        return all(
            len(sample["input_ids"]) == len(sample["loss_mask"]) > 0
            # The sum is an int only if every item is, and is faster than a check of each.
            and isinstance(sum(sample["input_ids"]) + sum(sample["loss_mask"]), int)
            for sample in record["samples"]
        )
    return False
