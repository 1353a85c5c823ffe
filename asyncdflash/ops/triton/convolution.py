"""A Triton kernel for all three gradients of the drafter's block convolution, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

# The channels that one program handles may belong to several of the drafter's blocks.
_CHANNELS_PER_PROGRAM = 1024


def backward(tensors: list[Tensor], gradients: list[Tensor], block_size: int) -> None:
    """Fill `gradients` with those of the block convolution's inputs and its two kernels.

    `tensors` are the inputs [slots, hidden], the base kernel [kernel size, hidden], the dynamic
    kernel [slots, kernel size, groups] and the output's gradient [slots, hidden], all contiguous.
    The base kernel's gradient is [blocks, kernel size, hidden], and has yet to be summed.
    """
    inputs, base_kernel, dynamic_kernel, grad_output = tensors
    grad_inputs, grad_base, grad_dynamic = gradients
    num_slots, hidden_size = inputs.shape
    _, kernel_size, num_groups = dynamic_kernel.shape
    group_size = hidden_size // num_groups
    group_size_padded = triton.next_power_of_2(group_size)
    num_rows = num_slots // block_size * num_groups  # A row is one group of channels in one block.
    rows_per_program = max(1, _CHANNELS_PER_PROGRAM // group_size_padded)
    _backward_kernel[(triton.cdiv(num_rows, rows_per_program),)](
        inputs,
        base_kernel,
        dynamic_kernel,
        grad_output,
        grad_inputs,
        grad_base,
        grad_dynamic,
        num_rows,
        SLOTS_PER_BLOCK=block_size,
        KERNEL_SIZE=kernel_size,
        NUM_GROUPS=num_groups,
        GROUP_SIZE=group_size,
        ROWS_PER_PROGRAM=rows_per_program,
        GROUP_SIZE_PADDED=group_size_padded,
    )


@triton.jit
def _backward_kernel(
    inputs_ptr,  # [slots, HIDDEN_SIZE]
    base_ptr,  # [KERNEL_SIZE, HIDDEN_SIZE]
    dynamic_ptr,  # [slots, KERNEL_SIZE, NUM_GROUPS]
    grad_output_ptr,  # [slots, HIDDEN_SIZE]
    grad_inputs_ptr,  # [slots, HIDDEN_SIZE]
    grad_base_ptr,  # [blocks, KERNEL_SIZE, HIDDEN_SIZE]
    grad_dynamic_ptr,  # [slots, KERNEL_SIZE, NUM_GROUPS]
    num_rows,
    SLOTS_PER_BLOCK: tl.constexpr,
    KERNEL_SIZE: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    ROWS_PER_PROGRAM: tl.constexpr,
    GROUP_SIZE_PADDED: tl.constexpr,
):
    """Compute the gradients of a causal depthwise convolution within each block of slots.

    The forward pass is `output[s] = sum((base[lag] + dynamic[s, lag]) * inputs[s - lag])` over the
    lags. A row of a tile is one group of channels in one block, whose slots are visited in turn.
    """
    HIDDEN_SIZE: tl.constexpr = NUM_GROUPS * GROUP_SIZE
    rows = tl.program_id(0) * ROWS_PER_PROGRAM + tl.arange(0, ROWS_PER_PROGRAM)
    offs_in_group = tl.arange(0, GROUP_SIZE_PADDED)[None, :]
    block = (rows // NUM_GROUPS).to(tl.int64)
    group = rows % NUM_GROUPS
    row_mask = rows < num_rows
    channels = group[:, None] * GROUP_SIZE + offs_in_group
    mask = row_mask[:, None] & (offs_in_group < GROUP_SIZE)
    # These are the offsets of each block's first slot.
    offs_inputs = block[:, None] * (SLOTS_PER_BLOCK * HIDDEN_SIZE) + channels
    offs_dynamic = block * (SLOTS_PER_BLOCK * KERNEL_SIZE * NUM_GROUPS) + group

    # These tuples hold one tile for each lag.
    base = ()
    grad_base = ()
    for lag in tl.static_range(KERNEL_SIZE):
        base_tile = tl.load(base_ptr + lag * HIDDEN_SIZE + channels, mask=mask, other=0)
        base += (base_tile.to(tl.float32),)  # type: ignore[assignment]
        grad_base += (tl.zeros([ROWS_PER_PROGRAM, GROUP_SIZE_PADDED], tl.float32),)  # type: ignore[assignment]

    for slot in tl.range(SLOTS_PER_BLOCK, num_stages=3):
        inputs = tl.load(inputs_ptr + offs_inputs + slot * HIDDEN_SIZE, mask=mask, other=0)
        inputs = inputs.to(tl.float32)
        grad_inputs = tl.zeros_like(inputs)
        next_grad_base = ()
        for lag in tl.static_range(KERNEL_SIZE):
            output_slot = slot + lag  # This slot's input is part of that slot's output.
            is_in_block = output_slot < SLOTS_PER_BLOCK
            grad_output_ptrs = grad_output_ptr + offs_inputs + output_slot * HIDDEN_SIZE
            grad_output = tl.load(grad_output_ptrs, mask=mask & is_in_block, other=0).to(tl.float32)
            # Beyond the block, this wraps around and writes the zero gradients of the first slots.
            offs = offs_dynamic + (output_slot % SLOTS_PER_BLOCK * KERNEL_SIZE + lag) * NUM_GROUPS
            dynamic = tl.load(dynamic_ptr + offs, mask=row_mask, other=0)
            grad_inputs += (base[lag] + dynamic[:, None]) * grad_output
            tl.store(grad_dynamic_ptr + offs, tl.sum(inputs * grad_output, 1), mask=row_mask)
            next_grad_base += (grad_base[lag] + inputs * grad_output,)  # type: ignore[assignment]
        grad_base = next_grad_base
        tl.store(grad_inputs_ptr + offs_inputs + slot * HIDDEN_SIZE, grad_inputs, mask=mask)

    for lag in tl.static_range(KERNEL_SIZE):
        grad_base_ptrs = grad_base_ptr + (block[:, None] * KERNEL_SIZE + lag) * HIDDEN_SIZE
        tl.store(grad_base_ptrs + channels, grad_base[lag], mask=mask)
