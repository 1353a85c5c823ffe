"""The data, read and checked once into a folder, and from then on read from there."""

import json
import tempfile
import time
from array import array
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import asdict
from itertools import chain, groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from asyncdflash.data.chat import Chat, Vocabulary
from asyncdflash.data.dialogue import Dialogue, Prompt, first_prompt
from asyncdflash.data.intake import Intake
from asyncdflash.data.journal import Journal, provenance
from asyncdflash.data.sources import Source, find_sources, read_records, stamp
from asyncdflash.data.split import eval_key, hold_out
from asyncdflash.data.store import SampleStore, StoreWriter, Tokens, mapped, short_hash
from asyncdflash.errors import InputError
from asyncdflash.events import Census, Skipped
from asyncdflash.files import writing
from asyncdflash.sample import Sample
from asyncdflash.settings import Settings

T = TypeVar("T")

_VERSION = 2
_REPORT_SECONDS = 0.2


def prepare(
    settings: Settings, tokenizer: Any, vocabulary: Vocabulary, folder: Path, frozen: bool = False
) -> Generator[int]:
    """Read and check all data into `folder`, yielding the count of records read so far.

    A finished preparation is reused while the settings and the files are the same; if `frozen`,
    whatever has become of either. It is replaced only by another finished one.
    """
    data = settings.data
    if not (data.path or data.self_prompts):
        raise InputError("there is no data: set data.path, or data.self_prompts")
    chat = Chat(settings, tokenizer, vocabulary)
    ready = folder / "ready"
    recipe = [_VERSION, data.model_dump(), chat.digests, asdict(vocabulary)]
    recipe += [settings.eval.path, settings.eval.limit]
    made = {"recipe": json.dumps(recipe, default=str)}
    before: dict[str, Any] = {}
    with suppress(OSError, ValueError):
        before = _manifest(folder)
    if frozen and before and not before["awaits_prompts"]:
        return
    sources = _sources(settings, "data")
    files = [*sources, *_sources(settings, "eval")]
    own, awaits_prompts = _own_prompts(settings, chat)
    made["files"] = json.dumps([short_hash(json.dumps(own).encode()), *map(stamp, files)])
    if made.items() <= before.items():
        return
    with writing(ready) as draft, closing(read_records(sources)) as given:
        draft.mkdir()
        records = chain(islice(given, data.limit), own)
        manifest = yield from _write(settings, chat, records, draft, awaits_prompts)
        (draft / "manifest.json").write_text(json.dumps(made | manifest))


