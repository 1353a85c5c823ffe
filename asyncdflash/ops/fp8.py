"""Matmuls in FP8 (E4M3): for training, and for a target that is stored and served in FP8.

Every token has a scale of its own, so one token's outliers cost the others nothing.
The scales are applied after a plain matmul, where the compiler fuses them into what follows.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asyncdflash.ops import gpu
from asyncdflash.ops.grouped import grouped_matmul
from asyncdflash.ops.kernels import transposed

# In block-scaled FP8, as in DeepSeek-V3, this many consecutive inputs share a scale.
SCALE_BLOCK = 128
# FP8 matmuls need each side of a matrix to be a multiple of this.
SIZE_MULTIPLE = 16

_FP8 = torch.float8_e4m3fn
_FP8_MAX = torch.finfo(_FP8).max
# This floor keeps the scale of an all-zero row from being zero.
_MIN_AMAX = 1e-30
# A thinner matrix, such as a router's or an adapter's, gains nothing from FP8.
_MAX_ASPECT_RATIO = 8
# A multiple of `SIZE_MULTIPLE`, so that only a weight's last rows are padded.
_ROWS_AT_ONCE = 4096
_FIRST_CUDA_WITH_BLOCK_SCALES = (12, 9)


def quantise_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise a matrix [rows, columns] to FP8, with a scale for each row.

    Returns the values, padded to multiples of 16 on both sides, and the fp32 scales [rows, 1] by
    which to multiply them.
    """
    return _quantise_by_amax(matrix, matrix.abs().amax(1, keepdim=True))


def quantise_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return `quantise_rows` of a frozen weight, a few rows at a time.

    Uncompiled, a whole LM head's temporaries would take nine bytes for each of its numbers.
    """
    values, scales = zip(*map(quantise_rows, weight.split(_ROWS_AT_ONCE)), strict=True)
    return torch.cat(values), torch.cat(scales)


def rowwise_linear(inputs: Tensor, fp8_weight: Tensor, weight_scales: Tensor) -> Tensor:
    """Compute `F.linear` in FP8, quantising each token of `inputs` [..., in features] on the fly.

    `fp8_weight` is [out features, in features], padded, and `weight_scales` is [out features, 1].
    Returns [..., out features], in the dtype of `inputs`.
    """
    fp8_inputs, input_scales = quantise_rows(inputs.flatten(0, -2))
    num_tokens = len(input_scales)
    out_features = len(weight_scales)
    output = (
        _matmul(fp8_inputs, fp8_weight)[:num_tokens, :out_features] * input_scales * weight_scales.T
    )
    return torch.unflatten(output.to(inputs.dtype), 0, inputs.shape[:-1])


def quantise_blocks(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise a matrix [rows, columns] to FP8, with a scale for each 128 numbers of a row.

    Returns the values [rows, columns] and the fp32 scales [columns / 128, rows].
    """
    blocks = matrix.unflatten(1, (-1, SCALE_BLOCK))
    scales = blocks.abs().amax(2, keepdim=True).float().clamp(min=_MIN_AMAX) / _FP8_MAX
    values = (blocks * (1 / scales)).clamp(-_FP8_MAX, _FP8_MAX).to(_FP8)
    return values.flatten(1), scales[..., 0].T.contiguous()


