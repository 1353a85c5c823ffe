"""Reading the prepared data of earlier releases: its manifest, index and history.

Release ee957a5 wrote format 1, and 7195fb6 format 3. What only the records or the run's settings
can supply is left empty here, and `asyncdflash.data.store.older_formats` fills it in.
"""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

Stored = dict[str, Any]

FORMAT = 7
# No release wrote these, and they are refused.
UNRELEASED_FORMATS = (4, 5, 6)
# The index has not changed since this format, and stores this number.
INDEX_FORMAT = 6
HISTORY_FORMAT = 2

_BYTES_PER_TOKEN = 4


def migrate_manifest(stored: Stored) -> Stored:
    """Bring the contents of a manifest.json of format 1 or 3 up to `FORMAT`.

    Neither stores its number, and format 3 only adds fields. None stands for a fact that was not
    recorded.
    """
    added_in_format_3: Stored = {
        "contents": None,
        "held_keys": None,
        "target": None,
        "checksums": None,
        "sources": [],
        "carried": 0,
        "repeated": 0,
        "context": 0,
        "authors": {},
    }
    stored = added_in_format_3 | stored
    # The recipe was a list that ended with eval.path and eval.limit.
    *_, eval_path, eval_limit = json.loads(stored["recipe"])
    stamps = _stamps(stored)
    if stamps is not None and stored["contents"] is not None:
        stamps = stamps[: len(stored["contents"])]  # Those of eval.path follow those of data.path.
    return stored | {
        "eval_path": eval_path,
        "eval_limit": eval_limit,
        "data_stamps": stamps,
        "data_files": {},
        # A rebuild after damage gave this name to records whose file it could not tell.
        "sources": ["" if name == "data.path" else name for name in stored["sources"]],
        "census": _census(stored["census"]),
        "held_out": [_prompt(*prompt) for prompt in stored["held_out"]],
        "inherited": None,
        "lost_to_openings": 0,
        "notices": [],
        "legacy": _legacy(stored, eval_path),
    }


def migrate_index(stored: Stored) -> Stored:
    """Bring the arrays of an index.npz up to `INDEX_FORMAT`. What is not known stays empty."""
    if "format" in stored:
        return stored
    added_in_format_3 = {
        "training": np.empty(0, bool),
        "sources": np.empty(0, np.int64),
        "pending_shapes": np.empty((0, 2), np.int64),
    }
    stored = added_in_format_3 | stored
    # No sample had a branch, so its depth is its length. Only a first prompt's length was known.
    lengths = stored["kept"][:, 1]
    shapes = stored["pending_shapes"]
    return stored | {
        "kept": np.column_stack([stored["kept"], np.zeros_like(lengths), lengths]),
        "pending_shapes": np.column_stack([shapes, shapes[:, 0], np.zeros_like(shapes[:, 0])]),
        "pending_conversations": np.arange(len(stored["pending"])),
        "turn_plans": np.empty((0, 4), np.int64),
        "kept_cut": np.empty(0, bool),
        "trained_keys": np.empty(0, np.int64),
        "held_keys": np.empty(0, np.int64),
    }


def migrate_history(stored: Stored) -> Stored:
    """Add `held_share` to a history.npz of format 1. Its hashes match `Question.exact_key`."""
    return {"held_share": 0} | stored


def has_expected_size(folder: Path, name: str, record_count: int) -> bool:
    """Return whether a file of format 1, which has no checksums, has the size that its index says.

    If the index is broken, records.jsonl must have `record_count` lines.
    """
    path = folder / name
    if not path.exists():
        return False
    try:
        with np.load(folder / "index.npz") as archive:
            index = {key: archive[key] for key in ("ends", "kept", "pending", "pending_records")}
    except Exception:  # A broken archive fails in zipfile, zlib or numpy.
        if name != "records.jsonl":
            return False
        with path.open("rb") as lines:
            return sum(line.endswith(b"\n") for line in lines) == record_count
    size = path.stat().st_size
    if name == "tokens.bin":
        starts, lengths, *_ = index["kept"].T
        token_count = int((starts + lengths).max(initial=0))
        return size >= _BYTES_PER_TOKEN * token_count and size % _BYTES_PER_TOKEN == 0
    if name == "records.jsonl":
        return bool(size == index["ends"][-1])
    return True


def _legacy(stored: Stored, eval_path: list[str]) -> Stored:
    """Return the fields of `Legacy`: what `older_formats` needs to complete the manifest."""
    census = stored["census"]
    stamps = _stamps(stored) or []
    if "files" in census:
        names = [name for name, _ in census["files"]]
    else:
        paths = [stamp.rsplit(" ", 2)[0] for stamp in stamps]
        names = [path for path in paths if path not in eval_path]
    return {
        "held_openings": stored["held_keys"],
        "stamps_by_name": dict(zip(names, stamps, strict=False)),
        "stamps_include_eval_path": bool(eval_path) and stored["contents"] is None,
    }


def _census(census: Stored) -> Stored:
    """Set the quotes of records apart from the reasons, and count samples as sharing no prefix."""
    passed_over = census.get("passed_over", ())
    return census | {
        "skipped": [entry | {"reason": _reason_in(entry["cause"])} for entry in census["skipped"]],
        "passed_over": [[place, _reason_in(cause)] for place, cause in passed_over],
        "record_tokens": census["tokens"],
        "unique_tokens": census["tokens"],
    }


def _prompt(ids: list[int], source: str, _opening_key: int = 0, line: str = "") -> list[Any]:
    """Return a held-out prompt as a first turn without keys. Format 1 has no key and no line."""
    keys: list[int] = []
    turn, continues, shared_ids, shared_characters = 1, False, 0, 0
    return [ids, source, keys, line, turn, continues, shared_ids, shared_characters]


def _stamps(stored: Stored) -> list[str] | None:
    """Return "path size time" for each file of data.path and eval.path, in an old manifest.

    The result is None if that manifest was rebuilt after damage, which lost them.
    """
    if stored["files"] is None:
        return None
    _self_prompts_hash, *stamps = json.loads(stored["files"])
    return list(stamps)


def _reason_in(cause: str) -> str:
    """Return a stored cause of skipping without its details, which may quote a record."""
    # The colon may be inside brackets, as in "an unknown shape (columns: a, b)".
    return re.split(r":| \([^()]*:", cause, maxsplit=1)[0]
