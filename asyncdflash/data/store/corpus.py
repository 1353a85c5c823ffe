"""The data, read and checked once into a folder, and from then on read from there."""

import json
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, replace
from itertools import chain, groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.dialogue import Dialogue, Prompt, first_prompt
from asyncdflash.data.chat.encoder import Chat, Vocabulary
from asyncdflash.data.chat.limits import short_limits
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.io.listing import contents, list_files, stamp
from asyncdflash.data.split.held_out import History
from asyncdflash.data.store import migrations, prepared
from asyncdflash.data.store.carried import Carried, DataFile, data_files
from asyncdflash.data.store.history import own_history, starting_history
from asyncdflash.data.store.intake import Intake
from asyncdflash.data.store.journal import Journal, provenance
from asyncdflash.data.store.resume import has_changed, repair
from asyncdflash.data.store.tokens import SampleStore, StoreWriter, Tokens, mapped, short_hash
from asyncdflash.errors import InputError
from asyncdflash.events import Census, reason_of
from asyncdflash.storage.files import remove, write_text, writing
from asyncdflash.target.identity import identity

T = TypeVar("T")

# What the latest `prepare` found, for every process's Corpus.
_NOTICES = "notices.json"
_CHANGED = "changed"


def prepare(
    settings: Settings,
    tokenizer: Any,
    vocabulary: Vocabulary,
    folder: Path,
    frozen: bool = False,
    history: History | None = None,
) -> Generator[int]:
    """Read and check all data into `folder`, yielding the count of records read so far.

    A finished preparation is reused while the settings and the files are the same; if `frozen`,
    whatever has become of either. It is replaced only by another finished one. `history` is by
    default that of the run's first weights.
    """
    if not has_data(settings) and not frozen:
        raise InputError("there is no data: set data.path, or data.self_prompts")
    ready = folder / "ready"
    before = prepared.read_manifest(ready)
    chat = Chat(settings, tokenizer, _as_then(vocabulary, before) if frozen else vocabulary)
    damaged = prepared.damaged_files(ready, before)
    notices = []
    if damaged and ready.exists():
        notices.append(f"{ready}: {', '.join(damaged)} had been damaged, and was rebuilt.")
    began = not before["awaits_prompts"] if before else prepared.is_whole(ready, "records.jsonl")
    changed = False
    if frozen and began:
        if damaged:
            yield from repair(settings, chat, ready, before, _own_prompts(settings, chat)[0])
        changed = before is not None and has_changed(settings, chat, ready, before)
    else:
        if history is None:
            # A run that has begun no longer needs the folder that its first weights came from.
            has_copy = frozen and (ready / "history.npz").exists()
            history = History.load(ready) if has_copy else starting_history(settings, chat)
        yield from _renew(settings, chat, ready, {} if damaged else before or {}, history)
    for name, found in ((_NOTICES, notices), (_CHANGED, changed)):
        if found:
            write_text(ready / name, json.dumps(found))
        else:
            remove(ready / name)


def _as_then(vocabulary: Vocabulary, manifest: prepared.Manifest | None) -> Vocabulary:
    """Prepared data keeps its longest sample. The first manifests have no long ones."""
    return replace(vocabulary, context=manifest.get("context", 0)) if manifest else vocabulary


