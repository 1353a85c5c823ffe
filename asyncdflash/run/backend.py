"""What training needs of its target, whether that is loaded here or runs on servers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from asyncdflash.config.settings import GraphMode
from asyncdflash.data.store.tokens import Tokens
from asyncdflash.regenerate.likelihood import Reply, judge_replies
from asyncdflash.remote.hidden_states import READERS, RemoteTaps
from asyncdflash.remote.target import RemoteTarget
from asyncdflash.runtime.executor import ExecutorStack
from asyncdflash.target.model import Target
from asyncdflash.target.modes import ON_SERVER, describe_mode
from asyncdflash.target.pool import TargetPool
from asyncdflash.target.probe import scale_tokens, scales_of, tap_scales
from asyncdflash.target.shards import FrozenParts
from asyncdflash.train.control import Control
from asyncdflash.train.hidden_states import LocalTaps, TapSource

Taps = tuple[int, ...]


class Source(Protocol):
    async def verify(self, taps: Taps) -> None:
        """First of all: refuse what cannot give these taps. The target's layers are not loaded."""

    async def packs(self) -> bool:
        """Whether samples can share a row."""

    async def describe(self) -> str:
        """How the target runs, as `describe_mode` says it."""

    async def frozen(self) -> Sequence[Target | FrozenParts]:
        """The copies of the embedding and the head."""

    async def scales(self, taps: Taps) -> Tensor:
        """As `tap_scales`."""

    async def judge(self, samples: list[Tokens]) -> str | None:
        """As `judge_replies`."""

    async def taps(
        self, taps: Taps, final: bool, drafters: Sequence[torch.device], control: Control
    ) -> TapSource:
        """For drafter executors on these devices. With `final`, the head's input follows them."""


@dataclass
class LocalSource:
    pool: TargetPool
    mode: GraphMode

    async def verify(self, taps: Taps) -> None:
        pass

    async def packs(self) -> bool:
        return (await self.pool.copies()).workers[0].capabilities.packs

    async def describe(self) -> str:
        target, capabilities = (await self.pool.copies()).workers[0]
        return describe_mode(capabilities, target.devices, self.mode).text

    async def frozen(self) -> list[Target]:
        return [loaded.target for loaded in (await self.pool.copies()).workers]

    async def scales(self, taps: Taps) -> Tensor:
        executor, (target, _) = (await self.pool.copies()).members[0]
        return await executor.run(tap_scales, target, taps)

    async def judge(self, samples: list[Tokens]) -> str | None:
        executor, (target, _) = (await self.pool.copies()).members[0]

        def logits(reply: Reply) -> Tensor:
            ids = torch.tensor([reply.context], device=target.device)
            return target.logits(ids, target.new_cache(), len(reply.ids))[0]

        replies = list(map(Reply.of, samples))
        return await executor.run(judge_replies, replies, map(logits, replies))

    async def taps(
        self, taps: Taps, final: bool, drafters: Sequence[torch.device], control: Control
    ) -> TapSource:
        return await LocalTaps.on(await self.pool.copies(), taps, self.mode, final)


@dataclass
class RemoteSource:
    remote: RemoteTarget
    executors: ExecutorStack

    async def verify(self, taps: Taps) -> None:
        await self.remote.connect(taps)

    async def packs(self) -> bool:
        return True  # Each sample is a request of its own.

    async def describe(self) -> str:
        return ON_SERVER

    async def frozen(self) -> list[FrozenParts]:
        return [self.remote.parts]

    async def scales(self, taps: Taps) -> Tensor:
        remote = self.remote
        ids = await remote.executor.run(lambda: scale_tokens(remote.spec)[0].tolist())
        states = await remote.states(ids)
        return await remote.executor.run(lambda: scales_of(states[:, :-1].unbind(1)))

    async def judge(self, samples: list[Tokens]) -> str | None:
        remote, replies, last = self.remote, list(map(Reply.of, samples)), []
        for reply in replies:
            states = await remote.states(reply.context)
            last.append(await remote.executor.run(_last_layer, states, len(reply.ids)))
        return await remote.executor.run(judge_replies, replies, map(remote.parts.logits, last))

    async def taps(
        self, taps: Taps, final: bool, drafters: Sequence[torch.device], control: Control
    ) -> TapSource:
        async def hurry_when_stopped() -> None:
            await control.changed.until(lambda: control.stopping)
            await self.remote.hurry()

        places = [device for device in drafters for _ in range(READERS[device.type])]
        readers = await self.executors.start("reader", places, confined=True)
        norms = {x: await x.run(self.remote.parts.norm_on, x.device) for x in readers if final}
        source = RemoteTaps(self.remote, readers, len(drafters), norms)
        source.requests.submit(hurry_when_stopped())
        self.executors.push_async_callback(source.requests.cancel)
        return source


def _last_layer(states: Tensor, tokens: int) -> Tensor:
    return states[-tokens:, -1].clone()
