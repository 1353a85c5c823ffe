"""A live run's data: a stream of samples, split into a replay buffer and held-out prompts."""

import asyncio
import json
import math
from collections import Counter
from collections.abc import AsyncIterable
from dataclasses import dataclass, replace

import anyio
import numpy as np

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.dialogue import Prompt
from asyncdflash.data.chat.encoder import Chat
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.packing import Row, make_row
from asyncdflash.data.split.held_out import History
from asyncdflash.data.split.live import StreamSplit, live_folder, live_history
from asyncdflash.data.store.corpus import read_eval
from asyncdflash.data.store.history import starting_history, unrecorded_history
from asyncdflash.data.store.tokens import Tokens
from asyncdflash.errors import InputError
from asyncdflash.events import Emit, Notice, Received, reason_of
from asyncdflash.runtime.executor import Executor
from asyncdflash.runtime.tasks import Notifier, task_group
from asyncdflash.storage.files import remove, write_errors
from asyncdflash.train.control import Control
from asyncdflash.train.plan import Plan, make_plan, row_shape

_REPORT_SECONDS = 2
# The search for one more sample that fits a step ends after so many that do not.
_MISSES = 32


@dataclass
class _Entry:
    sample: Tokens
    uses: int = 0


class ReplayBuffer:
    """The samples that training may still use: at most `capacity`, each `max_reuse` times.

    `tokens` counts those of all that it holds, and `unused` the samples never drawn.
    """

    def __init__(self, capacity: int, max_reuse: int) -> None:
        self.capacity = capacity
        self.tokens = 0
        self.unused = 0
        self._max_reuse = max_reuse
        self._entries: list[_Entry] = []

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, sample: Tokens) -> None:
        """When it is full, the oldest of the most used samples makes room."""
        if len(self) == self.capacity:
            dropped = self._entries.pop(int(self._uses().argmax()))
            self.tokens -= len(dropped.sample.ids)
            self.unused -= not dropped.uses
        self._entries.append(_Entry(sample))
        self.tokens += len(sample.ids)
        self.unused += 1

    def fills(self, rows: int, length: int, pack: bool) -> bool:
        """Whether it has enough for a step, or as much as it ever will."""
        enough = self.tokens >= rows * length if pack else len(self) >= rows
        return enough or len(self) == self.capacity

    def draw(
        self, rows: int, length: int, pack: bool, rng: np.random.Generator
    ) -> list[list[Tokens]]:
        """The samples of a step's rows: the least used first, and none twice."""
        members: list[list[Tokens]] = [[] for _ in range(rows)]
        spaces, misses = [length] * rows, 0
        for index in np.lexsort((rng.random(len(self)), self._uses())):
            entry, row = self._entries[index], spaces.index(max(spaces))
            size = len(entry.sample.ids)
            if size <= spaces[row]:
                members[row].append(entry.sample)
                spaces[row] -= size if pack else length
                self.unused -= not entry.uses
                entry.uses += 1
                self.tokens -= size * (entry.uses == self._max_reuse)
            elif (misses := misses + 1) == _MISSES:
                break
        self._entries = [entry for entry in self._entries if entry.uses < self._max_reuse]
        return members

    def _uses(self) -> np.ndarray:
        return np.array([entry.uses for entry in self._entries])


