"""Our attention function, registered with transformers, and decoders that use it.

The stock attention masks are built with a read on the host, which breaks graph capture. A decoder
`with_our_attention` makes none. Its caller passes `attention=`, and every layer calls that.
"""

import copy
from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from asyncdflash.ops.attention import Mask, attend, make_mask, move_mask
from asyncdflash.target.model import Target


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


def copy_decoder(target: Target) -> Any:
    """A decoder that can be cut, hooked and compiled without touching the target's own."""
    decoder = target.decoder
    leaves = (module for module in decoder.modules() if not any(module.children()))
    shared = chain(decoder.parameters(), decoder.buffers(), leaves)
    return copy.deepcopy(decoder, {id(item): item for item in shared})


def with_our_attention(target: Target) -> Any:
    decoder = copy_decoder(target)
    decoder.config._attn_implementation = "asyncdflash"
    return decoder


class PackedAttention:
    """Attention within samples whose `positions` [batch, tokens] each start at 0."""

    def __init__(self, positions: Tensor, windows: tuple[int | None, ...], flex: bool) -> None:
        length = positions.shape[1]
        stop = torch.arange(1, length + 1, device=positions.device).expand_as(positions)[None]
        self.masks: dict[int | None, Mask] = {}
        for window in windows:
            start = stop - (positions + 1).clamp(max=window or length)
            self.masks[window] = make_mask(start, stop, length, flex)

    def to(self, device: torch.device) -> "PackedAttention":
        moved = copy.copy(self)
        moved.masks = {window: move_mask(mask, device) for window, mask in self.masks.items()}
        return moved

    def __call__(self, call: AttentionCall) -> Tensor:
        mask = self.masks[call.window]
        sinks = None if call.sinks is None else call.sinks[:, None]
        return attend(call.query, call.key, call.value, mask, call.scale, call.softcap, sinks)