def _renew(
    settings: Settings, chat: Chat, ready: Path, before: dict[str, Any], history: History
) -> Generator[int]:
    """Prepare the data as it is now, unless the manifest `before` is of just that."""
    data = settings.data
    listing = list_files(settings, "data")
    files = [*listing.sources, *list_files(settings, "eval").sources]
    own, awaits_prompts = _own_prompts(settings, chat)
    # Whose replies are the target's own depends on the target.
    recipe = [prepared.FORMAT, data.model_dump(), chat.digests, asdict(chat.vocabulary)]
    recipe += [short_hash(history.trained.tobytes()), hash(history.held_out), history.unknown]
    recipe += [settings.continue_from, identity(settings.target), settings.eval.path]
    made = {"recipe": json.dumps([*recipe, settings.eval.limit], default=str)}
    made["files"] = json.dumps([short_hash(json.dumps(own).encode()), *map(stamp, files)])
    made["passed_over"] = json.dumps(listing.passed_over)
    if made.items() <= before.items() and _carried_files_are_same(before):
        return
    run = settings.continue_from
    if run and before.get("carried") and not (run / "data" / "ready").exists():
        raise InputError(
            f"{run} is gone, and this run has yet to finish preparing its data "
            "from it; put it back",
            setting="continue_from",
        )
    found = {"contents": contents(listing.sources)}
    intake = Intake(settings, chat, "data.path", data.replies)
    intake.passed_over += listing.passed_over
    carried = Carried(settings, chat, listing.sources)
    own_files = data_files(settings, listing.sources)
    with writing(ready) as draft, closing(intake.rows(listing.sources)) as given:
        rows = chain(carried.records(), islice(given, data.limit), own)
        manifest = yield from prepared.write(
            settings, chat, intake, rows, draft, history, awaits_prompts
        )
        unread = [str(source) for source in listing.sources if str(source) not in intake.files]
        manifest["census"]["files"] += tuple((name, 0) for name in unread)
        manifest["data_files"] = carried.files | own_files
        manifest["notices"] = carried.notices
        prepared.write_manifest(draft, made | found | manifest)


def _carried_files_are_same(manifest: prepared.Manifest) -> bool:
    files = [DataFile(*fields) for fields in manifest["data_files"].values()]
    return all(stamp(Path(x.path)) == x.stamp for x in files if Path(x.path).exists())