class LiveLoader:
    """The `DataLoader` of a live run. Made on the data executor, which alone changes it.

    `history` is that of the drafter as the stream begins. A `resumed` run has a checkpoint.
    """

    digest, samples, idles = "live", 0, True
    cut: float | None = None

    def __init__(
        self, settings: Settings, chat: Chat, data: Executor, emit: Emit, resumed: bool
    ) -> None:
        self._settings, self._chat, self._data, self._emit = settings, chat, data, emit
        self.notices: list[str] = []
        self._fixed, barred = read_eval(settings, chat, self.notices.append)
        self.history = _open_record(settings, chat, resumed)
        self._split = StreamSplit(settings, chat, self.history, barred)
        self._replay = ReplayBuffer(settings.live.buffer, settings.live.max_reuse)
        self._received = self._reported = self._held_out = self._cut = 0
        self._skipped: Counter[str] = Counter()
        self._changed = Notifier()
        self._ended = False

    def held_out(self) -> list[Prompt]:
        """Those of eval.path, or else of the most recent held-out conversations."""
        return self._fixed or list(self._split.prompts.values())

    def received(self) -> Received:
        """What the stream has brought so far."""
        return Received(
            samples=self._received,
            held_out=self._held_out,
            buffered=len(self._replay),
            skipped=dict(self._skipped),
            cut=self._cut,
        )

    async def take_in(self, samples: AsyncIterable[Sample], control: Control) -> None:
        """Read the stream to its end. However that comes, the steps so far are saved."""
        async with task_group() as reporting:
            reporting.start_soon(self._keep_reporting)
            try:
                await self._read(samples)
            except asyncio.CancelledError:
                if anyio.current_effective_deadline() == -math.inf:
                    raise  # It is the run that is cancelled, and not what the stream awaited.
                self._emit(Notice(message="the stream was cancelled, so the run saves and stops"))
                control.stop()
            except BaseException:
                await control.checkpoint()
                raise
            else:
                self._ended = True
                self._changed.notify()
            reporting.cancel_scope.cancel()
        self._report()

    async def _read(self, samples: AsyncIterable[Sample]) -> None:
        """While the buffer is full of unused samples, it waits."""
        async for sample in samples:
            if cause := await self._data.run(self._admit, sample):
                self._skipped[cause] += 1
                if self._skipped[cause] == 1:
                    message = f"a sample is skipped, and any like it will be: {cause}"
                    self._emit(Notice(message=message))
            self._received += 1
            self._changed.notify()
            await self._changed.until(lambda: self._replay.unused < self._replay.capacity)

    async def _keep_reporting(self) -> None:
        """Whatever has come is told of soon, also if nothing follows it."""
        while True:
            await self._changed.until(lambda: self._received != self._reported)
            self._report()
            await anyio.sleep(_REPORT_SECONDS)

    def plan(self, settings: Settings, width: int, packs: bool, resumed: Plan | None) -> Plan:
        shape = row_shape(settings, settings.data.longest_sample, 1, packs)
        plan = replace(make_plan(settings, width, *shape), curriculum=0, halved_steps=0)
        self._plan = resumed or plan
        self._packs = packs
        return self._plan

    async def rows(self, step: int, anchors: int) -> list[Row] | None:
        plan, replay = self._plan, self._replay
        shape = (plan.rows_per_step, plan.row_length, self._packs)

        def draw() -> list[Row]:
            rng = np.random.default_rng([plan.seed, step])
            drawn = replay.draw(*shape, rng)
            return [make_row(samples, plan.row_length, anchors, rng) for samples in drawn]

        await self._changed.until(lambda: self._ended or replay.fills(*shape))
        if not len(replay):
            return None
        rows = await self._data.run(draw)
        self._changed.notify()
        return rows

    def _admit(self, sample: Sample) -> str | None:
        """Returns why it cannot be used, in words that quote nothing of it."""
        try:
            tokens, is_cut = self._chat.measure(sample)
            to_train = self._split.to_train(sample)
            if to_train is None:
                self._held_out += 1
                return None
            if to_train is not sample:
                tokens, is_cut = self._chat.measure(to_train)
        except InputError as error:
            return reason_of(str(error))
        except (AttributeError, LookupError, TypeError, ValueError):
            return "not made by one of Sample's from_ methods"
        self._cut += is_cut or not sample.finished
        for each in tokens:
            self._replay.add(each)
            if self._settings.live.record:
                line = {"input_ids": each.ids.tolist(), "loss_mask": each.mask.astype(int).tolist()}
                path = self._settings.output / "samples.jsonl"
                with write_errors(path), path.open("a") as file:
                    file.write(json.dumps(line) + "\n")
        return None

    def _report(self) -> None:
        self._reported = self._received
        self._emit(self.received())


def _open_record(settings: Settings, chat: Chat, resumed: bool) -> History:
    """Begin the run's record of what it trains on, unless it has one, and return the history."""
    folder = live_folder(settings.output)
    if not (resumed and folder.exists()):
        history = starting_history(settings, chat)
        if resumed:
            history |= unrecorded_history(settings.output)
        remove(folder)
        history.save(folder)
    return live_history(settings.output)
