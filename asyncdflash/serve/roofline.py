"""The roofline model of a GPU, on which the estimates of serving and of training both rest.

A kernel is limited by the bytes that it reads or by the FLOPs that it computes (Williams et al.,
2009). The constants are fitted to vLLM 0.36 on three H200 machines.
"""

import math
from dataclasses import dataclass

# The shares of a data sheet's memory bandwidth and bf16 FLOP/s that real kernels reach.
BANDWIDTH_SHARE = 0.9
MATMUL_SHARE = 0.71
# GPU seconds of one layer's small kernels in a decoding step, whatever the batch size.
LAYER_SECONDS = 46e-6

BF16_BYTES = 2


@dataclass(frozen=True, kw_only=True)
class ModelSize:
    """The sizes that decide how long a forward pass of the target or the drafter takes.

    The weights are those of the decoder layers, without the embedding and the LM head.

    Attributes:
        weight_bytes: The memory that the weights take.
        active_parameters: The parameters that one token is multiplied with.
        active_share: Their share of all parameters, which is below 1 for a MoE.
        kv_heads: The KV heads of all layers together.
        kv_bytes: One token's KV cache in all layers.
        state_bytes: One sequence's recurrent states, if the model has linear attention.
    """

    layers: int
    weight_bytes: float
    active_parameters: float
    active_share: float = 1
    kv_heads: int = 0
    kv_bytes: float = 0
    state_bytes: float = 0

    def weight_bytes_read(self, tokens: float) -> float:
        """Return the bytes of weights that a batch reads. A MoE skips experts without a token."""
        share_read: float = 1 - (1 - self.active_share) ** tokens
        return share_read * self.weight_bytes


@dataclass(frozen=True)
class Roofline:
    """A GPU's peak FLOP/s and its memory bandwidth in bytes a second, by its data sheet."""

    flops: float
    bandwidth: float

    def memory_seconds(self, num_bytes: float) -> float:
        """Return the time to read or write this many bytes of GPU memory."""
        return num_bytes / (BANDWIDTH_SHARE * self.bandwidth)

    def compute_seconds(self, flops: float) -> float:
        """Return the time of this many FLOPs in matmuls."""
        return flops / (MATMUL_SHARE * self.flops)

    def kernel_seconds(self, num_bytes: float, flops: float) -> float:
        """Return the time of a kernel that reads `num_bytes` and computes `flops`.

        This is a smooth maximum of the two times: where they are close, they overlap only in part.
        """
        return math.hypot(self.memory_seconds(num_bytes), self.compute_seconds(flops))

    def matmul_seconds(self, parameters: float, tokens: float) -> float:
        """Return the time to multiply a batch of tokens with a bf16 weight matrix."""
        return self.kernel_seconds(BF16_BYTES * parameters, flops=2 * parameters * tokens)

    def linear_layers_seconds(self, model: ModelSize, tokens: float) -> float:
        """Return the time to multiply a batch of tokens with the weights of all decoder layers."""
        flops = 2 * model.active_parameters * tokens
        return self.kernel_seconds(model.weight_bytes_read(tokens), flops)
