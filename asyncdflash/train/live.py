"""A live run's data: a stream of samples, split into a replay buffer and held-out prompts."""

import json
from collections import Counter
from collections.abc import AsyncIterable

import anyio
import numpy as np

from asyncdflash.data.chat import Chat
from asyncdflash.data.corpus import read_eval
from asyncdflash.data.dialogue import Prompt, first_prompt
from asyncdflash.data.packing import Row, make_row
from asyncdflash.data.split import in_share, prompt_keys
from asyncdflash.errors import InputError
from asyncdflash.events import Emit, Notice, Received
from asyncdflash.runtime.executor import Executor
from asyncdflash.runtime.tasks import Notifier
from asyncdflash.sample import Sample
from asyncdflash.settings import Settings
from asyncdflash.train.control import Control
from asyncdflash.train.plan import Plan, make_plan, row_shape
from asyncdflash.train.replay_buffer import ReplayBuffer

_REPORT_SECONDS = 5


class LiveLoader:
    """The `DataLoader` of a live run. Made on the data executor, which alone changes it."""

    digest, samples, idles = "live", 0, True

    def __init__(self, settings: Settings, chat: Chat, data: Executor, emit: Emit) -> None:
        self._settings, self._chat, self._data, self._emit = settings, chat, data, emit
        self._fixed, self._barred = read_eval(settings, self._chat)
        self._replay = ReplayBuffer(settings.live.buffer, settings.live.max_reuse)
        self._prompts: dict[int, list[int]] = {}
        self._received = self._held_out = 0
        self._skipped: Counter[str] = Counter()
        self._changed = Notifier()
        self._ended = False

    def held_out(self) -> list[Prompt]:
        """Those of eval.path, or else of the most recent held-out conversations."""
        return self._fixed or [Prompt(ids, "live") for ids in self._prompts.values()]

    async def take_in(self, samples: AsyncIterable[Sample], control: Control) -> None:
        """Read the stream to its end. While the buffer is full of unused samples, it waits."""
        due = 0.0
        try:
            async for sample in samples:
                if cause := await self._data.run(self._admit, sample):
                    self._skipped[cause] += 1
                    if self._skipped[cause] == 1:
                        message = f"a sample is skipped, and any like it will be: {cause}"
                        self._emit(Notice(message=message))
                self._received += 1
                if anyio.current_time() >= due:
                    due = anyio.current_time() + _REPORT_SECONDS
                    self._report()
                self._changed.notify()
                await self._changed.until(lambda: self._replay.unused < self._replay.capacity)
        except Exception:
            await control.checkpoint()
            raise
        self._ended = True
        self._changed.notify()
        self._report()

    def plan(self, settings: Settings, width: int, packs: bool, resumed: Plan | None) -> Plan:
        shape = row_shape(settings, settings.data.longest_sample, 1, packs)
        self._plan, self._packs = resumed or make_plan(settings, width, *shape), packs
        return self._plan

    async def rows(self, step: int) -> list[Row] | None:
        plan, replay = self._plan, self._replay
        shape = (plan.rows_per_step, plan.row_length, self._packs)

        def draw() -> list[Row]:
            rng = np.random.default_rng([plan.seed, step])
            return [
                make_row(x, plan.row_length, plan.anchors, rng) for x in replay.draw(*shape, rng)
            ]

        await self._changed.until(lambda: self._ended or replay.fills(*shape))
        if not len(replay):
            return None
        rows = await self._data.run(draw)
        self._changed.notify()
        return rows

    def _admit(self, sample: Sample) -> str | None:
        """Returns why it cannot be used, in words that quote nothing of it."""
        live = self._settings.live
        try:
            tokens, keys = self._chat.tokens(sample), prompt_keys(sample)
            held = in_share(key := keys[0], live.held_out) or not self._barred.isdisjoint(keys)
            prompt = first_prompt(self._chat, sample) if held else []
        except InputError as error:
            return str(error).partition(":")[0]
        except (AttributeError, LookupError, TypeError, ValueError):
            return "not made by one of Sample's from_ methods"
        if held:
            self._held_out += 1
            others = [item for item in self._prompts.items() if item[0] != key]
            self._prompts = dict([*others, (key, prompt)][-self._settings.eval.limit :])
            return None
        for each in tokens:
            self._replay.add(each)
            if live.record:
                line = {"input_ids": each.ids.tolist(), "loss_mask": each.mask.astype(int).tolist()}
                with (self._settings.output / "samples.jsonl").open("a") as file:
                    file.write(json.dumps(line) + "\n")
        return None

    def _report(self) -> None:
        counts = {"samples": self._received, "held_out": self._held_out}
        self._emit(Received(**counts, buffered=len(self._replay), skipped=dict(self._skipped)))
