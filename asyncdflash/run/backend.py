"""All that a run asks of its target, whether that is loaded here or runs on `target.server`."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from asyncdflash.config.settings import GraphMode, Settings
from asyncdflash.data.store.tree import Tokens
from asyncdflash.eval.decoder import Decoder, EngineDecoder
from asyncdflash.planning.server_placement import server_gpus
from asyncdflash.regenerate.likelihood import ScoredReply, judge_replies
from asyncdflash.regenerate.local import LocalWriters
from asyncdflash.regenerate.writers import WriterPool
from asyncdflash.remote.backend import RemoteBackend
from asyncdflash.remote.target import RemoteTarget
from asyncdflash.runtime.executor import Executor
from asyncdflash.target.image_ids import has_images
from asyncdflash.target.model import Target
from asyncdflash.target.modes import describe_mode
from asyncdflash.target.pool import TargetPool
from asyncdflash.target.shards import FrozenParts
from asyncdflash.target.tap_scales import tap_scales
from asyncdflash.target.vision.probe import logits_with_images
from asyncdflash.train.control import Control
from asyncdflash.train.hidden_states import HiddenStatesSource, LocalHiddenStates
from asyncdflash.train.plan import Plan


class TargetBackend(Protocol):
    """The target, as regeneration, training and evaluation see it.

    `taps` are the indices of the target's layers whose hidden states the drafter reads.
    """

    def writers(self, reserved_bytes: int = 0) -> WriterPool:
        """Return the pool that generates replies, leaving `reserved_bytes` free on local GPUs."""

    def decoder(self) -> Decoder:
        """Return the speculative decoder with which evaluation measures a drafter's acceptance."""

    async def check_taps(self, taps: tuple[int, ...]) -> None:
        """Refuse a target that cannot give these hidden states. It loads none of the layers."""

    async def can_pack(self) -> bool:
        """Return whether several samples can share a row."""

    async def describe(self) -> str:
        """Return how the target runs, in words for the user."""

    async def frozen_parts(self) -> Sequence[Target | FrozenParts]:
        """Return the copies of the embedding and the LM head, which the drafter shares."""

    async def tap_scales(self, taps: tuple[int, ...]) -> Tensor:
        """Return the scales [taps * hidden] that bring the tapped channels to a common RMS."""

    async def check_authorship(self, samples: list[Tokens]) -> str | None:
        """Return a warning if the samples' replies do not look like the target's own."""

    async def hidden_state_source(
        self,
        taps: tuple[int, ...],
        plan: Plan,
        drafter_devices: Sequence[torch.device],
        control: Control,
        fp8: bool,
    ) -> HiddenStatesSource:
        """Start the source of each training row's hidden states.

        If the plan distils, the LM head's input is appended to them.
        With `fp8`, a local target computes them with FP8 matmuls.
        """


def choose_backend(settings: Settings, targets: TargetPool, data: Executor) -> TargetBackend:
    """Return the remote backend if `target.server` is set, and otherwise the local one."""
    if settings.target.server:
        remote = RemoteTarget(settings, targets, server_gpus(settings, targets.spec))
        return RemoteBackend(remote, targets.executors, settings.generate.concurrency)
    return LocalBackend(targets, data, settings.runtime.graphs)


class LocalBackend:
    """The `TargetBackend` for a target on this process's devices. It is loaded on first use."""

    def __init__(self, targets: TargetPool, data: Executor, graph_mode: GraphMode) -> None:
        self._targets = targets
        self._data = data
        self._graph_mode = graph_mode

    def writers(self, reserved_bytes: int = 0) -> WriterPool:
        return LocalWriters(self._targets, self._graph_mode, reserved_bytes)

    def decoder(self) -> Decoder:
        return EngineDecoder(self._targets, self._data)

    async def check_taps(self, taps: tuple[int, ...]) -> None:
        """Accept any taps: a loaded target can give the hidden states of every layer."""

    async def can_pack(self) -> bool:
        first_copy = (await self._targets.copies()).workers[0]
        return first_copy.capabilities.packs

    async def describe(self) -> str:
        target, capabilities = (await self._targets.copies()).workers[0]
        return describe_mode(capabilities, target.devices, self._graph_mode).text

    async def frozen_parts(self) -> list[Target]:
        return [copy.target for copy in (await self._targets.copies()).workers]

    async def tap_scales(self, taps: tuple[int, ...]) -> Tensor:
        executor, first_copy = (await self._targets.copies()).members[0]
        return await executor.run(tap_scales, first_copy.target, taps)

    async def check_authorship(self, samples: list[Tokens]) -> str | None:
        """Return a warning if the target finds the samples' replies too unlikely."""
        executor, (target, capabilities) = (await self._targets.copies()).members[0]

        def reply_logits(reply: ScoredReply) -> Tensor:
            if has_images(reply.context):
                context = np.array(reply.context)
                return logits_with_images(target, capabilities, context, len(reply.ids))
            ids = torch.tensor([reply.context], device=target.device)
            return target.logits(ids, target.new_cache(), len(reply.ids))[0]

        replies = [ScoredReply.from_sample(sample) for sample in samples]
        # `map` is lazy, so the logits are computed on the executor, one reply at a time.
        return await executor.run(judge_replies, replies, map(reply_logits, replies))

    async def hidden_state_source(
        self,
        taps: tuple[int, ...],
        plan: Plan,
        drafter_devices: Sequence[torch.device],
        control: Control,
        fp8: bool,
    ) -> HiddenStatesSource:
        copies = await self._targets.copies()
        return await LocalHiddenStates.from_targets(
            copies, taps, self._graph_mode, plan.distills, plan.context_length, fp8
        )
