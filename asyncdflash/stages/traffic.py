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
from asyncdflash.data.replay import Replay
from asyncdflash.data.split import in_share, prompt_keys
from asyncdflash.errors import InputError
from asyncdflash.events import Received
from asyncdflash.sample import Sample
from asyncdflash.stages.control import Bell, Control
from asyncdflash.stages.job import Job
from asyncdflash.training.plan import Plan, make_plan, row_shape

_REPORT_SECONDS = 5


class Traffic:
    """The `Source` of a live run. Made on the data executor, which alone changes its samples."""

    digest, samples, idles = "live", 0, True

    def __init__(self, job: Job) -> None:
        self._job = job
        self._settings = settings = job.settings
        self._chat = Chat(settings, job.spec.tokenizer, job.vocabulary)
        self._fixed, self._barred = read_eval(settings, self._chat)
        self._replay = Replay(settings.live.buffer, settings.live.max_reuse)
        self._prompts: dict[int, list[int]] = {}
        self._received = self._held_out = 0
        self._skipped: Counter[str] = Counter()
        self._bell = Bell()
        self._ended = False

    def held_out(self) -> list[Prompt]:
        """Those of eval.path, or else of the most recent held-out conversations."""
        return self._fixed or [Prompt(ids, "live") for ids in self._prompts.values()]

    async def take_in(self, samples: AsyncIterable[Sample], control: Control) -> None:
        """Read the stream to its end. While the buffer is full of unused samples, it waits."""
        due = 0.0
        try:
            async for sample in samples:
                if cause := await self._job.data.run(self._admit, sample):
                    self._skipped[cause] += 1
                    if self._skipped[cause] == 1:
                        self._job.notice(f"a sample is skipped, and any like it will be: {cause}")
                self._received += 1
                if anyio.current_time() >= due:
                    due = anyio.current_time() + _REPORT_SECONDS
                    self._report()
                self._bell.ring()
                await self._bell.until(lambda: self._replay.unused < self._replay.capacity)
        except Exception:
            await control.checkpoint()
            raise
        self._ended = True
        self._bell.ring()
        self._report()

    def plan(self, width: int, packs: bool) -> Plan:
        longest = self._settings.data.longest_sample
        self._packs = packs
        self._plan = make_plan(self._settings, width, *row_shape(self._settings, longest, 1, packs))
        return self._plan

    async def rows(self, step: int) -> list[Row] | None:
        plan, replay = self._plan, self._replay
        shape = (plan.rows_per_step, plan.row_length, self._packs)

        def draw() -> list[Row]:
            rng = np.random.default_rng([plan.seed, step])
            return [
                make_row(x, plan.row_length, plan.anchors, rng) for x in replay.draw(*shape, rng)
            ]

        await self._bell.until(lambda: self._ended or replay.fills(*shape))
        if not len(replay):
            return None
        rows = await self._job.data.run(draw)
        self._bell.ring()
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
        self._job.emit(Received(**counts, buffered=len(self._replay), skipped=dict(self._skipped)))
