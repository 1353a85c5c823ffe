"""A live run's data: a stream of samples, split into a replay buffer and held-out prompts."""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterable
from dataclasses import replace

import anyio
import numpy as np

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.chat.prompt import EvalPrompt
from asyncdflash.data.formats.image_files import ImageFile
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.images.folder import store_image
from asyncdflash.data.images.live import LiveImages
from asyncdflash.data.packing import RowGroup, make_excerpt_rows, make_row
from asyncdflash.data.split.history import History
from asyncdflash.data.split.live import StreamSplit, live_history
from asyncdflash.data.store.earlier_runs import starting_history, unrecorded_history
from asyncdflash.data.store.evaluation import read_eval
from asyncdflash.data.store.merging import merge
from asyncdflash.data.store.token_lines import token_line
from asyncdflash.data.store.tree import Tokens
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.errors import UnusableRecord
from asyncdflash.events import Emit, Notice, Received
from asyncdflash.runtime.executor import Executor
from asyncdflash.runtime.tasks import Notifier, task_group
from asyncdflash.storage.files import remove, write_errors
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.train.control import Control
from asyncdflash.train.plan import Plan, anchors_per_row, make_plan
from asyncdflash.train.replay_buffer import ReplayBuffer
from asyncdflash.train.row_layout import (
    context_window,
    layout_for,
    row_length_for_window,
    with_layout,
)

# The least time between two `Received` events.
_REPORT_SECONDS = 2
# A run with no end never anneals its learning rate. Averaging its weights over about this many
# steps removes some of the noise that annealing would.
_AVERAGED_STEPS = 32
_NOT_A_SAMPLE = "not made by one of Sample's from_ methods"


