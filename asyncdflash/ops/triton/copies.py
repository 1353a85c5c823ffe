"""Triton kernels that only move memory. Their tensors are contiguous."""

import triton
import triton.language as tl
from torch import Tensor

_SIDE = 128
_RUN = 4096


def transpose(matrix: Tensor, scales: Tensor | None, result: Tensor) -> None:
    rows, columns = matrix.shape
    grid = triton.cdiv(rows, _SIDE), triton.cdiv(columns, _SIDE)
    _transpose[grid](matrix, scales, result, rows, columns, _SIDE, num_warps=8)


def add(total: Tensor, part: Tensor) -> None:
    _add[(triton.cdiv(part.numel(), _RUN),)](total, part, part.numel(), _RUN, num_warps=8)


@triton.jit
def _transpose(matrix, scales, result, rows, columns, SIDE: tl.constexpr):
    row = (tl.program_id(0).to(tl.int64) * SIDE + tl.arange(0, SIDE))[:, None]
    column = (tl.program_id(1).to(tl.int64) * SIDE + tl.arange(0, SIDE))[None, :]
    inside = (row < rows) & (column < columns)
    tile = tl.load(matrix + row * columns + column, inside)
    if scales is not None:
        tile = (tile.to(tl.float32) * tl.load(scales + row, row < rows)).to(tile.dtype)
    tl.store(result + column * rows + row, tile, inside)


@triton.jit
def _add(total, part, size, RUN: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * RUN + tl.arange(0, RUN)
    tl.store(total + at, tl.load(total + at, at < size) + tl.load(part + at, at < size), at < size)
