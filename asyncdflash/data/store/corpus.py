"""A run's view of its prepared data: what to regenerate, what to train on and what to measure."""

import tempfile
from collections.abc import Generator, Iterator
from dataclasses import replace
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.dialogue import Dialogue
from asyncdflash.data.chat.encoder import ChatEncoder, Vocabulary
from asyncdflash.data.chat.limits import SHORT_REPLY_TOKENS, Limits, long_limits, short_limits
from asyncdflash.data.chat.prompt import EvalPrompt, first_prompt, trained_indexes
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.images.folder import ImageFolder
from asyncdflash.data.io.listing import list_files
from asyncdflash.data.outliers import longest_regular
from asyncdflash.data.split.history import History
from asyncdflash.data.store import preparation
from asyncdflash.data.store.journal import Journal, provenance
from asyncdflash.data.store.merging import SequencePool
from asyncdflash.data.store.notices import data_notices
from asyncdflash.data.store.older_formats import read_split
from asyncdflash.data.store.prepared import (
    TOKENS_FILE,
    DataFault,
    map_file,
    prepared_folder,
    read_manifest,
)
from asyncdflash.data.store.progress import run_to_end
from asyncdflash.data.store.reading import FirstReading
from asyncdflash.data.store.records_file import StoredRecords
from asyncdflash.data.store.shared_turns import TurnPlan
from asyncdflash.data.store.token_lines import token_line
from asyncdflash.data.store.tokens import SampleStore, StoreWriter, memory_map
from asyncdflash.data.store.tree import Tokens
from asyncdflash.errors import InputError, UnusableRecord
from asyncdflash.storage.migrations.replies import forks_of

_EXAMPLE_TURNS = 3


