"""The folder of prepared data.

`records.jsonl` has each usable record as a Sample, `tokens.bin` the kept samples, `index.npz`
where they all lie, and `manifest.json` what they were made from and the held-out prompts.
`index.npz` also has the keys of the questions that are trained on, and of those held out.
After a warm start, `history.npz` has the `History` of its first weights.
"""

import json
import time
from array import array
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import asdict
from itertools import chain, zip_longest
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.dialogue import Prompt
from asyncdflash.data.chat.encoder import Chat
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.io.listing import checksum, list_files
from asyncdflash.data.split.held_out import (
    History,
    Records,
    Split,
    held_prompt,
    hold_out,
    measured_keys,
    spread,
)
from asyncdflash.data.store.intake import Intake
from asyncdflash.data.store.tokens import StoreWriter, mapped
from asyncdflash.errors import InputError
from asyncdflash.events import Census, Skipped
from asyncdflash.target.identity import identity

Manifest = dict[str, Any]

# How an older format split a folder's records, given what eval.path holds out; and its own keys.
OlderSplit = Callable[[History, Path], tuple[Split, list[int]]]

# `migrations` reads the earlier ones.
FORMAT = 4
FILES = ("records.jsonl", "tokens.bin", "index.npz")
_REPORT_SECONDS = 0.2


def write(
    settings: Settings,
    chat: Chat,
    intake: Intake,
    given: Iterator[tuple[str, Any]],
    folder: Path,
    history: History,
    awaits_prompts: bool = False,
    older_split: OlderSplit | None = None,
) -> Generator[int, None, Manifest]:
    """Fill `folder`, and return its manifest. Only the keys of the questions stay in memory."""
    prompts, held = yield from read_eval(settings, chat, intake.passed_over)
    records = Records(chat)
    sources: dict[str, int] = {}
    due = 0.0
    folder.mkdir()
    with (
        (folder / "records.jsonl").open("w+b") as lines,
        (folder / "tokens.bin").open("wb") as out,
        TemporaryFile(dir=folder) as numbers,
        TemporaryFile(dir=folder) as places,
    ):
        writer = StoreWriter(out)
        for batch in intake.read(given):
            rows = array("q")
            for record in batch:
                records.add(record.sample)
                rows.extend([lines.write(record.line + b"\n"), record.identity])
                rows.extend([len(record.samples), record.trained])
                rows.extend([record.cut, record.sample.finished])
                rows.append(sources.setdefault(record.source, len(sources)))
                rows.extend([record.prompt_length, record.turns])
                for sample in record.samples:
                    writer.add(sample)
            numbers.write(rows)
            places.write(writer.index().tobytes())
            if time.monotonic() >= due:
                due = time.monotonic() + _REPORT_SECONDS
                yield intake.records
        stored, table, index = mapped(lines), mapped(numbers), mapped(places)
    yield intake.records
    intake.verify_columns()
    if intake.records or not awaits_prompts:
        intake.verify()

    table = table.view(np.int64).reshape(-1, 9)
    index = index.view(np.int64).reshape(-1, 3)
    sizes, identities, counts, trained, cut, finished, origins = table[:, :7].T
    ends = np.cumsum(np.r_[0, sizes])
    version: dict[str, Any] = {"format": FORMAT}
    if older_split:
        split, held_keys = older_split(held, folder)
        version = {"format": FORMAT - 1, "held_keys": held_keys}
    else:
        split = hold_out(records, 0 if settings.eval.path else settings.eval.limit, held | history)
    training = split.training
    if not settings.eval.path:
        names = list(sources)
        prompts = [
            held_prompt(chat, load(stored, ends, n), records[n], names[origins[n]])
            for n in split.chosen
        ]
        held = History.of(held_out=(key for prompt in prompts for key in prompt.keys))
    elif not (training.any() or awaits_prompts):
        holder = "eval.path has"
        if history.held_out:
            holder = "eval.path and the earlier runs' held-out prompts have"
        raise InputError(f"nothing to train on: {holder} all the prompts of data.path")
    is_kept = np.repeat(training, counts)
    kept = index[is_kept]
    waiting = np.flatnonzero(training & (counts == 0))
    # Of a record's samples, the last is the one that lacks its end.
    is_cut = np.zeros(len(index), bool)
    is_cut[np.cumsum(counts)[(counts > 0) & ((cut == 1) | (finished == 0))] - 1] = True
    np.savez(
        folder / "index.npz",
        format=version["format"],
        ends=ends,
        training=training,
        kept=kept,
        kept_cut=is_cut[is_kept],
        pending=_numbered(identities[waiting]),
        pending_records=waiting,
        pending_shapes=table[waiting, 7:],
        sources=origins,
        trained_keys=records.trained_keys(training),
        held_keys=np.array(held.held_out, np.int64),
    )
    if settings.continue_from or settings.drafter.model:
        history.save(folder)
    census = Census(
        records=intake.records,
        samples=len(kept),
        tokens=int(kept[:, 1].sum()),
        trained_tokens=int(trained[training].sum()),
        to_regenerate=len(waiting) + settings.data.self_prompts * awaits_prompts,
        held_out=len(prompts),
        cut=int(cut.sum()),
        skipped=intake.skipped,
        files=tuple(intake.files.items()),
        passed_over=tuple(intake.passed_over),
        ignored_keys=tuple(intake.ignored),
        prompt_tokens=int(table[waiting, 7].sum()),
    )
    return version | {
        "census": asdict(census),
        "held_out": prompts,
        "inherited": split.inherited,
        "lost_to_openings": split.lost_to_openings,
        "sources": list(sources),
        "target": identity(settings.target),
        "carried": intake.carried,
        "repeated": intake.repeated,
        "awaits_prompts": awaits_prompts,
        "context": chat.vocabulary.context,
        "authors": dict(intake.authors.most_common(8)),
        "checksums": {name: checksum(folder / name) for name in FILES},
    }