class Corpus:
    """What `prepare` made. `pending` has an id for each conversation that is to be regenerated.

    While it `awaits_prompts`, the target has yet to write data.self_prompts; after that,
    `refresh` takes them in, and only then is the held-out split final. `notices` is what the user
    should be told of the data. `history` is that of the run's drafter once it has been trained.
    `data_changed` says that data.path no longer gives the records that the run began with.
    """

    def __init__(
        self, settings: Settings, tokenizer: Any, vocabulary: Vocabulary, folder: Path
    ) -> None:
        vocabulary = _as_then(vocabulary, prepared.read_manifest(folder / "ready"))
        self.chat = Chat(settings, tokenizer, vocabulary)
        self._settings, self._folder = settings, folder
        self.open()

    def refresh(self) -> Generator[int]:
        """Prepare again, as `prepare` does. `open` must follow."""
        yield from prepare(self._settings, self.chat.tokenizer, self.chat.vocabulary, self._folder)

    def held_out(self) -> list[Prompt]:
        """The serving prompts for evaluation."""
        return self._held_out

    def dialogue(self, number: int, longest: int | None = None) -> Dialogue:
        """The conversation with the id `pending[number]`."""
        return Dialogue(self.chat, self._record(self._pending_records[number]), longest)

    def shapes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The kept samples' tokens, and each other conversation's first prompt's and its turns."""
        prompts, turns = self._pending_shapes.T
        if self.awaits_prompts:
            count = self._settings.data.self_prompts
            opening = np.full(count, len(self.chat.user_start()[0]))
            prompts, turns = np.r_[prompts, opening], np.r_[turns, np.ones(count, np.int64)]
        return self._kept[1][:, 1], prompts, turns

    def length_bounds(self, max_new_tokens: int | None) -> tuple[int, float]:
        """The most tokens that a sample can come to have, and the share of all that is trained.

        Both are as if every reply that is yet to be written reached its short limit.
        """
        reply, longest = short_limits(self._settings, self.chat.longest)
        kept, prompts, turns = self.shapes()
        prompts, turns = prompts[prompts < longest], turns[prompts < longest]
        written = np.minimum(turns * min(max_new_tokens or reply, longest), longest - prompts)
        lengths = prompts + written
        most = max(lengths.max(initial=0), kept.max(initial=0))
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
        sources = [x for key in ("data", "eval") for x in list_files(self._settings, key).sources]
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
            writer, lost, ends = StoreWriter(file), 0, self.chat.vocabulary.end_ids
            cut = self._kept_cut.tolist()
            if len(self.pending):
                journal = Journal(replies, provenance(self._settings, self.chat, replies=True))
                journal.verify_whole(self.pending)
                for record in journal.read(self.pending):
                    pairs = [(x["input_ids"], x["loss_mask"]) for x in record["samples"]]
                    fitting, shortened = self.chat.fit(pairs)
                    for sample in fitting:
                        writer.add(sample)
                        cut.append(sample.ids[-1] not in ends)
                    if (shortened or "cut" in record) and fitting:
                        cut[-1] = True
                    lost += (shortened or "cut" in record) and not fitting
            index = writer.index()
            store = SampleStore([self._kept, (mapped(file), index)], cut, lost)
        if len(store):
            return store
        if len(self.pending):
            raise InputError(f"nothing to train on: no reply in {replies} has two tokens")
        raise InputError(
            "nothing to train on: every record asks a question that is held out for evaluation; "
            "add other prompts, or set eval.path"
        )

    def open(self) -> None:
        """Take in what the folder holds now."""
        ready = self._folder / "ready"
        manifest = prepared.read_manifest(ready)
        assert manifest, "prepare comes first"
        self.census = prepared.census_of(manifest)
        self.history = own_history(ready, manifest, self.chat) | History.load(ready)
        self.notices: list[str] = _notices(self.census, manifest, self._settings)
        with suppress(OSError, ValueError):
            self.notices += json.loads((ready / _NOTICES).read_bytes())
        self.data_changed = (ready / _CHANGED).exists()
        if self.data_changed:
            self.notices.append(
                f"data.path has changed since the run in {self._settings.output} began, and the "
                "run keeps to the data that it began with. To go on with the data as it is now, "
                "name this run as continue_from, with another output."
            )
        self.awaits_prompts: bool = manifest["awaits_prompts"]
        # As it was when they were chosen.
        self.eval_limit: int = prepared.eval_then(manifest)["limit"]
        if prepared.is_older(ready, manifest):
            self._held_out = migrations.held_prompts(ready, manifest, self.chat)
        else:
            self._held_out = [
                Prompt(ids, source, tuple(keys), line)
                for ids, source, keys, line in manifest["held_out"]
            ]
        with np.load(ready / "index.npz") as index, (ready / "tokens.bin").open("rb") as tokens:
            self._kept = (mapped(tokens), index["kept"])
            # Older formats tell only how many were cut to the longest sample.
            at_limit = (index["kept"][:, 1] >= self.chat.longest) & bool(self.census.cut)
            self._kept_cut = index.get("kept_cut", at_limit)
            self._ends, self._pending_records = index["ends"], index["pending_records"]
            self.pending: np.ndarray = index["pending"]
            self._pending_shapes = index.get("pending_shapes", np.empty((0, 2), np.int64))
        with (ready / "records.jsonl").open("rb") as records:
            self._records = mapped(records)

    def _record(self, number: int) -> Sample:
        return prepared.load(self._records, self._ends, number)

    def _as_read(self) -> Iterator[Tokens]:
        for sample in map(self._record, range(len(self._ends) - 1)):
            try:
                yield from self.chat.tokens(sample)
            except InputError:
                ids = np.array(first_prompt(self.chat, sample), np.int32)
                yield Tokens(ids, np.zeros(len(ids), bool))


def has_data(settings: Settings) -> bool:
    carries = settings.continue_from and (settings.continue_from / "data" / "ready").exists()
    return bool(settings.data.path or settings.data.self_prompts or carries)


