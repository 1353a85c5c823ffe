"""Evaluation: the exported folder, read back as a runtime would, decodes held-out prompts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import ClassVar, NamedTuple, Protocol

from asyncdflash.config.settings import DrafterSettings, Drafting, EvalSettings, GraphMode
from asyncdflash.data.chat.dialogue import Prompt
from asyncdflash.data.split.held_out import History
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.defaults import check_fit
from asyncdflash.drafter.export import read_config, read_weights
from asyncdflash.drafter.variants import make_drafter, variant_of
from asyncdflash.engine.kv_cache import Demand
from asyncdflash.engine.sampler import Sampling
from asyncdflash.engine.speculative import SpeculativeEngine
from asyncdflash.errors import InputError, naming
from asyncdflash.eval import statistics
from asyncdflash.eval.measure import Decoded, Measurement, longest_reply
from asyncdflash.events import Comparison, Emit, Evaluated, Progress
from asyncdflash.runtime.devices import describe, release_memory
from asyncdflash.runtime.executor import Executor
from asyncdflash.serve.plan import Plan
from asyncdflash.target.pool import TargetPool


class Rival(NamedTuple):
    """A drafter to compare with: what the user calls it, where it is, its role and its past."""

    name: str
    folder: str
    role: str
    history: History = History()


class Planner(Protocol):
    """Turns a drafter's acceptance into a server's expected speed-up, with what that assumes."""

    def by_concurrency(
        self,
        config: DrafterConfig,
        acceptance: Sequence[float],
        prompt_tokens: float,
        reply_tokens: float,
    ) -> tuple[Plan, str]: ...


@dataclass
class Evaluator:
    """Measures drafters, each named by its folder or its Hub id, on the first target's weights.

    Beside training it needs an `executor` of its own, and the `mode` eager: nothing may compile.
    `history` has what the measured drafter was trained on.
    """

    method: ClassVar[str] = "speculative decoding"

    settings: EvalSettings
    targets: TargetPool
    data: Executor
    mode: GraphMode
    planner: Planner
    executor: Executor | None = None
    history: History = field(default_factory=History)

    def check(self, config: DrafterConfig) -> None:
        """Refuse, before any long work, what could not be measured beside a drafter so shaped."""
        self._with_block(config)
        for name in self.settings.compare:
            with naming("eval.compare", instead_of="drafter.model"):
                self._config(name)

    async def evaluate(
        self,
        name: str,
        prompts: list[Prompt],
        emit: Emit = lambda event: None,
        rivals: Sequence[Rival] = (),
    ) -> tuple[Evaluated, Decoded]:
        """The drafter beside plain decoding and its rivals, and what it wrote."""
        shown: set[int] = set()
        total = len(prompts) * (1 + len(rivals))

        def show(before: int, done: int) -> None:
            if (done := before + done) not in shown:
                shown.add(done)
                emit(Progress(stage="evaluate", done=done, total=total, unit="prompts"))

        drafted, plain = await self._decode(name, prompts, partial(show, 0), compared=True)
        others = []
        for number, rival in enumerate(rivals, 1):
            shows = partial(show, number * len(prompts))
            others.append((rival, (await self._decode(rival.folder, prompts, shows, False))[0]))
        return await self.data.run(self._sum_up, name, prompts, drafted, plain, others), drafted

    async def acceptance_length(self, name: str, prompts: list[Prompt]) -> float:
        """That alone needs no plain decoding."""
        drafted, _ = await self._decode(name, prompts, lambda done: None, compared=False)
        return drafted.acceptance_length

    def _sum_up(
        self,
        name: str,
        prompts: list[Prompt],
        drafted: Decoded,
        plain: Decoded,
        others: list[tuple[Rival, Decoded]],
    ) -> Evaluated:
        same = sum(a == b for a, b in zip(plain.replies, drafted.replies, strict=False))
        config = self._config(name)
        size, acceptance, seconds = config.verified, statistics.overall(drafted), drafted.seconds
        speedup, spread = (
            statistics.speedup(acceptance, seconds[1], seconds[size]) if seconds else (None, None)
        )
        lengths = statistics.by_draft_tokens(drafted, size)
        by_concurrency, basis = self._plan(config, lengths, prompts, drafted)
        return Evaluated(
            target=self.targets.spec.settings.model,
            drafter=Path(name),
            block_size=size,
            prompts=len(prompts),
            acceptance_length=drafted.acceptance_length,
            acceptance_by_position=tuple(drafted.reached(slot) for slot in range(1, size)),
            acceptance=acceptance,
            acceptance_by_context=statistics.by_context(drafted, [len(x.ids) for x in prompts]),
            acceptance_by_source=statistics.by_source(drafted, [x.source for x in prompts]),
            best_block_size=statistics.best_block_size(drafted) if seconds else None,
            local_speedup=speedup,
            local_speedup_range=spread,
            identical=same / len(prompts) if plain.pieces else None,
            device=describe(self.targets.devices[0][0]),
            method=self.method,
            drafting=self._drafting(config) if self.settings.temperature else None,
            trained_on=self.history.count(prompts),
            comparisons=tuple(self._compare(prompts, drafted, *other) for other in others),
            by_prompt=statistics.by_prompt(prompts, drafted, [x for _, x in others]),
            acceptance_by_draft_tokens=lengths,
            by_concurrency=by_concurrency,
            by_concurrency_basis=basis,
        )

    def _plan(
        self,
        config: DrafterConfig,
        lengths: Sequence[float],
        prompts: list[Prompt],
        drafted: Decoded,
    ) -> tuple[Plan, str]:
        """For requests that are as long as the measured ones. `lengths` are by draft tokens."""
        return self.planner.by_concurrency(
            config,
            lengths,
            prompt_tokens=fmean(len(prompt.ids) for prompt in prompts),
            reply_tokens=fmean(map(len, drafted.replies)),
        )

    def _compare(
        self, prompts: list[Prompt], drafted: Decoded, rival: Rival, theirs: Decoded
    ) -> Comparison:
        difference, low, high = statistics.difference(drafted, theirs)
        config = self._config(rival.folder)
        lengths = statistics.by_draft_tokens(theirs, config.verified)
        return Comparison(
            drafter=rival.name,
            folder=rival.folder,
            role=rival.role,
            block_size=config.verified,
            acceptance=statistics.overall(theirs),
            difference=difference,
            low=low,
            high=high,
            trained_on=rival.history.count(prompts),
            acceptance_by_draft_tokens=lengths,
            by_concurrency=self._plan(config, lengths, prompts, theirs)[0],
        )

    def _drafting(self, config: DrafterConfig) -> Drafting:
        return self.settings.drafting or variant_of(config).drafting

    def _config(self, name: str) -> DrafterConfig:
        """As it is to be decoded."""
        check_fit(config := read_config(name), self.targets.spec, DrafterSettings())
        return self._with_block(config)

    def _with_block(self, config: DrafterConfig) -> DrafterConfig:
        """As in the runtimes, the drafter sees the smaller block, and not a part of its own."""
        if (size := self.settings.block_size or config.block_size) > config.block_size:
            raise InputError(
                f"{size} is more than a drafter's own block, {config.block_size}",
                setting="eval.block_size",
            )
        return replace(config, block_size=size)

    async def _decode(
        self, name: str, prompts: list[Prompt], show: Callable[[int], None], compared: bool
    ) -> tuple[Decoded, Decoded]:
        config = await self.data.run(self._config, name)
        weights = await self.data.run(read_weights, name)
        executor, loaded = (await self.targets.copies()).members[0]
        ids, limit = [prompt.ids for prompt in prompts], self.settings.max_new_tokens
        demand = Demand(len(ids), max(map(len, ids)) + longest_reply(limit, config.block_size))
        results: list[Decoded] = []

        def work() -> Iterator[int]:
            target = loaded.target
            placed = {key: x.to(target.device, target.dtype) for key, x in weights.items()}
            sampling = Sampling.of(target.spec.generation, self.settings.temperature)
            drafter = make_drafter(config).adopt(placed)
            engine = SpeculativeEngine(
                loaded, drafter, sampling, demand, self.mode, self.settings.drafting
            )
            measurement = Measurement(engine, ids, limit)
            yield from (min(done, len(ids) - 1) for done in measurement.draft())
            if compared and not sampling.temperature:
                yield from (len(ids) - 1 for _ in measurement.decode_plainly())
            if compared:
                yield from (len(ids) - 1 for _ in measurement.time_passes())
            results.extend([measurement.drafted, measurement.plain])
            yield len(ids)

        if not self.executor:
            await self.data.run(release_memory)
        try:
            await (self.executor or executor).drive(work(), show)
        finally:
            self.data.submit(release_memory)
        return results[0], results[1]
