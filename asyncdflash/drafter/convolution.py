"""The short convolutions over a block's slots, which DFlash2 and LiLiCorr have in each layer."""

import math

import torch
from torch import Tensor, nn

from asyncdflash.drafter.config import DrafterConfig, StoredKeys
from asyncdflash.drafter.layers import Layer, Sublayer
from asyncdflash.drafter.parameters import ParameterSpec
from asyncdflash.ops.convolution import convolve

# DFlash2's measured cost over DFlash, for `SlotCost`.
TRAFFIC = 1.2e6


class Convolution(nn.Module):
    """Mixes each slot with those before it in its block, on the way into a sublayer and out.

    A kernel is a learnt base for each channel, plus the input's projection for each group of them.
    """

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        width, size = config.hidden_size, config.options["conv_kernel_size"]
        self._block, self._groups = config.block_size, width // config.options["conv_group_size"]
        self.base_kernel = nn.Parameter(torch.empty(2, size, width))
        self.kernel_projection = nn.Linear(width, 2 * size * self._groups, bias=False)

    def forward(self, sublayer: Sublayer, slots: Tensor) -> Tensor:
        """`slots` is [blocks · block, width]."""
        bases = self.base_kernel
        added = self.kernel_projection(slots).view(-1, *bases.shape[:2], self._groups)
        mixed = convolve(slots, bases[0], added[:, 0], self._block)
        return convolve(sublayer(mixed), bases[1], added[:, 1], self._block)


class ConvolvedLayer(Layer):
    kept_states = Layer.kept_states + 6

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        self.attention_conv, self.mlp_conv = Convolution(config), Convolution(config)

    def run_attention(self, sublayer: Sublayer, slots: Tensor) -> Tensor:
        return self.attention_conv(sublayer, slots)  # type: ignore[no-any-return]

    def run_mlp(self, sublayer: Sublayer, slots: Tensor) -> Tensor:
        return self.mlp_conv(sublayer, slots)  # type: ignore[no-any-return]


def convolution_options(width: int) -> dict[str, int]:
    return {"conv_kernel_size": 2, "conv_group_size": math.gcd(width, 16)}


def read_convolution(stored: StoredKeys, width: int) -> dict[str, int]:
    return {
        "conv_kernel_size": stored.whole("conv_kernel_size"),
        "conv_group_size": stored.divisor("conv_group_size", width),
    }


def convolution_specs(drafter: nn.Module) -> dict[Tensor, ParameterSpec]:
    """Each starts as if it were not there."""
    specs: dict[Tensor, ParameterSpec] = {}
    for module in drafter.modules():
        if isinstance(module, Convolution):
            identity = torch.eye(module.base_kernel.shape[1], 1)
            specs[module.base_kernel] = ParameterSpec(mean=identity)
            specs[module.kernel_projection.weight] = ParameterSpec(muon=True)
    return specs
