"""Evaluation: the exported folder, read back as a runtime would, decodes held-out prompts."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from asyncdflash.data.dialogue import Prompt
from asyncdflash.drafter.defaults import check_fit
from asyncdflash.drafter.dflash import DFlash
from asyncdflash.drafter.export import read_config, read_weights
from asyncdflash.drafter.head import FrozenHead
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.eval import statistics
from asyncdflash.eval.speculative import decode_plainly, speculate, until_end
from asyncdflash.eval.statistics import Decoded
from asyncdflash.events import Emit, Evaluated, Progress
from asyncdflash.runtime.devices import describe
from asyncdflash.runtime.executor import Executor
from asyncdflash.settings import DrafterSettings, EvalSettings
from asyncdflash.target.model import Target
from asyncdflash.target.pool import TargetPool
from asyncdflash.target.sampler import Sampling

_WARM_UP_TOKENS = 4
_TIMED_PASSES = 7


@dataclass
class Evaluator:
    """Measures drafters, each named by its folder or its Hub id."""

    settings: EvalSettings
    drafter_settings: DrafterSettings
    targets: TargetPool
    data: Executor

    async def evaluate(
        self, name: str, prompts: list[Prompt], emit: Emit = lambda _: None
    ) -> tuple[Evaluated, Decoded]:
        """The drafter beside plain decoding, and what it wrote."""
        plain, drafted = Decoded(), Decoded()
        size = await self._decode(name, prompts, drafted, plain, emit)
        return await self.data.run(self._sum_up, name, size, prompts, drafted, plain), drafted

    async def acceptance_length(self, name: str, prompts: list[Prompt]) -> float:
        """That alone needs no plain decoding."""
        await self._decode(name, prompts, drafted := Decoded(), None, lambda _: None)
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
        self, name: str, prompts: list[Prompt], drafted: Decoded, plain: Decoded | None, emit: Emit
    ) -> int:
        """On the first target executor, between its other jobs. Returns the block size."""
        config = await self.data.run(read_config, name)
        check_fit(config, self.targets.spec, self.drafter_settings)
        weights = await self.data.run(read_weights, name)
        executor, (target, _) = (await self.targets.copies()).members[0]
        shown: set[int] = set()

        def work() -> Iterator[int]:
            placed = {key: x.to(target.device, target.dtype) for key, x in weights.items()}
            drafter = make_drafter(config).adopt(placed)
            yield from self._measure(target, drafter, prompts, drafted, plain)

        def show(done: int) -> None:
            if done not in shown:
                shown.add(done)
                emit(Progress(stage="evaluate", done=done, total=len(prompts), unit="prompts"))

        await executor.drive(work(), show)
        return config.block_size

    def _measure(
        self,
        target: Target,
        drafter: DFlash,
        prompts: list[Prompt],
        drafted: Decoded,
        plain: Decoded | None,
    ) -> Iterator[int]:
        """Decode speculatively and, if asked, plainly; keep yielding how many prompts are done."""
        sampling = Sampling.of(target.spec.generation, self.settings.temperature)
        head = FrozenHead.of(target, drafter.config, target.device, drafter.fc.weight.dtype)
        choose = partial(sampling.choose, generator=torch.Generator(target.device).manual_seed(0))
        tensors = [torch.tensor(prompt.ids, device=target.device) for prompt in prompts]
        draft = partial(speculate, target, drafter, head, choose=choose)

        def decode(prompt: torch.Tensor, limit: int, *results: Decoded | None) -> Iterator[None]:
            ways = (decode_plainly(target, prompt, choose), draft(prompt))
            for result, pieces in zip(results, ways, strict=True):
                if result is not None:
                    yield from result.take(until_end(pieces, limit, target.spec.end_ids))

        # The first calls of a kernel are slow, and belong to neither side.
        yield from (0 for _ in decode(tensors[0], _WARM_UP_TOKENS, Decoded(), Decoded()))
        for done, prompt in enumerate(tensors):
            yield from (done for _ in decode(prompt, self.settings.max_new_tokens, plain, drafted))
        whole = drafter.config.block_size
        sizes = [size for size in (2, 4, 8) if size < whole] + [whole]
        # In turns, so that a machine's changing load falls on all sizes alike.
        rivals = {size: draft(tensors[0], size=size) for size in sizes if plain}
        for _ in range(_TIMED_PASSES):
            for size, pieces in rivals.items():
                began = time.perf_counter()
                next(pieces)
                drafted.passes[size].append(time.perf_counter() - began)
                yield len(prompts) - 1
        yield len(prompts)
