"""Matrix products in which each row goes to the matrix of one expert, with no wait for the host."""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("asyncdflash::route", mutates_args=())
def route(chosen: Tensor, experts: int) -> list[Tensor]:
    """From each row's expert [rows], how many rows each expert has, and a table of which."""
    from asyncdflash.ops.triton import grouped_matmul

    counts, table = _routed(chosen, experts)
    with torch.cuda.device_of(chosen):
        grouped_matmul.route(chosen.contiguous(), counts.zero_(), table)
    return [counts, table]


@route.register_fake
def _routed(chosen: Tensor, experts: int) -> list[Tensor]:
    # A counter fills a cache line, so that the atomic additions to them do not queue together.
    shapes = (experts, 32), (experts, chosen.shape[0])
    return [chosen.new_empty(shape, dtype=torch.int32) for shape in shapes]


@torch.library.custom_op("asyncdflash::grouped_matmul", mutates_args=())
def grouped_matmul(
    inputs: Tensor, weight: Tensor, routing: list[Tensor], scales: list[Tensor], swiglu: bool
) -> Tensor:
    """`inputs` has a row for each that was routed, or one for each token that chose several.

    `weight` is [experts, outputs, inputs]. With `swiglu`, the outputs' first half gates the second.
    FP8 comes with `scales`, those of `fp8.quantise_blocks` and the weight's, and gives bf16.
    """
    from asyncdflash.ops.triton import grouped_matmul as kernels

    output: Tensor = _multiplied(inputs, weight, routing, scales, swiglu)
    with torch.cuda.device_of(inputs):
        kernels.multiply(
            inputs.contiguous(), weight, output, routing, [x.contiguous() for x in scales]
        )
    return output


@grouped_matmul.register_fake
def _multiplied(
    inputs: Tensor, weight: Tensor, routing: list[Tensor], scales: Any, swiglu: bool
) -> Tensor:
    rows = routing[1].shape[1] if routing else inputs.shape[0]
    dtype = torch.bfloat16 if scales else inputs.dtype
    return inputs.new_empty(rows, weight.shape[1] // (1 + swiglu), dtype=dtype)
