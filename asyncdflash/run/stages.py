"""The order of a run's stages. Each does only what the run's folder still lacks."""

import math
import tomllib
from collections.abc import AsyncIterable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from asyncdflash.config.settings import Settings
from asyncdflash.config.sources import SAVED, STARTED_IN
from asyncdflash.data.chat.dialogue import Prompt
from asyncdflash.data.chat.encoder import Chat
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.io.listing import list_files
from asyncdflash.data.split.held_out import held_out_text
from asyncdflash.data.store.corpus import Corpus
from asyncdflash.data.store.history import run_history
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.defaults import LONGEST_WINDOW, default_window
from asyncdflash.drafter.export import read_config, read_weights
from asyncdflash.drafter.variants import parse_config
from asyncdflash.errors import InputError, RunError, naming
from asyncdflash.eval.evaluator import Rival
from asyncdflash.events import Evaluated, Exported
from asyncdflash.planning.memory import check_memory
from asyncdflash.regenerate.likelihood import to_judge
from asyncdflash.report.model_card import model_card
from asyncdflash.run.claim import check_live_output, check_no_drafter, is_saved_recipe
from asyncdflash.run.drafter_folder import DrafterFolder
from asyncdflash.run.folder import HELD_OUT
from asyncdflash.run.job import Job, require_drafts
from asyncdflash.run.origin import is_best, origin_is_gone
from asyncdflash.run.publisher import Publisher
from asyncdflash.run.results import conclude, conditions, with_serving
from asyncdflash.run.training import Origin, compiling_ahead, train
from asyncdflash.runtime.devices import release_memory
from asyncdflash.runtime.tasks import task_group
from asyncdflash.storage.files import writing
from asyncdflash.storage.own_files import OwnFiles
from asyncdflash.storage.reports import protect_report, read_report, reported_step, withdraw_report
from asyncdflash.train.checkpoint import Checkpoint, remove_partial_checkpoints
from asyncdflash.train.control import Control
from asyncdflash.train.dataloader import StoreLoader
from asyncdflash.train.live import LiveLoader
from asyncdflash.train.plan import check_replicas

_LIVE_EVERY = 200

Warn = Callable[[str], None]


