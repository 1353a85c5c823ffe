"""What the target has written so far: a JSON Lines file that is only ever appended to."""

import json
import os
import re
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from enum import StrEnum
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.causes import ChatCause
from asyncdflash.data.chat.encoder import Chat
from asyncdflash.data.chat.limits import BY_REPLY
from asyncdflash.data.formats.sample import Sample
from asyncdflash.errors import InputError, UnusableRecord
from asyncdflash.storage.files import write_errors, writing
from asyncdflash.target.identity import PARTS, changes, identity, is_own, moved

# Format 2 identifies the target by all of its files. Lines of format 1 are read as they are.
_VERSION = 2
_READABLE = (1, _VERSION)
_LINE_START = b'{"version":'
_OURS = re.compile(rb'{"version":[12],"id":"([0-9a-f]{16})"')
# Under another value of these, a reply is still one that this target would give.
_HARMLESS = ("train.seed", "data.max_length", "target.precision")
# Within format 1, lines gained this key in `made_with` when they began to record their cuts.
_SINCE_CUTS = "the target's config.json"


class LineCause(StrEnum):
    """Why a line of replies.jsonl cannot be used as data."""

    NEWER_FORMAT = "replies in the format of a newer version of asyncdflash"
    MALFORMED = "a malformed line of replies.jsonl"


def provenance(settings: Settings, chat: Chat, replies: bool) -> dict[str, Any]:
    """All that shapes the target's replies or, if not `replies`, the prompts that it writes."""
    target, generate = settings.target, settings.generate
    sampling = {
        "generate.temperature": generate.temperature,
        "generate.max_new_tokens": generate.max_new_tokens,
        "data.max_length": chat.longest,
    }
    return {
        **identity(target),
        "target.precision": target.precision,
        "generate.model": generate.model,
        "tokenizer": chat.digests["tokenizer"],
        "data.chat_template": chat.digests["template"],
        "data.template_args": settings.data.template_args,
        "train.seed": settings.train.seed,
        **(sampling if replies else {}),
    }


def read_line(
    line: dict[str, Any], now: dict[str, Any], end_ids: Container[int] = ()
) -> tuple[Sample, str]:
    """A line of replies.jsonl that is given as data, and its author if not the target of `now`.

    For another tokenizer its ids mean nothing, but its text does.
    """
    try:
        if line["version"] not in _READABLE:
            raise UnusableRecord(LineCause.NEWER_FORMAT)
        then, sample = dict(line["made_with"]), Sample()
        if "messages" in line:
            args = line["chat_template_kwargs"]
            sample = Sample.from_messages(line["messages"], line["tools"], args)
        is_cut = "cut" in line
        if then["tokenizer"] == now["tokenizer"]:
            ready = [Sample.from_tokens(**tokens).tokens[0] for tokens in line["samples"]]
            sample = replace(sample, tokens=ready, served=is_own(then, now))
            if end_ids and not _records_cuts(line):
                is_cut = _ends_early(line, end_ids)
        elif not sample.messages:
            raise UnusableRecord(ChatCause.OTHER_TOKENIZER)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise UnusableRecord(LineCause.MALFORMED) from error
    sample = replace(sample, finished=not is_cut)
    return sample, "" if sample.served else str(then.get("target.model"))[:200]


