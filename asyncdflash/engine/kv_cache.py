"""Allocating the paged KV cache, and a hybrid model's convolution and recurrent states."""

from collections.abc import Sequence

import torch

from asyncdflash.engine.sizing import EngineShape
from asyncdflash.ops.paged_attention import LayerPages
from asyncdflash.ops.recurrent_state import HybridStates
from asyncdflash.runtime.devices import lazy_zeros
from asyncdflash.target.survey import AttentionShape, Shapes


def allocate_kv_cache(
    layers: Sequence[AttentionShape], shape: EngineShape, dtype: torch.dtype
) -> list[LayerPages]:
    """Allocate each layer's keys and values [kv_heads, 1 + pages, page_size, head_dim].

    The extra page takes a batch's padding. The cache starts as zeros because attention multiplies
    masked positions by a weight of zero, which a stray NaN would survive.
    """
    kv_cache = []
    for kv_heads, key_dim, value_dim, device, window in layers:
        num_pages = shape.num_window_pages if window else shape.num_pages
        size = (kv_heads, 1 + num_pages, shape.page_size)
        keys = lazy_zeros((*size, key_dim), dtype, device)
        values = lazy_zeros((*size, value_dim), dtype, device)
        kv_cache.append(LayerPages(keys, values, shape.ring_pages if window else 0))
    return kv_cache


def allocate_recurrent_states(
    shapes: Shapes, num_seqs: int, query_len: int, dtype: torch.dtype
) -> HybridStates:
    """Allocate the states of a hybrid model's convolutions and recurrences, one per sequence.

    A convolution keeps a decode step's `query_len` inputs beside those that its kernel reaches back
    to, because any of them may be a draft token that is then rejected.
    """
    convolutions = [
        lazy_zeros((num_seqs, kernel_size - 1 + query_len, channels), dtype, device)
        for channels, kernel_size, device in shapes.convolutions
    ]
    recurrences = [
        lazy_zeros((num_seqs, heads, key_dim, value_dim), torch.float32, device)
        for heads, key_dim, value_dim, device in shapes.recurrences
    ]
    return HybridStates(convolutions, recurrences)