class Corpus:
    """What `prepare` made. `pending` has an id for each conversation that is to be regenerated.

    While it `awaits_prompts`, the target has yet to write data.self_prompts; after that,
    `refresh` takes them in, and only then is the held-out split final.
    """

    def __init__(
        self, settings: Settings, tokenizer: Any, vocabulary: Vocabulary, folder: Path
    ) -> None:
        self.chat = Chat(settings, tokenizer, vocabulary)
        self._settings, self._folder = settings, folder
        self.open()

    def refresh(self) -> Generator[int]:
        """Prepare again, as `prepare` does. `open` must follow."""
        yield from prepare(self._settings, self.chat.tokenizer, self.chat.vocabulary, self._folder)

    def held_out(self) -> list[Prompt]:
        """The serving prompts for evaluation."""
        return self._held_out

    def dialogue(self, number: int) -> Dialogue:
        """The conversation with the id `pending[number]`."""
        return Dialogue(self.chat, self._record(self._pending_records[number]))

    def length_bounds(self, max_new_tokens: int) -> tuple[int, float]:
        """The most tokens that a sample can come to have, and the share of all that is trained.

        Both are as if every reply that is yet to be written reached its limit.
        """
        longest, (prompts, turns) = self.chat.longest, self._pending_shapes.T
        if self.awaits_prompts:
            count = self._settings.data.self_prompts
            opening = np.full(count, len(self.chat.user_start()[0]))
            prompts, turns = np.r_[prompts, opening], np.r_[turns, np.ones(count, np.int64)]
        written = np.minimum(turns * min(max_new_tokens, longest), longest - prompts)
        lengths = prompts + written
        most = max(lengths.max(initial=0), self._kept[1][:, 1].max(initial=0))
        open_ended = self.awaits_prompts or (turns > 1).any()
        share = (self.census.trained_tokens + written.sum()) / max(
            self.census.tokens + lengths.sum(), 1
        )
        return longest if open_ended else min(int(most), longest), float(share)

    def example(self) -> tuple[tuple[str, bool], ...]:
        """One sample, as runs of (text, whether it is trained)."""
        for ids, mask in islice(self._as_read(), 1):
            runs = groupby(zip(ids.tolist(), mask.tolist(), strict=True), key=itemgetter(1))
            return tuple((self.chat.decode([t for t, _ in run]), on) for on, run in runs)
        return ()

    def dump(self, file: Path) -> None:
        """Write every usable record, with its own replies or else as a prompt, as JSON Lines."""
        sources = _sources(self._settings, "data") + _sources(self._settings, "eval")
        if file.exists() and any(isinstance(s, Path) and s.samefile(file) for s in sources):
            raise InputError(f"--dump {file} would overwrite the data")
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("w") as out:
                for ids, mask in self._as_read():
                    sample = {"input_ids": ids.tolist(), "loss_mask": mask.astype(int).tolist()}
                    out.write(json.dumps(sample) + "\n")
        except OSError as error:
            raise InputError(f"--dump {file} cannot be written: {error}") from error

    def samples(self, replies: Path) -> SampleStore:
        """All that is trained on: the kept samples, then the regenerated ones in prompt order."""
        with tempfile.TemporaryFile(dir=self._folder) as file:
            writer = StoreWriter(file)
            if len(self.pending):
                journal = Journal(replies, provenance(self._settings, self.chat, replies=True))
                for record in journal.read(self.pending):
                    pairs = [(x["input_ids"], x["loss_mask"]) for x in record["samples"]]
                    for sample in self.chat.fit(pairs)[0]:
                        writer.add(sample)
            index = writer.index()
            store = SampleStore([self._kept, (mapped(file), index)])
        if len(store):
            return store
        if len(self.pending):
            raise InputError(f"nothing to train on: no reply in {replies} has two tokens")
        raise InputError(
            "nothing to train on: all records open with the same prompt, and it is held out for "
            "evaluation; add data, or set eval.path"
        )

    def open(self) -> None:
        """Take in what the folder holds now."""
        ready = self._folder / "ready"
        manifest = _manifest(self._folder)
        skipped = [s | {"places": tuple(s["places"])} for s in manifest["census"].pop("skipped")]
        self.census = Census(**manifest["census"], skipped=tuple(Skipped(**s) for s in skipped))
        self.notices: list[str] = []
        self.awaits_prompts: bool = manifest["awaits_prompts"]
        self._held_out = [Prompt(*prompt) for prompt in manifest["held_out"]]
        with np.load(ready / "index.npz") as index, (ready / "tokens.bin").open("rb") as tokens:
            self._kept = (mapped(tokens), index["kept"])
            self._ends, self._pending_records = index["ends"], index["pending_records"]
            self.pending: np.ndarray = index["pending"]
            self._pending_shapes = index.get("pending_shapes", np.empty((0, 2), np.int64))
        with (ready / "records.jsonl").open("rb") as records:
            self._records = mapped(records)

    def _record(self, number: int) -> Sample:
        return _load(self._records, self._ends, number)

    def _as_read(self) -> Iterator[Tokens]:
        for sample in map(self._record, range(len(self._ends) - 1)):
            try:
                yield from self.chat.tokens(sample)
            except InputError:
                ids = np.array(first_prompt(self.chat, sample), np.int32)
                yield Tokens(ids, np.zeros(len(ids), bool))


def eval_prompts(settings: Settings, tokenizer: Any, vocabulary: Vocabulary) -> list[Prompt]:
    """The prompts of eval.path, or else those that a run on the same data holds out."""
    if settings.eval.path:
        return read_eval(settings, Chat(settings, tokenizer, vocabulary))[0]
    if not (settings.data.path or settings.data.self_prompts):
        raise InputError("there are no prompts to evaluate on: set eval.path, or data.path")
    with tempfile.TemporaryDirectory() as folder:
        _finish(prepare(settings, tokenizer, vocabulary, Path(folder)))
        corpus = Corpus(settings, tokenizer, vocabulary, Path(folder))
    if corpus.awaits_prompts:
        raise InputError(f"data.self_prompts: no run has written them to {settings.output} yet")
    return corpus.held_out()


def read_eval(settings: Settings, chat: Chat) -> tuple[list[Prompt], set[int]]:
    """The prompts that eval.path gives, and the keys that keep a sample from training."""
    return _finish(_read_eval(settings, chat))


def prompt_journal(settings: Settings, chat: Chat) -> Journal:
    """Where data.self_prompts are kept, with the ids 0, 1, 2 and so on."""
    return Journal(settings.output / "prompts.jsonl", provenance(settings, chat, replies=False))


def held_out_count(folder: Path) -> int | None:
    """How many prompts the preparation in this folder kept from training, if there is one."""
    with suppress(OSError, ValueError):
        return len(_manifest(folder)["held_out"])
    return None


def _manifest(folder: Path) -> Any:
    return json.loads((folder / "ready" / "manifest.json").read_bytes())


def _sources(settings: Settings, section: str) -> list[Source]:
    return find_sources(getattr(settings, section).path, f"{section}.path", settings.output)


