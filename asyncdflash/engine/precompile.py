"""Compiling the drafter's layers for speculative decoding, without a target or an engine."""

import torch

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.engine.sizing import PAGE_SIZE
from asyncdflash.ops.paged_attention import LayerPages, PagedBatch
from asyncdflash.runtime.graphs import DYNAMIC_FACTOR, Graphs


def compile_drafting(config: DrafterConfig, device: torch.device, dtype: torch.dtype) -> None:
    """Leave in the compiler's disk cache the layers that a `SpeculativeEngine` will ask for.

    Their code depends neither on the weights nor on the KV cache, so both are zeros.
    """

    def zeros(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    drafter = make_drafter(config)
    shapes = drafter.parameter_shapes()
    drafter.assign_weights({name: zeros(*shape) for name, shape in shapes.items()})
    graphs = Graphs("off", device)
    for layer in drafter.layers:
        layer.forward = graphs.compile_dynamic(layer.forward)

    page_size = PAGE_SIZE[device.type]
    kv_cache = [
        LayerPages(zeros(kv_heads, 1, page_size, key_dim), zeros(kv_heads, 1, page_size, value_dim))
        for kv_heads, key_dim, value_dim in drafter.cache_shapes()
    ]
    # As in an engine's warm-up, the batch is all padding, which goes to page 0.
    positions = torch.arange(config.block_size, device=device).repeat(DYNAMIC_FACTOR, 1)
    batch = PagedBatch(torch.zeros_like(positions), positions, page_size, triton=False)
    embeddings = zeros(positions.numel(), config.hidden_size)
    graphs.warm_up(lambda: drafter.forward_cached(embeddings, batch, kv_cache))
