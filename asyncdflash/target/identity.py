"""A target's identity: what tells it from every other target, and from itself after a change.

A model on the Hub is identified by its commit, and a folder by digests of its files.
"""

import hashlib
import json
import os
import re
import struct
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from asyncdflash.config.settings import TargetSettings

Identity = dict[str, Any]

# The keys are stored in checkpoints, replies and prepared data.
_MODEL = "target.model"
_REVISION = "target.revision"
_ADAPTER = "target.adapter"
_COMMIT = "the target's commit"
_WEIGHTS = "the target's weights on disk"
_CONFIG = "the target's config.json"
_GENERATION = "the target's generation config"
_TOKENIZER = "the target's tokenizer"
_TEMPLATE = "the target's chat template"
_CODE = "the target's code"
_ADAPTER_CONTENT = "the adapter's commit or files"
# Format 1 had this one digest of the *.safetensors of both the target and its adapter.
_SAFETENSORS = "the target's weights"

# If these are the same, so is the next token's distribution for any token ids.
_OF_THE_MODEL = (
    _MODEL,
    _REVISION,
    _ADAPTER,
    _COMMIT,
    _WEIGHTS,
    _SAFETENSORS,
    _CONFIG,
    _CODE,
    _ADAPTER_CONTENT,
)
PARTS = (*_OF_THE_MODEL, _GENERATION, _TOKENIZER, _TEMPLATE)

# In the order in which transformers looks for them, and then whatever a server might load.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "*.safetensors",
    "*.gguf",
    "*.pth",
    "*.pt",
    "*.bin",
)
_ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_TOKENIZER_FILES = (
    "tokenizer*",
    "tekken*.json",
    "*.model",
    "*.tiktoken",
    "vocab.*",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
)
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*")
# Keys of a JSON file that change when the same model is saved again.
_VOLATILE_KEYS = ("transformers_version", "_name_or_path", "peft_version")
# A file of weights is read at so many evenly spaced places, and at the start of each tensor.
_SAMPLES = 4096
_SAMPLE_BYTES = 4096
_LONGEST_HEADER = 100_000_000  # safetensors' own limit


def identity(target: TargetSettings) -> Identity:
    """Return the target's identity, as flat JSON. Compare two with `changes`."""
    found: Identity = {
        _MODEL: target.model,
        _REVISION: target.requested_revision,
        _ADAPTER: target.adapter,
    }
    folder = Path(target.model)
    if folder.is_dir():
        found[_WEIGHTS] = _weights_digest(folder, _WEIGHT_FILES)
        found[_CONFIG] = _json_digest(folder / "config.json")
        found[_GENERATION] = _json_digest(folder / "generation_config.json")
        found[_TOKENIZER] = _files_digest(folder, _TOKENIZER_FILES)
        found[_TEMPLATE] = _files_digest(folder, _TEMPLATE_FILES)
        found[_CODE] = _files_digest(folder, _code_files(folder))
    elif is_commit(target.revision):
        found[_COMMIT] = target.revision
    if target.adapter and Path(target.adapter).is_dir():
        adapter = Path(target.adapter)
        weights = _weights_digest(adapter, _ADAPTER_WEIGHT_FILES)
        found[_ADAPTER_CONTENT] = f"{weights}-{_json_digest(adapter / 'adapter_config.json')}"
    elif target.adapter and is_commit(target.adapter_revision):
        found[_ADAPTER_CONTENT] = target.adapter_revision
    return found


def changes(then: Identity, now: Identity) -> dict[str, Any]:
    """Return the parts that differ, each with its earlier value. Other keys are ignored.

    A part that only one of the two records counts as the same. So does a folder that has moved.
    """
    now = _comparable(then, now)
    differing = {
        name: then[name]
        for name in PARTS
        if name in then and name in now and not is_same(name, then[name], now[name])
    }
    if _COMMIT in then and _COMMIT in now:  # Several names can lead to one commit.
        differing.pop(_REVISION, None)
    for name in moved(then, now):
        del differing[name]
    return differing


def moved(then: Identity, now: Identity) -> list[str]:
    """Return the settings that name another folder than before, with the same weights in it."""
    now = _comparable(then, now)
    found = []
    for name, content in ((_MODEL, _WEIGHTS), (_ADAPTER, _ADAPTER_CONTENT)):
        digest = _SAFETENSORS if _SAFETENSORS in then else content
        is_folder = bool(now.get(name)) and Path(now[name]).is_dir()
        is_elsewhere = bool(then.get(name)) and not is_same(name, then[name], now.get(name))
        has_weights = then.get(digest) not in (None, _digest([]))
        if is_folder and is_elsewhere and has_weights and then[digest] == now.get(digest):
            found.append(name)
    return found


