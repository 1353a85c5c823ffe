"""A Triton kernel for matrix products that are known to be symmetric: it computes half of one."""

import triton
import triton.language as tl
from torch import Tensor

_SIDE, _DEPTH = 128, 64


def multiply(left: Tensor, right: Tensor, result: Tensor, times: float, plus: float) -> None:
    count, rows, inner = left.shape
    _multiply[(rows // _SIDE, rows // _SIDE, count)](
        left, right, result, times, plus, rows, inner, *left.stride(), _SIDE, _DEPTH, plus != 0,
        num_warps=4, num_stages=3,
    )  # fmt: skip


@triton.jit
def _multiply(
    left, right, result, times, plus, rows, inner, between, down, across,
    SIDE: tl.constexpr, DEPTH: tl.constexpr, ADDS: tl.constexpr,
):  # fmt: skip
    if tl.program_id(0) <= tl.program_id(1):
        matrix, deep = tl.program_id(2).to(tl.int64), tl.arange(0, DEPTH)
        row = (tl.program_id(1) * SIDE + tl.arange(0, SIDE))[:, None]
        column = (tl.program_id(0) * SIDE + tl.arange(0, SIDE))[None, :]
        first = left + matrix * between + row * down + deep[None, :] * across
        second = right + matrix * between + column * down + deep[:, None] * across
        tile = tl.zeros([SIDE, SIDE], tl.float32)
        for _ in range(inner // DEPTH):
            tile = tl.dot(tl.load(first), tl.load(second), tile)
            first += DEPTH * across
            second += DEPTH * across
        tile *= times
        if ADDS:
            tile += plus * tl.load(left + matrix * between + row * down + column * across)
        rounded, square = tile.to(result.dtype.element_ty), result + matrix * rows * rows
        tl.store(square + row * rows + column, rounded)
        if tl.program_id(0) < tl.program_id(1):
            tl.store(square + column * rows + row, rounded)
