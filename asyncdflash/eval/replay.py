"""Evaluation without a target here: speculative decoding, replayed on a server's own replies.

Verification keeps what the target would have written anyway. So its reply, with the taps of each
token, says exactly what every pass would have gained. It says nothing of speed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from operator import eq

import anyio
import torch
from torch import Tensor

from asyncdflash.data.dialogue import Prompt
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.dflash import DFlash
from asyncdflash.drafter.export import read_weights
from asyncdflash.drafter.head import FrozenHead
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.errors import InputError
from asyncdflash.eval.evaluator import Evaluator
from asyncdflash.eval.measure import Decoded
from asyncdflash.ops.paged_attention import LayerPages, PagedBatch
from asyncdflash.runtime.tasks import task_group
from asyncdflash.target.remote import RemoteTarget
from asyncdflash.target.sampler import Sampling
from asyncdflash.target.scheduler import Request

# Replies whose states are on their way, or in the host's memory.
_AT_ONCE = 32
_PAGE_SIZE = 64


def replay(
    drafter: DFlash, head: FrozenHead, request: Request, taps: Tensor
) -> Iterator[list[int]]:
    """The reply's pieces, pass by pass. `taps` [tokens - 1, taps · width] are the prompt's too."""
    config, tokens, device = drafter.config, request.prompt + request.reply, head.weight.device
    pages = -(-(len(tokens) + config.block_size) // _PAGE_SIZE)
    table, taps = torch.arange(pages, device=device)[None], taps.to(head.weight)

    def empty(heads: int, dim: int) -> Tensor:
        return taps.new_zeros(heads, pages, _PAGE_SIZE, dim)

    cache = [
        LayerPages(empty(heads, keys), empty(heads, values))
        for heads, keys, values in drafter.cache_shapes()
    ]
    drafter.borrow(head)

    def batch(start: int, stop: int) -> PagedBatch:
        return PagedBatch(table, torch.arange(start, stop, device=device)[None], _PAGE_SIZE, False)

    cached, anchor = 0, len(request.prompt)
    yield request.reply[:1]
    while rest := tokens[anchor + 1 :]:
        drafter.cache_context(taps[cached:anchor], batch(cached, anchor), cache)
        ids = torch.tensor([tokens[anchor]], device=device)
        block = batch(anchor, anchor + config.block_size)
        states = drafter.draft(head.embed(ids), block, cache)
        ids = drafter.cached_anchor_inputs(ids, block, cache)
        (proposals,) = drafter.propose(states, head.logits(states), ids).tokens.tolist()
        yield (piece := rest[: 1 + sum(takewhile(bool, map(eq, proposals, rest)))])
        cached, anchor = anchor, anchor + len(piece)


@dataclass(kw_only=True)
class ReplayEvaluator(Evaluator):
    method = "replayed on the server's own replies and hidden states"

    remote: RemoteTarget

    def check(self, config: DrafterConfig) -> None:
        super().check(config)
        for name in self.settings.compare:
            if (taps := self._config(name).taps) != config.taps:
                raise InputError(
                    f"eval.compare: {name} taps the layers {list(taps)}, and target.server gives "
                    f"only {list(config.taps)}; measure it apart, on a server that gives its own"
                )

    async def _decode(
        self, name: str, prompts: list[Prompt], show: Callable[[int], None], compared: bool
    ) -> tuple[Decoded, Decoded]:
        config, remote = await self.data.run(self._config, name), self.remote
        await remote.connect(config.taps)
        weights, parts = await self.data.run(read_weights, name), remote.parts
        executor, places = self.executor or remote.executor, anyio.Semaphore(_AT_ONCE)
        sampling = Sampling.of(remote.spec.generation, self.settings.temperature)
        drafted, turn, done = Decoded([[] for _ in prompts]), anyio.Lock(), list[int]()

        def build() -> tuple[DFlash, FrozenHead]:
            placed = {key: x.to(parts.device, parts.dtype) for key, x in weights.items()}
            head = FrozenHead.of(parts, config, parts.device, parts.dtype)
            return make_drafter(config).adopt(placed), head

        async def measure(number: int, prompt: Prompt) -> None:
            request = Request(prompt.ids, self.settings.max_new_tokens, remote.spec.end_ids, number)
            async with places:
                states = await remote.write(request, sampling, states=True)
                assert states is not None
                async with turn:
                    taps = await executor.run(states[:, :-1].flatten, 1)
                    await executor.drive(
                        replay(*built, request, taps), drafted.pieces[number].append
                    )
            done.append(number)
            show(len(done))

        built = await executor.run(build)
        async with task_group() as tasks:
            for number, prompt in enumerate(prompts):
                tasks.start_soon(measure, number, prompt)
        return drafted, Decoded()