def is_own(then: Identity, now: Identity) -> bool:
    """Whether both are one model, so that replies written `then` are the target's own `now`."""
    return changes(then, now).keys().isdisjoint(_OF_THE_MODEL)


def is_same(name: str, a: Any, b: Any) -> bool:
    """Compare two values of a setting. A folder is the same under any spelling of its path."""
    is_folder = name in (_MODEL, _ADAPTER, "continue_from", "drafter.model")
    if is_folder and isinstance(a, str) and isinstance(b, str):
        return os.path.realpath(a) == os.path.realpath(b)
    return bool(a == b)


def is_of_folder(stored: Identity) -> bool:
    """Whether the target was a local folder. The first release did not record that."""
    return stored.get(_CONFIG) is not None


def is_commit(revision: str | None) -> bool:
    return bool(revision and re.fullmatch(r"[0-9a-f]{40}", revision))


def _comparable(then: Identity, now: Identity) -> Identity:
    """Add format 1's digest of the weights to `now`, if that is what `then` has."""
    if _SAFETENSORS not in then or _SAFETENSORS in now:
        return now
    target = TargetSettings(model=now[_MODEL], adapter=now.get(_ADAPTER))
    return now | {_SAFETENSORS: fingerprint(target)}


def fingerprint(target: TargetSettings) -> str:
    """Return format 1's digest of the weights."""
    samples = []
    for folder in filter(None, (target.model, target.adapter)):
        for path in sorted(Path(folder).glob("*.safetensors")):
            size = path.stat().st_size
            with path.open("rb", buffering=0) as file:
                samples += [_read_at(file, size * place // 1024, 512) for place in range(1024)]
    return _digest(samples)


def _weights_digest(folder: Path, patterns: Iterable[str]) -> str:
    """Digest the files of the first pattern that matches, so a GGUF beside them changes nothing."""
    named = _json_object(folder / "config.json").get("transformers_weights")
    if isinstance(named, str):
        candidates = [[folder / named]]
    else:
        candidates = [sorted(folder.glob(pattern)) for pattern in patterns]
    files = next(filter(None, candidates), [])
    if files and files[0].name.endswith(".index.json"):
        shards = _json_object(files[0]).get("weight_map")
        names = set(map(str, shards.values())) if isinstance(shards, dict) else set()
        files = [folder / name for name in sorted(names)]
    return _digest(_sampled_digest(path, _version(path)) for path in files if path.is_file())


def _version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(maxsize=1024)
def _sampled_digest(path: Path, version: tuple[int, ...]) -> bytes:
    """Digest a file of weights without reading it all. `version` keys the cache."""
    size = path.stat().st_size
    with path.open("rb", buffering=0) as file:
        starts = [*range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES))]
        if path.suffix == ".safetensors":
            starts += _tensor_starts(file, size)
        samples = (_read_at(file, start, _SAMPLE_BYTES) for start in sorted(starts))
        return f"{size}:{_digest(samples)}".encode()


def _tensor_starts(file: BinaryIO, size: int) -> list[int]:
    """Return each tensor's offset in a safetensors file. Loading reports a damaged header."""
    with suppress(struct.error, ValueError, LookupError, TypeError, AttributeError):
        (length,) = struct.unpack("<Q", _read_at(file, 0, 8))
        header = json.loads(file.read(min(length, _LONGEST_HEADER)))
        header.pop("__metadata__", None)
        starts = [8 + length + int(tensor["data_offsets"][0]) for tensor in header.values()]
        return [start for start in starts if 0 <= start < size]
    return []


def _read_at(file: BinaryIO, start: int, count: int) -> bytes:
    file.seek(start)
    return file.read(count)


def _code_files(folder: Path) -> list[str]:
    """Return the Python files that the config's `auto_map` names."""
    classes = json.dumps(_json_object(folder / "config.json").get("auto_map"))
    return [f"{module}.py" for module in re.findall(r'"(\w+)\.\w+"', classes)]


def _files_digest(folder: Path, patterns: Iterable[str]) -> str:
    paths = sorted({path for pattern in patterns for path in folder.glob(pattern)})
    return _digest(path.read_bytes() for path in paths if path.is_file())


def _json_digest(path: Path) -> str | None:
    """Digest a JSON file's values, whatever their order and layout."""
    values = _json_object(path)
    if not values:
        return None
    kept = {key: value for key, value in values.items() if key not in _VOLATILE_KEYS}
    text = json.dumps(kept, sort_keys=True).encode()
    number = int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()) >> 2
    return f"{number:016x}"


def _json_object(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, RecursionError):
        values = json.loads(path.read_bytes())
        if isinstance(values, dict):
            return values
    return {}


def _digest(pieces: Iterable[bytes]) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()
