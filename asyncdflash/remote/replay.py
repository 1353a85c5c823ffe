"""Evaluation without a target here: speculative decoding, replayed on a server's own replies.

Verification keeps what the target would have written anyway. So its reply, with the taps of each
token, says what every pass would have gained. It says nothing of speed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import anyio
import torch
from torch import Tensor

from asyncdflash.data.chat.dialogue import Prompt
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.dflash import DFlash
from asyncdflash.drafter.draft import Draft, Noise, no_noise
from asyncdflash.drafter.export import read_weights
from asyncdflash.drafter.head import FrozenHead
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.engine import rejection
from asyncdflash.engine.sampler import Sampler, Sampling
from asyncdflash.engine.scheduler import Request
from asyncdflash.errors import InputError
from asyncdflash.eval.evaluator import Evaluator
from asyncdflash.eval.measure import Decoded
from asyncdflash.ops.paged_attention import LayerPages, PagedBatch
from asyncdflash.remote.target import RemoteTarget
from asyncdflash.runtime.tasks import task_group
from asyncdflash.target.shards import FrozenParts

# Replies whose states are on their way, or in the host's memory.
_AT_ONCE = 32
# As noise, it makes a drafter follow the reply.
_CERTAIN = 1e9
_PAGE_SIZE = 64
# Which of the tokens [1, labels] that follow a position were proposed and kept, given `propose`.
Judge = Callable[[Callable[[Noise], Draft], int, Tensor], Tensor]


def greedy(propose: Callable[[Noise], Draft], anchor: int, following: Tensor) -> Tensor:
    return propose(no_noise).tokens == following


def probabilistic(parts: FrozenParts, sampling: Sampling, request: Request, last: Tensor) -> Judge:
    """Of the times that rejection sampling gives a token, a share of q / p are as a kept proposal.

    `last` [tokens - 1, width] is the output of the target's last layer.
    """
    sampler = Sampler(sampling, 1, len(request), parts.device)
    sampler.put([0], [request])

    def judge(propose: Callable[[Noise], Draft], anchor: int, following: Tensor) -> Tensor:
        draft = propose(lambda candidates: _CERTAIN * (candidates == following[..., None]))
        q = rejection.distribution(draft, sampling.temperature)
        logits = parts.logits(last[anchor : anchor + following.shape[1]])
        positions = anchor + torch.arange(count := len(logits), device=parts.device)
        rows = torch.zeros_like(positions)
        p = sampler.probabilities(logits, rows, positions).gather(1, following.T[:count]).T
        draws = rejection.keeping_draws(sampler, rows, positions)
        return draws * p < rejection.chance_of(following, draft, q)[:, :count]

    return judge


def replay(
    drafter: DFlash, head: FrozenHead, request: Request, taps: Tensor, judge: Judge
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
        propose = partial(drafter.propose, states, head.logits(states), ids)
        padded = rest[: states.shape[1]] + [-1] * (states.shape[1] - len(rest))
        following = torch.tensor([padded], device=device)
        yield (piece := rest[: 1 + int(judge(propose, anchor, following).cumprod(1).sum())])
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
                    f"{name} taps the layers {list(taps)}, and target.server gives "
                    f"only {list(config.taps)}; measure it apart, on a server that gives its own",
                    setting="eval.compare",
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
                    judge: Judge = greedy
                    if rejection.applies(built[0], sampling, self.settings.drafting):
                        judge = await executor.run(
                            probabilistic, parts, sampling, request, states[:, -1]
                        )
                    await executor.drive(
                        replay(*built, request, taps, judge), drafted.pieces[number].append
                    )
            done.append(number)
            show(len(done))

        built = await executor.run(build)
        async with task_group() as tasks:
            for number, prompt in enumerate(prompts):
                tasks.start_soon(measure, number, prompt)
        return drafted, Decoded()