def eval_prompts(
    settings: Settings,
    tokenizer: Any,
    vocabulary: Vocabulary,
    history: History | None = None,
    warn: Callable[[str], None] = lambda message: None,
) -> list[Prompt]:
    """The prompts of eval.path, or else of each source of the data, its held-out ones first."""
    if settings.eval.path:
        return read_eval(settings, Chat(settings, tokenizer, vocabulary), warn)[0]
    if not has_data(settings):
        raise InputError(
            "there are no prompts to evaluate on: set eval.path, such as to a run's "
            "held-out.jsonl, or data.path"
        )
    history = history or starting_history(settings)
    with tempfile.TemporaryDirectory() as folder:
        _finish(prepare(settings, tokenizer, vocabulary, Path(folder), history=history))
        corpus = Corpus(settings, tokenizer, vocabulary, Path(folder))
        if corpus.awaits_prompts:
            raise InputError(
                f"no run has written them to {settings.output} yet", setting="data.self_prompts"
            )
        if skipped := prepared.skipped_places(corpus.census.skipped):
            warn(_passed_over(skipped))
        ready, limit = Path(folder, "ready"), settings.eval.limit
        prompts, added = prepared.to_measure(ready, corpus.chat, limit, history)
    if added and (history.unknown or not history.trained.size):
        warn(
            f"so that each file has one, {added} of the {len(prompts)} prompts are not among those "
            "that a run on this data holds out; for a drafter of such a run, set eval.path to its "
            "held-out.jsonl"
        )
    return prompts


def read_eval(
    settings: Settings, chat: Chat, warn: Callable[[str], None]
) -> tuple[list[Prompt], History]:
    """The prompts that eval.path gives, and a history that keeps them from training."""
    passed_over: list[tuple[str, str]] = []
    found = _finish(prepared.read_eval(settings, chat, passed_over))
    if passed_over:
        warn(_passed_over(passed_over))
    return found


def prompt_journal(settings: Settings, chat: Chat) -> Journal:
    """Where data.self_prompts are kept, with the ids 0, 1, 2 and so on."""
    return Journal(settings.output / "prompts.jsonl", provenance(settings, chat, replies=False))


def _passed_over(places: Sequence[tuple[str, str]]) -> str:
    more = f", and {len(places) - 8} more, which check lists" * (len(places) > 8)
    return f"passed over: {', '.join(f'{name} ({why})' for name, why in places[:8])}{more}"


def _notices(census: Census, manifest: prepared.Manifest, settings: Settings) -> list[str]:
    places = list(census.passed_over)
    if manifest.get("format", 0) < prepared.FORMAT:  # Those formats' causes may quote a record.
        places = [(name, reason_of(why)) for name, why in places]
    notices = [_passed_over(places)] if places else []
    notices += manifest.get("notices", ())
    if lost := manifest.get("lost_to_openings"):
        notices.append(
            f"{lost:,} conversations are not trained on, as each opens with a prompt that is held "
            "out; if that is a greeting or an example, remove it from eval.path, or give its "
            "reply weight 0 in the data"
        )
    for author, count in manifest.get("authors", {}).items():
        fate = "are regenerated; data.replies=keep would keep them"
        if settings.data.replies == "keep":
            fate = "are kept; the drafter will do better with data.replies=regenerate"
        notices.append(f"{count:,} replies were written by another model, {author}, and {fate}")
    carried, repeated = manifest.get("carried", 0), manifest.get("repeated", 0)
    run, new = settings.continue_from, census.records - carried - repeated
    if repeated:
        notices.append(
            f"{repeated:,} records of data.path are among those of {run}, and count once"
        )
    if carried and new and census.held_out == manifest.get("inherited"):
        notices.append(
            f"all held-out prompts are those of {run}; to measure the {new:,} new records too, "
            "raise eval.limit or set eval.path"
        )
    return notices


def _own_prompts(settings: Settings, chat: Chat) -> tuple[list[tuple[str, Any]], bool]:
    """The target's prompts as records; or none and True, until it has written them all."""
    ids = np.arange(settings.data.self_prompts)
    if not len(ids):
        return [], False
    journal = prompt_journal(settings, chat)
    if journal.missing(ids).any():
        return [], True
    prompts = [record["prompt"] for record in journal.read(ids)]
    rows = [(f"data.self_prompts:{i}", {"prompt": x}) for i, x in enumerate(prompts, 1) if x]
    return rows, False


def _finish(work: Generator[int, None, T]) -> T:
    try:
        while True:
            next(work)
    except StopIteration as done:
        return cast(T, done.value)
