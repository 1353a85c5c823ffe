"""Muon and AdamW on fp32 master weights, written so that an update can be replayed as a graph.

Muon is from Jordan et al. (2024), with the update size and weight decay of Liu et al. (2025,
arXiv:2502.16982). Nothing here reads a value on the host: the learning rate, the number of updates
and whether an update is applied at all are tensors.
"""

import math
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from asyncdflash.drafter.parameters import ParameterSpec
from asyncdflash.ops import kernels
from asyncdflash.runtime.graphs import Graphs
from asyncdflash.train.flat_params import FlatLayout

# One Newton-Schulz iteration maps each singular value s to A·s + B·s³ + C·s⁵.
_A = 3.4445
_B = -4.775
_C = 2.0315
# The sides of a matrix must be multiples of this for the symmetric matmul kernel.
_KERNEL_TILE = 128
# The number of elements that are orthogonalised at once, which bounds the scratch memory.
_ORTHOGONALISE_BATCH_ELEMENTS = 2**26
# Early in a run, the weights' moving average spans only about this share of the updates so far.
_EARLY_AVERAGED_SHARE = 1 / 4


@dataclass(frozen=True, kw_only=True)
class AdamWConfig:
    """AdamW's hyperparameters. It is used without weight decay."""

    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8


@dataclass(frozen=True, kw_only=True)
class MuonConfig:
    """Muon's hyperparameters. The defaults are the published ones, and `tuned` gives ours.

    Attributes:
        initial_momentum: The lower bound of the momentum, which holds in the first updates.
        final_momentum: The upper bound of the momentum, which a long run reaches.
        momentum_ramp: Between those bounds, the momentum of update n is 1 - momentum_ramp / √n.
        update_rms: The root mean square of an update at a learning rate of 1. It is about
            AdamW's, so that the two optimizers can share a learning rate.
        adamw_lr_share: The share of the learning rate for the parameters that are left to AdamW.
    """

    initial_momentum: float = 0.95
    final_momentum: float = 0.95
    momentum_ramp: float = 6
    update_rms: float = 0.2
    adamw_lr_share: float = 0.5

    @classmethod
    def tuned(cls) -> "MuonConfig":
        """Return the config for `train.tuned`, whose momentum starts lower and rises."""
        return cls(initial_momentum=0.8)

    def dampening_at(self, update_count: Tensor) -> Tensor:
        """Return 1 - momentum for this update: the new gradient's weight in the moving average."""
        dampening = self.momentum_ramp * update_count.rsqrt()
        return dampening.clamp(1 - self.final_momentum, 1 - self.initial_momentum)


def orthogonalise(matrices: Tensor, triton: bool = False) -> Tensor:
    """Bring the singular values of `matrices` [count, rows, columns] near 1, as Muon does.

    These are five Newton-Schulz iterations, taken two at a time on the Gram matrix. They run in
    the dtype of the input: torch's Muon always iterates in bf16, whose rounding would make the
    loss curve depend on the device layout. `triton` allows our kernel for symmetric results.
    """
    _, rows, columns = matrices.shape
    if rows > columns:
        return orthogonalise(matrices.mT, triton).mT
    is_tiled = rows % _KERNEL_TILE == 0 and columns % _KERNEL_TILE == 0
    use_kernel = triton and is_tiled and matrices.dtype == torch.bfloat16
    symmetric_matmul = kernels.matmul_symmetric if use_kernel else _matmul_transposed

    def iteration_factor(gram: Tensor) -> Tensor:
        """Return A·I + B·gram + C·gram², by which one iteration multiplies.

        All polynomials of one Gram matrix commute, so a matmul of two is symmetric.
        """
        factor = symmetric_matmul(gram, gram, times=_C, plus=_B)
        factor.diagonal(dim1=1, dim2=2).add_(_A)
        return factor

    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    result: Tensor = matrices / norms.clamp(min=1e-7)
    # A third iteration on one Gram matrix would magnify bf16's rounding too much.
    for iterations in (2, 2, 1):
        gram = symmetric_matmul(result, result)
        factor = iteration_factor(gram)
        if iterations == 2:
            # The second iteration's Gram matrix is factor @ gram @ factor.
            factor = symmetric_matmul(
                iteration_factor(symmetric_matmul(symmetric_matmul(factor, gram), factor)), factor
            )
        result = factor @ result
    return result


