"""The folder of prepared data.

`records.jsonl` has each usable record as a Sample, `tokens.bin` the kept samples, `index.npz`
where they all lie, and `manifest.json` what they were made from and the held-out prompts.
After a warm start, `history.npz` has the `History` of its first weights.
"""

import json
import time
from array import array
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import asdict
from itertools import chain, zip_longest
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from asyncdflash.data.chat import Chat
from asyncdflash.data.dialogue import Prompt
from asyncdflash.data.intake import Intake
from asyncdflash.data.journal import identity
from asyncdflash.data.listing import checksum, list_files
from asyncdflash.data.split import History, eval_key, held_prompt, hold_out, spread
from asyncdflash.data.store import StoreWriter, mapped
from asyncdflash.errors import InputError
from asyncdflash.events import Census, Skipped
from asyncdflash.sample import Sample
from asyncdflash.settings import Settings

Manifest = dict[str, Any]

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
) -> Generator[int, None, Manifest]:
    """Fill `folder`, and return its manifest. Even the numbers for each record wait on disk."""
    prompts, barred = yield from read_eval(settings, chat, intake.passed_over)
    barred |= set(history.held_out if settings.continue_from else ())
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
                size, allowed = lines.write(record.line + b"\n"), barred.isdisjoint(record.keys)
                rows.extend([size, record.keys[0], record.identity])
                rows.extend([len(record.samples), record.trained, record.cut, allowed])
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

    table, index = table.view(np.int64).reshape(-1, 10), index.view(np.int64).reshape(-1, 3)
    sizes, keys, identities, counts, trained, cut, allowed, origins = table[:, :8].T
    ends, training = np.cumsum(np.r_[0, sizes]), allowed == 1
    chosen = [prompt.key for prompt in prompts]
    if not settings.eval.path:
        chosen = hold_out(keys, settings.eval.limit, history)
        training &= ~np.isin(keys, chosen)
        firsts = [int(np.argmax(keys == key)) for key in chosen]
        names = list(sources)
        prompts = [held_prompt(chat, load(stored, ends, n), names[origins[n]]) for n in firsts]
    elif not (training.any() or awaits_prompts):
        raise InputError("nothing to train on: eval.path has all the prompts of data.path")
    kept, waiting = index[np.repeat(training, counts)], np.flatnonzero(training & (counts == 0))
    np.savez(
        folder / "index.npz",
        ends=ends,
        training=training,
        kept=kept,
        pending=_numbered(identities[waiting]),
        pending_records=waiting,
        pending_shapes=table[waiting, 8:],
        keys=keys,
        sources=origins,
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
        prompt_tokens=int(table[waiting, 8].sum()),
    )
    return {
        "census": asdict(census),
        "held_out": prompts,
        "held_keys": chosen,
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
) -> Generator[int, None, tuple[list[Prompt], set[int]]]:
    """The first prompts of eval.path's files in turn, and the keys of all its prompts.

    It adds to `passed_over`, also the records that cannot be used.
    """
    if not settings.eval.path:
        return [], set()
    firsts: dict[str, list[Sample]] = {}
    limit = settings.eval.limit
    keys: set[int] = set()
    intake, listing = (
        Intake(settings, chat, "eval.path", "regenerate"),
        list_files(settings, "eval"),
    )
    with closing(intake.rows(listing.sources)) as rows:
        for batch in intake.read(rows):
            for record in batch:
                keys.add(eval_key(record.sample))
                own = firsts.setdefault(record.source, [])
                own += [record.sample] * (len(firsts) + len(own) <= limit)
            yield 0
    intake.verify()
    if passed_over is not None:
        passed_over += listing.passed_over + intake.passed_over
        passed_over += [(", ".join(x.places), f"{x.count:,} x {x.cause}") for x in intake.skipped]
    turns = zip_longest(*([(sample, name) for sample in own] for name, own in firsts.items()))
    return [held_prompt(chat, *x) for x in [*filter(None, chain(*turns))][:limit]], keys


def to_measure(folder: Path, chat: Chat, limit: int, history: History) -> tuple[list[Prompt], int]:
    """Prompts of each source of a fresh folder, and how many of them a run would train on."""
    manifest = read_manifest(folder)
    assert manifest, "write comes first"
    with np.load(folder / "index.npz") as index, (folder / "records.jsonl").open("rb") as lines:
        keys, sources, ends, stored = index["keys"], index["sources"], index["ends"], mapped(lines)
    held, names = manifest["held_keys"], manifest["sources"]
    numbers = spread(keys, sources, held, limit, history)
    prompts = [held_prompt(chat, load(stored, ends, n), names[sources[n]]) for n in numbers]
    return prompts, int((~np.isin(keys[numbers], held)).sum())


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / "manifest.json").write_text(json.dumps(manifest))


def read_manifest(folder: Path) -> Manifest | None:
    """None if there is none, or it is damaged."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        manifest: Manifest = json.loads((folder / "manifest.json").read_bytes())
        census_of(manifest)
        if manifest.keys() >= {"held_out", "awaits_prompts", "recipe", "files"}:
            return manifest
    return None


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


def _numbered(identities: np.ndarray) -> np.ndarray:
    """Count on from each hash, so that every copy of a prompt has its own id, and reply."""
    order = np.argsort(identities, kind="stable")
    ranked, ids = identities[order], identities.copy()
    ids[order] += np.arange(len(ids)) - np.searchsorted(ranked, ranked)
    return ids
