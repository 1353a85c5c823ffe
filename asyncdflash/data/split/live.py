"""Which samples of a live run are held out, decided as they come, and the record of that.

The record is `data/live/` in the run's folder, and has only hashes. `history.npz` is the history of
the initial weights. `trained.bin` and `held-out.bin` are keys as int64, and are only appended to.
"""

import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.chat.prompt import EvalPrompt
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.split.history import History, in_share
from asyncdflash.data.split.prompts import held_out_prompt, turn_number
from asyncdflash.data.split.questions import context_of, hash_text, questions_of, trained_from
from asyncdflash.data.split.stock import KeyedRecord, StockTurns
from asyncdflash.errors import UnusableRecord
from asyncdflash.storage.files import write_errors
from asyncdflash.storage.run_dir import RunDir

TRAINED_FILE = "trained.bin"
HELD_OUT_FILE = "held-out.bin"
_KEY_DTYPE = np.dtype("<i8")
# Turns are counted over about this many recent ones, to tell which are stock.
_REMEMBERED_TURNS = 200_000


def live_history(run: Path) -> History:
    """Read what a live run and all before it trained on and held out, the most recent first."""
    folder = RunDir(run).live_data
    trained = np.unique(_read_keys(folder / TRAINED_FILE))
    held_out = _read_keys(folder / HELD_OUT_FILE)[::-1]
    return History(trained, tuple(held_out.tolist())) | History.load(folder)