def _matmul_transposed(left: Tensor, right: Tensor, times: float = 1, plus: float = 0) -> Tensor:
    """Return `times * left @ right.mT + plus * left`, for batches of matrices."""
    addend = left if plus else left.new_empty(())
    return torch.baddbmm(addend, left, right.mT, beta=plus, alpha=times)


def _nesterov_momentum(
    grad: Tensor,
    momentum: Tensor,
    direction: Tensor,
    grad_scale: Tensor,
    is_finite: Tensor,
    dampening: Tensor,
) -> None:
    """Fold the scaled gradient into `momentum`, and write the Nesterov update into `direction`.

    The first three are flat [n], and the others scalars. `dampening` is the new gradient's weight
    in the moving average. Unless `is_finite`, `momentum` stays as it is.
    """
    grad = torch.where(is_finite, grad * grad_scale, momentum)
    momentum.lerp_(grad, dampening)
    direction.copy_(momentum.lerp(grad, dampening))


def _descend(master: Tensor, direction: Tensor, lr: Tensor, weight_decay: Tensor) -> None:
    """Move the weights `master` [n] against `direction` [n], with decoupled weight decay."""
    master.sub_(direction.addcmul(master, weight_decay) * lr)


def _adam_update(
    master: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    grad_scale: Tensor,
    is_finite: Tensor,
    lr: Tensor,
    update_count: Tensor,
    config: AdamWConfig,
) -> None:
    """Take one Adam step on the weights `master`, in place.

    The first four are flat [n], and the other tensors scalars. Unless `is_finite`, the two
    moments stay as they are, and the caller gives an `lr` of 0.
    """
    grad = grad * grad_scale
    exp_avg.lerp_(torch.where(is_finite, grad, exp_avg), 1 - config.beta1)
    exp_avg_sq.lerp_(torch.where(is_finite, grad * grad, exp_avg_sq), 1 - config.beta2)
    denominator = (exp_avg_sq / (1 - config.beta2**update_count)).sqrt() + config.eps
    master.sub_(exp_avg / (1 - config.beta1**update_count) / denominator * lr)


