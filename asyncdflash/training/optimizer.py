"""Muon and AdamW on fp32 master weights, written so that an update can be replayed as a graph.

Nothing here reads a value on the host: the learning rate, the step count and whether the step
counts at all are tensors.
"""

import math
from collections.abc import Callable
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from asyncdflash.training.layout import Layout, is_projection

_MOMENTUM = 0.95
_BETAS = (0.9, 0.999)
# Elements that are orthogonalised at once, which bounds the scratch memory.
_BATCH = 2**28


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each [count, rows, columns] near 1, in the dtype given.

    Torch's Muon always iterates in bf16, whose rounding would make the curve depend on the layout.
    """
    tall = matrices.shape[1] > matrices.shape[2]
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x: Tensor = matrices / norms.clamp(min=1e-7)
    for _ in range(5):
        gram = x.mT @ x if tall else x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, *((x, factor) if tall else (factor, x)), beta=3.4445)
    return x


def _look_ahead(grad: Tensor, first: Tensor, direction: Tensor, scale: Tensor, ok: Tensor) -> None:
    """Nesterov momentum."""
    grad = torch.where(ok, grad * scale, first)
    first.lerp_(grad, 1 - _MOMENTUM)
    direction.copy_(grad.lerp(first, _MOMENTUM))


def _descend(master: Tensor, direction: Tensor, rate: Tensor) -> None:
    master.sub_(direction.float() * rate)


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
    spread = (second / (1 - _BETAS[1] ** count)).sqrt() + 1e-8
    _descend(master, first / (1 - _BETAS[0] ** count) / spread, rate)


class Optimizer:
    """Updates the stretch of flat `weights` that `layout` describes, from its flat `grads`.

    With `muon`, projections take Muon's step, scaled to the size of AdamW's, and the rest AdamW's
    at half the rate. There is no weight decay.
    """

    def __init__(
        self,
        layout: Layout,
        weights: Tensor,
        grads: Tensor,
        muon: bool,
        compile: Callable[[Any], Any] = lambda function: function,
    ) -> None:
        self._layout = layout
        self._weights = weights
        self._grads = grads
        self._matrices = Layout(
            {n: s for n, s in layout.shapes.items() if muon and is_projection(n, s)}
        )
        self._rest = Layout(dict(list(layout.shapes.items())[len(self._matrices.shapes) :]))
        self._adam_share = 0.5 if muon else 1.0
        self._master = torch.zeros_like(grads)
        self._first = torch.zeros_like(grads)
        self._second = grads.new_zeros(self._rest.size)
        self.count = grads.new_zeros(())
        self._look_ahead, self._descend, self._adam = map(compile, (_look_ahead, _descend, _adam))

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
        rate, split = lr * ok, self._matrices.size
        master, grads, first = (
            (x[:split], x[split:]) for x in (self._master, self._grads, self._first)
        )
        if split:
            # The weights are about to be written anew, so they lend their memory.
            direction = self._weights[:split]
            self._look_ahead(grads[0], first[0], direction, scale, ok)
            self._orthogonalise(direction)
            self._descend(master[0], direction, rate)
        if self._rest.size:
            state = (master[1], grads[1], first[1], self._second)
            self._adam(*state, scale, ok, rate * self._adam_share, self.count.clamp(min=1))
        self.publish()

    def _orthogonalise(self, direction: Tensor) -> None:
        start = 0
        for shape, alike in groupby(self._matrices.shapes.values()):
            stop = start + shape.numel() * len(list(alike))
            for batch in (
                direction[start:stop].view(-1, *shape).split(max(1, _BATCH // shape.numel()))
            ):
                torch.mul(orthogonalise(batch), 0.2 * math.sqrt(max(shape)), out=batch)
            start = stop
