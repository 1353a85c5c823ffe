"""A Triton kernel that multiplies each row by the matrix of its expert, in 16 or 32 bits or FP8.

It finds its rows through a table, so nothing is sorted or gathered first, and the host never learns
how many rows an expert has. PyTorch's grouped matmul avoids that only on some GPUs, and in bf16.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from asyncdflash.ops import gpu


class _Config(NamedTuple):
    """A launch configuration, for experts that have on average at most `max_rows_per_expert`."""

    max_rows_per_expert: int
    block_m: int
    block_n: int
    block_k_bytes: int
    num_warps: int
    num_stages: int


_ANY = 2**31  # No limit on the rows per expert.
_CONFIGS = (
    _Config(8, block_m=16, block_n=128, block_k_bytes=256, num_warps=4, num_stages=3),
    _Config(48, block_m=64, block_n=256, block_k_bytes=128, num_warps=4, num_stages=4),
    _Config(_ANY, block_m=128, block_n=256, block_k_bytes=128, num_warps=8, num_stages=4),
)
# In FP8, each step along K covers exactly the 128 inputs that share a scale.
_FP8_CONFIGS = (
    _Config(8, block_m=16, block_n=128, block_k_bytes=128, num_warps=4, num_stages=4),
    _Config(_ANY, block_m=64, block_n=128, block_k_bytes=128, num_warps=4, num_stages=3),
)
_GROUPING_BLOCK_SIZE = 256


def group_rows_by_expert(expert_ids: Tensor, counts: Tensor, row_table: Tensor) -> None:
    """List each row of `expert_ids` [rows] under its expert, in `row_table` [experts, rows].

    Column 0 of `counts` [experts, 32], which must start at zero, gets the length of each list. A
    list's order varies from run to run, and changes no result.
    """
    num_rows = len(expert_ids)
    _group_rows_kernel[(triton.cdiv(num_rows, _GROUPING_BLOCK_SIZE),)](
        expert_ids,
        counts,
        row_table,
        num_rows,
        num_experts=len(row_table),
        COUNT_STRIDE=counts.stride(0),
        BLOCK_SIZE=_GROUPING_BLOCK_SIZE,
    )


def grouped_matmul(
    inputs: Tensor,
    weight: Tensor,
    output: Tensor,
    routing: list[Tensor],
    scales: list[Tensor],
) -> None:
    """Multiply each routed row by its expert's matrix, and write the results to `output`.

    Args:
        inputs: [rows, K], or [tokens, K] if a token's rows share their input. It is contiguous.
        weight: [experts, N, K].
        output: [rows, N]. If it is [rows, N / 2], it gets the SwiGLU of the result's two halves.
        routing: Each expert's row count and list of rows, or empty if there is only one expert.
        scales: Empty, or for FP8 the inputs' scales [K / 128, len(inputs)] and the weight's
            [experts, blocks of N, blocks of K].
    """
    num_experts, N, K = weight.shape
    num_rows = len(output)
    counts, row_table = routing or (None, None)
    input_scales, weight_scales = scales or (None, None)
    configs = _FP8_CONFIGS if scales else _CONFIGS
    config = next(
        config for config in configs if num_rows <= config.max_rows_per_expert * num_experts
    )
    # The host does not know the experts' row counts, so it launches for the worst case.
    max_m_tiles = min(num_rows, triton.cdiv(num_rows, config.block_m) + num_experts - 1)
    _grouped_matmul_kernel[(max_m_tiles * triton.cdiv(N, config.block_n),)](
        inputs,
        weight,
        output,
        counts,
        row_table,
        input_scales,
        weight_scales,
        num_rows,
        num_inputs=len(inputs),
        ROWS_PER_INPUT=num_rows // len(inputs),
        STRIDE_EXPERT=weight.stride(0),
        STRIDE_N=weight.stride(1),
        STRIDE_K=weight.stride(2),
        SCALE_BLOCKS_N=1 if weight_scales is None else weight_scales.shape[1],
        SCALE_BLOCKS_K=1 if weight_scales is None else weight_scales.shape[2],
        NUM_EXPERTS=num_experts,
        NUM_EXPERTS_PADDED=triton.next_power_of_2(num_experts),
        COUNT_STRIDE=0 if counts is None else counts.stride(0),
        N=N,
        K=K,
        SWIGLU=output.shape[1] < N,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k_bytes // weight.itemsize,
        num_warps=config.num_warps,
        num_stages=_stages_that_fit(config, weight.device),
    )


def _stages_that_fit(config: _Config, device: torch.device) -> int:
    """Return the configuration's pipeline depth, or as much of it as shared memory can hold."""
    bytes_per_stage = (config.block_m + config.block_n) * config.block_k_bytes
    stages = gpu.shared_memory_bytes(device) // bytes_per_stage
    if gpu.major_capability(device) not in (gpu.HOPPER, gpu.DATA_CENTRE_BLACKWELL):
        stages += 1  # Other GPUs multiply from registers, which hold the last stage.
    return min(config.num_stages, stages)