class LiveLoader:
    """The `DataLoader` of a live run. Only the data executor changes the samples that it holds.

    `resumed` says whether the run has a checkpoint.

    Attributes:
        history: What the drafter had trained on and held out when the stream began.
        notices: The warnings from reading `eval.path`, for the caller to emit.
    """

    digest = "live"
    samples = 0
    idles = True
    cut: float | None = None

    def __init__(
        self, settings: Settings, chat: ChatEncoder, data: Executor, emit: Emit, resumed: bool
    ) -> None:
        self._chat = chat
        self._data = data
        self._emit = emit
        self._recorded_in = RunDir(settings.output) if settings.live.record else None
        self._images = LiveImages()
        self.notices: list[str] = []
        # `barred` has the questions of `eval.path`, which must stay out of training.
        self._eval_path_prompts, barred = read_eval(settings, chat, self.notices.append)
        self.history = _open_history(settings, chat, resumed)
        self._split = StreamSplit(settings, chat, self.history, barred)
        self._replay = ReplayBuffer(
            settings.live.buffer, settings.live.max_reuse, settings.data.max_sample_tokens
        )
        self._received_count = 0
        self._reported_count = 0
        self._held_out_count = 0
        self._cut_count = 0
        self._skipped_by_reason: Counter[str] = Counter()
        self._changed = Notifier()
        self._stream_ended = False

    def held_out(self) -> list[EvalPrompt]:
        """Return the prompts of `eval.path`, or else of the most recent held-out conversations."""
        return self._eval_path_prompts or self._images.with_files(self._split.prompts.values())

    def received(self) -> Received:
        """Return the event that counts what the stream has brought so far."""
        return Received(
            samples=self._received_count,
            held_out=self._held_out_count,
            buffered=len(self._replay),
            skipped=dict(self._skipped_by_reason),
            cut=self._cut_count,
        )

    async def consume_stream(self, samples: AsyncIterable[Sample], control: Control) -> None:
        """Read the stream to its end, and report its counts on the way.

        If the stream is cancelled or raises, the steps so far are saved before the run ends.
        """
        async with task_group() as reporting:
            reporting.start_soon(self._keep_reporting)
            try:
                await self._read(samples)
            except asyncio.CancelledError:
                run_is_cancelled = anyio.current_effective_deadline() == -math.inf
                if run_is_cancelled:
                    raise
                # Only something that the stream awaited was cancelled.
                self._emit(Notice(message="the stream was cancelled, so the run saves and stops"))
                control.stop()
            except BaseException:
                await control.checkpoint()
                raise
            else:
                self._stream_ended = True
                self._changed.notify()
            reporting.cancel_scope.cancel()
        self._report()

    def plan(
        self, settings: Settings, config: DrafterConfig, packs: bool, resumed: Plan | None
    ) -> Plan:
        """Return the `resumed` plan or a new one, with room for the longest allowed sample."""
        longest = self._chat.max_length
        if resumed:
            plan = resumed
        else:
            plan = make_plan(
                settings, config.hidden_size, *live_row_shape(settings, config, longest)
            )
            # No curriculum of half-size blocks: a live run's exports are served from the start.
            plan = replace(plan, packs=packs, curriculum=0, halved_steps=0)
            if plan.steps is None:
                plan = replace(plan, averaged_steps=_AVERAGED_STEPS)
        self._layout = layout_for(config, plan.row_length, plan.row_length, longest)
        self._plan = with_layout(plan, self._layout)
        return self._plan

    async def rows(self, step: int, anchors: int) -> list[RowGroup] | None:
        """Wait until the replay buffer can fill a step, and draw its rows.

        Once the stream has ended, what is left is drawn, and after that the result is None.
        """
        row_count = self._plan.rows_per_step
        row_length = self._plan.row_length

        def is_ready() -> bool:
            is_enough = self._replay.can_fill_step(row_count, row_length, self._plan.packs)
            return is_enough or self._stream_ended

        def draw_rows() -> list[RowGroup]:
            rng = np.random.default_rng([self._plan.seed, step])
            samples_by_row = self._replay.draw(row_count, row_length, self._plan.packs, rng)
            self._images.keep_drawn(samples_by_row)
            return [make_group(samples, rng) for samples in samples_by_row]

        def make_group(samples: list[Tokens], rng: np.random.Generator) -> RowGroup:
            if samples and len(samples[0].ids) > row_length:
                # Sorting puts each sample beside those with which it shares the most.
                tree = merge(sorted(samples, key=lambda sample: sample.ids.tobytes()))
                return make_excerpt_rows(tree, self._layout, anchors, rng)
            return RowGroup([make_row(samples, row_length, anchors, rng)])

        await self._changed.until(is_ready)
        if len(self._replay) == 0:
            return None
        rows = await self._data.run(draw_rows)
        self._changed.notify()
        return rows

    async def target_changed(self) -> None:
        """Have the buffered samples, which the old target wrote, give way to newer ones."""
        await self._data.run(self._replay.mark_stale)
        self._changed.notify()

    async def _read(self, samples: AsyncIterable[Sample]) -> None:
        """Admit each sample of the stream, pausing while the buffer is full of unused samples."""
        async for sample in samples:
            skip_reason = await self._data.run(self._admit, sample)
            if skip_reason:
                self._skipped_by_reason[skip_reason] += 1
                if self._skipped_by_reason[skip_reason] == 1:
                    message = f"a sample is skipped, and any like it will be: {skip_reason}"
                    self._emit(Notice(message=message))
            self._received_count += 1
            self._changed.notify()
            await self._changed.until(lambda: self._replay.unused < self._replay.capacity)

    def _admit(self, sample: Sample) -> str | None:
        """Tokenise a sample, and either hold it out or add it to the replay buffer.

        If it is unusable, returns the reason, which quotes nothing of it.
        """
        try:
            sample = self._chat.with_checked_images(sample)
            sequences, is_cut = self._chat.tokens_and_cut(sample)
            trainable = self._split.to_train(sample)
            if trainable is None:
                self._held_out_count += 1
                self._images.keep_held_out(self._split.prompts.values(), sample)
                return None
            if trainable is not sample:  # Its first turns are held out.
                sequences, is_cut = self._chat.tokens_and_cut(trainable)
        except UnusableRecord as error:
            return str(error.cause)
        except (AttributeError, LookupError, TypeError, ValueError):
            return _NOT_A_SAMPLE
        if is_cut or not sample.finished:
            self._cut_count += 1
        for sequence in sequences:
            files = self._images.keep_with(sequence)
            self._replay.add(sequence, sum(len(image.content) for image in files))
            self._record(sequence, files)
        return None

    def _record(self, sequence: Tokens, images: list[ImageFile]) -> None:
        """Write a training sequence and its images into the run's folder, under `live.record`."""
        if self._recorded_in is None:
            return
        for image in images:
            store_image(self._recorded_in.images, image)
        path = self._recorded_in.live_samples
        with write_errors(path), path.open("a") as file:
            file.write(token_line(self._chat, sequence))

    async def _keep_reporting(self) -> None:
        """Emit the counts soon after any sample arrives, but at most once in a few seconds."""
        while True:
            await self._changed.until(lambda: self._received_count != self._reported_count)
            self._report()
            await anyio.sleep(_REPORT_SECONDS)

    def _report(self) -> None:
        self._reported_count = self._received_count
        self._emit(self.received())


def live_row_shape(settings: Settings, config: DrafterConfig, longest: int) -> tuple[int, int]:
    """Return the tokens and the anchors in a live run's rows, for samples of up to `longest`."""
    row_length = row_length_for_window(config, settings.data.max_sample_tokens, longest)
    if settings.data.max_length and context_window(config) is None:
        row_length = settings.data.max_length  # Such a drafter needs a whole sample in a row.
    return row_length, anchors_per_row(settings, row_length, trained_share=1)


def _open_history(settings: Settings, chat: ChatEncoder, resumed: bool) -> History:
    """Return what the drafter has trained on and held out, from the live run's record on disk.

    A new run starts that record afresh, from the history of its first weights. A resumed run that
    has no record does too, and notes that its own earlier samples are unknown.
    """
    folder = RunDir(settings.output).live_data
    if not (resumed and folder.exists()):
        history = starting_history(settings, chat)
        if resumed:
            history |= unrecorded_history(settings.output)
        remove(folder)
        history.save(folder)
    return live_history(settings.output)
