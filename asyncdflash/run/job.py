"""The parts that one command works with. It hands each stage those that the stage uses."""

import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TypeVar

from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.dialogue import Prompt
from asyncdflash.data.chat.encoder import Vocabulary
from asyncdflash.data.split.held_out import History
from asyncdflash.data.store.corpus import Corpus, eval_prompts, prepare
from asyncdflash.data.store.history import drafter_history
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.export import read_weights
from asyncdflash.errors import InputError, RunError, naming
from asyncdflash.eval.evaluator import Evaluator, Rival
from asyncdflash.eval.measure import Decoded
from asyncdflash.events import (
    Checked,
    Checkpointed,
    Emit,
    Evaluated,
    Event,
    Generated,
    Notice,
    Progress,
    Received,
)
from asyncdflash.planning.cost import describe_job
from asyncdflash.planning.hardware import serving_card, this_machine
from asyncdflash.planning.memory import plan_memory
from asyncdflash.planning.placement import check_devices, place, server_gpus
from asyncdflash.planning.served_speed import SpeedPlanner
from asyncdflash.regenerate.local import LocalWriters
from asyncdflash.regenerate.replies import regenerate
from asyncdflash.remote.replay import ReplayEvaluator
from asyncdflash.remote.target import RemoteTarget
from asyncdflash.remote.writers import RemoteWriters
from asyncdflash.report.trackers import Trackers
from asyncdflash.run.backend import LocalSource, RemoteSource, Source
from asyncdflash.run.origin import FirstWeights
from asyncdflash.run.pin import Pins
from asyncdflash.runtime.devices import check_precision, choose_dtype
from asyncdflash.runtime.distributed import World, join_world
from asyncdflash.runtime.executor import Executor, ExecutorStack, start_executor
from asyncdflash.runtime.graphs import check_mode
from asyncdflash.runtime.timer import StageTimer
from asyncdflash.runtime.watchdog import Watchdog
from asyncdflash.storage.metrics import MetricsFile
from asyncdflash.target.pool import TargetPool
from asyncdflash.target.spec import TargetSpec
from asyncdflash.train.checkpoint import Checkpoint, latest_checkpoint
from asyncdflash.train.plan import row_shape

_one_at_a_time = threading.Lock()
# The stages whose jobs are all short. A download or a compilation may take any time.
_WATCHED = ("generate", "train", "evaluate")
_MOST_NOTICES = 50

T = TypeVar("T")


