"""A Triton kernel that multiplies each row by the matrix of its expert, in 16 or 32 bits or FP8.

It finds its rows through a table, so nothing is sorted or gathered first, and the host never learns
how many rows an expert has. PyTorch's own product does that on some cards, in bf16 alone.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROUTED = 256
# By the rows that an expert has on average, at most: a tile's rows and columns, the bytes of its
# depth, its warps and its stages.
_TILES = {8: (16, 128, 256, 4, 3), 48: (64, 256, 128, 4, 4), 2**31: (128, 256, 128, 8, 4)}
_FP8_TILES = {8: (16, 128, 128, 4, 4), 2**31: (64, 128, 128, 4, 3)}


def route(chosen: Tensor, counts: Tensor, table: Tensor) -> None:
    """List each row of `chosen` [rows] under its expert. Their order there changes no result."""
    _route[(triton.cdiv(len(chosen), _ROUTED),)](
        chosen, counts, table, len(chosen), len(table), counts.stride(0), _ROUTED
    )


def multiply(
    inputs: Tensor,
    weight: Tensor,
    output: Tensor,
    routing: list[Tensor],
    scales: list[Tensor],
) -> None:
    """`inputs` are contiguous, and may have one row for several of `output`.

    `weight` is [experts, outputs, inputs]; without a `routing` it has one expert. If `output` is
    half as wide, the halves are a SiLU gate and what it gates. For FP8, `scales` are the inputs'
    [blocks of 128, rows], and the weight's [experts, blocks of outputs, blocks of inputs].
    """
    (experts, columns, depth), rows = weight.shape, len(output)
    tiles = next(
        x for most, x in (_FP8_TILES if scales else _TILES).items() if rows <= most * experts
    )
    height, width, size, warps, stages = tiles
    card: Any = torch.cuda.get_device_properties(weight.device)
    stages = min(stages, card.shared_memory_per_block_optin // ((height + width) * size))
    count = min(rows, triton.cdiv(rows, height) + experts - 1)
    _multiply[(count * triton.cdiv(columns, width),)](
        inputs, weight, output, *(routing or (None, None)), *(scales or (None, None)),
        rows, len(inputs), rows // len(inputs), *weight.stride(),
        *(scales[1].shape[1:] if scales else (1, 1)),
        experts, triton.next_power_of_2(experts), routing[0].stride(0) if routing else 0,
        columns, depth,
        output.shape[1] < columns, height, width, size // weight.itemsize,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def _route(chosen, counts, table, rows, EXPERTS, SPACING: tl.constexpr, ROUTED: tl.constexpr):
    row = tl.program_id(0) * ROUTED + tl.arange(0, ROUTED)
    expert = tl.load(chosen + row, row < rows, EXPERTS).to(tl.int64)
    place = tl.atomic_add(counts + expert * SPACING, 1, expert < EXPERTS, sem="relaxed")
    tl.store(table + expert * rows + place, row, expert < EXPERTS)


@triton.jit(do_not_specialize=["rows", "tokens"])
def _multiply(
    inputs, weight, output, counts, table, input_scales, scales, rows, tokens,
    SHARED: tl.constexpr, EXPERT_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr, DEPTH_STRIDE: tl.constexpr,
    COLUMN_BLOCKS: tl.constexpr, DEPTH_BLOCKS: tl.constexpr,
    EXPERTS: tl.constexpr, EXPERTS2: tl.constexpr, SPACING: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, GATED: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = (COLUMNS + WIDTH - 1) // WIDTH
    tile, part = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS
    if table is None:
        expert, row = tl.zeros([], tl.int64), tile * HEIGHT + tl.arange(0, HEIGHT)
        real = row < rows
        row = tl.where(real, row, 0)
    else:
        each = tl.arange(0, EXPERTS2)
        sizes = tl.load(counts + each * SPACING, each < EXPERTS, 0)
        tiles = tl.cdiv(sizes, HEIGHT)
        before = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(before.to(tl.int32)).to(tl.int64)
        if expert >= EXPERTS:
            return
        place = (tile - tl.sum(tl.where(before, tiles, 0))) * HEIGHT + tl.arange(0, HEIGHT)
        real = place < tl.load(counts + expert * SPACING)
        row = tl.load(table + expert * rows + place, real, 0)

    column = part * WIDTH + tl.arange(0, WIDTH)
    if COLUMNS % WIDTH:
        column %= COLUMNS
    if GATED:  # A gate and what it gates come to lie side by side, in one thread.
        column = column // 2 + column % 2 * (COLUMNS // 2)
    token, deep = (row // SHARED).to(tl.int64), tl.arange(0, STEP)
    left = inputs + token[:, None] * DEPTH + deep[None, :]
    right = weight + expert * EXPERT_STRIDE
    right += column[None, :] * COLUMN_STRIDE + deep[:, None] * DEPTH_STRIDE
    total = tl.zeros([HEIGHT, WIDTH], tl.float32)
    for step in range(tl.cdiv(DEPTH, STEP)):
        if DEPTH % STEP:
            inside = deep < DEPTH - step * STEP
            a = tl.load(left, real[:, None] & inside[None, :], 0.0)
            b = tl.load(right, inside[:, None], 0.0)
        else:
            a, b = tl.load(left, real[:, None], 0.0), tl.load(right)
        if scales is None:
            total = tl.dot(a, b, total, input_precision="ieee")
        else:
            TALL: tl.constexpr = COLUMNS // COLUMN_BLOCKS
            theirs = scales + expert * (COLUMN_BLOCKS * DEPTH_BLOCKS) + step % DEPTH_BLOCKS
            own = tl.load(input_scales + step * tokens + token)
            if TALL % WIDTH == 0 and not GATED:
                own *= tl.load(theirs + part * WIDTH // TALL * DEPTH_BLOCKS)
                total += tl.dot(a, b) * own[:, None]
            else:
                other = tl.load(theirs + column // TALL * DEPTH_BLOCKS)
                total += tl.dot(a, b) * own[:, None] * other[None, :]
        left += STEP
        right += STEP * DEPTH_STRIDE

    if GATED:
        gate, up = tl.split(tl.reshape(total, [HEIGHT, WIDTH // 2, 2]))
        _store(output, row, real, part, gate * tl.sigmoid(gate) * up, COLUMNS // 2, WIDTH // 2)
    else:
        _store(output, row, real, part, total, COLUMNS, WIDTH)


@triton.jit
def _store(output, row, real, part, tile, COLUMNS: tl.constexpr, WIDTH: tl.constexpr):
    column = part * WIDTH + tl.arange(0, WIDTH)[None, :]
    at = output + row[:, None].to(tl.int64) * COLUMNS + column
    tl.store(at, tile, real[:, None] & (column < COLUMNS))
