"""The short convolutions over a block's slots, which DFlash2 and LiLiCorr have in each layer."""

import math

import torch
from torch import Tensor, nn

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.config_keys import ConfigKeys
from asyncdflash.drafter.layers import Layer, Sublayer
from asyncdflash.drafter.parameters import ParameterSpec
from asyncdflash.ops.convolution import convolve

# The measured extra time to train one slot of DFlash2 rather than DFlash, as the bytes of memory
# traffic that would take as long.
CONVOLUTION_TRAFFIC_BYTES = 1.2e6


class ConvolutionPair(nn.Module):
    """Two causal convolutions within each block: one on a sublayer's input, one on its output.

    The kernels are dynamic: a learnt base for each channel, plus a projection of the slot's input
    for each group of channels.
    """

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        kernel_size = config.options["conv_kernel_size"]
        self._block_size = config.block_size
        self._num_groups = hidden_size // config.options["conv_group_size"]
        # Index 0 of the first dimension is the input's convolution, and index 1 the output's.
        self.base_kernel = nn.Parameter(torch.empty(2, kernel_size, hidden_size))
        self.kernel_projection = nn.Linear(
            hidden_size, 2 * kernel_size * self._num_groups, bias=False
        )

    def forward(self, sublayer: Sublayer, hidden_states: Tensor) -> Tensor:
        """Convolve `hidden_states` [slots, hidden_size], apply `sublayer`, and convolve again."""
        base = self.base_kernel
        # [slots, 2, kernel_size, groups]: what each slot adds to the two base kernels.
        dynamic = self.kernel_projection(hidden_states).view(-1, *base.shape[:2], self._num_groups)
        convolved = convolve(hidden_states, base[0], dynamic[:, 0], self._block_size)
        return convolve(sublayer(convolved), base[1], dynamic[:, 1], self._block_size)


class ConvolvedLayer(Layer):
    """A decoder layer with a convolution before and after both its attention and its MLP."""

    saved_vectors_per_slot = Layer.saved_vectors_per_slot + 6

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        self.attention_conv = ConvolutionPair(config)
        self.mlp_conv = ConvolutionPair(config)

    def run_attention(self, attention: Sublayer, hidden_states: Tensor) -> Tensor:
        """Apply the attention to [slots, hidden_size], between two convolutions."""
        return self.attention_conv(attention, hidden_states)  # type: ignore[no-any-return]

    def run_mlp(self, mlp: Sublayer, hidden_states: Tensor) -> Tensor:
        """Apply the MLP to [slots, hidden_size], between two convolutions."""
        return self.mlp_conv(mlp, hidden_states)  # type: ignore[no-any-return]


def default_convolution_options(hidden_size: int) -> dict[str, int]:
    """Return the convolutions' keys in a new drafter's `config.json`, as published for DFlash2."""
    return {"conv_kernel_size": 2, "conv_group_size": math.gcd(hidden_size, 16)}


def read_convolution_options(keys: ConfigKeys, hidden_size: int) -> dict[str, int]:
    """Read and validate the convolutions' keys of an existing drafter's `config.json`."""
    return {
        "conv_kernel_size": keys.integer("conv_kernel_size"),
        "conv_group_size": keys.divisor_of("conv_group_size", hidden_size),
    }


def convolution_specs(drafter: nn.Module) -> dict[Tensor, ParameterSpec]:
    """Return the specs that initialise each of the drafter's convolutions as the identity."""
    specs: dict[Tensor, ParameterSpec] = {}
    for module in drafter.modules():
        if isinstance(module, ConvolutionPair):
            kernel_size = module.base_kernel.shape[1]
            identity = torch.eye(kernel_size, 1)  # 1 for the slot itself, and 0 for earlier ones.
            specs[module.base_kernel] = ParameterSpec(mean=identity)
            specs[module.kernel_projection.weight] = ParameterSpec(mean=0, muon=True)
    return specs
