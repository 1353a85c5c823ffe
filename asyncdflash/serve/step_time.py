"""How long one engine step of vLLM takes: the GPU's roofline, and the host's overhead.

The constants are fitted to vLLM 0.36 on several H200 machines.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from asyncdflash.serve.roofline import LAYER_SECONDS, ModelSize, Roofline

# GPU seconds of attention for each request and KV head, apart from reading the KV cache: in a batch
# with one query token for each request, and in a batch with more.
DECODE_HEAD_SECONDS = 31e-9
VERIFY_HEAD_SECONDS = 59e-9
# GPU seconds of the speculator's and the rejection sampler's small kernels.
SPECULATION_SECONDS = 0.37e-3
# A fast host's seconds for a step, and for each request in it: without a drafter, and with one.
HOST_SECONDS = 1.5e-3
HOST_SECONDS_PER_REQUEST = 34e-6
HOST_SECONDS_WITH_DRAFTER = 2.5e-3
HOST_SECONDS_PER_REQUEST_WITH_DRAFTER = 46e-6
# A fast host's seconds for each layer of a step that runs as piecewise CUDA graphs.
HOST_SECONDS_PER_PIECE = 0.2e-3
# The server's host is not known, so a step's time is the mean over a fast and a slow one.
# The slowest measured host took 1.7 times as long as a fast one. Less is assumed, because
# a slow host hides a drafter's cost on a busy server.
HOST_SLOWDOWNS = (1, 1.4)


class RequestLengths(NamedTuple):
    """The tokens in a request, or the mean of that over many."""

    prompt: float
    reply: float
    # The prompt's first tokens, which the server has in its prefix cache and does not prefill.
    cached: float = 0

    @classmethod
    def of_turn(cls, prompt: float, reply: float, turn: int, shared: float = 0) -> "RequestLengths":
        """Describe a conversation's turn, counted from 1.

        It begins with a system prompt of `shared` tokens, which other conversations have too. After
        that, all its turns are taken to be as long.
        """
        return cls(prompt, reply, cached=shared + (prompt - shared) * (turn - 1) / turn)

    @classmethod
    def mean(cls, requests: Iterable["RequestLengths"]) -> "RequestLengths":
        """Return the mean of each length, or zeros if there are no requests."""
        means = [fmean(lengths) for lengths in zip(*requests, strict=True)]
        return cls(*means) if means else cls(prompt=0, reply=0)


@dataclass(frozen=True, kw_only=True)
class StepTime:
    """A model of the step time of a vLLM server that has a steady number of open requests.

    Attributes:
        roofline: All of the server's GPUs, taken as one.
        lm_head_parameters: The size of the LM head, which the target and the drafter share.
        context_parameters: The size of the matrices that project a token's hidden states to the
            drafter's keys and values.
        request: The lengths of every request.
        has_piecewise_prefill: Whether a step with a prefill runs as piecewise CUDA graphs, because
            the attention backend has no full graph for a mixed batch.
    """

    roofline: Roofline
    target: ModelSize
    drafter: ModelSize
    lm_head_parameters: int
    context_parameters: int
    request: RequestLengths
    has_piecewise_prefill: bool

    def without_drafter(self, requests: int) -> float:
        """Return the mean seconds of a step on a server that has no drafter."""
        return self.seconds(requests, drafted=None, verified=0, acceptance_length=1)

    def seconds(
        self, requests: int, drafted: int | None, verified: int, acceptance_length: float
    ) -> float:
        """Return the mean seconds of a step that verifies `verified` draft tokens per request.

        `drafted` is vLLM's `num_speculative_tokens`, or None for a server without a drafter.
        The drafter computes that many tokens, even where a schedule verifies fewer.
        """
        arrivals_per_step = requests * acceptance_length / self.request.reply
        # Requests arrive as a Poisson process, and a step prefills all that are waiting.
        share_with_prefill = 1 - math.exp(-arrivals_per_step)
        uncached_tokens = self.request.prompt - self.request.cached
        prefill_tokens = uncached_tokens * arrivals_per_step / share_with_prefill

        decode_host = _host_seconds(requests, has_drafter=drafted is not None)
        prefill_host = decode_host
        if self.has_piecewise_prefill:
            prefill_host += self.target.layers * HOST_SECONDS_PER_PIECE
        decode_gpu = self._gpu_seconds(requests, drafted, verified, prefill_tokens=0)
        prefill_gpu = self._gpu_seconds(requests, drafted, verified, prefill_tokens)

        decode_step = _overlapped_seconds(decode_host, decode_gpu)
        prefill_step = _overlapped_seconds(prefill_host, prefill_gpu)
        return (1 - share_with_prefill) * decode_step + share_with_prefill * prefill_step

    def _gpu_seconds(
        self, requests: int, drafted: int | None, verified: int, prefill_tokens: float
    ) -> float:
        """Return the GPU time of one step: the target's forward pass, and then the drafter's.

        For each request, the target verifies `verified` draft tokens, and the drafter computes
        `drafted` new ones. `drafted` is None without a drafter.
        """
        roofline = self.roofline
        decode_tokens = requests * (1 + verified)
        target_tokens = decode_tokens + prefill_tokens
        seconds = self._decoder_seconds(self.target, requests, target_tokens)
        seconds += roofline.matmul_seconds(self.lm_head_parameters, decode_tokens)
        # A recurrent layer reads its state, and writes one for each token that may be accepted.
        seconds += roofline.memory_seconds(self.target.state_bytes * (requests + decode_tokens))
        if drafted is None:
            return seconds

        seconds += roofline.matmul_seconds(self.context_parameters, target_tokens)
        if verified == 0:  # vLLM then only keeps the drafter's KV cache up to date.
            return seconds
        seconds += self._decoder_seconds(self.drafter, requests, requests * (1 + drafted))
        seconds += roofline.matmul_seconds(self.lm_head_parameters, requests * drafted)
        return seconds + SPECULATION_SECONDS

    def _decoder_seconds(self, model: ModelSize, requests: int, tokens: float) -> float:
        """Return the GPU time of a model's decoder layers for a batch of `tokens` in all."""
        linear_layers = self.roofline.linear_layers_seconds(model, tokens)
        mean_context = self.request.prompt + self.request.reply / 2
        seconds_per_head = VERIFY_HEAD_SECONDS if tokens > requests else DECODE_HEAD_SECONDS
        attention = self.roofline.memory_seconds(requests * mean_context * model.kv_bytes)
        attention += requests * model.kv_heads * seconds_per_head
        return linear_layers + attention + model.layers * LAYER_SECONDS


def _host_seconds(requests: int, has_drafter: bool) -> float:
    """Return a fast host's time to schedule a step, launch its one CUDA graph and read it back."""
    if has_drafter:
        return HOST_SECONDS_WITH_DRAFTER + requests * HOST_SECONDS_PER_REQUEST_WITH_DRAFTER
    return HOST_SECONDS + requests * HOST_SECONDS_PER_REQUEST


def _overlapped_seconds(fast_host_seconds: float, gpu_seconds: float) -> float:
    """Return a step's time, as the mean over the hosts' speeds.

    With async scheduling, the host prepares a step while the GPU runs the previous one.
    """
    return fmean(max(slowdown * fast_host_seconds, gpu_seconds) for slowdown in HOST_SLOWDOWNS)
