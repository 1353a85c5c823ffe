"""Reading prepared data in each format that has been written: its manifest, index and history.

Release ee957a5 wrote format 1, and 7195fb6 format 3. What only the records or the run's settings
can supply is left empty here, and `asyncdflash.data.store.older_formats` fills it in.
"""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

Stored = dict[str, Any]

# Format 7 adds images. An earlier one is read as having none, and so needs no migration for them.
FORMAT = 7
# The index has not changed since this format, and stores this number.
INDEX_FORMAT = 6
HISTORY_FORMAT = 2

_BYTES_PER_TOKEN = 4


def manifest_format(stored: Stored) -> int:
    """Return the format of a manifest.

    Formats 1 to 3 have no number of their own, and are all read as format 1: its migration adds
    only what is missing.
    """
    return int(stored.get("format", 1))


def migrate_manifest(stored: Stored) -> Stored:
    """Bring the contents of a manifest.json up to `FORMAT`."""
    version = manifest_format(stored)
    if version < 3:
        stored = _from_format_1(stored)
    if version < 4:
        stored = _from_format_3(stored)
    if version < 5:
        stored = _from_format_4(stored)
    if version < 6:
        stored = _from_format_5(stored)
    return stored


def migrate_index(stored: Stored) -> Stored:
    """Bring the arrays of an index.npz up to `INDEX_FORMAT`. What is not known stays empty."""
    if stored.get("format", 1) == INDEX_FORMAT:
        return stored
    added_in_format_3 = {
        "training": np.empty(0, bool),
        "sources": np.empty(0, np.int64),
        "pending_shapes": np.empty((0, 2), np.int64),
    }
    added_in_format_4 = {
        "kept_cut": np.empty(0, bool),
        "trained_keys": np.empty(0, np.int64),
        "held_keys": np.empty(0, np.int64),
    }
    stored = added_in_format_3 | added_in_format_4 | stored
    # No sample had a branch, so its depth is its length. Only a first prompt's length was known.
    lengths = stored["kept"][:, 1]
    shapes = stored["pending_shapes"]
    return stored | {
        "kept": np.column_stack([stored["kept"], np.zeros_like(lengths), lengths]),
        "pending_shapes": np.column_stack([shapes, shapes[:, 0], np.zeros_like(shapes[:, 0])]),
        "pending_conversations": np.arange(len(stored["pending"])),
        "turn_plans": np.empty((0, 4), np.int64),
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


def _from_format_1(stored: Stored) -> Stored:
    """Add the fields of format 3. None stands for a fact that was not recorded."""
    added: Stored = {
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
    return added | stored


def _from_format_3(stored: Stored) -> Stored:
    """Move what describes the older split into `legacy`, and add the fields of format 4.

    Format 4 knows a conversation by the keys of its questions, and not by its opening alone. It
    also keeps quotes of records out of `passed_over`.
    """
    # The recipe was a list that ended with eval.path and eval.limit.
    *_, eval_path, _ = json.loads(stored["recipe"])
    census = stored["census"]
    stamps = _stamps(stored) or []
    if "files" in census:
        names = [name for name, _ in census["files"]]
    else:
        paths = [stamp.rsplit(" ", 2)[0] for stamp in stamps]
        names = [path for path in paths if path not in eval_path]
    legacy = {
        "held_openings": stored["held_keys"],
        "stamps_by_name": dict(zip(names, stamps, strict=False)),
        "stamps_include_eval_path": bool(eval_path) and stored["contents"] is None,
    }
    # A prompt is [ids, source] in format 1, and [ids, source, opening key, line] in format 3.
    prompts: list[list[Any]] = [
        [ids, source, [], rest[1] if rest else ""] for ids, source, *rest in stored["held_out"]
    ]
    passed_over = [[place, _reason_in(why)] for place, why in census.get("passed_over", ())]
    return stored | {
        "legacy": legacy,
        "held_out": prompts,
        "census": census | {"passed_over": passed_over},
        "inherited": None,
        "lost_to_openings": 0,
    }


def _from_format_4(stored: Stored) -> Stored:
    """Give fields of their own to the facts that format 4 kept inside strings."""
    *_, eval_path, eval_limit = json.loads(stored["recipe"])
    stamps = _stamps(stored)
    contents = stored.get("contents")
    if stamps is not None and contents is not None:
        stamps = stamps[: len(contents)]  # The stamps of eval.path follow those of data.path.
    census = stored["census"]
    skipped = [entry | {"reason": _reason_in(entry["cause"])} for entry in census["skipped"]]
    # Format 4 repaired damaged data, and gave this name to records whose file it could not tell.
    sources = ["" if name == "data.path" else name for name in stored["sources"]]
    # A manifest that a repair wrote lacks the last two of these.
    absent: Stored = {"legacy": None, "data_files": {}, "notices": []}
    changed = {
        "eval_path": eval_path,
        "eval_limit": eval_limit,
        "data_stamps": stamps,
        "contents": contents,
        "census": census | {"skipped": skipped},
        "sources": sources,
    }
    return absent | stored | changed


def _from_format_5(stored: Stored) -> Stored:
    """Mark the samples as sequences that share nothing, and each prompt as a first turn."""
    census = stored["census"]
    # A prompt gains its turn, whether it continues the one before, and the two counts it shares.
    prompts = [[*prompt, 1, False, 0, 0] for prompt in stored["held_out"]]
    tokens = {"record_tokens": census["tokens"], "unique_tokens": census["tokens"]}
    return stored | {"has_trees": False, "held_out": prompts, "census": census | tokens}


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
