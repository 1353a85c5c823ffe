"""A drafter executor's work: the gradient of one row, and its share of the update."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from asyncdflash import kernels
from asyncdflash.model import fp8
from asyncdflash.model.blocks import make_blocks
from asyncdflash.model.drafter import Drafter, initial_weight
from asyncdflash.model.head import Borrowed
from asyncdflash.model.loss import Loss
from asyncdflash.runtime.graphs import Graphs
from asyncdflash.runtime.handoff import Buffer
from asyncdflash.runtime.streams import Mark, Readback, SideStream
from asyncdflash.training.checkpoint import Checkpoint
from asyncdflash.training.layout import Layout
from asyncdflash.training.optimizer import Muon, Optimizer
from asyncdflash.training.plan import Plan

_CLIP = 1.0


class Metrics(NamedTuple):
    loss: float
    acceptance: float
    grad_norm: float
    applied: float


class Seat(NamedTuple):
    """A replica's place among those of its process, and that process's among all."""

    replica: int = 0
    replicas: int = 1
    rank: int = 0
    ranks: int = 1


def _add_gradient(total: Tensor, added: Mark | None, triton: bool, parameter: Tensor) -> None:
    assert parameter.grad is not None
    (kernels.add_to if triton else Tensor.add_)(total, parameter.grad)
    parameter.grad = None
    if added is not None:
        added.move()


class Learner:
    """One replica of the drafter. It holds all the weights, and the optimizer's state for a shard.

    A step is `learn` for each row, then `gather`, `measure`, `update` and `spread`, each begun only
    when all replicas have been given the one before. Within its process, a replica answers for a
    column of shards: its own, and those of the same seat in the other processes. Given a head in
    FP8, it runs its layers in FP8 too. Given `tap_scales`, it follows the tuned recipe.
    """

    def __init__(
        self,
        borrowed: Borrowed,
        plan: Plan,
        graphs: Graphs,
        seat: Seat,
        tap_scales: Tensor | None = None,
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
        if isinstance(borrowed, fp8.NarrowHead):
            fp8.convert(self._drafter.layers, fp8.Trained)
        self._trained = dict(self._drafter.named_parameters())
        self._grad_views = layout.views(self._grads)
        device, several = self._grads.device, seat.replicas > 1
        self._side = SideStream(device)
        self._added = {name: Mark(device, movable=True) for name in self._trained if several}
        for name, parameter in self._trained.items():
            hook = partial(
                _add_gradient, self._grad_views[name], self._added.get(name), graphs.flex
            )
            parameter.register_post_accumulate_grad_hook(hook)
        # The loss's four sums over this replica's rows, and its shard's squared gradient norm.
        self.sums = self._grads.new_zeros(5)

        column = layout.shards(seat.replicas * seat.ranks)[seat.replica * seat.ranks :][
            : seat.ranks
        ]
        self.column_grads = [self._grads[part] for part, _ in column]
        self.column_weights = [self._weights[part] for part, _ in column]
        self._column = slice(column[0][0].start, column[-1][0].stop)
        names = {name for _, shard in column for name in shard.shapes if several}
        self._gathered = [name for name in reversed(self._trained) if name in names]
        self._shard, shard = column[seat.rank]
        weights, grads = self._weights[self._shard], self._grads[self._shard]
        self._tap_scales = None if tap_scales is None else tap_scales.to(device)
        muon = Muon() if self._tap_scales is None else Muon.tuned(self._tap_scales)
        self.optimizer = Optimizer(
            shard, weights, grads, muon if plan.optimizer == "muon" else None, graphs
        )

        self._zero = torch.nn.Parameter(self._weights.new_zeros(()))
        self._loss = Loss(borrowed, plan.loss, self._drafter.candidate_selector, graphs.compile)
        for layer in self._drafter.layers:
            layer.forward = graphs.compile(layer.forward)
        self._run_forward = graphs.tree(self._forward)
        self._run_accumulate = graphs.capture(self._accumulate)
        self._run_update = graphs.capture(self._update)

    def start(self, weights: dict[str, Tensor] | None) -> None:
        """Begin from these weights, and new ones for any that they lack. `spread` must follow."""
        for name, master in self.optimizer.masters().items():
            given = (weights or {}).get(name)
            master.copy_(self._initial(name, master) if given is None else given)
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

    def forget(self) -> list[float]:
        """Drop the gradient of the rows since the last step; return their loss and acceptance."""
        loss, weight, right, anchors, _ = Readback(self.sums).read()
        self._grads.zero_()
        self.sums.zero_()
        return [loss / weight if weight else math.nan, 1 + right / anchors]

    def gather(self, replicas: Sequence["Learner"]) -> None:
        """Sum the column's gradient over this process's replicas, in a fixed order.

        A parameter's turn comes as soon as every backward pass has got beyond it.
        """
        device = self._grads.device
        with self._side.using():
            for name in self._gathered:
                for each in replicas:
                    each._added[name].wait(device)
                for other in replicas:
                    if other is not self:
                        self._grad_views[name].add_(other._grad_views[name].to(device))
            gathered = Mark(device)
        gathered.wait(device)

    def measure(self) -> None:
        """Take the norm of the shard's gradient, which must be complete."""
        self.sums[4] = sum(torch.dot(part, part) for part in self._grads[self._shard].split(2**30))

    def update(self, replicas: Sequence["Learner"], lr: float) -> Readback:
        """Update the shard. The result reads as `Metrics`."""
        sums = torch.stack([each.sums.to(self.sums.device) for each in replicas]).sum(0)
        return Readback(self._run_update(sums, sums.new_full((), lr)))

    def spread(self, replicas: Sequence["Learner"]) -> None:
        """Take the other columns' new weights, and begin the next step."""
        for other in replicas:
            if other is not self:
                self._weights[other._column].copy_(other._weights[other._column])
        self.sums.zero_()

    def _initial(self, name: str, like: Tensor) -> Tensor:
        """In the tuned recipe, all taps start with an equal say, and each layer adds nothing."""
        weight = initial_weight(name, like.shape, self._plan.seed, like.device)
        if self._tap_scales is None:
            return weight
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            return weight.zero_()
        return weight * self._tap_scales if name == "fc.weight" else weight

    def _forward(self, tokens: Tensor, anchors: Tensor, taps: Tensor) -> tuple[Tensor, Tensor]:
        config = self._borrowed.config
        blocks = make_blocks(config, tokens[0], tokens[1], anchors[0], anchors[1], self.graphs.flex)
        # A zero that needs a gradient makes the first layer's input like the others', so that all
        # share one compiled layer.
        slots = self._borrowed.blocks(blocks.tokens) + self._zero
        states = self._drafter(taps, slots, blocks.positions, blocks.masks)
        states = states.view(len(blocks.tokens), config.block_size, -1)
        return self._loss(states, blocks.tokens, blocks.labels, blocks.valid)

    def _accumulate(self, tokens: Tensor, anchors: Tensor, taps: Tensor) -> None:
        with torch.enable_grad():
            objective, sums = self._run_forward(tokens, anchors, taps)
        torch.autograd.backward(objective, inputs=list(self._trained.values()))
        self.sums[:4] += sums

    def _update(self, sums: Tensor, lr: Tensor) -> Tensor:
        loss, weight, right, anchors, squared_norm = sums
        norm = squared_norm.sqrt() / anchors
        # A step without anchors has no finite norm either, so warming up on one changes nothing.
        ok = norm.isfinite()
        self.optimizer.step((_CLIP / norm).clamp(max=1) / anchors, lr, ok)
        self._grads.zero_()
        return torch.stack([loss / weight, 1 + right / anchors, norm, ok.float()])
