"""Muon's orthogonalisation: five Newton-Schulz steps, taken two at a time on the Gram matrix."""

import torch
from torch import Tensor

from asyncdflash.ops import kernels


def orthogonalise(matrices: Tensor, triton: bool = False) -> Tensor:
    """Bring the singular values of each [count, rows, columns] near 1, in the dtype given.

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
    return torch.baddbmm(
        left if plus else left.new_empty(()), left, right.mT, beta=plus, alpha=times
    )