class Corpus:
    """The data that `prepare` has put into `folder`.

    `first_reading` is the one that `prepare` was given, if any. It makes `refresh` faster.

    Attributes:
        census: Counts of what the data holds.
        awaits_prompts: Whether the target has yet to write data.self_prompts. Once it has,
            `refresh` takes them in, and only then is the held-out split final.
        longest_prompt: The tokens of the longest prompt that the target has to answer, outliers
            aside. Those get no reply unless the limit on a sample has room for them anyway.
        longest_rewritten_prompt: The same, with room for the target's own earlier replies.
        eval_limit: The value of eval.limit when the held-out prompts were chosen.
        history: What the drafter will have trained on and held out, after training on this data.
        data_changed: Whether data.path no longer gives the records that the run began with.
        notices: What the user should be told of the data.
    """

    def __init__(
        self,
        settings: Settings,
        tokenizer: Any,
        vocabulary: Vocabulary,
        folder: Path,
        first_reading: FirstReading | None = None,
    ) -> None:
        self._first_reading = first_reading
        self._settings = settings
        self._folder = folder
        self._ready = prepared_folder(folder)
        vocabulary = preparation.with_prepared_context_length(
            settings, vocabulary, read_manifest(self._ready)
        )
        self.chat = ChatEncoder(settings, tokenizer, vocabulary)
        self.open()

    def open(self) -> None:
        """Read the prepared data's manifest and index, and map its records and tokens."""
        manifest = read_manifest(self._ready)
        assert manifest, "prepare comes first"
        if manifest.census.images:
            self.chat.images.attach(ImageFolder.of_prepared(self._ready))
        self._held_out, self._index = read_split(self._ready, manifest, self.chat)
        self._records = StoredRecords(self._ready, self._index.ends)
        self._kept_tokens = map_file(self._ready / TOKENS_FILE)
        self.census = manifest.census
        # The id in replies.jsonl of each conversation that is to be regenerated.
        self.pending_ids = self._index.pending
        prompt_lengths = self._index.pending_columns["longest_prompt"]
        kept_depths = self._index.kept_columns.depths
        regular = longest_regular(self._settings, np.append(kept_depths, prompt_lengths))
        self.longest_prompt = int(prompt_lengths[prompt_lengths <= regular].max(initial=0))
        replaced_tokens = SHORT_REPLY_TOKENS * self._index.pending_columns["replaced_count"]
        rewritten_lengths = (prompt_lengths + replaced_tokens)[prompt_lengths <= regular]
        self.longest_rewritten_prompt = int(rewritten_lengths.max(initial=0))
        self._has_trees = manifest.has_trees
        self.awaits_prompts = manifest.awaits_prompts
        self.eval_limit = manifest.eval_limit
        self.history = self._index.history | History.load(self._ready)

        found_notices, self.data_changed = preparation.read_findings(self._ready)
        self.notices = data_notices(self._settings, manifest) + found_notices
        if self.data_changed:
            self.notices.append(
                f"data.path has changed since the run in {self._settings.output} began, and the "
                "run keeps to the data that it began with. To go on with the data as it is now, "
                "name this run as continue_from, with another output."
            )

    def refresh(self) -> Generator[int]:
        """Prepare the data again, yielding the count of records read. Call `open` afterwards."""
        chat = self.chat
        yield from preparation.prepare(
            self._settings,
            chat.tokenizer,
            chat.vocabulary,
            self._folder,
            first_reading=self._first_reading,
        )

    def held_out(self) -> list[EvalPrompt]:
        """Return the serving prompts for evaluation."""
        return self._held_out

    def dialogue(self, number: int, max_length: int | None = None) -> Dialogue:
        """Begin to regenerate the conversation `pending_ids[number]`, within `max_length`."""
        record = self._index.pending_records[number]
        sample = self._records[record]
        plan = TurnPlan.find(self._index.turn_plans, record)
        if plan is None:
            return Dialogue(self.chat, sample, max_length)
        return Dialogue(self.chat, plan.apply(sample), max_length, plan.side_replies)

    def kept_samples(self) -> SampleStore:
        """Return the training samples that need no regeneration. There may be none."""
        return SampleStore([(self._kept_tokens, self._index.kept)], self._index.kept_cut)

    def raised_limits(self, settings: Settings) -> Limits:
        """Return the `long_limits`, with room for the longest prompt as the target rewrites it."""
        return long_limits(settings, self.chat.max_length, self.longest_rewritten_prompt)

    def known_lengths(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the lengths that are known before any reply is regenerated.

        Returns:
            The length of each sample whose replies are kept; and for each conversation that is to
            be regenerated, its tokens outside the replies, and its number of turns. A prompt of
            data.self_prompts that is not written yet counts as one turn after an empty question.
        """
        prompt_lengths = self._index.pending_columns["context_tokens"]
        turn_counts = self._index.pending_columns["turn_count"]
        if self.awaits_prompts:
            count = self._settings.data.self_prompts
            start_ids, _ = self.chat.user_turn_start()
            prompt_lengths = np.append(prompt_lengths, np.full(count, len(start_ids)))
            turn_counts = np.append(turn_counts, np.ones(count, np.int64))
        return self._index.kept_columns.lengths, prompt_lengths, turn_counts

    def length_bounds(self, max_new_tokens: int | None) -> tuple[int, float]:
        """Estimate the longest sample's length, and the share of all tokens that is trained.

        Both are as if every reply that is yet to be written had `max_new_tokens` or, with None, the
        default limit with which regeneration begins. The length leaves long prompts out of account.
        It is that of a path, and both leave outliers out.
        """
        usual_length = short_limits(self._settings, self.chat.max_length).sample
        limits = short_limits(self._settings, self.chat.max_length, self.longest_prompt)
        _, prompt_lengths, turn_counts = self.known_lengths()
        kept = self.kept_samples()
        regular = longest_regular(self._settings, np.append(kept.depths, prompt_lengths))
        is_outlier = kept.depths > regular
        fits = prompt_lengths < limits.sample
        prompt_lengths = prompt_lengths[fits]
        turn_counts = turn_counts[fits]
        reply_limit = min(max_new_tokens or limits.reply, limits.sample)
        reply_tokens = np.minimum(turn_counts * reply_limit, limits.sample - prompt_lengths)
        new_lengths = prompt_lengths + reply_tokens

        trained_tokens = self.census.trained_tokens + reply_tokens.sum()
        all_tokens = self.census.tokens + new_lengths.sum()
        trained_tokens -= sum(kept[int(index)].mask.sum() for index in np.flatnonzero(is_outlier))
        all_tokens -= kept.lengths[is_outlier].sum()
        trained_share = float(trained_tokens / max(all_tokens, 1))
        # The lengths of unwritten self-prompts, and of later turns' questions, are not known.
        if self.awaits_prompts or (turn_counts > 1).any():
            return usual_length, trained_share
        longest = max(new_lengths.max(initial=0), kept.depths[~is_outlier].max(initial=0))
        return min(int(longest), usual_length), trained_share

    def example(self) -> tuple[tuple[str, bool], ...]:
        """Return the first record's first few turns, as runs of (text, whether it is trained)."""
        if not len(self._records):
            return ()
        record = self._records[0]
        # One turn more than is shown tells that the record goes on.
        if later := trained_indexes(record)[_EXAMPLE_TURNS + 1 :]:
            record = replace(record, messages=record.messages[: later[0]], finished=True)
        sample = next(self._tokens_of(record))
        _, reply_ends = sample.replies.T
        end = reply_ends[_EXAMPLE_TURNS - 1] if len(reply_ends) > _EXAMPLE_TURNS else None
        tokens = zip(sample.ids[:end].tolist(), sample.mask[:end].tolist(), strict=True)
        runs = tuple(
            (self.chat.decode([token for token, _ in run]), is_trained)
            for is_trained, run in groupby(tokens, key=itemgetter(1))
        )
        return runs if end is None else (*runs, ("\n[... and further turns]", False))

    def dump(self, file: Path) -> None:
        """Write the tokens and the loss mask of every usable record to `file`, as JSON Lines."""
        sources = list_files(self._settings, "data").sources
        sources += list_files(self._settings, "eval").sources
        source_files = [source for source in sources if isinstance(source, Path)]
        if file.exists() and any(source.samefile(file) for source in source_files):
            raise InputError(f"--dump {file} would overwrite the data; name another file")
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("w") as lines:
                records = (self._records[number] for number in range(len(self._records)))
                for tokens in chain.from_iterable(map(self._tokens_of, records)):
                    lines.write(token_line(self.chat, tokens))
        except OSError as error:
            raise InputError(f"--dump {file} cannot be written: {error}") from error

    def samples(self, replies: Path) -> SampleStore:
        """Return all training samples: those with kept replies, then those in replies.jsonl."""
        with tempfile.TemporaryFile(dir=self._folder) as file:
            writer = StoreWriter(file)
            cut_shares, lost_count = self._copy_regenerated(replies, writer)
            regenerated_index = writer.take_index()
            store = SampleStore(
                [(self._kept_tokens, self._index.kept), (memory_map(file), regenerated_index)],
                cut_shares=np.append(self._index.kept_cut, cut_shares),
                lost_count=lost_count,
            )
        if len(store):
            return store
        if len(self.pending_ids):
            raise InputError(f"nothing to train on: no reply in {replies} has two tokens")
        raise InputError(
            "nothing to train on: every record asks a question that is held out for evaluation; "
            "add other prompts, or set eval.path",
            cause=DataFault.ALL_HELD_OUT,
        )

    def _copy_regenerated(self, replies: Path, writer: StoreWriter) -> tuple[np.ndarray, int]:
        """Add the samples in the file `replies` to `writer`, in the order of their prompts.

        Returns:
            For each sample, the share of its sequences that a limit cut short; and the number of
            conversations of which a limit left nothing to train on.
        """
        if not len(self.pending_ids):
            return np.empty(0), 0
        journal = Journal(replies, provenance(self._settings, self.chat, replies=True))
        journal.verify_undamaged(self.pending_ids)
        numbers = np.flatnonzero(~journal.missing(self.pending_ids)).tolist()
        lost_count = 0
        with tempfile.TemporaryFile(dir=self._folder) as pool_file:
            pool = SequencePool(pool_file)
            for number, line in zip(numbers, journal.read(self.pending_ids), strict=True):
                pairs = [(sample["input_ids"], sample["loss_mask"]) for sample in line["samples"]]
                builder = self.chat.ready_tree(pairs, forks_of(line))
                tree = builder.build()
                lacks_end = builder.is_cut or "cut" in line
                if tree.has_anchor:
                    pool.add_tree(tree, number, lacks_end, self.chat.vocabulary.end_ids)
                else:
                    lost_count += lacks_end
            if not self._has_trees:
                return pool.copy(writer), lost_count
            merged = run_to_end(pool.merge(writer, self._index.pending_conversations))
        return merged.cut_shares, lost_count

    def _tokens_of(self, record: Sample) -> Iterator[Tokens]:
        """Yield a record's tokens with the replies that it came with, or else its prompt."""
        try:
            yield from self.chat.tokens(record)
        except UnusableRecord:
            ids = np.array(first_prompt(self.chat, record), np.int32)
            yield Tokens(ids, np.zeros(len(ids), bool))
