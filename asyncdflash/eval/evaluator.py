"""Evaluation: the exported folder, read back as a runtime would, decodes held-out prompts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from asyncdflash.data.dialogue import Prompt
from asyncdflash.drafter.defaults import check_fit
from asyncdflash.drafter.export import read_config, read_weights
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.eval import statistics
from asyncdflash.eval.measure import Decoded, Measurement, longest_reply
from asyncdflash.eval.speculative import SpeculativeEngine
from asyncdflash.events import Emit, Evaluated, Progress
from asyncdflash.runtime.devices import describe, release_memory
from asyncdflash.runtime.executor import Executor
from asyncdflash.settings import DrafterSettings, EvalSettings, GraphMode
from asyncdflash.target.kv_cache import Demand
from asyncdflash.target.pool import TargetPool
from asyncdflash.target.sampler import Sampling


@dataclass
class Evaluator:
    """Measures drafters, each named by its folder or its Hub id, on the first target's weights.

    Beside training it needs an `executor` of its own, and the `mode` eager: nothing may compile.
    """

    settings: EvalSettings
    drafter_settings: DrafterSettings
    targets: TargetPool
    data: Executor
    mode: GraphMode
    executor: Executor | None = None

    async def evaluate(
        self, name: str, prompts: list[Prompt], emit: Emit = lambda event: None
    ) -> tuple[Evaluated, Decoded]:
        """The drafter beside plain decoding, and what it wrote."""
        shown: set[int] = set()

        def show(done: int) -> None:
            if done not in shown:
                shown.add(done)
                emit(Progress(stage="evaluate", done=done, total=len(prompts), unit="prompts"))

        drafted, plain = await self._decode(name, prompts, show, compared=True)
        return await self.data.run(self._sum_up, name, prompts, drafted, plain), drafted

    async def acceptance_length(self, name: str, prompts: list[Prompt]) -> float:
        """That alone needs no plain decoding."""
        drafted, _ = await self._decode(name, prompts, lambda done: None, compared=False)
        return drafted.acceptance_length

    def _sum_up(
        self, name: str, prompts: list[Prompt], drafted: Decoded, plain: Decoded
    ) -> Evaluated:
        same = sum(a == b for a, b in zip(plain.replies, drafted.replies, strict=False))
        size, acceptance = max(drafted.seconds), statistics.overall(drafted)
        speedup, spread = statistics.speedup(acceptance, drafted.seconds[1], drafted.seconds[size])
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
            best_block_size=statistics.best_block_size(drafted),
            local_speedup=speedup,
            local_speedup_range=spread,
            identical=same / len(prompts) if plain.pieces else None,
            device=describe(self.targets.devices[0][0]),
        )

    async def _decode(
        self, name: str, prompts: list[Prompt], show: Callable[[int], None], compared: bool
    ) -> tuple[Decoded, Decoded]:
        config = await self.data.run(read_config, name)
        check_fit(config, self.targets.spec, self.drafter_settings)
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
            engine = SpeculativeEngine(loaded, drafter, sampling, demand, self.mode)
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
