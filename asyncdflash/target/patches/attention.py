"""Our attention function, registered with transformers, and what it does for packed samples.

The stock attention masks are built with a read on the host, which breaks graph capture. A decoder
that uses ours makes none. Its caller passes `attention=`, and every layer calls that.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from asyncdflash.ops.attention import Mask, attend, make_mask, move_mask
from asyncdflash.ops.recurrence import Recurrence, convolve_packed, recur_packed


class AttentionCall(NamedTuple):
    """What a layer asks of its attention. The tensors are [batch, heads, tokens, dim].

    `sinks` is [heads].
    """

    module: nn.Module
    query: Tensor
    key: Tensor
    value: Tensor
    window: int | None
    scale: float | None
    softcap: float | None
    sinks: Tensor | None


def _delegate(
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
    call = AttentionCall(module, query, key, value, sliding_window, scaling, softcap, s_aux)
    return attention(call).transpose(1, 2), None


AttentionInterface.register("asyncdflash", _delegate)


def use_our_attention(decoder: Any) -> None:
    decoder.config._attn_implementation = "asyncdflash"


class PackedAttention:
    """Attention, linear too, within samples whose `positions` [batch, tokens] each start at 0."""

    def __init__(self, positions: Tensor, windows: tuple[int | None, ...], flex: bool) -> None:
        self._positions, self._triton, length = positions[0], flex, positions.shape[1]
        stop = torch.arange(1, length + 1, device=positions.device).expand_as(positions)[None]
        self.masks: dict[int | None, Mask] = {}
        for window in windows:
            start = stop - (positions + 1).clamp(max=window or length)
            self.masks[window] = make_mask(start, stop, length, flex)

    def to(self, device: torch.device) -> "PackedAttention":
        moved = copy.copy(self)
        moved.masks = {window: move_mask(mask, device) for window, mask in self.masks.items()}
        moved._positions = self._positions.to(device)
        return moved

    def __call__(self, call: AttentionCall) -> Tensor:
        mask = self.masks[call.window]
        sinks = None if call.sinks is None else call.sinks[:, None]
        return attend(call.query, call.key, call.value, mask, call.scale, call.softcap, sinks)

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        return convolve_packed(inputs, weight, self._positions)

    def recur(self, inputs: Recurrence) -> Tensor:
        return recur_packed(inputs, self._positions, self._triton)