class Job:
    """Made on the data executor, by `open_job`: it reads files and asks after the devices.

    Of several processes only the leader tells of its progress. `notices` are kept for the report.
    """

    def __init__(
        self,
        settings: Settings,
        emit: Emit,
        trains: bool,
        in_run: bool,
        data: Executor,
        watchdog: Watchdog,
    ) -> None:
        check_devices(settings)
        self.pins = Pins(settings, in_run)
        self.settings = settings = self.pins.settings
        self.data = data
        self._emit = emit
        self._received: Received | None = None
        self.notices: list[str] = []
        self._notices_saved = 0
        self.metrics, self.trackers = MetricsFile(settings.output), Trackers()
        patience = dict.fromkeys(_WATCHED, 60 * settings.runtime.stall_minutes)
        self.timer = StageTimer(self.emit, watchdog, patience)
        self.spec = spec = TargetSpec(settings.target)
        context = spec.value("max_position_embeddings", default=sys.maxsize)
        self.vocabulary = Vocabulary(spec.vocab_size, spec.end_ids, context)
        self.placement = targets, drafters = place(settings, spec, trains)
        self.world, self.executors = World(), ExecutorStack(watchdog, self.placement.devices)
        check_mode(settings.runtime.graphs, [*targets[0], *drafters])
        if trains:
            check_precision("target.precision", settings.target.precision, chain(*targets))
            check_precision("drafter.precision", settings.drafter.precision, drafters)
        self.drafter_dtype = choose_dtype(settings.drafter.precision, drafters[0])
        dtype = choose_dtype(settings.target.precision, targets[0][0])
        self.targets = TargetPool(
            spec,
            targets,
            drafters,
            dtype,
            self.executors,
            self.timer,
            self.emit,
            settings.runtime.graphs,
        )
        planner = SpeedPlanner(settings, spec, serving_card(settings, drafters[0]))
        self.evaluator = Evaluator(
            settings.eval, self.targets, data, settings.runtime.graphs, planner
        )
        self.writers = LocalWriters(self.targets, settings.runtime.graphs)
        self.source: Source = LocalSource(self.targets, settings.runtime.graphs)
        if settings.target.server:
            self._use(RemoteTarget(settings, self.targets, server_gpus(settings, spec)))

    def emit(self, event: Event) -> None:
        if isinstance(event, Notice) and len(self.notices) < _MOST_NOTICES:
            self.notices.append(event.message)
        if isinstance(event, Received):
            self._received = event
        if self.world.leads:
            self._emit(event)

    def notice(self, message: str) -> None:
        self.emit(Notice(message=message))

    def warn_of_leak(self, history: History, prompts: list[Prompt]) -> None:
        """From now on, results count the prompts that `history` was trained on."""
        self.evaluator.history = history
        if count := history.count(prompts):
            self.notice(
                f"{count} of the {len(prompts)} prompts to measure on were trained on, and are not "
                "held out, so the acceptance will be too high; set eval.path to others, such as "
                "the held-out.jsonl of the drafter's run"
            )
        for name in history.unknown:
            self.notice(
                f"there is no record of what {name} was trained on: if the prompts to measure on "
                "were among it, they are not held out, and the acceptance will be too high"
            )

    async def record(self, event: Event) -> None:
        """Emit it once it is in `metrics.jsonl`."""
        if self.world.leads:
            await self.data.run(self._keep, event)
        self.emit(event)

    async def lead(self, work: Callable[[Callable[[str], None]], object]) -> None:
        """Change the run's folder in the leader, while no other process reads it.

        `work` is given a function that takes its warnings.
        """
        await self.world.barrier("before")
        if self.world.leads:
            await self.with_notices(work)
        await self.world.barrier("after")

    async def resume_point(self) -> Checkpoint | None:
        """The folder's newest checkpoint, whose defaults the settings then have."""
        checkpoint = await self.with_notices(latest_checkpoint, self.settings.output)
        if checkpoint:
            self.settings = await self.data.run(checkpoint.resumed, self.settings)
        return checkpoint

    async def first_weights(self) -> FirstWeights:
        """Of a run that has no checkpoint yet."""
        first = await self.with_notices(FirstWeights, self.settings, self.spec)
        await self.data.run(self.check_measurable, first.config)
        return first

    def check_measurable(self, config: DrafterConfig) -> None:
        """Refuse, before any long work, what would stop the evaluation of such a drafter."""
        self.evaluator.check(config)
        for name in self.settings.eval.compare:
            with naming("eval.compare", instead_of="drafter.model"):
                read_weights(name)

    async def read_corpus(self, folder: Path, frozen: bool = False) -> Corpus:
        """Read all data into `folder`. If `frozen`, what is there already is the data."""
        arguments = (self.settings, self.spec.tokenizer, self.vocabulary, folder)
        with self.timer.stage("check"):
            if self.world.leads:
                await self.data.drive(
                    prepare(*arguments, frozen=frozen),
                    lambda count: self.emit(Progress(stage="check", done=count, unit="records")),
                )
            await self.world.barrier("checked")
            corpus = await self.data.run(Corpus, *arguments)
        for message in corpus.notices:
            self.notice(message)
        return corpus

    async def eval_prompts(self, history: History | None = None) -> list[Prompt]:
        arguments = (self.settings, self.spec.tokenizer, self.vocabulary, history)
        return await self.with_notices(eval_prompts, *arguments)

    def row_shape(self, corpus: Corpus) -> tuple[int, int]:
        """As it is known before regeneration, and before the target is loaded."""
        bounds = corpus.length_bounds(self.settings.generate.max_new_tokens)
        return row_shape(self.settings, *bounds, packs=not self.spec.unpacked_layers)

    def memory(self, config: DrafterConfig, row: tuple[int, int] | None = None) -> dict[str, float]:
        """For this row or, by default, the longest that may come."""
        settings = self.settings
        row = row or row_shape(settings, settings.data.longest_sample, trained=1, packs=True)
        dtypes = self.targets.dtype, self.drafter_dtype
        return plan_memory(settings, self.spec, config, row, *dtypes)

    def describe(self, corpus: Corpus, config: DrafterConfig) -> Checked:
        settings, machine = self.settings, this_machine(self.settings, self.spec)
        return describe_job(settings, self.spec, config, corpus, machine, self.world.size)

    async def regenerate(self, corpus: Corpus) -> Generated:
        """Write the replies that are missing."""
        with self.timer.stage("generate"):
            parts = (self.data, self.writers, self.emit, self.world)
            return await regenerate(self.settings, corpus, *parts)

    async def evaluate(
        self, name: str, prompts: list[Prompt], rivals: Sequence[Rival] = ()
    ) -> tuple[Evaluated, Decoded]:
        """As a stage of its own, with nothing else at work."""
        with self.timer.stage("evaluate"):
            rivals = [*rivals, *await self.data.run(lambda: self.compared)]
            return await self.evaluator.evaluate(name, prompts, self.emit, rivals)

    async def with_notices(self, work: Callable[..., T], *arguments: object) -> T:
        """Run it on the data executor, which may not emit. Its last argument takes its warnings."""
        warnings: list[str] = []
        try:
            return await self.data.run(work, *arguments, warnings.append)
        finally:
            for warning in warnings:
                self.notice(warning)

    def _use(self, remote: RemoteTarget) -> None:
        """Have the servers do all that a target here would."""
        self.source = RemoteSource(remote, self.executors)
        self.evaluator = ReplayEvaluator(**vars(self.evaluator), remote=remote)
        concurrency = self.settings.generate.concurrency
        self.writers = RemoteWriters(**vars(self.writers), remote=remote, concurrency=concurrency)

    @cached_property
    def compared(self) -> list[Rival]:
        """The drafters of `eval.compare`. It reads their runs' folders."""
        names = self.settings.eval.compare
        return [Rival(x, x, "compared", drafter_history(x, self.settings)) for x in names]

    def _keep(self, event: Event) -> None:
        if isinstance(event, Checkpointed):  # A resumed run's report needs them too.
            for message in self.notices[self._notices_saved :]:
                self.metrics.append(Notice(message=message))
                self._notices_saved += 1
            if self._received:
                self.metrics.append(self._received)
        self.metrics.append(event)
        self.trackers.send(event)

    def _close(self) -> None:
        self.targets.unload()
        self.trackers.close()


