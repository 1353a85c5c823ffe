"""Parsing the keys of a `config.json` that all variants share.

A config that would not be computed here exactly as the serving runtimes compute it is refused.
"""

import math
from copy import deepcopy
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import Qwen3Config
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.config_keys import ConfigFault, ConfigKeys, invalid_value, unsupported
from asyncdflash.errors import InputError

_SIZE_KEYS = (
    "hidden_size",
    "vocab_size",
    "num_hidden_layers",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
)
_QWEN3_KEYS = (
    *_SIZE_KEYS,
    "rms_norm_eps",
    "attention_bias",
    "layer_types",
    "max_window_layers",
    "sliding_window",
    "use_sliding_window",
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
)
_BOOLEAN_KEYS = (
    "is_causal",
    "causal",
    "use_swa",
    "sample_from_anchor",
    "sliding_window_non_causal",
    "is_neox_style",
    "rope_is_neox_style",
)
_NUMBER_KEYS = (
    "output_multiplier",
    "logit_scale",
    "final_logit_softcapping",
    "input_embedding_scale",
    "attention_value_scale",
    "rms_norm_eps",
    "rope_theta",
    "factor",
)


def parse_shared_keys(config_json: dict[str, Any]) -> DrafterConfig:
    """Parse and validate a drafter's `config.json`, all but its variant's own options."""
    keys = ConfigKeys.flattened(config_json)
    qwen3 = _parse_qwen3_config(config_json)
    _check_supported(keys, qwen3)
    _check_values(keys, qwen3)
    taps = _parse_taps(keys)

    # As in vLLM, `layer_types` decides if it names a sliding layer. Else `use_swa` slides them all.
    names_sliding_layers = "sliding_attention" in qwen3.layer_types
    sliding_window = None
    if names_sliding_layers or keys.get("use_swa"):
        window_key = "swa_window_size" if "swa_window_size" in keys else "sliding_window"
        sliding_window = keys.integer(window_key, minimum=keys["block_size"])
    full_layers: tuple[int, ...] = ()
    default_causal: bool | None = False
    if names_sliding_layers:
        full_layers = tuple(
            index for index, kind in enumerate(qwen3.layer_types) if kind == "full_attention"
        )
        default_causal = None  # Causal in the sliding layers only.

    return DrafterConfig(
        hidden_size=qwen3.hidden_size,
        vocab_size=qwen3.vocab_size,
        target_layers=keys.get("num_target_layers"),
        layers=qwen3.num_hidden_layers,
        intermediate_size=qwen3.intermediate_size,
        heads=qwen3.num_attention_heads,
        kv_heads=qwen3.num_key_value_heads,
        head_dim=qwen3.head_dim,
        norm_eps=qwen3.rms_norm_eps,
        rope=dict(qwen3.rope_parameters),
        max_positions=qwen3.max_position_embeddings,
        block_size=keys["block_size"],
        mask_token_id=keys["mask_token_id"],
        taps=taps,
        sliding_window=sliding_window,
        logit_multiplier=float(keys.get("output_multiplier", keys.get("logit_scale", 1))),
        logit_softcap=keys.get("final_logit_softcapping") or None,
        architecture=config_json["architectures"][0],
        full_layers=full_layers,
        causal=keys.get("is_causal", keys.get("causal", default_causal)),
        embedding_scale=float(keys.get("input_embedding_scale", 1)),
        attention_bias=qwen3.attention_bias,
        sample_from_anchor=bool(keys.get("sample_from_anchor")),
    )


def _parse_qwen3_config(config_json: dict[str, Any]) -> Any:
    """Parse the layers' keys as a `Qwen3Config`.

    That fills in transformers' defaults, and understands every way to write RoPE's parameters.
    """
    top_level_keys = ConfigKeys(config_json)
    for key in _SIZE_KEYS:
        if config_json.get(key) is not None:
            top_level_keys.integer(key)
    qwen3_keys = {key: config_json[key] for key in _QWEN3_KEYS if key in config_json}
    try:
        return Qwen3Config(**deepcopy(qwen3_keys))  # It edits the nested dicts in place.
    except (StrictDataclassError, KeyError, TypeError, AttributeError) as error:
        one_line = " ".join(str(error).split())
        raise InputError(
            f"its config.json is invalid: {one_line}", cause=ConfigFault.INVALID
        ) from error


def _check_supported(keys: ConfigKeys, qwen3: Any) -> None:
    """Refuse a config that asks for arithmetic that the drafter's layers do not implement."""
    supported_values: dict[str, tuple[Any, ...]] = {
        "hidden_act": ("silu",),
        "rope_type": ("default", *ROPE_INIT_FUNCTIONS),
        # These two ask for RoPE on only a part of each head, and our layers rotate all of it.
        "partial_rotary_factor": (1,),
        "rope_dim": (qwen3.head_dim,),
        "attention_sink_bias": (False,),
        "add_swa_attention_sink_bias": (False,),
        "fc_norm": (False,),  # TorchSpec's norm on each tap.
        "kv_lora_rank": (),  # Latent attention.
        "use_aux_hidden_state": (True,),
        "target_hidden_size": (qwen3.hidden_size,),
        "quantization_config": ({},),
    }
    rope = qwen3.rope_parameters
    for section in (keys, ConfigKeys(rope)):
        for key, supported in supported_values.items():
            section.check_supported(key, supported)
    other_layer_types = set(qwen3.layer_types) - {"full_attention", "sliding_attention"}
    if other_layer_types:
        raise unsupported(f"its layer_types has {min(other_layer_types)}")
    if "rope_theta" not in rope or any(isinstance(value, dict) for value in rope.values()):
        raise unsupported("its rope_parameters differ by layer")


def _check_values(keys: ConfigKeys, qwen3: Any) -> None:
    """Refuse wrong types and ranges in the keys that transformers' `qwen3` config did not check."""
    keys.integer("block_size", minimum=2)
    for key in ("num_target_layers", "draft_vocab_size"):
        if key in keys:
            keys.integer(key)
    mask_token_id = keys.integer("mask_token_id", minimum=0)
    if mask_token_id >= qwen3.vocab_size:
        expected = f"under its vocab_size of {qwen3.vocab_size}"
        raise invalid_value("mask_token_id", mask_token_id, expected)
    for key in _BOOLEAN_KEYS:
        keys.boolean(key)
    for key, value in (keys | qwen3.rope_parameters).items():
        if key in _NUMBER_KEYS and not (isinstance(value, int | float) and math.isfinite(value)):
            raise invalid_value(key, value, "a number")


def _parse_taps(keys: ConfigKeys) -> tuple[int, ...]:
    """Return the target's layers whose hidden states the drafter reads. They must ascend."""
    taps = keys.required("target_layer_ids")
    are_layers = isinstance(taps, list) and all(isinstance(tap, int) and tap >= 0 for tap in taps)
    if not (are_layers and taps and taps == sorted(set(taps))):
        raise invalid_value("target_layer_ids", taps, "a list of layer numbers that ascend")
    return tuple(taps)
