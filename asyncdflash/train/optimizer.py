"""Muon and AdamW on fp32 master weights, written so that an update can be replayed as a graph.

Nothing here reads a value on the host: the learning rate, the step count and whether the step
counts at all are tensors.
"""

import math
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from asyncdflash.drafter.parameters import ParameterSpec
from asyncdflash.runtime.graphs import Graphs
from asyncdflash.train.flat_params import FlatLayout
from asyncdflash.train.newton_schulz import orthogonalise

_BETAS = (0.9, 0.999)
# Elements that are orthogonalised at once, which bounds the scratch memory.
_BATCH = 2**26


class Muon(NamedTuple):
    """As published, by default. `tuned` gives ours.

    The dampening, one minus the momentum, falls with the root of the step to 0.05.
    """

    first_dampening: float = 0.05
    weight_decay: float = 0

    @classmethod
    def tuned(cls) -> "Muon":
        return cls(0.2, 0.1)

    def dampening_at(self, count: Tensor) -> Tensor:
        return (6 * count.rsqrt()).clamp(0.05, self.first_dampening)


def _nesterov(
    grad: Tensor, first: Tensor, direction: Tensor, scale: Tensor, ok: Tensor, dampening: Tensor
) -> None:
    grad = torch.where(ok, grad * scale, first)
    first.lerp_(grad, dampening)
    direction.copy_(first.lerp(grad, dampening))


def _descend(master: Tensor, direction: Tensor, rate: Tensor, decay: float) -> None:
    master.sub_(direction.add(master, alpha=decay) * rate)


def _adam(
    master: Tensor,
    grad: Tensor,
    first: Tensor,
    second: Tensor,
    scale: Tensor,
    ok: Tensor,
    rate: Tensor,
    count: Tensor,
) -> None:
    grad = grad * scale
    first.lerp_(torch.where(ok, grad, first), 1 - _BETAS[0])
    second.lerp_(torch.where(ok, grad * grad, second), 1 - _BETAS[1])
    denominator = (second / (1 - _BETAS[1] ** count)).sqrt() + 1e-8
    master.sub_(first / (1 - _BETAS[0] ** count) / denominator * rate)


class Optimizer:
    """Updates the flat `weights` that `layout` describes, from its flat `grads`.

    With `muon`, projections take Muon's step, scaled to the size of AdamW's, and the rest AdamW's
    at half the rate. AdamW has no weight decay.
    """

    def __init__(
        self,
        layout: FlatLayout,
        specs: dict[str, ParameterSpec],
        weights: Tensor,
        grads: Tensor,
        muon: Muon | None,
        graphs: Graphs,
    ) -> None:
        self._layout = layout
        self._specs = specs
        self._weights = weights
        self._grads = grads
        self._muon = muon
        self._triton = graphs.triton
        self._matrices = FlatLayout(
            {n: s for n, s in layout.shapes.items() if muon and specs[n].muon}
        )
        self._rest = FlatLayout(dict(list(layout.shapes.items())[len(self._matrices.shapes) :]))
        self._master = torch.zeros_like(grads)
        self._first = torch.zeros_like(grads)
        self._second = grads.new_zeros(self._rest.size)
        self.count = grads.new_zeros(())
        self._nesterov = graphs.fuse(_nesterov)
        self._descend = graphs.fuse(_descend)
        self._adam = graphs.fuse(_adam)

    def masters(self) -> dict[str, Tensor]:
        return self._layout.views(self._master)

    def state(self) -> dict[str, Tensor]:
        """Views of all that it keeps, named by kind and parameter, whatever the sharding."""
        kinds = {
            "master": self.masters(),
            "first": self._layout.views(self._first),
            "second": self._rest.views(self._second),
        }
        return {f"{kind}/{name}": view for kind in kinds for name, view in kinds[kind].items()}

    def publish(self) -> None:
        """Set the weights from the masters."""
        self._weights.copy_(self._master)

    def step(self, scale: Tensor, lr: Tensor, ok: Tensor) -> None:
        """Update from the gradient times `scale`. Unless `ok`, nothing changes."""
        self.count.add_(ok)
        rate, split, count = lr * ok, self._matrices.size, self.count.clamp(min=1)
        master, grads, first = (
            (x[:split], x[split:]) for x in (self._master, self._grads, self._first)
        )
        if (muon := self._muon) and split:
            # The weights are about to be written anew, so their memory is free.
            direction = self._weights[:split]
            self._nesterov(grads[0], first[0], direction, scale, ok, muon.dampening_at(count))
            self._scale_inputs(direction)
            self._orthogonalise(direction)
            self._scale_inputs(direction)
            self._descend(master[0], direction, rate, muon.weight_decay)
        if self._rest.size:
            state = (master[1], grads[1], first[1], self._second)
            self._adam(*state, scale, ok, rate / 2 if muon else rate, count)
        self.publish()

    def _scale_inputs(self, direction: Tensor) -> None:
        for name, view in self._matrices.views(direction).items():
            if (scales := self._specs[name].input_scales) is not None:
                view.mul_(scales)

    def _orthogonalise(self, direction: Tensor) -> None:
        start = 0
        for shape, alike in groupby(self._matrices.shapes.values()):
            stop = start + shape.numel() * len(list(alike))
            for batch in (
                direction[start:stop].view(-1, *shape).split(max(1, _BATCH // shape.numel()))
            ):
                size = 0.2 * math.sqrt(max(shape))
                torch.mul(orthogonalise(batch, self._triton), size, out=batch)
            start = stop
