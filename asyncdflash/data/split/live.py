"""Which samples of a live run are held out, decided as they come, and the record of that.

The record is `data/live/` in the run's folder, and has only hashes. `history.npz` is the history of
the first weights. `trained.bin` and `held-out.bin` are keys as int64, and are only appended to.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.dialogue import Prompt
from asyncdflash.data.chat.encoder import Chat
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.split.held_out import History, held_prompt, in_share, measured_keys
from asyncdflash.data.split.questions import context_of, from_question, questions_of
from asyncdflash.data.split.stock import Reading, StockTurns
from asyncdflash.storage.files import write_errors

_TRAINED = "trained.bin"
_HELD_OUT = "held-out.bin"
# Turns are counted over about this many recent ones, to tell which are stock.
_REMEMBERED_TURNS = 200_000


def live_folder(run: Path) -> Path:
    return run / "data" / "live"


def live_history(run: Path) -> History:
    """What a live run and all before it trained on and held out, the most recent first."""
    folder = live_folder(run)
    held_out = _read_keys(folder / _HELD_OUT)[::-1].tolist()
    return History(np.unique(_read_keys(folder / _TRAINED)), tuple(held_out)) | History.load(folder)


class StreamSplit:
    """A conversation is held out if the key of its first question is within live.held_out.

    `history` is that of the drafter so far, and `barred` holds out the prompts of eval.path.
    `prompts` are those of the most recent held-out conversations.
    """

    def __init__(self, settings: Settings, chat: Chat, history: History, barred: History) -> None:
        self.prompts: dict[int, Prompt] = {}
        self._settings = settings
        self._chat = chat
        self._folder = live_folder(settings.output)
        self._history = history | barred
        self._stock = StockTurns()
        self._samples = 0
        # Since this process began. Of trained keys, only those within the share can matter.
        self._held_out: set[int] = set()
        self._trained: set[int] = set()
        self._later_turns: set[int] = set()  # of held-out conversations
        self._record(_HELD_OUT, [key for key in barred.held_out if key not in history.held_places])

    def to_train(self, sample: Sample) -> Sample | None:
        """The sample as it may be trained on, or None if its conversation is held out."""
        questions = questions_of(sample, self._chat)
        were_answered = self._stock.answered_keys(questions)
        self._stock.count(questions, partial(context_of, sample, self._chat))
        self._stock.count_follow_ups(questions)
        reading = self._stock.read(questions)
        self._stock.forget(_REMEMBERED_TURNS)
        self._samples += 1
        if self._gives_prompt(reading, is_new=reading.conversation not in were_answered):
            self._hold_out(sample, reading)
            return None
        if self._continues_held_out(reading):
            self._later_turns.update(x.text for x in questions[reading.root :] if x.answered)
            return None
        keys = reading.answered_keys()
        if self._is_held_out(reading.answered_keys(reading.opening)):
            # A greeting may have been held out before it proved to be one. The rest is trained.
            if reading.is_all_opening:
                return None
            sample = from_question(sample, questions[reading.measured])
            keys = keys[len(reading.answered_keys(reading.measured)) :]
        self._trained.update(key for key in keys if in_share(key, self._settings.live.held_out))
        self._record(_TRAINED, list(dict.fromkeys(keys)))
        return sample

    def _gives_prompt(self, reading: Reading, is_new: bool) -> bool:
        """Whether the sample opens a held-out conversation. `is_new` says that no other has."""
        keys = measured_keys(reading)
        if reading.is_all_opening or reading.measured != reading.root:
            return False
        if reading.conversation in self._trained or self._history.has_trained(keys):
            return False
        share = self._settings.live.held_out
        # If chance has given no prompt where one was to be expected, the next new one is taken.
        is_overdue = not self.prompts and share * self._samples > 1
        is_chosen = in_share(reading.conversation, share) or (is_overdue and is_new)
        return is_chosen or self._is_held_out(keys)

    def _continues_held_out(self, reading: Reading) -> bool:
        if self._history.bars(reading) or not self._held_out.isdisjoint(reading.own_keys()):
            return True
        # A client may have dropped the conversation's first turns from the request.
        root = reading.conversation
        is_later_turn = root in self._later_turns and not self._stock.is_follow_up(root)
        return is_later_turn and reading.measured > reading.root

    def _is_held_out(self, keys: Sequence[int]) -> bool:
        return any(key in self._held_out or key in self._history.held_places for key in keys)

    def _hold_out(self, sample: Sample, reading: Reading) -> None:
        prompt = held_prompt(self._chat, sample, reading, "live")
        self._record(_HELD_OUT, [key for key in prompt.keys if key not in self._held_out])
        self._held_out.update(prompt.keys)
        self.prompts.pop(reading.conversation, None)
        self.prompts[reading.conversation] = prompt
        if len(self.prompts) > self._settings.eval.limit:
            del self.prompts[next(iter(self.prompts))]

    def _record(self, name: str, keys: Sequence[int]) -> None:
        path = self._folder / name
        with write_errors(path), path.open("ab") as file:
            file.truncate(file.tell() // 8 * 8)  # A kill may have torn the last key.
            file.write(np.array(keys, "<i8").tobytes())


def _read_keys(path: Path) -> np.ndarray:
    return np.fromfile(path, "<i8") if path.exists() else np.empty(0, np.int64)