def read_eval(
    settings: Settings, chat: Chat, passed_over: list[tuple[str, str]] | None = None
) -> Generator[int, None, tuple[list[Prompt], History]]:
    """The first prompts of eval.path's files in turn, and a history that holds all of them out.

    The records that cannot be used are added to `passed_over` too.
    """
    if not settings.eval.path:
        return [], History()
    firsts: dict[str, list[tuple[int, Sample, str]]] = {}
    limit = settings.eval.limit
    records = Records(chat)
    intake = Intake(settings, chat, "eval.path", "regenerate")
    listing = list_files(settings, "eval")
    with closing(intake.rows(listing.sources)) as rows:
        for batch in intake.read(rows):
            for record in batch:
                own = firsts.setdefault(record.source, [])
                if len(firsts) + len(own) <= limit:
                    own.append((len(records), record.sample, record.source))
                records.add(record.sample)
            yield 0
    intake.verify()
    if passed_over is not None:
        passed_over += listing.passed_over + intake.passed_over
        passed_over += skipped_places(intake.skipped)
    in_turn = [x for x in chain.from_iterable(zip_longest(*firsts.values())) if x]
    prompts = [held_prompt(chat, sample, records[n], name) for n, sample, name in in_turn[:limit]]
    return prompts, History.of(held_out=chain.from_iterable(map(measured_keys, records)))


def skipped_places(skipped: tuple[Skipped, ...]) -> list[tuple[str, str]]:
    """Skipped records as places that were passed over, in words that quote none of them."""
    return [(", ".join(x.places), f"{x.count:,} x {x.reason}") for x in skipped]


def to_measure(folder: Path, chat: Chat, limit: int, history: History) -> tuple[list[Prompt], int]:
    """Prompts of each source of a fresh folder, and how many of them a run would train on."""
    manifest = read_manifest(folder)
    assert manifest, "write comes first"
    records = Records(chat)
    for sample in samples(folder):
        records.add(sample)
    with np.load(folder / "index.npz") as index, (folder / "records.jsonl").open("rb") as lines:
        sources, ends, stored = index["sources"], index["ends"], mapped(lines)
    split = hold_out(records, limit, history)
    numbers = spread(split, sources, limit, history)
    names = manifest["sources"]
    prompts = [
        held_prompt(chat, load(stored, ends, n), records[n], names[sources[n]]) for n in numbers
    ]
    return prompts, len(set(numbers).difference(split.chosen))


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / "manifest.json").write_text(json.dumps(manifest))


