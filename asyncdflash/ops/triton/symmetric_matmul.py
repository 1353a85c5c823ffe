"""A Triton kernel for matmuls whose result is known to be symmetric: it computes half of one."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK_M = 128
_BLOCK_K = 64


def symmetric_matmul(a: Tensor, b: Tensor, result: Tensor, alpha: float, beta: float) -> None:
    """Write `alpha * a @ b.mT + beta * a`, which must be symmetric, to `result` [batch, M, M].

    `a` and `b` are [batch, M, K], with the same strides. M and K are multiples of 128.
    """
    batch_size, M, K = a.shape
    stride_batch, stride_m, stride_k = a.stride()
    _symmetric_matmul_kernel[(M // _BLOCK_M, M // _BLOCK_M, batch_size)](
        a,
        b,
        result,
        alpha,
        beta,
        M,
        K,
        stride_batch,
        stride_m,
        stride_k,
        BLOCK_M=_BLOCK_M,
        BLOCK_K=_BLOCK_K,
        HAS_BETA=beta != 0,
        num_warps=4,
        num_stages=3,
    )


@triton.jit
def _symmetric_matmul_kernel(
    a_ptr,  # [batch, M, K]
    b_ptr,  # [batch, M, K]
    result_ptr,  # [batch, M, M]
    alpha,
    beta,
    M,
    K,
    stride_batch,
    stride_m,
    stride_k,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    HAS_BETA: tl.constexpr,
):
    """Compute one tile in the lower triangle of `alpha * a @ b.T + beta * a`, and mirror it."""
    pid_column = tl.program_id(0)
    pid_row = tl.program_id(1)
    if pid_column <= pid_row:
        batch = tl.program_id(2).to(tl.int64)
        offs_k = tl.arange(0, BLOCK_K)
        rows = (pid_row * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
        columns = (pid_column * BLOCK_M + tl.arange(0, BLOCK_M))[None, :]
        a_ptrs = a_ptr + batch * stride_batch + rows * stride_m + offs_k[None, :] * stride_k
        b_ptrs = b_ptr + batch * stride_batch + columns * stride_m + offs_k[:, None] * stride_k
        acc = tl.zeros([BLOCK_M, BLOCK_M], tl.float32)
        for _ in range(K // BLOCK_K):
            acc = tl.dot(tl.load(a_ptrs), tl.load(b_ptrs), acc)
            a_ptrs += BLOCK_K * stride_k
            b_ptrs += BLOCK_K * stride_k
        acc *= alpha
        if HAS_BETA:
            a_tile = tl.load(a_ptr + batch * stride_batch + rows * stride_m + columns * stride_k)
            acc += beta * a_tile
        tile = acc.to(result_ptr.dtype.element_ty)
        matrix_ptr = result_ptr + batch * M * M
        tl.store(matrix_ptr + rows * M + columns, tile)
        if pid_column < pid_row:
            tl.store(matrix_ptr + columns * M + rows, tile)
