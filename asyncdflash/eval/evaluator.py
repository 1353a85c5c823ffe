"""Evaluation: the exported folder, read back as a runtime would, decodes held-out prompts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from asyncdflash.data.dialogue import Prompt
from asyncdflash.drafter.defaults import check_fit
from asyncdflash.drafter.export import read_config, read_weights
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.eval import statistics
from asyncdflash.eval.measure import Decoded, measure
from asyncdflash.events import Evaluated
from asyncdflash.runtime.devices import describe
from asyncdflash.runtime.executor import Executor
from asyncdflash.settings import DrafterSettings, EvalSettings
from asyncdflash.target.pool import TargetPool
from asyncdflash.target.sampler import Sampling


@dataclass
class Evaluator:
    """Measures drafters, each named by its folder or its Hub id."""

    settings: EvalSettings
    drafter_settings: DrafterSettings
    targets: TargetPool
    data: Executor

    async def evaluate(
        self, name: str, prompts: list[Prompt], show: Callable[[int], None] = lambda done: None
    ) -> tuple[Evaluated, Decoded]:
        """The drafter beside plain decoding, and what it wrote."""
        plain, drafted = Decoded(), Decoded()
        size = await self._decode(name, prompts, drafted, plain, show)
        return await self.data.run(self._sum_up, name, size, prompts, drafted, plain), drafted

    async def acceptance_length(self, name: str, prompts: list[Prompt]) -> float:
        """That alone needs no plain decoding."""
        await self._decode(name, prompts, drafted := Decoded(), None, lambda done: None)
        return drafted.acceptance_length

    def _sum_up(
        self, name: str, size: int, prompts: list[Prompt], drafted: Decoded, plain: Decoded
    ) -> Evaluated:
        same = sum(a == b for a, b in zip(plain.replies, drafted.replies, strict=True))
        return Evaluated(
            target=self.targets.spec.settings.model,
            drafter=Path(name),
            block_size=size,
            prompts=len(prompts),
            acceptance_length=drafted.acceptance_length,
            acceptance_by_position=tuple(drafted.reached(slot) for slot in range(1, size)),
            acceptance=statistics.overall(drafted),
            acceptance_by_context=statistics.by_context(drafted, [len(x.ids) for x in prompts]),
            acceptance_by_source=statistics.by_source(drafted, [x.source for x in prompts]),
            best_block_size=statistics.best_block_size(drafted),
            local_speedup=plain.rate and drafted.rate / plain.rate,
            identical=None if self.settings.temperature else same / len(prompts),
            device=describe(self.targets.devices[0][0]),
        )

    async def _decode(
        self,
        name: str,
        prompts: list[Prompt],
        drafted: Decoded,
        plain: Decoded | None,
        show: Callable[[int], None],
    ) -> int:
        """On the first target executor, between its other jobs. Returns the block size."""
        config = await self.data.run(read_config, name)
        check_fit(config, self.targets.spec, self.drafter_settings)
        weights = await self.data.run(read_weights, name)
        executor, (target, _) = (await self.targets.copies()).members[0]

        def work() -> Iterator[int]:
            placed = {key: x.to(target.device, target.dtype) for key, x in weights.items()}
            drafter = make_drafter(config).adopt(placed)
            sampling = Sampling.of(target.spec.generation, self.settings.temperature)
            ids, limit = [prompt.ids for prompt in prompts], self.settings.max_new_tokens
            yield from measure(target, drafter, ids, limit, sampling, drafted, plain)

        await executor.drive(work(), show)
        return config.block_size