def read_manifest(folder: Path) -> Manifest | None:
    """None if there is none, or it is damaged. InputError if a later version wrote it."""
    try:
        manifest: Manifest = dict(json.loads((folder / "manifest.json").read_bytes()))
        is_newer = manifest.get("format", 0) > FORMAT
    except (OSError, ValueError, TypeError):
        return None
    if is_newer:
        raise InputError(
            f"{folder} was written by a newer version of asyncdflash; upgrade to use this run"
        )
    with suppress(ValueError, LookupError, TypeError):
        census_of(manifest)
        if manifest.keys() >= {"held_out", "awaits_prompts", "recipe", "files"}:
            return manifest
    return None


def is_older(folder: Path, manifest: Manifest | None) -> bool:
    """Whether it is of an earlier format. Without a manifest, the index tells."""
    if manifest:
        return bool(manifest.get("format", 0) < FORMAT)
    try:
        with np.load(folder / "index.npz") as index:
            return bool(index.get("format", 0) < FORMAT)
    except Exception:  # A broken archive fails in zipfile, zlib or numpy.
        return False


def eval_then(manifest: Manifest) -> dict[str, Any]:
    """The settings that chose what was held out."""
    *_, path, limit = json.loads(manifest["recipe"])
    return {"path": path, "limit": limit}


def census_of(manifest: Manifest) -> Census:
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    fields = {name: frozen(value) for name, value in dict(manifest["census"]).items()}
    skipped = (Skipped(**x | {"places": tuple(x["places"])}) for x in fields.pop("skipped"))
    return Census(**fields, skipped=tuple(skipped))


def damaged_files(folder: Path, manifest: Manifest | None) -> list[str]:
    """Those that are missing, cut short or changed."""
    if manifest is None:
        return ["manifest.json"]
    return [name for name in FILES if not is_whole(folder, name, manifest)]


def is_whole(folder: Path, name: str, manifest: Manifest | None = None) -> bool:
    """By the file's checksum or, where there is none, by what the other files say of its size."""
    path = folder / name
    try:
        if manifest and "checksums" in manifest:
            return bool(checksum(path) == manifest["checksums"][name])
        with np.load(folder / "index.npz") as stored:
            index = {key: stored[key] for key in ("ends", "kept", "pending", "pending_records")}
    except Exception:  # A broken archive fails in zipfile, zlib or numpy.
        if name != "records.jsonl" or not (manifest and path.exists()):
            return False
        census = census_of(manifest)
        with path.open("rb") as lines:
            usable = sum(line.endswith(b"\n") for line in lines)
        return usable == census.records - sum(x.count for x in census.skipped)
    size = path.stat().st_size if path.exists() else -1
    if name == "tokens.bin":
        return bool(size >= 4 * index["kept"][:, :2].sum(axis=1).max(initial=0) and not size % 4)
    return name == "index.npz" or bool(size == index["ends"][-1])


def load(records: np.ndarray, ends: np.ndarray, number: int) -> Sample:
    return Sample(**json.loads(records[ends[number] : ends[number + 1]].tobytes()))


def samples(folder: Path) -> Iterator[Sample]:
    """All of its records."""
    with (path := folder / "records.jsonl").open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                yield Sample(**json.loads(line))
            except (ValueError, TypeError) as error:
                raise InputError(f"{path}:{number} is damaged") from error


def source_names(folder: Path, manifest: Manifest | None) -> list[str]:
    """The name of each record's source, or none if they are lost. Format 1 did not record them."""
    if not (manifest and "sources" in manifest and is_whole(folder, "index.npz", manifest)):
        return []
    with np.load(folder / "index.npz") as index:
        return [manifest["sources"][number] for number in index["sources"].tolist()]


def _numbered(identities: np.ndarray) -> np.ndarray:
    """Count on from each hash, so that every copy of a prompt has its own id, and reply."""
    order = np.argsort(identities, kind="stable")
    ranked, ids = identities[order], identities.copy()
    ids[order] += np.arange(len(ids)) - np.searchsorted(ranked, ranked)
    return ids
