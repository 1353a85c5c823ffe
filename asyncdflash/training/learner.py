"""A drafter executor's work: the gradient of one row, and its share of the update."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from asyncdflash.model.blocks import make_blocks
from asyncdflash.model.drafter import Drafter
from asyncdflash.model.head import Borrowed
from asyncdflash.model.loss import Loss
from asyncdflash.runtime.graphs import Graphs
from asyncdflash.runtime.handoff import Buffer, Readback
from asyncdflash.training.checkpoint import Checkpoint
from asyncdflash.training.layout import Layout
from asyncdflash.training.optimizer import Optimizer
from asyncdflash.training.plan import Plan

_CLIP = 1.0


class Metrics(NamedTuple):
    loss: float
    acceptance: float
    grad_norm: float
    applied: float


def _initial(name: str, shape: torch.Size, seed: int) -> Tensor:
    """Drawn on the CPU by name, so that every layout starts from the same drafter."""
    if len(shape) == 1:
        return torch.ones(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    bound = 0.02 * 3**0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


class Learner:
    """One replica of the drafter. It holds all the weights, and the optimizer's state for a shard.

    A step is `learn` for each row, then `gather`, `update` and `spread`, each begun only when all
    replicas have ended the one before.
    """

    def __init__(
        self, borrowed: Borrowed, plan: Plan, graphs: Graphs, rank: int, count: int
    ) -> None:
        self._borrowed = borrowed
        self._plan = plan
        self.graphs = graphs
        self._drafter = Drafter(borrowed.config)
        layout = Layout.of(self._drafter.shapes())
        self.parameters = layout.size
        self._weights = borrowed.head.new_zeros(layout.size)
        self._grads = borrowed.head.new_zeros(layout.size, dtype=torch.float32)
        self._drafter.adopt(layout.views(self._weights))
        self._trained = [self._drafter.get_parameter(name) for name in layout.shapes]
        self._grad_views = list(layout.views(self._grads).values())
        # The loss's four sums over this replica's rows, and its shard's squared gradient norm.
        self._sums = self._grads.new_zeros(5)

        self._shard, shard = layout.shards(count)[rank]
        weights, grads = self._weights[self._shard], self._grads[self._shard]
        self.optimizer = Optimizer(shard, weights, grads, plan.optimizer == "muon", graphs.compile)

        self._zero = torch.nn.Parameter(self._weights.new_zeros(()))
        self._loss = Loss(borrowed, plan.loss)
        self._loss.chunk = graphs.compile(self._loss.chunk)  # type: ignore[method-assign]
        for layer in self._drafter.layers:
            layer.forward = graphs.compile(layer.forward)
        self._run_forward = graphs.tree(self._forward)
        self._run_accumulate = graphs.capture(self._accumulate)
        self._run_update = graphs.capture(self._update)

    def start(self, weights: dict[str, Tensor] | None) -> None:
        """Begin from these weights, or else from random ones. `spread` must follow."""
        for name, master in self.optimizer.masters().items():
            master.copy_(
                weights[name] if weights else _initial(name, master.shape, self._plan.seed)
            )
        self.optimizer.publish()

    def resume(self, checkpoint: Checkpoint) -> None:
        """`spread` must follow."""
        stored = dict(checkpoint.tensors())
        for name, view in self.optimizer.state().items():
            view.copy_(stored[name])
        self.optimizer.count.fill_(checkpoint.updates)
        self.optimizer.publish()

    def snapshot(self, host: dict[str, Tensor]) -> int:
        """Copy the shard's state into `host`, and return the number of updates so far."""
        for name, view in self.optimizer.state().items():
            host[name].copy_(view)
        return int(self.optimizer.count)

    def make_buffer(self) -> Buffer:
        """A place for one row's taps."""
        return Buffer(self._weights.new_zeros(self._plan.row_length, self._drafter.fc.in_features))

    def warm_up(self, tokens: Tensor, anchors: Tensor, buffer: Buffer) -> None:
        """Rehearse a step on a row without anchors, which changes nothing."""

        def rehearse() -> None:
            self.learn(tokens, anchors, buffer)
            self.update([self], lr=0)

        self.graphs.warm_up(rehearse)

    def learn(self, tokens: Tensor, anchors: Tensor, buffer: Buffer) -> None:
        """Add one row's gradient, from the taps in `buffer`."""
        with buffer.turn(self._grads.device) as taps:
            self._run_accumulate(tokens, anchors, taps)

    def gather(self, replicas: Sequence["Learner"]) -> None:
        """Sum the shard's gradient over the replicas, in a fixed order."""
        grads = self._grads[self._shard]
        for other in replicas:
            if other is not self:
                grads.add_(other._grads[self._shard].to(grads.device))
        self._sums[4] = sum(torch.dot(part, part) for part in grads.split(2**30))

    def update(self, replicas: Sequence["Learner"], lr: float) -> Readback:
        """Update the shard. The result reads as `Metrics`."""
        sums = torch.stack([each._sums.to(self._sums.device) for each in replicas]).sum(0)
        return Readback(self._run_update(sums, sums.new_full((), lr)))

    def spread(self, replicas: Sequence["Learner"]) -> None:
        """Take the other shards' new weights, and begin the next step."""
        for other in replicas:
            if other is not self:
                self._weights[other._shard].copy_(other._weights[other._shard])
        self._sums.zero_()

    def _forward(
        self, tokens: Tensor, anchors: Tensor, taps: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        config = self._borrowed.config
        blocks = make_blocks(config, tokens[0], tokens[1], anchors[0], anchors[1], self.graphs.flex)
        # A zero that needs a gradient makes the first layer's input like the others', so that all
        # share one compiled layer.
        slots = self._borrowed.blocks(blocks.tokens) + self._zero
        states = self._drafter(taps, slots, blocks.positions, blocks.mask)
        states = states.view(len(blocks.tokens), config.block_size, -1)
        gradient, sums = self._loss(states.detach(), blocks.labels, blocks.valid)
        return states, gradient, sums

    def _accumulate(self, tokens: Tensor, anchors: Tensor, taps: Tensor) -> None:
        with torch.enable_grad():
            states, gradient, sums = self._run_forward(tokens, anchors, taps)
        grads = torch.autograd.grad(states, self._trained, gradient)
        for total, grad in zip(self._grad_views, grads, strict=True):
            total.add_(grad)
        self._sums[:4] += sums

    def _update(self, sums: Tensor, lr: Tensor) -> Tensor:
        loss, weight, right, anchors, squared_norm = sums
        norm = squared_norm.sqrt() / anchors
        # A step without anchors has no finite norm either, so warming up on one changes nothing.
        ok = norm.isfinite()
        self.optimizer.step((_CLIP / norm).clamp(max=1) / anchors, lr, ok)
        self._grads.zero_()
        return torch.stack([loss / weight, 1 + right / anchors, norm, ok.float()])
