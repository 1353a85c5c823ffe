"""How long one engine step of vLLM takes: a roofline model of the GPU, and the host's overhead.

The constants are fitted to vLLM 0.36 on three H200 machines, whose hosts differed in speed.
docs/speed.md gives the method and its limits.
"""

import math
from dataclasses import dataclass

# The shares of a data sheet's memory bandwidth and bf16 matmul rate that the kernels reach.
BANDWIDTH_SHARE = 0.9
MATMUL_SHARE = 0.71
# GPU seconds of attention for each request and KV head, apart from reading the KV cache: in a batch
# with one query token for each request, and in a batch with more.
DECODE_HEAD_SECONDS = 31e-9
VERIFY_HEAD_SECONDS = 59e-9
# GPU seconds of one layer's small kernels, whatever the batch.
LAYER_SECONDS = 46e-6
# GPU seconds of the speculator's and the rejection sampler's small kernels.
SPECULATION_SECONDS = 0.37e-3
# Host seconds of a step, without a drafter and with one, and for each request in it.
HOST_SECONDS = 1.5e-3
HOST_SECONDS_WITH_DRAFTER = 2.5e-3
HOST_SECONDS_PER_REQUEST = 34e-6
# A step that includes a prefill runs as piecewise CUDA graphs, launched layer by layer.
HOST_SECONDS_PER_PIECE = 0.26e-3


@dataclass(frozen=True, kw_only=True)
class ModelSize:
    """What a forward pass of the target or the drafter reads and multiplies.

    `weight_bytes` and `active_parameters` are those of the layers, without the embedding and the
    LM head. `active_share` is the share of a MoE's weights that one token uses.
    `kv_heads` counts those of all layers, and `kv_bytes` is one token's KV cache in them.
    `state_bytes` is one request's recurrent state.
    """

    layers: int
    weight_bytes: float
    active_parameters: float
    kv_heads: int
    kv_bytes: float
    active_share: float = 1
    state_bytes: float = 0


@dataclass(frozen=True, kw_only=True)
class StepTime:
    """A server with a steady number of requests, each of `prompt_tokens` and `reply_tokens`.

    `flops` and `bandwidth` are per second, by the data sheets of all the server's GPUs together.
    The target and the drafter share the LM head, which has `head_parameters`.
    `context_parameters` project a token's hidden states to the drafter's keys and values.
    """

    flops: float
    bandwidth: float
    target: ModelSize
    drafter: ModelSize
    head_parameters: int
    context_parameters: int
    prompt_tokens: float
    reply_tokens: float

    def without_drafter(self, requests: int) -> float:
        """The seconds of a step on a server that has no drafter."""
        return self.seconds(requests, drafted=None, verified=0, acceptance_length=1)

    def seconds(
        self, requests: int, drafted: int | None, verified: int, acceptance_length: float
    ) -> float:
        """The mean seconds of a step that verifies `verified` draft tokens for each request.

        `drafted` is vLLM's `num_speculative_tokens`, or None for a server without a drafter.
        The drafter computes that many tokens, even where a schedule verifies fewer.
        """
        arrivals = requests * acceptance_length / self.reply_tokens
        # Requests arrive as a Poisson process, and a step prefills all that are waiting.
        prefill_share = 1 - math.exp(-arrivals)
        prefill_tokens = self.prompt_tokens * arrivals / prefill_share

        host = HOST_SECONDS if drafted is None else HOST_SECONDS_WITH_DRAFTER
        host += requests * HOST_SECONDS_PER_REQUEST
        piecewise_host = host + self.target.layers * HOST_SECONDS_PER_PIECE

        # With async scheduling, the host prepares a step while the GPU runs the previous one.
        decode = max(host, self._gpu(requests, drafted, verified, 0))
        mixed = max(piecewise_host, self._gpu(requests, drafted, verified, prefill_tokens))
        return (1 - prefill_share) * decode + prefill_share * mixed

    def _gpu(self, requests: int, drafted: int | None, verified: int, prefill: float) -> float:
        decode_tokens = requests * (1 + verified)
        seconds = self._layers(self.target, requests, decode_tokens + prefill)
        seconds += self._matmul(self.head_parameters, decode_tokens)
        # A recurrent layer reads its state, and writes one for each token that may be accepted.
        seconds += self._read(self.target.state_bytes * (requests + decode_tokens))
        if drafted is None:
            return seconds
        seconds += self._matmul(self.context_parameters, decode_tokens + prefill)
        if verified == 0:  # vLLM then only keeps the drafter's KV cache up to date.
            return seconds
        seconds += self._layers(self.drafter, requests, requests * (1 + drafted))
        seconds += self._matmul(self.head_parameters, requests * drafted)
        return seconds + SPECULATION_SECONDS

    def _layers(self, model: ModelSize, requests: int, tokens: float) -> float:
        touched_share = 1 - (1 - model.active_share) ** tokens
        weights = self._roofline(
            touched_share * model.weight_bytes, 2 * model.active_parameters * tokens
        )
        mean_context = self.prompt_tokens + self.reply_tokens / 2
        per_head = VERIFY_HEAD_SECONDS if tokens > requests else DECODE_HEAD_SECONDS
        attention = self._read(requests * mean_context * model.kv_bytes)
        attention += requests * model.kv_heads * per_head
        return weights + attention + model.layers * LAYER_SECONDS

    def _matmul(self, parameters: int, tokens: float) -> float:
        """Of a matrix in bf16."""
        return self._roofline(2 * parameters, 2 * parameters * tokens)

    def _roofline(self, size: float, flops: float) -> float:
        """Near the ridge, reading `size` bytes and computing overlap only in part."""
        return math.hypot(self._read(size), flops / (MATMUL_SHARE * self.flops))

    def _read(self, size: float) -> float:
        return size / (BANDWIDTH_SHARE * self.bandwidth)
