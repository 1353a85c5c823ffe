"""What the target has written so far: a JSON Lines file that is only ever appended to."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from asyncdflash.data.chat import OTHER_TOKENIZER, Chat
from asyncdflash.data.limits import BY_REPLY
from asyncdflash.data.store import short_hash
from asyncdflash.errors import InputError
from asyncdflash.files import writing
from asyncdflash.fingerprint import fingerprint
from asyncdflash.sample import Sample
from asyncdflash.settings import Settings, TargetSettings

_VERSION = 1
_LINE_START = b'{"version":'
# Under another value of these, a reply is still one that this target would give.
_HARMLESS = ("train.seed", "data.max_length", "target.precision")
_OURS = re.compile(rb'{"version":1,"id":"([0-9a-f]{16})"')
_WEIGHTS, _CONFIG = "the target's weights", "the target's config.json"
_FOLDERS = ("target.model", "target.adapter")
_NO_WEIGHTS = fingerprint(TargetSettings(model=os.devnull))  # as of a model on the Hub


def identity(target: TargetSettings) -> dict[str, Any]:
    """What tells one target from another."""
    return {
        "target.model": target.model,
        "target.revision": target.revision,
        "target.adapter": target.adapter,
        _WEIGHTS: fingerprint(target),
        _CONFIG: _configuration(target.model),
    }


def is_own(then: dict[str, Any], now: dict[str, Any]) -> bool:
    """Whether two identities are of one target, so that replies of `then` are its own `now`."""
    changed = _changes(then, now).keys() & {*_FOLDERS, "target.revision", _WEIGHTS, _CONFIG}
    return not changed or (_same_weights(then, now) and _CONFIG not in changed)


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


def read_line(line: dict[str, Any], now: dict[str, Any]) -> tuple[Sample, str]:
    """A line of replies.jsonl that is given as data, and its author if not the target of `now`.

    For another tokenizer its ids mean nothing, but its text does.
    """
    try:
        if line["version"] != _VERSION:
            raise InputError("replies in a format of another version of asyncdflash")
        then, sample = dict(line["made_with"]), Sample()
        if "messages" in line:
            args = line["chat_template_kwargs"]
            sample = Sample.from_messages(line["messages"], line["tools"], args)
        if then["tokenizer"] == now["tokenizer"]:
            ready = [Sample.from_tokens(**tokens).tokens[0] for tokens in line["samples"]]
            sample = replace(sample, tokens=ready, served=is_own(then, now))
        elif not sample.messages:
            raise InputError(OTHER_TOKENIZER)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError("a malformed line of replies.jsonl") from error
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
        self._made_with = made_with
        self._accepted: dict[str, Any] = {}
        self._offsets: dict[int, int] = {}
        self._end = 0
        if not path.exists():
            return
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)]):
                    break  # A kill tore it; the next append writes over it.
                if line.strip() and (id_ := self._verify(line, number)) is not None:
                    self._offsets.setdefault(id_, self._end)
                self._end += len(line)

    def __len__(self) -> int:
        return len(self._offsets)

    def missing(self, ids: np.ndarray) -> np.ndarray:
        """Which of `ids` have no record yet, as a mask."""
        return ~np.isin(ids, np.fromiter(self._offsets, np.int64))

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
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as file:
            file.truncate(self._end)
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
        """Move the records of all parts here."""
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
            id_ = int(record["id"], 16)
            then = {"the format version": record["version"], **record["made_with"]}
            if record["version"] == _VERSION and not _is_whole(record):
                self.damaged[id_] = number
                return None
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
        self._note(id_, record)
        return id_

    def _note(self, id_: int, record: dict[str, Any]) -> None:
        self.is_long |= "long" in record
        if "cut" in record:
            self.cut[id_] = str(record["cut"])

    def _accept(self, then: dict[str, Any]) -> None:
        now = {"the format version": _VERSION, **self._made_with}
        for name, before in _changes(then, now).items():
            is_moved = name in _FOLDERS and _same_weights(then, now)
            is_open = name == BY_REPLY and now[name] is None
            if name not in _HARMLESS and not (is_moved or is_open):
                raise InputError(
                    f"{self.path} was made with {name} = {json.dumps(before)}, and it is "
                    f"now {json.dumps(now[name])}. Set it back, or choose another output; there, "
                    "the file can be given as data.path."
                )
            self.changed.add(f"path for the same {name}" if is_moved else name)
        self._accepted = then


def _is_whole(record: dict[str, Any]) -> bool:
    with suppress(LookupError, TypeError):
        return isinstance(record.get("prompt"), str) or all(
            len(x["input_ids"]) == len(x["loss_mask"]) > 0
            and isinstance(sum(x["input_ids"]) + sum(x["loss_mask"]), int)
            for x in record["samples"]
        )
    return False


def _changes(then: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """What was otherwise then."""
    then = {_CONFIG: now.get(_CONFIG), **then}  # The first replies did not record it.
    return {name: then.get(name) for name in now if not is_same(name, then.get(name), now[name])}


def is_same(name: str, a: Any, b: Any) -> bool:
    """Of two values of this setting. A folder is the same under any spelling of its path."""
    if name in (*_FOLDERS, "continue_from") and isinstance(a, str) and isinstance(b, str):
        return os.path.realpath(a) == os.path.realpath(b)
    return bool(a == b)


def _same_weights(then: dict[str, Any], now: dict[str, Any]) -> bool:
    """Whether both are known to be the same, wherever they lie. Those on the Hub are not seen."""
    adapter = now.get("target.adapter")
    seen = Path(now["target.model"]).is_dir() and (
        then.get("target.adapter") == adapter or bool(adapter and Path(adapter).is_dir())
    )
    return seen and then.get(_WEIGHTS) == now[_WEIGHTS] != _NO_WEIGHTS


def _configuration(model: str) -> str | None:
    """A digest of a folder's config.json that saving it again does not change."""
    with suppress(OSError, ValueError, AttributeError):
        config = json.loads(Path(model, "config.json").read_bytes())
        kept = {
            k: x for k, x in config.items() if k not in ("transformers_version", "_name_or_path")
        }
        return f"{short_hash(json.dumps(kept, sort_keys=True).encode()):016x}"
    return None
