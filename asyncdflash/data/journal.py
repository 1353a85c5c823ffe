"""What the target has written so far: a JSON Lines file that is only ever appended to."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from asyncdflash.data.chat import Chat
from asyncdflash.errors import InputError
from asyncdflash.fingerprint import fingerprint
from asyncdflash.settings import Settings

_VERSION = 1
_LINE_START = b'{"version":'
# Under another value of these, a reply is still one that this target would give.
_HARMLESS = ("train.seed", "data.max_length", "target.precision")


def provenance(settings: Settings, chat: Chat, replies: bool) -> dict[str, Any]:
    """All that shapes the target's replies or, if not `replies`, the prompts that it writes."""
    target, generate = settings.target, settings.generate
    sampling = {
        "generate.temperature": generate.temperature,
        "generate.max_new_tokens": generate.max_new_tokens,
        "data.max_length": chat.longest,
    }
    return {
        "target.model": target.model,
        "target.revision": target.revision,
        "target.adapter": target.adapter,
        "the target's weights": fingerprint(target),
        "target.precision": target.precision,
        "generate.model": generate.model,
        "tokenizer": chat.digests["tokenizer"],
        "data.chat_template": chat.digests["template"],
        "data.template_args": settings.data.template_args,
        "train.seed": settings.train.seed,
        **(sampling if replies else {}),
    }


class Journal:
    """Records by id, each marked with what it was made with. `changed` names harmless changes."""

    def __init__(self, path: Path, made_with: dict[str, Any]) -> None:
        self.path = path
        self.changed: set[str] = set()
        self._made_with = made_with
        self._offsets: dict[int, int] = {}
        self._end = 0
        if not path.exists():
            return
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)]):
                    break  # A kill tore it; the next append writes over it.
                if line.strip():
                    self._offsets.setdefault(self._verify(line, number), self._end)
                self._end += len(line)

    def __len__(self) -> int:
        return len(self._offsets)

    def missing(self, ids: np.ndarray) -> np.ndarray:
        """Which of `ids` have no record yet, as a mask."""
        return ~np.isin(ids, np.fromiter(self._offsets, np.int64))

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
                    self._end += file.write(f"{text}\n".encode())
            file.flush()
            os.fsync(file.fileno())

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

    def _verify(self, line: bytes, number: int) -> int:
        try:
            record = json.loads(line)
            id_ = int(record["id"], 16)
            then = {"the format version": record["version"], **record["made_with"]}
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"{self.path}:{number} is damaged, or is not from asyncdflash. Delete the line, "
                "move the file away, or choose another output."
            ) from error
        for name, now in {"the format version": _VERSION, **self._made_with}.items():
            if then.get(name) == now:
                continue
            if name not in _HARMLESS:
                raise InputError(
                    f"{self.path} was made with {name} = {json.dumps(then.get(name))}, and it is "
                    f"now {json.dumps(now)}. Set it back, or choose another output; to train on "
                    "the file as it is, give it as data.path."
                )
            self.changed.add(name)
        return id_