class Journal:
    """Records by id, each marked with what it was made with. `changed` names harmless changes.

    A line of ours that is damaged counts as missing, and `damaged` has its number by its id.
    `cut` says what cut a conversation, by its id, and `is_long` whether the limits have risen.
    """

    def __init__(self, path: Path, made_with: dict[str, Any]) -> None:
        self.path = path
        self.changed: set[str] = set()
        self.damaged: dict[int, int] = {}
        self.cut: dict[int, str] = {}
        self.is_long = False
        self.has_format_1 = False
        self._final_tokens: dict[int, frozenset[int]] = {}  # of lines that do not record cuts
        self._made_with = made_with
        self._accepted: dict[str, Any] = {}
        self._offsets: dict[int, int] = {}
        self._end = 0
        self._lacks_newline = False
        if not path.exists():
            return
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if _is_torn(line):
                    break  # The next append writes over it.
                self._lacks_newline = not line.endswith(b"\n")
                if line.strip() and (id_ := self._verify(line, number)) is not None:
                    self._offsets.setdefault(id_, self._end)
                self._end += len(line)

    def __len__(self) -> int:
        return len(self._offsets)

    def missing(self, ids: np.ndarray) -> np.ndarray:
        """Which of `ids` have no record yet, as a mask."""
        return ~np.isin(ids, np.fromiter(self._offsets, np.int64))

    def count_cut(self, ids: np.ndarray, end_ids: Iterable[int]) -> int:
        """How many of the conversations `ids` were cut short."""
        ends = frozenset(end_ids)
        unended = {id_ for id_, final in self._final_tokens.items() if not final <= ends}
        return len((self.cut.keys() | unended) & set(ids.tolist()))

    def lost(self, ids: np.ndarray) -> list[int]:
        """The line numbers of those of `ids` that have only a damaged line."""
        lost = self.damaged.keys() & set(ids[self.missing(ids)].tolist())
        return sorted(map(self.damaged.__getitem__, lost))

    def verify_whole(self, ids: np.ndarray) -> None:
        """Raise InputError if one of `ids` has only a damaged line."""
        if lost := self.lost(ids):
            raise InputError(
                f"{self.path}:{lost[0]} is damaged, and this run needs its reply. Restore the "
                "line to resume, or choose another output."
            )

    def append(self, records: Iterable[tuple[int, dict[str, Any]]]) -> None:
        """Put on disk those of the (id, record) pairs that are not there yet."""
        with write_errors(self.path):
            self._append(records)

    def _append(self, records: Iterable[tuple[int, dict[str, Any]]]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as file:
            file.truncate(self._end)
            if self._lacks_newline:
                self._end += file.write(b"\n")
                self._lacks_newline = False
            for id_, record in records:
                if id_ not in self._offsets:
                    line = {"version": _VERSION, "id": f"{id_:016x}", **record}
                    line["made_with"] = self._made_with
                    text = json.dumps(line, ensure_ascii=False, separators=(",", ":"))
                    self._offsets[id_] = self._end
                    self._note(id_, record)
                    self._end += file.write(f"{text}\n".encode())
            file.flush()
            os.fsync(file.fileno())

    def without(self, ids: set[int]) -> "Journal":
        """Remove those records from the file."""
        with writing(self.path) as draft, self.path.open("rb") as file, draft.open("wb") as kept:
            for line in file:
                if not ((ours := _OURS.match(line)) and int(ours[1], 16) in ids):
                    kept.write(line)
        return self.reopened()

    def read(self, ids: np.ndarray) -> Iterator[dict[str, Any]]:
        """The records of those of `ids` that have one, in that order."""
        if self._offsets:
            with self.path.open("rb") as file:
                for id_ in ids[~self.missing(ids)].tolist():
                    file.seek(self._offsets[id_])
                    yield json.loads(file.readline())

    def part(self, rank: int) -> "Journal":
        """Where one of several processes appends, until `absorb` takes it in."""
        return Journal(self.path.with_name(f".{self.path.name}.{rank}"), self._made_with)

    def absorb(self) -> None:
        """Move the records of all parts here, after a last line that is complete."""
        if self._lacks_newline:
            self.append(())
        for path in sorted(self.path.parent.glob(f".{self.path.name}.[0-9]*")):
            part = Journal(path, self._made_with)
            ids = np.fromiter(part._offsets, np.int64)
            self.append(zip(ids.tolist(), part.read(ids), strict=True))
            path.unlink()

    def reopened(self) -> "Journal":
        return Journal(self.path, self._made_with)

    def _verify(self, line: bytes, number: int) -> int | None:
        """The id of a whole line."""
        try:
            record = json.loads(line)
            version = record["version"]
            if version > _VERSION:
                raise InputError(
                    f"{self.path}:{number} has the format version {version}, from a newer "
                    "asyncdflash. Upgrade asyncdflash, or choose another output."
                )
            id_, then = int(record["id"], 16), dict(record["made_with"])
            if not _is_whole(record):
                self.damaged[id_] = number
                return None
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            if ours := _OURS.match(line):
                self.damaged[int(ours[1], 16)] = number
                return None
            raise InputError(
                f"{self.path}:{number} is damaged, or is not from asyncdflash. Delete the line, "
                "move the file away, or choose another output."
            ) from error
        if then != self._accepted:
            self._accept(then)
        self.has_format_1 |= version == 1
        if not _records_cuts(record):
            self._final_tokens[id_] = _final_tokens(record)
        self._note(id_, record)
        return id_

    def _note(self, id_: int, record: dict[str, Any]) -> None:
        self.is_long |= "long" in record
        if "cut" in record:
            self.cut[id_] = str(record["cut"])

    def _accept(self, then: dict[str, Any]) -> None:
        """Raise InputError unless replies made with `then` can stand for those asked for now."""
        now = self._made_with
        settings = [name for name in now if name not in PARTS and then.get(name) != now[name]]
        for name in [*changes(then, now), *settings]:
            is_open = name == BY_REPLY and now[name] is None
            if name not in _HARMLESS and not is_open:
                raise InputError(
                    f"{self.path} was made with {name} = {json.dumps(then.get(name))}, and it is "
                    f"now {json.dumps(now.get(name))}. Set it back, or choose another output; "
                    "there, the file can be given as data.path."
                )
        self.changed.update(settings)
        self.changed.update(f"path for the same {name}" for name in moved(then, now))
        self._accepted = then


def _is_torn(line: bytes) -> bool:
    """Whether a kill cut this last line off. An editor may drop or replace a line's end too."""
    is_ours = _LINE_START.startswith(line[: len(_LINE_START)])
    if not is_ours or line.endswith(b"\n") or b"\r" in line:
        return False
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return True
    return False


def _is_whole(record: dict[str, Any]) -> bool:
    with suppress(LookupError, TypeError):
        return isinstance(record.get("prompt"), str) or all(
            len(x["input_ids"]) == len(x["loss_mask"]) > 0
            and isinstance(sum(x["input_ids"]) + sum(x["loss_mask"]), int)
            for x in record["samples"]
        )
    return False


def _ends_early(record: dict[str, Any], end_ids: Container[int]) -> bool:
    """Whether a reply of a record stops without an end token."""
    return not all(token in end_ids for token in _final_tokens(record))


def _final_tokens(record: dict[str, Any]) -> frozenset[int]:
    """The last token of each reply in a record."""
    return frozenset(
        token
        for sample in record.get("samples", ())
        for token, (trained, next_trained) in zip(
            sample["input_ids"], pairwise([*sample["loss_mask"], 0]), strict=False
        )
        if trained and not next_trained
    )


def _records_cuts(record: dict[str, Any]) -> bool:
    """Whether a line would say so if it was cut. The first release's lines never do."""
    return bool(record["version"] > 1 or _SINCE_CUTS in record["made_with"])