@torch.library.custom_op("asyncdflash::block_scaled_linear", mutates_args=())
def block_scaled_linear(
    fp8_inputs: Tensor, input_scales: Tensor, fp8_weight: Tensor, weight_scales: Tensor
) -> Tensor:
    """Compute `F.linear` for block-scaled FP8, by cuBLAS if it can, or else by our Triton kernel.

    Args:
        fp8_inputs: [tokens, in features].
        input_scales: [in features / 128, tokens].
        fp8_weight: [out features, in features].
        weight_scales: [blocks of outputs, blocks of inputs].

    Returns:
        [tokens, out features], in bf16.
    """
    out_blocks, in_blocks = (side // SCALE_BLOCK for side in fp8_weight.shape)
    cuda_version = tuple(int(part) for part in (torch.version.cuda or "0").split("."))
    is_hopper = gpu.major_capability(fp8_weight.device) == gpu.HOPPER
    suits_cublas = (
        cuda_version >= _FIRST_CUDA_WITH_BLOCK_SCALES
        and is_hopper
        and weight_scales.shape == (out_blocks, in_blocks)
        # cuBLAS needs each line of fp32 scales to be aligned to 16 bytes.
        and len(fp8_inputs) % 4 == 0
        and in_blocks % 4 == 0
    )
    if suits_cublas:
        return torch._scaled_mm(
            fp8_inputs.contiguous(),
            fp8_weight.T,
            input_scales.contiguous().T,
            weight_scales.T,
            out_dtype=torch.bfloat16,
        )
    # To the MoE kernel, this weight is a single expert that gets every row.
    output: Tensor = grouped_matmul(
        fp8_inputs,
        fp8_weight[None],
        routing=[],
        scales=[input_scales, weight_scales[None]],
        swiglu=False,
    )
    return output


@block_scaled_linear.register_fake
def _block_scaled_linear_fake(
    fp8_inputs: Tensor, input_scales: Tensor, fp8_weight: Tensor, weight_scales: Tensor
) -> Tensor:
    """Return an empty output [tokens, out features], from which the compiler learns its shape."""
    return fp8_inputs.new_empty(fp8_inputs.shape[0], fp8_weight.shape[0], dtype=torch.bfloat16)


def _quantise_by_amax(matrix: Tensor, amax: Tensor) -> tuple[Tensor, Tensor]:
    """Scale a matrix [rows, columns] so that `amax` becomes FP8's largest value, and round it.

    `amax` is the largest magnitude of each row [rows, 1], or of the whole matrix. Returns the FP8
    values, padded to multiples of 16, and the scales, which have the shape of `amax`.
    """
    scales = amax.float().clamp(min=_MIN_AMAX) / _FP8_MAX
    rows, columns = matrix.shape
    padding = (0, -columns % SIZE_MULTIPLE, 0, -rows % SIZE_MULTIPLE)
    padded = F.pad(matrix * (1 / scales), padding)
    return padded.clamp(-_FP8_MAX, _FP8_MAX).to(_FP8).contiguous(), scales


def _matmul(left: Tensor, right: Tensor, scale: Tensor | None = None) -> Tensor:
    """Return `scale * left @ right.T` in bf16, for FP8 matrices [m, k] and [n, k] and a scalar."""
    one = left.new_ones((), dtype=torch.float32)
    scale = one if scale is None else scale
    return torch._scaled_mm(
        left, right.T, scale, one, out_dtype=torch.bfloat16, use_fast_accum=True
    )


class _LinearInFP8(torch.autograd.Function):
    """`F.linear` with all three matmuls, one forward and two backward, in FP8.

    Each matrix is quantised once, and serves both of its matmuls. The weight has one scale.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        """Multiply `inputs` [tokens, in] by `weight` [out, in] in FP8, and save both as FP8."""
        fp8_inputs, input_scales = quantise_rows(inputs)
        fp8_weight, weight_scale = _quantise_by_amax(weight, weight.abs().amax())
        ctx.save_for_backward(fp8_inputs, input_scales, fp8_weight, weight_scale)
        ctx.in_features = weight.shape[1]
        padded_output = _matmul(fp8_inputs, fp8_weight, weight_scale)
        return (padded_output[: len(input_scales), : len(weight)] * input_scales).to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of the inputs [tokens, in] and the weight [out, in], by FP8 matmuls.

        `grad_output` is [tokens, out].
        """
        fp8_inputs, input_scales, fp8_weight, weight_scale = ctx.saved_tensors
        num_tokens = len(input_scales)
        fp8_grad, grad_scales = quantise_rows(grad_output)
        grad_inputs = _matmul(fp8_grad, transposed(fp8_weight), weight_scale)
        grad_inputs = grad_inputs[:num_tokens, : ctx.in_features]

        # The weight's gradient is a sum over the tokens, so their scales cannot be applied after
        # the matmul. They go into an operand, relative to the largest so that it stays in range.
        token_scales = F.pad(input_scales * grad_scales, (0, 0, 0, len(fp8_inputs) - num_tokens))
        max_scale = token_scales.amax().clamp(min=_MIN_AMAX)
        grad_weight = _matmul(
            transposed(fp8_grad), transposed(fp8_inputs, token_scales / max_scale), max_scale
        )
        grad_weight = grad_weight[: grad_output.shape[1], : ctx.in_features]
        return (grad_inputs * grad_scales).to(grad_output.dtype), grad_weight.to(grad_output.dtype)


class TrainedLinear(nn.Module):
    """A drafter's `nn.Linear` in FP8. Its weight changes, so it is quantised at each use."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = linear.weight
        self.bias = linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        """Project [tokens, in features] to [tokens, out features], with FP8 gradients too."""
        output: Tensor = _LinearInFP8.apply(inputs, self.weight)  # type: ignore[no-untyped-call]
        return output if self.bias is None else output + self.bias


class FrozenLinear(nn.Module):
    """A target's `nn.Linear` in FP8, quantised once. The target keeps its weight for decoding."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = linear.weight
        self.bias = linear.bias
        fp8_weight, weight_scales = quantise_weight(linear.weight)
        self.fp8_weight = nn.Buffer(fp8_weight)
        self.weight_scales = nn.Buffer(weight_scales)

    def requantise(self) -> None:
        """Refill the FP8 copy in place, after `weight` has been overwritten."""
        fp8_weight, weight_scales = quantise_weight(self.weight)
        self.fp8_weight.copy_(fp8_weight)
        self.weight_scales.copy_(weight_scales)

    def forward(self, inputs: Tensor) -> Tensor:
        """Project [..., in features] to [..., out features] with the FP8 copy of the weight."""
        output = rowwise_linear(inputs, self.fp8_weight, self.weight_scales)
        return output if self.bias is None else output + self.bias


def convert_linears(layers: nn.Module, fp8_class: type[TrainedLinear | FrozenLinear]) -> None:
    """Replace each `nn.Linear` in `layers` by `fp8_class`, except those too thin to gain from it.

    The parameters keep their names.
    """
    for name, module in list(layers.named_modules()):
        if type(module) is nn.Linear:
            short_side, long_side = sorted(module.weight.shape)
            if long_side <= _MAX_ASPECT_RATIO * short_side:
                layers.set_submodule(name, fp8_class(module))