def _own_prompts(settings: Settings, chat: Chat) -> tuple[list[tuple[str, Any]], bool]:
    """The target's prompts as records; or none and True, until it has written them all."""
    ids = np.arange(settings.data.self_prompts)
    if not len(ids):
        return [], False
    journal = prompt_journal(settings, chat)
    if journal.missing(ids).any():
        return [], True
    prompts = [record["prompt"] for record in journal.read(ids)]
    return [(f"data.self_prompts:{i}", text) for i, text in enumerate(prompts, 1) if text], False


def _read_eval(
    settings: Settings, chat: Chat
) -> Generator[int, None, tuple[list[Prompt], set[int]]]:
    """The first prompts of eval.path, and the keys of all of them."""
    if not settings.eval.path:
        return [], set()
    prompts: list[Prompt] = []
    keys: set[int] = set()
    intake = Intake(settings.data, chat, "eval.path", "regenerate")
    with closing(read_records(_sources(settings, "eval"))) as records:
        for batch in intake.read(records):
            for record in batch:
                keys.add(eval_key(record.sample))
                if len(prompts) < settings.eval.limit:
                    prompts.append(Prompt(first_prompt(chat, record.sample), record.source))
            yield 0
    intake.verify()
    return prompts, keys


def _write(
    settings: Settings,
    chat: Chat,
    records: Iterator[tuple[str, Any]],
    folder: Path,
    awaits_prompts: bool,
) -> Generator[int, None, dict[str, Any]]:
    """Fill `folder`, and return its manifest. Only a few numbers per record stay in memory."""
    prompts, barred = yield from _read_eval(settings, chat)
    intake = Intake(settings.data, chat, "data.path", settings.data.replies)
    rows, due = array("q"), 0.0
    sources: dict[str, int] = {}
    with (folder / "records.jsonl").open("w+b") as lines, (folder / "tokens.bin").open("wb") as out:
        writer = StoreWriter(out)
        for batch in intake.read(records):
            for record in batch:
                size, allowed = lines.write(record.line + b"\n"), barred.isdisjoint(record.keys)
                rows.extend([size, record.keys[0], record.identity])
                rows.extend([len(record.samples), record.trained, record.cut, allowed])
                rows.append(sources.setdefault(record.source, len(sources)))
                rows.extend([record.prompt_length, record.turns])
                for sample in record.samples:
                    writer.add(sample)
            if time.monotonic() >= due:
                due = time.monotonic() + _REPORT_SECONDS
                yield intake.records
        lines.flush()
        index, stored = writer.index(), mapped(lines)
    yield intake.records
    intake.verify_columns()
    if intake.records or not awaits_prompts:
        intake.verify()

    table = np.reshape(rows, (-1, 10))
    sizes, keys, identities, counts, trained, cut, allowed, origins = table[:, :8].T
    ends, training = np.cumsum(np.r_[0, sizes]), allowed == 1
    if not settings.eval.path:
        chosen = hold_out(keys, settings.eval.limit)
        training = ~np.isin(keys, chosen)
        firsts = [int(np.argmax(keys == key)) for key in chosen]
        names = list(sources)
        prompts = [
            Prompt(first_prompt(chat, _load(stored, ends, n)), names[origins[n]]) for n in firsts
        ]
    elif not (training.any() or awaits_prompts):
        raise InputError("nothing to train on: eval.path has all the prompts of data.path")
    kept, waiting = index[np.repeat(training, counts)], np.flatnonzero(training & (counts == 0))
    pending = _numbered(identities[waiting])
    np.savez(
        folder / "index.npz",
        ends=ends,
        kept=kept,
        pending=pending,
        pending_records=waiting,
        pending_shapes=table[waiting, 8:],
    )
    census = Census(
        records=intake.records,
        samples=len(kept),
        tokens=int(kept[:, 1].sum()),
        trained_tokens=int(trained[training].sum()),
        to_regenerate=len(waiting) + settings.data.self_prompts * awaits_prompts,
        held_out=len(prompts),
        cut=int(cut.sum()),
        skipped=intake.skipped,
    )
    return {"census": asdict(census), "held_out": prompts, "awaits_prompts": awaits_prompts}


def _numbered(identities: np.ndarray) -> np.ndarray:
    """Count on from each hash, so that every copy of a prompt has its own id, and reply."""
    order = np.argsort(identities, kind="stable")
    ranked, ids = identities[order], identities.copy()
    ids[order] += np.arange(len(ids)) - np.searchsorted(ranked, ranked)
    return ids


def _load(records: np.ndarray, ends: np.ndarray, number: int) -> Sample:
    return Sample(**json.loads(records[ends[number] : ends[number + 1]].tobytes()))


def _finish(work: Generator[int, None, T]) -> T:
    try:
        while True:
            next(work)
    except StopIteration as done:
        return cast(T, done.value)