def require_drafts(evaluated: Evaluated) -> Evaluated:
    if not evaluated.acceptance.passes:
        raise InputError(
            "every reply ended with its first token, so nothing was drafted", setting="eval.path"
        )
    return evaluated


@contextmanager
def alone() -> Iterator[None]:
    """Compiling and capturing touch the whole process, so it does one job at a time."""
    if not _one_at_a_time.acquire(blocking=False):
        raise RunError("asyncdflash is already at work in this process; it does one job at a time")
    try:
        yield
    finally:
        _one_at_a_time.release()


@asynccontextmanager
async def open_job(
    settings: Settings, emit: Emit, trains: bool, shared: bool
) -> AsyncIterator[Job]:
    """Refuse missing devices and unknown models. Leaving joins all threads and frees the devices.

    A `shared` job is one of all the processes that torchrun started.
    """
    watchdog = Watchdog()
    with alone():
        async with start_executor("data", watchdog=watchdog) as data, AsyncExitStack() as stack:
            job = await data.run(Job, settings, emit, trains, trains or shared, data, watchdog)
            # Queued, and not awaited: the data executor's own end waits for it.
            stack.callback(data.submit, job._close)
            if shared:
                job.world = await stack.enter_async_context(join_world(watchdog))
            async with job.executors:
                yield job
