"""A Triton kernel that transposes a contiguous matrix, and can scale its rows."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK_SIZE = 128


def transpose(matrix: Tensor, row_scales: Tensor | None, result: Tensor) -> None:
    """Write `(matrix * row_scales).T` to `result`, for [rows, columns] and scales [rows, 1]."""
    num_rows, num_columns = matrix.shape
    grid = (triton.cdiv(num_rows, _BLOCK_SIZE), triton.cdiv(num_columns, _BLOCK_SIZE))
    _transpose_kernel[grid](
        matrix, row_scales, result, num_rows, num_columns, BLOCK_SIZE=_BLOCK_SIZE, num_warps=8
    )


@triton.jit
def _transpose_kernel(
    matrix_ptr,  # [num_rows, num_columns]
    row_scales_ptr,  # [num_rows], or None
    result_ptr,  # [num_columns, num_rows]
    num_rows,
    num_columns,
    BLOCK_SIZE: tl.constexpr,
):
    """Transpose one square tile of the matrix, after scaling its rows if there are scales."""
    rows = (tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE))[:, None]
    columns = (tl.program_id(1).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE))[None, :]
    mask = (rows < num_rows) & (columns < num_columns)
    tile = tl.load(matrix_ptr + rows * num_columns + columns, mask=mask)
    if row_scales_ptr is not None:
        scaled = tile.to(tl.float32) * tl.load(row_scales_ptr + rows, mask=rows < num_rows)
        tile = scaled.to(tile.dtype)
    tl.store(result_ptr + columns * num_rows + rows, tile, mask=mask)