@triton.jit(do_not_specialize=["num_rows"])
def _group_rows_kernel(
    expert_ids_ptr,  # [num_rows]
    counts_ptr,  # [num_experts, COUNT_STRIDE]
    row_table_ptr,  # [num_experts, num_rows]
    num_rows,
    num_experts,
    COUNT_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    """Append each row of one block to its expert's list, at the index that an atomic add gives."""
    rows = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    expert_id_ptrs = expert_ids_ptr + rows
    experts = tl.load(expert_id_ptrs, mask=rows < num_rows, other=num_experts).to(tl.int64)
    count_ptrs = counts_ptr + experts * COUNT_STRIDE
    mask = experts < num_experts
    index_in_list = tl.atomic_add(count_ptrs, 1, mask=mask, sem="relaxed")
    tl.store(row_table_ptr + experts * num_rows + index_in_list, rows, mask=mask)


@triton.jit(do_not_specialize=["num_rows", "num_inputs"])
def _grouped_matmul_kernel(
    inputs_ptr,  # [num_inputs, K]
    weight_ptr,  # [NUM_EXPERTS, N, K]
    output_ptr,  # [num_rows, N], or [num_rows, N / 2] with SWIGLU
    counts_ptr,  # [NUM_EXPERTS, COUNT_STRIDE], or None for a single expert
    row_table_ptr,  # [NUM_EXPERTS, num_rows], or None for a single expert
    input_scales_ptr,  # [K / 128, num_inputs], or None unless in FP8
    weight_scales_ptr,  # [NUM_EXPERTS, SCALE_BLOCKS_N, SCALE_BLOCKS_K], or None unless in FP8
    num_rows,
    num_inputs,
    ROWS_PER_INPUT: tl.constexpr,
    STRIDE_EXPERT: tl.constexpr,
    STRIDE_N: tl.constexpr,
    STRIDE_K: tl.constexpr,
    SCALE_BLOCKS_N: tl.constexpr,
    SCALE_BLOCKS_K: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    NUM_EXPERTS_PADDED: tl.constexpr,
    COUNT_STRIDE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    SWIGLU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Compute one tile of an MoE's grouped matmul: BLOCK_M rows of one expert, BLOCK_N columns."""
    NUM_N_TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    pid_m = tl.program_id(0) // NUM_N_TILES
    pid_n = tl.program_id(0) % NUM_N_TILES

    # Find this tile's expert and rows. The experts' tiles are numbered one expert after another.
    if row_table_ptr is None:
        expert = tl.zeros([], tl.int64)
        rows = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
        row_mask = rows < num_rows
        rows = tl.where(row_mask, rows, 0)
    else:
        experts = tl.arange(0, NUM_EXPERTS_PADDED)
        count_ptrs = counts_ptr + experts * COUNT_STRIDE
        counts = tl.load(count_ptrs, mask=experts < NUM_EXPERTS, other=0)
        tiles_per_expert = tl.cdiv(counts, BLOCK_M)
        is_earlier_expert = tl.cumsum(tiles_per_expert, 0) <= pid_m
        expert = tl.sum(is_earlier_expert.to(tl.int32)).to(tl.int64)
        if expert >= NUM_EXPERTS:
            return
        tile_in_expert = pid_m - tl.sum(tl.where(is_earlier_expert, tiles_per_expert, 0))
        index_in_list = tile_in_expert * BLOCK_M + tl.arange(0, BLOCK_M)
        row_mask = index_in_list < tl.load(counts_ptr + expert * COUNT_STRIDE)
        rows = tl.load(row_table_ptr + expert * num_rows + index_in_list, mask=row_mask, other=0)

    offs_n = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    if N % BLOCK_N:
        offs_n %= N  # Columns beyond the last wrap around, so that their loads need no mask.
    if SWIGLU:  # Interleave the halves, so that one thread holds a gate and what it gates.
        offs_n = offs_n // 2 + offs_n % 2 * (N // 2)
    input_rows = (rows // ROWS_PER_INPUT).to(tl.int64)
    offs_k = tl.arange(0, BLOCK_K)
    a_ptrs = inputs_ptr + input_rows[:, None] * K + offs_k[None, :]
    b_ptrs = weight_ptr + expert * STRIDE_EXPERT
    b_ptrs += offs_n[None, :] * STRIDE_N + offs_k[:, None] * STRIDE_K

    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for k_block in range(tl.cdiv(K, BLOCK_K)):
        if K % BLOCK_K:
            k_mask = offs_k < K - k_block * BLOCK_K
            a = tl.load(a_ptrs, mask=row_mask[:, None] & k_mask[None, :], other=0.0)
            b = tl.load(b_ptrs, mask=k_mask[:, None], other=0.0)
        else:
            a = tl.load(a_ptrs, mask=row_mask[:, None], other=0.0)
            b = tl.load(b_ptrs)
        if weight_scales_ptr is None:
            acc = tl.dot(a, b, acc, input_precision="ieee")
        else:
            COLUMNS_PER_SCALE: tl.constexpr = N // SCALE_BLOCKS_N
            b_scale_ptr = weight_scales_ptr + expert * (SCALE_BLOCKS_N * SCALE_BLOCKS_K)
            b_scale_ptr += k_block % SCALE_BLOCKS_K  # Always 0 if one scale covers all of K.
            a_scale = tl.load(input_scales_ptr + k_block * num_inputs + input_rows)
            if COLUMNS_PER_SCALE % BLOCK_N == 0 and not SWIGLU:  # The whole tile has one scale.
                scale_row = pid_n * BLOCK_N // COLUMNS_PER_SCALE
                a_scale *= tl.load(b_scale_ptr + scale_row * SCALE_BLOCKS_K)
                acc += tl.dot(a, b) * a_scale[:, None]
            else:
                b_scale = tl.load(b_scale_ptr + offs_n // COLUMNS_PER_SCALE * SCALE_BLOCKS_K)
                acc += tl.dot(a, b) * a_scale[:, None] * b_scale[None, :]
        a_ptrs += BLOCK_K
        b_ptrs += BLOCK_K * STRIDE_K

    if SWIGLU:
        gate, up = tl.split(tl.reshape(acc, [BLOCK_M, BLOCK_N // 2, 2]))
        activations = gate * tl.sigmoid(gate) * up
        _store_tile(output_ptr, rows, row_mask, pid_n, activations, N // 2, BLOCK_N // 2)
    else:
        _store_tile(output_ptr, rows, row_mask, pid_n, acc, N, BLOCK_N)


@triton.jit
def _store_tile(output_ptr, rows, row_mask, pid_n, tile, N: tl.constexpr, BLOCK_N: tl.constexpr):
    """Scatter a tile [len(rows), BLOCK_N] to its rows and columns of the output [all rows, N]."""
    offs_n = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    output_ptrs = output_ptr + rows[:, None].to(tl.int64) * N + offs_n
    tl.store(output_ptrs, tile, mask=row_mask[:, None] & (offs_n < N))
