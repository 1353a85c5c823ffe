"""The sizes of the target and the drafter that the estimates need, without their weights."""

import math

import torch

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.dflash import DFlash
from asyncdflash.serve.roofline import ModelSize
from asyncdflash.target.spec import TargetSpec

GIB = 2**30

# The three dimensions of a recurrent state, each by the config keys that the families use for it.
_STATE_DIMENSION_KEYS = (
    ("linear_num_value_heads", "mamba_num_heads", "mamba_n_heads", "n_mamba_heads"),
    ("linear_key_head_dim", "ssm_state_size", "mamba_d_state"),
    ("linear_value_head_dim", "mamba_head_dim", "mamba_d_head", "mamba_headdim"),
)


def target_size(spec: TargetSpec, dtype: torch.dtype) -> ModelSize:
    """Measure the target's decoder layers and caches, when it is loaded in this dtype."""
    embedding_bytes = spec.embedding_parameters * dtype.itemsize
    layer_parameters = max(1, spec.num_parameters - spec.embedding_parameters)
    active_parameters = max(1, spec.active_parameters - spec.embedding_parameters)
    kv_heads = spec.config_value("num_key_value_heads", "num_attention_heads", default=0)
    return ModelSize(
        layers=spec.num_layers,
        weight_bytes=max(0, spec.loaded_bytes(dtype) - embedding_bytes),
        active_parameters=active_parameters,
        active_share=active_parameters / layer_parameters,
        kv_heads=spec.attention_layers * kv_heads,
        kv_bytes=kv_cache_bytes(spec, dtype),
        state_bytes=recurrent_state_bytes(spec),
    )


def drafter_size(drafter: DFlash, dtype: torch.dtype) -> ModelSize:
    """Measure the drafter's decoder layers and KV cache, when it is loaded in this dtype."""
    config = drafter.config
    shapes = drafter.parameter_shapes()
    parameters = sum(shape.numel() for name, shape in shapes.items() if name.startswith("layers."))
    return ModelSize(
        layers=config.layers,
        weight_bytes=parameters * dtype.itemsize,
        active_parameters=parameters,
        kv_heads=config.layers * config.kv_heads,
        kv_bytes=_drafter_kv_elements(config) * dtype.itemsize,
    )


def drafter_parameters(drafter: DFlash) -> int:
    """Count the parameters that are trained. The embedding and the LM head are the target's."""
    return sum(shape.numel() for shape in drafter.parameter_shapes().values())


def context_parameters(config: DrafterConfig) -> int:
    """Count the weights that project a token's hidden states to the drafter's keys and values."""
    fc_inputs = len(config.taps) * config.hidden_size
    return (fc_inputs + _drafter_kv_elements(config)) * config.hidden_size


def kv_cache_bytes(spec: TargetSpec, dtype: torch.dtype) -> int:
    """Return the size of one token's keys and values in all of the target's attention layers."""
    heads = spec.config_value("num_attention_heads")
    if not heads:
        return 0
    kv_heads = spec.config_value("num_key_value_heads", default=heads)
    key_dim = spec.config_value(
        "qk_head_dim", "head_dim", default=spec.config_value("hidden_size") // heads
    )
    value_dim = spec.config_value("v_head_dim", default=key_dim)
    layers = max(1, spec.attention_layers)
    return int(layers * kv_heads * (key_dim + value_dim) * dtype.itemsize)


def sequence_cache_bytes(spec: TargetSpec, dtype: torch.dtype, tokens: int, chunk: int) -> int:
    """Return the size of the cache through which a sequence of `tokens` is read in chunks.

    A sliding-window layer keeps only its window and one `chunk`.
    """
    sliding_share = spec.layer_types.count("sliding_attention") / max(1, spec.attention_layers)
    ring_tokens = min(tokens, spec.config_value("sliding_window", default=tokens) + chunk)
    mean_tokens = sliding_share * ring_tokens + (1 - sliding_share) * tokens
    return int(mean_tokens * kv_cache_bytes(spec, dtype)) + recurrent_state_bytes(spec)


def recurrent_state_bytes(spec: TargetSpec) -> int:
    """Return the size of one sequence's fp32 states in the target's linear-attention layers."""
    dimensions = [spec.config_value(*keys, default=0) for keys in _STATE_DIMENSION_KEYS]
    return int(spec.recurrent_layers * math.prod(dimensions) * torch.float32.itemsize)


def _drafter_kv_elements(config: DrafterConfig) -> int:
    """Count the numbers in one token's keys and values, over all of the drafter's layers."""
    return 2 * config.layers * config.kv_heads * config.head_dim
