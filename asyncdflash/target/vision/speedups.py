"""Making a copy of a vision tower fast, with the same results."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from asyncdflash.ops import gpu, kernels
from asyncdflash.runtime.torch_private import without_compiling
from asyncdflash.target.patches.decoder import unshare
from asyncdflash.target.vision.tower import tower_layers, tower_modules

# With "flash" in its name, a tower hands the function its sequences' bounds, and leaves them on
# the device. Otherwise each of its layers reads them on the host.
_PACKED_ATTENTION = "asyncdflash_flash_patches"


def _attend_within_sequences(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    cu_seq_lens_q: Tensor,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Attend among the patches [1, heads, patches, dim] of each sequence, which is mostly one.

    This has the signature of transformers' `AttentionInterface`. `cu_seq_lens_q` [sequences + 1]
    has their bounds. Returns [1, patches, heads, dim], and no attention weights.
    """
    scale = scaling or query.shape[3] ** -0.5
    if len(cu_seq_lens_q) == 2:
        return _attend(query, key, value, scale), None
    lengths = cu_seq_lens_q.diff().tolist()
    parts = zip(*(tensor.split(lengths, 2) for tensor in (query, key, value)), strict=True)
    return torch.cat([_attend(q, k, v, scale) for q, k, v in parts], 1), None


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Attend among all the patches [1, heads, patches, dim]. Returns [1, patches, heads, dim]."""
    if _suits_patch_kernel(query, value):
        inputs = [tensor[0].transpose(0, 1).contiguous() for tensor in (query, key, value)]
        output: Tensor = kernels.patch_attention(*inputs, scale)
        return output[None]
    has_groups = query.shape[1] != key.shape[1]
    output = F.scaled_dot_product_attention(query, key, value, scale=scale, enable_gqa=has_groups)
    return output.transpose(1, 2)


def _suits_patch_kernel(query: Tensor, value: Tensor) -> bool:
    """Return whether our kernel is known to be faster than PyTorch's for these tensors."""
    return (
        kernels.is_compiling_for_gpu(query)
        and query.dtype == torch.bfloat16
        and query.shape == value.shape
        and (query.shape[3] == 72 or query.shape[3] == 80)
        and gpu.major_capability(query.device) == gpu.HOPPER
    )


AttentionInterface.register(_PACKED_ATTENTION, _attend_within_sequences)


def patch_towers(model: Any) -> None:
    """Replace what is slow in the towers of a model from `copy_decoder`."""
    for module in tower_modules(model):
        if isinstance(module, nn.Conv3d) and not any(module.padding) and module.groups == 1:
            own: Any = unshare(model, module)
            own.forward = partial(_convolve_patches, own)
        elif isinstance(module, PreTrainedModel) and _packs_patches(module):
            module.config._attn_implementation = _PACKED_ATTENTION


def compile_tower(model: Any, warm_up: Callable[[], None]) -> None:
    """Compile the vision tower's layers for any size of image, while `warm_up` runs them.

    Nothing may compile beside other executors' work. So a later image that the compiled code does
    not suit runs uncompiled.
    """
    # A leaf module is shared with the original model.
    layers = [layer for layer in tower_layers(model) if any(layer.children())]
    forwards = [layer.forward for layer in layers]
    for layer, forward in zip(layers, forwards, strict=True):
        layer.forward = torch.compile(forward, dynamic=True)
    warm_up()
    for layer, forward in zip(layers, forwards, strict=True):
        layer.forward = without_compiling(forward)


def _packs_patches(tower: nn.Module) -> bool:
    """Return whether a tower's layers take sequences' bounds in the place of an attention mask."""
    arguments = {
        name for module in tower.modules() for name in signature(module.forward).parameters
    }
    return "cu_seqlens" in arguments and "attention_mask" not in arguments


def _convolve_patches(convolution: nn.Conv3d, patches: Tensor) -> Tensor:
    """Convolve [patches, channels, frames, height, width], by a matmul if the kernel is as large.

    cuDNN would plan anew for every number of patches.
    """
    if patches.shape[2:] != convolution.kernel_size:
        return nn.Conv3d.forward(convolution, patches)
    output = F.linear(patches.flatten(1), convolution.weight.flatten(1), convolution.bias)
    return output[:, :, None, None, None]
