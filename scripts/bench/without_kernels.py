"""Replacing one of our Triton kernels by PyTorch's own operations, to see what the kernel gains."""

from unittest.mock import patch

from torch import Tensor

from asyncdflash.ops import attention, convolution, fp8, kernels, logits
from asyncdflash.train import optimizer


class _ConvolveWithAutograd:
    apply = staticmethod(convolution._convolve_in_pytorch)


def _transposed_in_pytorch(matrix: Tensor, row_scales: Tensor | None = None) -> Tensor:
    """Return `(matrix * row_scales).T`, contiguous and in the dtype of `matrix`."""
    scaled = matrix if row_scales is None else (matrix.float() * row_scales).to(matrix.dtype)
    return scaled.T.contiguous()


# For each kernel, the patch that takes it out. `transposed` is used only in FP8.
PATCHES = {
    "span_attention": patch.object(attention, "_suits_span_kernel", lambda *_: False),
    "topk": patch.object(logits, "_MAX_TRITON_K", 0),
    "convolution": patch.object(convolution, "_ConvolveWithFusedBackward", _ConvolveWithAutograd),
    "transposed": patch.object(fp8, "transposed", _transposed_in_pytorch),
    "symmetric_matmul": patch.object(kernels, "matmul_symmetric", optimizer._matmul_transposed),
}