class Run:
    def __init__(self, job: Job, control: Control) -> None:
        self._job, self._control, self._output = job, control, job.settings.output
        self._drafter = self._output / "drafter"

    async def on_files(self) -> None:
        """Check, regenerate, train, export, evaluate."""
        job, output = self._job, self._output
        config, origin = await self._origin(live=False)
        settings, checkpoint = job.settings, origin if isinstance(origin, Checkpoint) else None
        frozen = checkpoint is not None or await job.data.run(origin_is_gone, settings)
        corpus = await job.read_corpus(output / "data", frozen)
        is_finished = await job.data.run(reported_step, output) is not None
        if is_finished and corpus.data_changed:
            raise InputError(
                f"data.path has changed since the run in {output} finished, and its drafter has "
                f"not learnt the changes. To train on them, set continue_from to {output}, with "
                "another output."
            )
        job.emit(checked := await job.data.run(job.describe, corpus, config))
        if all(answer.startswith("no") for answer in checked.runtimes.values()):
            job.notice("no runtime can serve this drafter; asyncdflash check says why")
        # An eval.path that has changed since the first run is read before any long work.
        changed = await job.eval_prompts() if checkpoint and settings.eval.path else None
        await self._open_folder(origin)
        await job.lead(partial(self._save_held_out, corpus, checkpoint is not None))

        def prompts() -> list[Prompt]:
            return changed or corpus.held_out()[: settings.eval.limit]

        history = corpus.history
        if changed and changed != corpus.held_out()[: len(changed)]:  # It may have seen those.
            history = await job.data.run(run_history, output)
        job.warn_of_leak(history, prompts())
        publisher = self._publisher(prompts, settings.eval.every)
        if not checkpoint or checkpoint.step != checkpoint.plan.steps:
            checkpoint = await self._train_on(corpus, config, origin, publisher)
            await job.data.run(release_memory)
        if self._control.stopping or not job.world.leads:
            return
        if corpus.eval_limit < settings.eval.limit and not changed:
            held = len(prompts())
            job.notice(f"{held} prompts were held out when the run began; for more, set eval.path")
        if evaluated := await self._reported(checkpoint, prompts()):
            improved = await job.data.run(is_best, settings, checkpoint, evaluated)
            job.emit(Exported(step=checkpoint.step, drafter=self._drafter, improved=improved))
            job.emit(evaluated)
        else:
            await self._finish(checkpoint, prompts(), corpus.chat, publisher)

    async def live(self, samples: AsyncIterable[Sample]) -> None:
        """Train on a stream, and offer drafters, until the stream ends."""
        job = self._job
        _check_live(job.settings, job.world.size, samples)
        config, origin = await self._origin(live=True)
        short = replace(job.vocabulary, context=0)  # A stream's rows cannot follow its samples.
        chat = await job.data.run(Chat, job.settings, job.spec.tokenizer, short)
        resumed = isinstance(origin, Checkpoint)
        loader = await job.data.run(LiveLoader, job.settings, chat, job.data, job.emit, resumed)
        for message in loader.notices:
            job.notice(message)
        await self._open_folder(origin)
        job.warn_of_leak(loader.history, loader.held_out())
        job.evaluator.mode = "eager"  # The host may be using PyTorch by the time that it ends.
        publisher = self._publisher(loader.held_out, job.settings.eval.every or _LIVE_EVERY)
        async with task_group() as tasks:
            tasks.start_soon(loader.take_in, samples, self._control)
            checkpoint = await train(job, config, loader, origin, self._control, publisher)
            tasks.cancel_scope.cancel()
        await job.record(loader.received())
        if self._control.stopping:
            return
        if not checkpoint.step:
            raise InputError(
                "the stream ended without one that could be trained on", setting="samples"
            )
        await self._finish_live(checkpoint, await job.data.run(loader.held_out), publisher)

    async def _train_on(
        self, corpus: Corpus, config: DrafterConfig, origin: Origin, publisher: Publisher
    ) -> Checkpoint:
        """A new run first has its row's shape checked, and its replies written."""
        job, new = self._job, not isinstance(origin, Checkpoint)
        if window_is_open := origin is None and job.settings.drafter.sliding_window is None:
            config = replace(config, sliding_window=LONGEST_WINDOW)  # Until the samples say.
        await job.source.verify(config.taps)
        async with AsyncExitStack() as stack:
            precompiled = None
            if new:
                row = await job.data.run(job.row_shape, corpus)
                memory = await self._check_row(config, row)
                if corpus.census.to_regenerate or job.settings.data.self_prompts:
                    helpers = compiling_ahead(job, config, row, memory)
                    precompiled = await stack.enter_async_context(helpers)
                    await job.record(await job.regenerate(corpus))
                    await job.lead(partial(self._save_held_out, corpus, False))
            await job.lead(partial(withdraw_report, self._output))
            store = await job.data.run(corpus.samples, self._output / "replies.jsonl")
            if new and (kept := corpus.census.samples):
                samples = await job.data.run(to_judge, store, kept)
                if warning := await job.source.judge(samples):
                    job.notice(warning)
            bounds = partial(corpus.length_bounds, job.settings.generate.max_new_tokens)
            loader = StoreLoader(store, bounds, job.data, job.world, corpus.history.runs)
            if new and (long := await job.data.run(loader.long_row, job.settings)):
                await self._check_row(config, row := long)
            if window_is_open:
                positions = await job.data.run(store.trained_positions, row[0])
                window = default_window(positions, config.block_size)
                config = replace(config, sliding_window=window)
            return await train(job, config, loader, origin, self._control, publisher, precompiled)

    async def _check_row(self, config: DrafterConfig, row: tuple[int, int]) -> dict[str, float]:
        """Its memory plan, if that fits."""
        job = self._job
        memory = await job.data.run(job.memory, config, row)
        await job.data.run(check_memory, memory, job.placement, job.world.size, row)
        return memory

    async def _finish(
        self, last: Checkpoint, prompts: list[Prompt], chat: Chat, publisher: Publisher
    ) -> None:
        """A drafter that has others to beat is offered only once it has been measured."""
        job, folder = self._job, self._drafter
        await self._export(last)
        rivals = await self._rivals(publisher, last)
        is_unopposed = not await job.data.run(publisher.rivals, last.step)
        if is_unopposed:
            await job.record(Exported(step=last.step, drafter=folder, improved=not last.is_halved))
        evaluated = await self._measure(last, [folder], prompts, rivals, chat)
        if not is_unopposed:
            improved = await job.data.run(is_best, job.settings, last, evaluated)
            await job.record(Exported(step=last.step, drafter=folder, improved=improved))
        await job.record(evaluated)

    async def _finish_live(
        self, last: Checkpoint, prompts: list[Prompt], publisher: Publisher
    ) -> None:
        """Its drafter is its publisher's last offer, and its report quotes no user."""
        job, evaluated = self._job, None
        await self._export(last)
        folder = await job.data.run(publisher.export, last)
        if prompts:
            rivals = await self._rivals(publisher, last)
            evaluated = await self._measure(last, [folder, self._drafter], prompts, rivals, None)
            await job.record(evaluated)
        else:
            job.notice("no sample was held out, so the drafter is not measured")
        await publisher.offer(last.step, folder, evaluated, prompts)

    async def _export(self, last: Checkpoint) -> None:
        job = self._job

        def work(warn: Warn) -> bool:
            card = model_card(job.settings, last.as_served())
            drafter = DrafterFolder(OwnFiles(self._output, warn), self._drafter)
            is_asked = job.settings.drafter.precision != "auto"
            is_finite = drafter.save(last, job.drafter_dtype, card, recast=is_asked)
            return is_finite and not job.metrics.ends_non_finite()

        with job.timer.stage("export"):
            if not await job.with_notices(work):
                raise RunError(
                    f"training ended on values that are not finite, so {self._drafter} is probably "
                    "of no use; asyncdflash eval measures it. In another output, try a lower "
                    "train.lr, or fp32 for target.precision"
                )

    async def _measure(
        self,
        last: Checkpoint,
        copies: list[Path],
        prompts: list[Prompt],
        rivals: list[Rival],
        chat: Chat | None,
    ) -> Evaluated:
        """Evaluate the first of an export's copies, put that in their cards, and report."""
        job = self._job
        evaluated, drafted = await job.evaluate(str(copies[0]), prompts, rivals)
        evaluated = replace(require_drafts(evaluated) if chat else evaluated, step=last.step)

        def update(warn: Warn) -> None:
            card = model_card(job.settings, last.as_served(), evaluated)
            for folder in copies:
                DrafterFolder(OwnFiles(self._output, warn), folder).update_card(card)
            protect_report(self._output, warn)

        await job.with_notices(update)
        return await conclude(job, evaluated, self._output, prompts, drafted, chat)

    async def _rivals(self, publisher: Publisher, last: Checkpoint) -> list[Rival]:
        """Those that can still be read, and can decode with eval.block_size."""
        job = self._job

        def usable(warn: Warn) -> list[Rival]:
            rivals = []
            for rival in publisher.rivals(last.step):
                try:
                    with naming(f"its {rival.role}", instead_of="drafter.model"):
                        read_weights(rival.folder)
                        job.evaluator.check(read_config(rival.folder))
                    rivals.append(rival)
                except InputError as error:
                    warn(f"there is no drafter to compare with: {error}")
            return rivals

        return await job.with_notices(usable)

    async def _reported(self, last: Checkpoint, prompts: list[Prompt]) -> Evaluated | None:
        """The finished run's result, if its report and its drafter are still whole."""
        job = self._job

        def read() -> Evaluated | None:
            if result := read_report(self._output, last.step, conditions(job, prompts)):
                read_weights(str(self._drafter))
            return result and with_serving(job, result)

        try:
            return await job.data.run(read)
        except InputError as error:
            cause = error.problem
            job.notice(f"the drafter is exported and measured again: {cause}")
            return None

    async def _origin(self, live: bool) -> tuple[DrafterConfig, Origin]:
        """The drafter's shape, and what training starts from."""
        job = self._job
        if checkpoint := await job.resume_point():
            if (checkpoint.data == LiveLoader.digest) != live:
                kind = "files" if live else "a stream of samples"
                raise InputError(
                    f"{self._output} holds a run on {kind}; choose another", setting="output"
                )
            job.timer.seconds |= checkpoint.seconds
            config = await job.data.run(parse_config, checkpoint.drafter)
            await job.data.run(job.check_measurable, config)
            return config, checkpoint
        await job.data.run(check_no_drafter, self._output)
        if live:
            await job.data.run(check_live_output, self._output)
        first = await job.first_weights()
        memory = await job.data.run(job.memory, first.config)
        await job.data.run(check_memory, memory, job.placement, job.world.size)
        _check_step(job.settings, job.world.size)
        weights = await job.data.run(first.read)
        await job.lead(partial(first.keep_copies, job.drafter_dtype))
        return first.config, weights

    def _publisher(self, prompts: Callable[[], list[Prompt]], every: int | None) -> Publisher:
        job = self._job
        parts = (job.drafter_dtype, job.evaluator, job.data, job.emit, job.record)
        return Publisher(job.settings, prompts, every, *parts)

    def _save_held_out(self, corpus: Corpus, resumed: bool, warn: Warn) -> None:
        """Write the prompts, unless they are the same as before or the file is an input."""
        path = self._output / HELD_OUT
        text = held_out_text(corpus.held_out())
        own = OwnFiles(self._output, warn)
        if path.exists() and (resumed or own.was_written_as(path, text) or self._is_input(path)):
            return
        own.write_text(path, text)

    def _is_input(self, path: Path) -> bool:
        for section in ("data", "eval"):
            with suppress(InputError):
                sources = list_files(self._job.settings, section).sources
                if any(isinstance(x, Path) and x.samefile(path) for x in sources):
                    return True
        return False

    async def _open_folder(self, origin: Origin) -> None:
        await self._job.lead(partial(self._prepare_folder, origin))

    def _prepare_folder(self, origin: Origin, warn: Warn) -> None:
        job = self._job
        step = origin.step if isinstance(origin, Checkpoint) else 0
        with writing(self._output / STARTED_IN) as draft:  # First, as it marks a run's folder.
            draft.write_bytes(bytes(Path.cwd()))
        _save_settings(job.settings, warn)
        job.pins.save()
        if warning := job.metrics.rewind(step):
            warn(warning)
        job.trackers.open(job.settings, step)
        remove_partial_checkpoints(self._output)