@dataclass(eq=False)
class Optimizer:
    """An optimizer of the flat `weights` [n] that `layout` describes, from the flat `grads` [n].

    With `muon`, the projection matrices take Muon's update, and the other parameters AdamW's.
    Without it, all take AdamW's. Only Muon applies weight decay.

    With `averaged_steps`, it also keeps an exponential moving average of the weights, over about
    that many updates. Training never reads the average.
    """

    layout: FlatLayout
    specs: dict[str, ParameterSpec]
    weights: Tensor
    grads: Tensor
    muon: MuonConfig | None
    adamw: AdamWConfig
    graphs: Graphs
    averaged_steps: int = 0

    def __post_init__(self) -> None:
        muon_shapes = {}
        adamw_shapes = {}
        for name, shape in self.layout.shapes.items():
            if self.muon and self.specs[name].muon:
                muon_shapes[name] = shape
            else:
                adamw_shapes[name] = shape
        # In the flat tensors, Muon's parameters come first.
        self._muon_layout = FlatLayout(muon_shapes)
        self._adamw_layout = FlatLayout(adamw_shapes)
        self._master = torch.zeros_like(self.grads)
        self._first_moment = torch.zeros_like(self.grads)
        self._second_moment = self.grads.new_zeros(self._adamw_layout.size)
        self._average = torch.zeros_like(self.grads) if self.averaged_steps else None
        self.update_count = self.grads.new_zeros(())
        self._nesterov_momentum = self.graphs.fuse(_nesterov_momentum)
        self._descend = self.graphs.fuse(_descend)
        self._adam_update = self.graphs.fuse(_adam_update)

    def masters(self) -> dict[str, Tensor]:
        """Return views of the fp32 master weights, by parameter name."""
        return self.layout.views(self._master)

    def state(self) -> dict[str, Tensor]:
        """Return views of the master weights, the moments and any average, by checkpoint name.

        A name such as "first/fc.weight" is the same however the parameters are sharded.
        """
        views_by_kind = {
            "master": self.masters(),
            "first": self.layout.views(self._first_moment),
            "second": self._adamw_layout.views(self._second_moment),
        }
        if self._average is not None:
            views_by_kind["average"] = self.layout.views(self._average)
        return {
            f"{kind}/{name}": view
            for kind, views in views_by_kind.items()
            for name, view in views.items()
        }

    def start_average(self) -> None:
        """Set the moving average, if there is one, to the master weights."""
        if self._average is not None:
            self._average.copy_(self._master)

    def copy_masters_to_weights(self) -> None:
        self.weights.copy_(self._master)

    def step(self, grad_scale: Tensor, lr: Tensor, weight_decay: Tensor, is_finite: Tensor) -> None:
        """Update the weights from `grads * grad_scale`. All arguments are scalar tensors.

        Unless the gradient `is_finite`, neither the weights nor the optimizer's state change.
        """
        self.update_count.add_(is_finite)
        lr = lr * is_finite
        update_count = self.update_count.clamp(min=1)
        muon_size = self._muon_layout.size
        if self.muon and muon_size:
            # The low-precision weights are about to be rewritten, so they serve as scratch memory.
            direction = self.weights[:muon_size]
            self._nesterov_momentum(
                self.grads[:muon_size],
                self._first_moment[:muon_size],
                direction,
                grad_scale,
                is_finite,
                self.muon.dampening_at(update_count),
            )
            self._apply_input_scales(direction)
            self._orthogonalise(direction, self.muon.update_rms)
            self._apply_input_scales(direction)
            self._descend(self._master[:muon_size], direction, lr, weight_decay)
        if self._adamw_layout.size:
            self._adam_update(
                self._master[muon_size:],
                self.grads[muon_size:],
                self._first_moment[muon_size:],
                self._second_moment,
                grad_scale,
                is_finite,
                lr * self.muon.adamw_lr_share if self.muon else lr,
                update_count,
                self.adamw,
            )
        if self._average is not None:
            span = (_EARLY_AVERAGED_SHARE * update_count).clamp(1, self.averaged_steps)
            self._average.lerp_(self._master, is_finite / span)
        self.copy_masters_to_weights()

    def _apply_input_scales(self, direction: Tensor) -> None:
        """Multiply each matrix's columns in the flat `direction` by its `input_scales`, if any.

        Done before and after orthogonalising, this makes the matrix learn as it would if its
        inputs had been multiplied by those scales.
        """
        for name, matrix in self._muon_layout.views(direction).items():
            scales = self.specs[name].input_scales
            if scales is not None:
                matrix.mul_(scales)

    def _orthogonalise(self, direction: Tensor, update_rms: float) -> None:
        """Orthogonalise each matrix of the flat `direction` in place, and scale it to `update_rms`.

        Matrices of one shape are neighbours, so they are taken in batches.
        """
        start = 0
        for shape, same_shapes in groupby(self._muon_layout.shapes.values()):
            stop = start + shape.numel() * len(list(same_shapes))
            matrices = direction[start:stop].view(-1, *shape)
            batch_size = max(1, _ORTHOGONALISE_BATCH_ELEMENTS // shape.numel())
            for batch in matrices.split(batch_size):
                orthogonal = orthogonalise(batch, self.graphs.triton)
                # An orthogonal matrix has a root mean square of 1 / √(its longer side).
                torch.mul(orthogonal, update_rms * math.sqrt(max(shape)), out=batch)
            start = stop
