"""Our attention function, registered with transformers, for packed and for cached tokens.

Transformers builds its attention masks with a read on the host, which breaks CUDA graph capture.
A decoder that uses our function builds none. Its caller passes a callable as `attention=`, and
every layer calls that.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from asyncdflash.ops.attention import Lookahead, Mask, attend, make_mask, move_mask
from asyncdflash.ops.paged_attention import paged_attention
from asyncdflash.ops.recurrence import Recurrence, convolve_packed, recur_packed
from asyncdflash.ops.recurrent_state import continue_convolution, continue_recurrence

_IMPLEMENTATION = "asyncdflash"


class AttentionCall(NamedTuple):
    """The arguments with which one layer calls its attention."""

    module: nn.Module
    query: Tensor  # [batch, heads, tokens, key dim]
    key: Tensor  # [batch, kv heads, tokens, key dim]
    value: Tensor  # [batch, kv heads, tokens, value dim]
    window: int | None
    scale: float | None
    softcap: float | None
    sinks: Tensor | None  # [heads]


def _attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    attention: Callable[[AttentionCall], Tensor],
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Hand a layer's attention to the `attention=` callable that the decoder was called with.

    This has the signature of transformers' `AttentionInterface`. `query`, `key` and `value` are
    [batch, heads, tokens, dim], and `s_aux` [heads] has the attention sinks. Returns the output
    [batch, tokens, heads, dim], and no attention weights.
    """
    call = AttentionCall(module, query, key, value, sliding_window, scaling, softcap, s_aux)
    # Some families, such as AFMoE, take a `view` of the output.
    return attention(call).transpose(1, 2).contiguous(), None


AttentionInterface.register(_IMPLEMENTATION, _attention_forward)


def use_our_attention(decoder: Any) -> None:
    """Make the decoder's layers call the `attention=` argument of its `forward`."""
    decoder.config._attn_implementation = _IMPLEMENTATION


class PackedAttention:
    """A decoder's `attention=` for a row of packed samples, in which no sample sees another.

    It also serves the convolutions and the linear attention of hybrid models.
    """

    def __init__(
        self,
        positions: Tensor,
        windows: tuple[int | None, ...],
        flex: bool,
        lookahead: Lookahead | None = None,
    ) -> None:
        """Build a causal mask within each sample, for each of the target's sliding windows.

        Args:
            positions: [1, tokens], each token's position in its sample.
            windows: The sliding windows. None stands for full attention.
            flex: Use FlexAttention and the Triton kernels, which need compiled code on a GPU.
            lookahead: The later tokens that each token sees too.
        """
        self._positions = positions[0]
        self._triton = flex
        row_length = positions.shape[1]
        # Each token sees one span of keys, which ends with itself: [1 span, 1, tokens].
        stop = torch.arange(1, row_length + 1, device=positions.device).expand_as(positions)[None]
        self._masks: dict[int | None, Mask] = {}
        for window in windows:
            start = stop - (positions + 1).clamp(max=window or row_length)
            own_stop = stop
            if lookahead is not None and lookahead.applies_to(window):
                own_stop = stop + lookahead.tokens
            self._masks[window] = make_mask(start, own_stop, row_length, flex)

    def to(self, device: torch.device) -> "PackedAttention":
        """Return a copy with its masks on `device`, for the layers of a split target there."""
        moved = copy.copy(self)
        moved._masks = {window: move_mask(mask, device) for window, mask in self._masks.items()}
        moved._positions = self._positions.to(device)
        return moved

    def __call__(self, call: AttentionCall) -> Tensor:
        """Return one layer's attention output [1, heads, tokens, dim], within each sample."""
        mask = self._masks[call.window]
        sinks = None if call.sinks is None else call.sinks[:, None]
        return attend(call.query, call.key, call.value, mask, call.scale, call.softcap, sinks)

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """Convolve `inputs` [tokens, channels] by `weight` [channels, kernel], per sample."""
        return convolve_packed(inputs, weight, self._positions)

    def recur(self, inputs: Recurrence) -> Tensor:
        """Return linear attention's output [tokens, heads, dim], with a new state per sample."""
        return recur_packed(inputs, self._positions, self._triton)


class CachedAttention:
    """A decoder's `attention=` for decoding and chunked prefill, which go on from cached tokens.

    Its operators find each layer's cache or state in the batch that this thread is running.
    """

    def __call__(self, call: AttentionCall) -> Tensor:
        """Attend over the paged KV cache. Inputs and output are [1, heads, tokens, head_dim]."""
        query = call.query[0].transpose(0, 1).contiguous()
        key = call.key[0].transpose(0, 1).contiguous()
        value = call.value[0].transpose(0, 1).contiguous()
        causal = True
        output: Tensor = paged_attention(
            query, key, value, call.window, causal, call.scale, call.softcap, call.sinks
        )
        return output.transpose(0, 1)[None]

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """Run a causal convolution over `inputs` [tokens, channels], from its cached state."""
        output: Tensor = continue_convolution(inputs, weight)
        return output

    def recur(self, inputs: Recurrence) -> Tensor:
        """Run a linear-attention recurrence from each sequence's cached state."""
        output: Tensor = continue_recurrence(*inputs)
        return output
