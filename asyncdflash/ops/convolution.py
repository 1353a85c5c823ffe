"""DFlash2's dynamic convolution: causal within each block, with a kernel for each slot."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from asyncdflash.ops import kernels


def convolve(
    inputs: Tensor, base_kernel: Tensor, dynamic_kernel: Tensor, block_size: int
) -> Tensor:
    """Apply a causal depthwise convolution within each block, with a kernel that varies by slot.

    Args:
        inputs: [slots, hidden]. A slot is one token of a draft block: slots = blocks * block size.
        base_kernel: [kernel size, hidden], which all slots share. Entry i weighs the input that
            lies i slots earlier.
        dynamic_kernel: [slots, kernel size, groups], which is added to the base. The channels of
            a group share one value.

    Returns:
        [slots, hidden].
    """
    if kernels.is_compiling_for_gpu(inputs) and torch.is_grad_enabled():
        output: Tensor = _ConvolveWithFusedBackward.apply(  # type: ignore[no-untyped-call]
            inputs, base_kernel, dynamic_kernel, block_size
        )
        return output
    return _convolve_in_pytorch(inputs, base_kernel, dynamic_kernel, block_size)


def _convolve_in_pytorch(
    inputs: Tensor, base_kernel: Tensor, dynamic_kernel: Tensor, block_size: int
) -> Tensor:
    """Compute the causal convolution of each block as a sum of shifted copies of `inputs`.

    `inputs` and the result are [slots, hidden]. A slot's kernel is `base_kernel` [kernel size,
    hidden] plus its row of `dynamic_kernel` [slots, kernel size, groups].
    """
    _, kernel_size, groups = dynamic_kernel.shape
    base_kernel = base_kernel.view(kernel_size, groups, -1)
    dynamic_kernel = dynamic_kernel.view(-1, block_size, kernel_size, groups, 1)
    channels_per_group = base_kernel.shape[2]
    blocks = inputs.view(-1, block_size, groups, channels_per_group)
    output = (base_kernel[0] + dynamic_kernel[:, :, 0]) * blocks
    for lag in range(1, kernel_size):
        # Shift each block by `lag` slots, and fill its first slots with zeros.
        shifted = F.pad(blocks[:, :-lag], (0, 0, 0, 0, min(lag, block_size), 0))
        output = output + (base_kernel[lag] + dynamic_kernel[:, :, lag]) * shifted
    return output.view_as(inputs)


class _ConvolveWithFusedBackward(torch.autograd.Function):
    """The block convolution, with one Triton kernel for all three of its gradients.

    The compiler's own backward pass reads the inputs once for each sum, and saves more tensors.
    """

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, base_kernel: Tensor, dynamic_kernel: Tensor, block_size: int
    ) -> Tensor:
        """Convolve each block of `inputs` [slots, hidden], saving only the arguments."""
        ctx.save_for_backward(inputs, base_kernel, dynamic_kernel)
        ctx.block_size = block_size
        return _convolve_in_pytorch(inputs, base_kernel, dynamic_kernel, block_size)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        """Turn `grad_output` [slots, hidden] into the gradients of the inputs and both kernels."""
        tensors = [tensor.contiguous() for tensor in (*ctx.saved_tensors, grad_output)]
        grad_inputs, grad_base_by_block, grad_dynamic = kernels.convolution_backward(
            tensors, ctx.block_size
        )
        return grad_inputs, grad_base_by_block.sum(0), grad_dynamic, None
