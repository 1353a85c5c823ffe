"""An MoE's grouped matmul, in which each row meets its expert's matrix, with no host sync.

A row is one token's choice of one expert, so there are tokens * top k rows.
"""

import torch
from torch import Tensor

# Each expert's counter fills a cache line, so that atomic additions to them do not queue together.
_INT32S_PER_CACHE_LINE = 32


@torch.library.custom_op("asyncdflash::group_rows_by_expert", mutates_args=())
def group_rows_by_expert(expert_ids: Tensor, num_experts: int) -> list[Tensor]:
    """List the rows that go to each expert, given each row's expert [rows].

    Returns the routing for a grouped matmul: the counts [experts, 32], of which column 0 is used,
    and a table [experts, rows] in which each expert's line begins with the indices of its rows.
    """
    from asyncdflash.ops.triton import grouped_matmul as triton_kernels

    counts, row_table = _empty_routing(expert_ids, num_experts)
    with torch.cuda.device_of(expert_ids):
        triton_kernels.group_rows_by_expert(expert_ids.contiguous(), counts.zero_(), row_table)
    return [counts, row_table]


@group_rows_by_expert.register_fake
def _empty_routing(expert_ids: Tensor, num_experts: int) -> list[Tensor]:
    """Allocate each expert's row count and list of rows, for the operator and for the compiler."""
    counts = expert_ids.new_empty((num_experts, _INT32S_PER_CACHE_LINE), dtype=torch.int32)
    row_table = expert_ids.new_empty((num_experts, expert_ids.shape[0]), dtype=torch.int32)
    return [counts, row_table]


@torch.library.custom_op("asyncdflash::grouped_matmul", mutates_args=())
def grouped_matmul(
    inputs: Tensor, weight: Tensor, routing: list[Tensor], scales: list[Tensor], swiglu: bool
) -> Tensor:
    """Multiply each routed row by the matrix of its expert, in one Triton kernel.

    Args:
        inputs: [rows, in features], or [tokens, in features] if a token's rows share their input.
        weight: [experts, out features, in features].
        routing: The result of `group_rows_by_expert`, or empty if there is only one expert.
        scales: Empty, or for FP8 the inputs' scales [in features / 128, len(inputs)] and the
            weight's [experts, blocks of outputs, blocks of inputs].
        swiglu: Return `silu(gate) * up`, where gate and up are the two halves of the outputs.

    Returns:
        [rows, out features], or half as wide with `swiglu`. FP8 gives bf16.
    """
    from asyncdflash.ops.triton import grouped_matmul as triton_kernels

    output: Tensor = _empty_matmul_output(inputs, weight, routing, scales, swiglu)
    with torch.cuda.device_of(inputs):
        triton_kernels.grouped_matmul(
            inputs.contiguous(), weight, output, routing, [tensor.contiguous() for tensor in scales]
        )
    return output


@grouped_matmul.register_fake
def _empty_matmul_output(
    inputs: Tensor, weight: Tensor, routing: list[Tensor], scales: list[Tensor], swiglu: bool
) -> Tensor:
    """Allocate the grouped matmul's output [rows, features], for the operator and the compiler."""
    if routing:
        _, row_table = routing
        num_rows = row_table.shape[1]
    else:
        num_rows = inputs.shape[0]
    features = weight.shape[1] // 2 if swiglu else weight.shape[1]
    dtype = torch.bfloat16 if scales else inputs.dtype
    return inputs.new_empty(num_rows, features, dtype=dtype)