def _save_settings(settings: Settings, warn: Warn) -> None:
    """Write settings.toml, unless it says the same already, perhaps with the user's comments."""
    path = settings.output / SAVED
    text = settings.to_toml()
    with suppress(OSError, ValueError, RecursionError):
        if tomllib.loads(path.read_text(encoding="utf-8-sig")) == tomllib.loads(text):
            return
    own = OwnFiles(settings.output, warn)
    if is_saved_recipe(path) and not own.record_of(path):  # Earlier releases kept no records.
        own.note(path)
    own.write_text(path, text)


def _check_step(settings: Settings, processes: int) -> None:
    """Refuse a step that its drafter executors cannot share."""
    tokens, length = settings.train.batch_tokens, settings.data.max_length
    if tokens and length:  # Otherwise a step's rows follow from the replies.
        check_replicas(tokens // length, length, len(settings.drafter.devices or [0]) * processes)


def _check_live(settings: Settings, processes: int, samples: object) -> None:
    if processes > 1:
        raise InputError(
            "a live run has one process, and torchrun has started several", setting="samples"
        )
    if settings.train.minutes:
        raise InputError(
            "a stream has no pace to go by; set train.steps, or neither", setting="train.minutes"
        )
    if settings.train.curriculum:
        raise InputError(
            "a live run's exports are served, and need whole blocks", setting="train.curriculum"
        )
    if not isinstance(samples, AsyncIterable):
        raise InputError("samples should be an async iterable, such as an async generator")
    if (settings.train.batch_tokens or math.inf) < settings.data.longest_sample:
        raise InputError(
            f"a stream's rows have {settings.data.longest_sample} tokens, and "
            "a step holds whole rows; raise it, or lower data.max_length",
            setting="train.batch_tokens",
        )
