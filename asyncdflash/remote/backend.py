"""The `TargetBackend` of `run/backend.py` for a target that runs on `target.server`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from asyncdflash.data.store.tree import Tokens
from asyncdflash.regenerate.likelihood import ScoredReply, judge_replies
from asyncdflash.remote.hidden_states import READERS_PER_DRAFTER, RemoteHiddenStates
from asyncdflash.remote.replay import ReplayDecoder
from asyncdflash.remote.target import RemoteTarget
from asyncdflash.remote.writers import RemoteWriters
from asyncdflash.runtime.executor import ExecutorStack
from asyncdflash.target.modes import ON_SERVER
from asyncdflash.target.shards import FrozenParts
from asyncdflash.target.tap_scales import calibration_tokens, channel_scales
from asyncdflash.train.control import Control
from asyncdflash.train.plan import Plan


class RemoteBackend:
    """The backend in which vLLM servers do all that a loaded target would.

    A server's hidden states are [tokens, taps + 1, hidden]: the taps, and then the last layer.
    """

    def __init__(
        self, target: RemoteTarget, executors: ExecutorStack, concurrency_per_server: int
    ) -> None:
        self._target = target
        self._executors = executors
        self._concurrency_per_server = concurrency_per_server

    def writers(self, reserved_bytes: int = 0) -> RemoteWriters:
        return RemoteWriters(self._target, self._concurrency_per_server)

    def decoder(self) -> ReplayDecoder:
        return ReplayDecoder(self._target)

    async def check_taps(self, taps: tuple[int, ...]) -> None:
        await self._target.connect(taps)

    async def can_pack(self) -> bool:
        return True  # Each sample of a row is a request of its own.

    async def describe(self) -> str:
        return ON_SERVER

    async def frozen_parts(self) -> list[FrozenParts]:
        return [self._target.parts]

    async def tap_scales(self, taps: tuple[int, ...]) -> Tensor:
        """Measure the scales [taps * hidden] of the tapped channels, on fixed random tokens."""
        target = self._target
        ids = await target.executor.run(lambda: calibration_tokens(target.spec)[0].tolist())
        states = await target.fetch_hidden_states(ids)
        return await target.executor.run(lambda: channel_scales(states[:, :-1].unbind(1)))

    async def check_authorship(self, samples: list[Tokens]) -> str | None:
        """Return a warning if the target finds the samples' replies too unlikely."""
        target = self._target
        replies = [ScoredReply.from_sample(sample) for sample in samples]
        last_layers = []
        for reply in replies:
            states = await target.fetch_hidden_states(reply.context)
            last_layers.append(await target.executor.run(_last_layer, states, len(reply.ids)))
        # `map` is lazy, so the logits are computed on the executor, one reply at a time.
        logits = map(target.parts.logits, last_layers)
        return await target.executor.run(judge_replies, replies, logits)

    async def hidden_state_source(
        self,
        taps: tuple[int, ...],
        plan: Plan,
        drafter_devices: Sequence[torch.device],
        control: Control,
        fp8: bool,
    ) -> RemoteHiddenStates:
        """Start the executors that copy the servers' hidden states to the drafters' devices."""

        async def hurry_when_stopped() -> None:
            await control.changed.until(lambda: control.stopping)
            await self._target.stop_waiting()

        devices = [
            device for device in drafter_devices for _ in range(READERS_PER_DRAFTER[device.type])
        ]
        readers = await self._executors.start("reader", devices, own_device_only=True)
        final_norms = {}
        if plan.distills:
            for reader in readers:
                final_norms[reader] = await reader.run(self._target.parts.norm_on, reader.device)
        source = RemoteHiddenStates(self._target, readers, len(drafter_devices), final_norms)
        source.requests.submit(hurry_when_stopped())
        self._executors.push_async_callback(source.requests.cancel)
        return source


def _last_layer(states: Tensor, count: int) -> Tensor:
    """Return the last layer's output [count, hidden] for the last `count` tokens.

    It is a copy, so that `states` [tokens, taps + 1, hidden] can be freed.
    """
    return states[-count:, -1].clone()
