"""The MoE kernel and block-scaled FP8, against plain matmuls in fp32."""

import pytest
import torch
import torch.nn.functional as F

from asyncdflash.ops import fp8
from asyncdflash.ops.grouped import group_rows_by_expert, grouped_matmul

pytestmark = pytest.mark.gpu
DEVICE = "cuda"


def error(found, wanted):
    return ((found.float() - wanted).norm(dim=1) / wanted.norm(dim=1)).max()


def in_blocks(weight):
    """Return FP8 values, block scales that differ widely, and the dequantised weight."""
    scales = 0.1 + torch.rand(*weight.shape[:-2], *(x // 128 for x in weight.shape[-2:]))
    codes, scales = weight.to(torch.float8_e4m3fn), scales.to(DEVICE)
    return (
        codes,
        scales,
        codes.float() * scales.repeat_interleave(128, -1).repeat_interleave(128, -2),
    )


@pytest.mark.parametrize("tokens", [3, 70, 900])
@pytest.mark.parametrize("swiglu", [False, True])
@pytest.mark.parametrize("kind", ["fp32", "bf16", "transposed", "fp8"])
def test_each_row_meets_its_own_expert(kind, swiglu, tokens):
    torch.manual_seed(0)
    dtype = torch.float32 if kind == "fp32" else torch.bfloat16
    outputs, depth = (512, 256) if kind == "fp8" else (176, 208)
    inputs = torch.randn(tokens, depth, device=DEVICE).to(dtype)
    weight = (torch.randn(6, outputs, depth, device=DEVICE) / 16).to(dtype)
    chosen = torch.randint(1, 6, (2 * tokens,), device=DEVICE)  # None goes to the first.
    values, scales, expanded = inputs, [], weight.float()
    if kind == "transposed":
        weight = weight.mT.contiguous().mT
    if kind == "fp8":
        values, input_scales = fp8.quantise_blocks(inputs)
        weight, weight_scales, expanded = in_blocks(weight)
        scales = [input_scales, weight_scales]
    wanted = torch.einsum("ri,roi->ro", inputs.float().repeat_interleave(2, 0), expanded[chosen])
    if swiglu:
        wanted = F.silu(wanted[:, : outputs // 2]) * wanted[:, outputs // 2 :]
    found = grouped_matmul(values, weight, group_rows_by_expert(chosen, 6), scales, swiglu)
    assert error(found, wanted) < {"fp32": 1e-5, "fp8": 0.08}.get(kind, 0.01)


@pytest.mark.parametrize("tokens", [3, 70, 900])
def test_the_shorter_pipelines_of_a_small_gpu_give_the_same(tokens, as_rtx_4090):
    test_each_row_meets_its_own_expert("bf16", swiglu=True, tokens=tokens)


@pytest.mark.parametrize("tokens, depth", [(2, 512), (64, 512), (203, 384)])
def test_a_block_scaled_matmul_is_that_of_the_expanded_weight(tokens, depth):
    torch.manual_seed(0)
    inputs = torch.randn(tokens, depth, device=DEVICE) * torch.rand(tokens, 1, device=DEVICE)
    codes, scales, expanded = in_blocks(torch.randn(256, depth, device=DEVICE))
    found = fp8.block_scaled_linear(*fp8.quantise_blocks(inputs.bfloat16()), codes, scales)
    assert error(found, inputs @ expanded.T) < 0.05