class StreamSplit:
    """The split of a stream into trained and held-out conversations.

    A conversation is held out if the key of its first question is within the share `live.held_out`.
    `history` is that of the drafter so far. `eval_path` has eval.path's questions as held out.
    """

    def __init__(
        self, settings: Settings, chat: ChatEncoder, history: History, eval_path: History
    ) -> None:
        # One turn of each of the most recent held-out conversations, by conversation key.
        self.prompts: dict[int, EvalPrompt] = {}
        self._share = settings.live.held_out
        self._max_prompts = settings.eval.limit
        self._chat = chat
        self._history = history | eval_path
        self._stock = StockTurns()
        self._sample_count = 0
        # The keys that this process has seen. A trained key is kept only if it is `in_share`, as
        # only such a one could be chosen for holding out later.
        self._held_out_keys: set[int] = set()
        self._trained_keys: set[int] = set()
        # The text keys of the later turns of held-out conversations.
        self._later_turn_keys: set[int] = set()

        folder = RunDir(settings.output).live_data
        self._trained_log = _KeyLog(folder / TRAINED_FILE)
        self._held_out_log = _KeyLog(folder / HELD_OUT_FILE)
        self._held_out_log.append(
            key for key in eval_path.held_out if key not in history.held_out_ranks
        )

    def to_train(self, sample: Sample) -> Sample | None:
        """Return the sample as it may be trained on, or None if its conversation is held out."""
        questions = questions_of(sample, self._chat)
        answered_before = self._stock.keys_answered_so_far(questions)
        # The counts keep a few samples for good, but need none of their images' files.
        self._stock.count(questions, partial(context_of, replace(sample, images=()), self._chat))
        self._stock.count_follow_ups(questions)
        record = self._stock.assign_keys(questions)
        self._stock.forget_oldest(_REMEMBERED_TURNS)
        self._sample_count += 1

        if self._opens_held_out(record, is_new=record.conversation_key not in answered_before):
            self._hold_out(sample, record)
            return None
        if self._continues_held_out(record):
            self._offer_turn(sample, record)
            for question in questions[record.root :]:
                if question.is_answered:
                    self._later_turn_keys.add(question.text_key)
            return None

        first_trained = 0
        if self._any_is_held_out(record.answered_keys(stop=record.opening_length)):
            # A greeting may have been held out before it proved to be one. The rest is trained.
            if record.is_all_opening:
                return None
            first_trained = record.measured
            sample = trained_from(sample, questions[first_trained])
        keys = dict.fromkeys(record.answered_keys(start=first_trained))
        self._trained_keys.update(key for key in keys if in_share(key, self._share))
        self._trained_log.append(keys)
        return sample

    def _opens_held_out(self, record: KeyedRecord, is_new: bool) -> bool:
        """Return whether the record is the start of a conversation that is to be held out.

        `is_new` says that no earlier sample has answered its first question.
        """
        keys = record.measured_keys()
        if record.is_all_opening or record.measured != record.root:
            return False
        if record.conversation_key in self._trained_keys or self._history.has_trained(keys):
            return False
        # If the hashes have held out nothing by the time that one was due, take the next new one.
        is_overdue = not self.prompts and self._share * self._sample_count > 1
        is_chosen = in_share(record.conversation_key, self._share) or (is_overdue and is_new)
        return is_chosen or self._any_is_held_out(keys)

    def _continues_held_out(self, record: KeyedRecord) -> bool:
        """Return whether the record belongs to a conversation that was held out before."""
        if self._any_is_held_out(record.keys_after_opening()):
            return True
        # Of an earlier live run that left no record, only the share that it held out is known.
        first_key = record.questions[0].exact_key
        if record.root == 0 and in_share(first_key, self._history.held_share):
            return True
        # A client may have dropped the conversation's first turns from the request.
        root_key = record.conversation_key
        is_later_turn = root_key in self._later_turn_keys and not self._stock.is_follow_up(root_key)
        return is_later_turn and record.measured > record.root

    def _any_is_held_out(self, keys: Sequence[int]) -> bool:
        """Return whether this process, an earlier run or eval.path has held out any of the keys."""
        earlier_keys = self._history.held_out_ranks
        return any(key in self._held_out_keys or key in earlier_keys for key in keys)

    def _hold_out(self, sample: Sample, record: KeyedRecord) -> None:
        """Record a sample's question as held out, and make it the newest one to evaluate on."""
        self._offer_turn(sample, record)
        prompt = self.prompts.pop(record.conversation_key, None)
        prompt = prompt or held_out_prompt(self._chat, sample, record, source="live")
        keys = record.measured_keys()
        self._held_out_log.append(key for key in keys if key not in self._held_out_keys)
        self._held_out_keys.update(keys)
        self.prompts[record.conversation_key] = prompt
        if len(self.prompts) > self._max_prompts:
            oldest = next(iter(self.prompts))
            del self.prompts[oldest]

    def _offer_turn(self, sample: Sample, record: KeyedRecord) -> None:
        """Let a sample's turn replace its conversation's prompt, if it has one.

        The turn with the lowest hash stays, so each is as likely as any other to be measured.
        """
        key = record.conversation_key
        if key not in self.prompts:
            return
        current = self.prompts[key]
        turn = turn_number(self._chat, trained_from(sample, record.questions[record.measured]))
        if hash_text(str(turn), key) < hash_text(str(current.turn), key):
            with suppress(UnusableRecord):  # A late turn may be past the length limit.
                prompt = held_out_prompt(self._chat, sample, record, current.source)
                # The limit on a sample is what training's cache holds, and less is free beside it.
                if 2 * len(prompt.ids) <= self._chat.max_length:
                    self.prompts[key] = prompt._replace(keys=current.keys)


class _KeyLog:
    """A file of keys that stays open for appending as long as this object lives."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with write_errors(path):
            self._file = path.open("ab", buffering=0)
            weakref.finalize(self, self._file.close)
            # A kill may have torn the last key.
            size = self._file.tell()
            self._file.truncate(size - size % _KEY_DTYPE.itemsize)

    def append(self, keys: Iterable[int]) -> None:
        """Write keys without buffering, so that a killed process loses none that it trained on."""
        unwritten = np.fromiter(keys, _KEY_DTYPE).tobytes()
        with write_errors(self._path):
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]


def _read_keys(path: Path) -> np.ndarray:
    return np.fromfile(path, _KEY_DTYPE) if path.exists() else np.empty(0, np.int64)
