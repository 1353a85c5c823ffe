"""Muon and AdamW on fp32 master weights, written so that an update can be replayed as a graph.

Nothing here reads a value on the host: the learning rate, the step count and whether the step
counts at all are tensors.
"""

import math
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from asyncdflash.drafter.parameters import ParameterSpec
from asyncdflash.ops import kernels
from asyncdflash.runtime.graphs import Graphs
from asyncdflash.train.flat_params import FlatLayout

_BETAS = (0.9, 0.999)
# Elements that are orthogonalised at once, which bounds the scratch memory.
_BATCH = 2**26
# The root mean square of Muon's step, at a rate of 1. It is about that of AdamW's.
_STEP = 0.2


class Muon(NamedTuple):
    """As published, by default. `tuned` gives ours.

    The dampening, one minus the momentum, falls with the root of the step to 0.05.
    """

    first_dampening: float = 0.05

    @classmethod
    def tuned(cls) -> "Muon":
        return cls(0.2)

    def dampening_at(self, count: Tensor) -> Tensor:
        return (6 * count.rsqrt()).clamp(0.05, self.first_dampening)


def orthogonalise(matrices: Tensor, triton: bool = False) -> Tensor:
    """Bring the singular values of each [count, rows, columns] near 1, in the dtype given.

    These are five Newton-Schulz steps, taken two at a time on the Gram matrix.
    Torch's Muon always iterates in bf16, whose rounding would make the curve depend on the layout.
    """
    _, rows, columns = matrices.shape
    if rows > columns:
        return orthogonalise(matrices.mT, triton).mT
    suits = (matrices.dtype, rows % 128, columns % 128) == (torch.bfloat16, 0, 0)
    symmetric = kernels.symmetric if triton and suits else _product

    def step(gram: Tensor) -> Tensor:
        """What one step multiplies by. It is a polynomial of `gram`, so all such commute."""
        factor = symmetric(gram, gram, times=2.0315, plus=-4.775)
        factor.diagonal(dim1=1, dim2=2).add_(3.4445)
        return factor

    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x: Tensor = matrices / norms.clamp(min=1e-7)
    # A third step on one Gram matrix would magnify bf16's rounding too much.
    for twice in (True, True, False):
        gram = symmetric(x, x)
        factor = step(gram)
        if twice:
            factor = symmetric(step(symmetric(symmetric(factor, gram), factor)), factor)
        x = factor @ x
    return x


def _product(left: Tensor, right: Tensor, times: float = 1, plus: float = 0) -> Tensor:
    added = left if plus else left.new_empty(())
    return torch.baddbmm(added, left, right.mT, beta=plus, alpha=times)


def _nesterov(
    grad: Tensor, first: Tensor, direction: Tensor, scale: Tensor, ok: Tensor, dampening: Tensor
) -> None:
    grad = torch.where(ok, grad * scale, first)
    first.lerp_(grad, dampening)
    direction.copy_(first.lerp(grad, dampening))


def _descend(master: Tensor, direction: Tensor, rate: Tensor, decay: Tensor) -> None:
    master.sub_(direction.addcmul(master, decay) * rate)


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


@dataclass(eq=False)
class Optimizer:
    """Updates the flat `weights` that `layout` describes, from its flat `grads`.

    With `muon`, projections take Muon's step, scaled to the size of AdamW's, and the rest AdamW's
    at half the rate. AdamW has no weight decay.
    """

    layout: FlatLayout
    specs: dict[str, ParameterSpec]
    weights: Tensor
    grads: Tensor
    muon: Muon | None
    graphs: Graphs

    def __post_init__(self) -> None:
        shapes = self.layout.shapes
        matrices = {x: shapes[x] for x in shapes if self.muon and self.specs[x].muon}
        self._matrices = FlatLayout(matrices)
        self._rest = FlatLayout({x: shapes[x] for x in shapes if x not in matrices})
        self._master = torch.zeros_like(self.grads)
        self._first = torch.zeros_like(self.grads)
        self._second = self.grads.new_zeros(self._rest.size)
        self.count = self.grads.new_zeros(())
        self._nesterov = self.graphs.fuse(_nesterov)
        self._descend = self.graphs.fuse(_descend)
        self._adam = self.graphs.fuse(_adam)

    def masters(self) -> dict[str, Tensor]:
        return self.layout.views(self._master)

    def state(self) -> dict[str, Tensor]:
        """Views of all that it keeps, named by kind and parameter, whatever the sharding."""
        kinds = {
            "master": self.masters(),
            "first": self.layout.views(self._first),
            "second": self._rest.views(self._second),
        }
        return {f"{kind}/{name}": view for kind in kinds for name, view in kinds[kind].items()}

    def publish(self) -> None:
        """Set the weights from the masters."""
        self.weights.copy_(self._master)

    def step(self, scale: Tensor, lr: Tensor, decay: Tensor, ok: Tensor) -> None:
        """Update from the gradient times `scale`, with this weight decay. Only if `ok`."""
        self.count.add_(ok)
        rate, split, count = lr * ok, self._matrices.size, self.count.clamp(min=1)
        if (muon := self.muon) and split:
            # The weights are about to be written anew, so their memory is free.
            direction = self.weights[:split]
            grads, first = self.grads[:split], self._first[:split]
            self._nesterov(grads, first, direction, scale, ok, muon.dampening_at(count))
            self._scale_inputs(direction)
            self._orthogonalise(direction)
            self._scale_inputs(direction)
            self._descend(self._master[:split], direction, rate, decay)
        if self._rest.size:
            state = (self._master[split:], self.grads[split:], self._first[split:], self._second)
            self._adam(*state, scale, ok, rate / 2 if muon else rate, count)
        self.publish()

    def _scale_inputs(self, direction: Tensor) -> None:
        for name, view in self._matrices.views(direction).items():
            if (scales := self.specs[name].input_scales) is not None:
                view.mul_(scales)

    def _orthogonalise(self, direction: Tensor) -> None:
        start = 0
        for shape, alike in groupby(self._matrices.shapes.values()):
            stop = start + shape.numel() * len(list(alike))
            matrices = direction[start:stop].view(-1, *shape)
            for batch in matrices.split(max(1, _BATCH // shape.numel())):
                steps = orthogonalise(batch, self.graphs.triton)
                torch.mul(steps, _STEP * math.sqrt(max(shape)), out=batch)
            start = stop
