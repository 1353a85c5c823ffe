"""Converting drafters that other trainers saved to the form that asyncdflash exports.

docs/targets.md lists the keys.
"""

from typing import Any

import torch
from torch import Tensor

from asyncdflash.drafter.config_keys import ConfigFault, ConfigKeys, invalid_value
from asyncdflash.errors import InputError

_DSPARK_ARCHITECTURE = "Qwen3DSparkModel"
# By `speculators_model_type`.
_SPECULATORS_ARCHITECTURES = {
    "dflash": "DFlashDraftModel",
    "dflash2": "DFlash2DraftModel",
    "dspark": _DSPARK_ARCHITECTURE,
}
# speculators also saves frozen copies of the target's tensors, and a reduced vocabulary's maps.
_SPECULATORS_EXTRA_TENSORS = (
    "embed_tokens.",
    "lm_head.",
    "verifier_lm_head.",
    "verifier_norm.",
    "d2t",
    "t2d",
)
# The runtimes' names for the tensors that TorchSpec calls otherwise.
_TORCHSPEC_NAMES = {
    "context_proj.weight": "fc.weight",
    "context_norm.weight": "hidden_norm.weight",
    "final_norm.weight": "norm.weight",
}
# The modules whose output channels RoPE pairs up.
_ROPE_MODULES = ("q_proj", "k_proj", "q_norm", "k_norm")


def to_runtime_config(config_json: dict[str, Any]) -> dict[str, Any]:
    """Translate any known trainer's `config.json` to the keys that the serving runtimes read."""
    if "speculators_model_type" in config_json:
        return _from_speculators(config_json)
    if "target_num_hidden_layers" in config_json:
        config_json = _from_torchspec(config_json)
    keys = ConfigKeys.flattened(config_json)
    if keys.get("projector_type") == "dspark":  # ModelOpt and SpecForge mark a DSpark so.
        has_confidence_head = keys.boolean("use_confidence_head")
        defaults = {
            "enable_confidence_head": has_confidence_head,
            "confidence_head_with_markov": has_confidence_head,
            "sample_from_anchor": keys.get("shift_label", True),
        }
        return defaults | config_json | {"architectures": [_DSPARK_ARCHITECTURE]}
    if config_json.get("architectures") == ["DSparkDraftModel"]:  # SpecForge's name for it.
        return config_json | {"architectures": [_DSPARK_ARCHITECTURE]}
    return config_json


def _from_torchspec(config_json: dict[str, Any]) -> dict[str, Any]:
    """Translate TorchSpec's `config.json`, and fill in what TorchSpec derives from it."""
    keys = ConfigKeys.flattened(config_json)
    if "block_size" not in keys:
        raise InputError(
            'TorchSpec has not saved its block size; add "block_size" to its config.json, with '
            "the dflash_block_size that it was trained with",
            cause=ConfigFault.MISSING,
        )
    # Its num_target_layers counts the taps, where others count the target's layers by that key.
    depth = keys.integer("target_num_hidden_layers")
    translated = config_json | {"num_target_layers": depth}
    if "target_layer_ids" not in keys:
        translated["target_layer_ids"] = _torchspec_taps(keys.integer("num_target_layers"), depth)
    if "head_dim" not in keys:
        translated["head_dim"] = keys.integer("hidden_size") // keys.integer("num_attention_heads")
    if keys.get("markov_rank"):  # It may call a DSpark a DFlashDraftModel.
        heads = {"enable_confidence_head": True, "confidence_head_with_markov": True}
        translated = heads | translated | {"architectures": [_DSPARK_ARCHITECTURE]}
    return translated


def _torchspec_taps(count: int, depth: int) -> list[int]:
    """Return the layers that TorchSpec taps by default: evenly, from 1 to the third from last."""
    if count == 1:
        return [depth // 2]
    return [round(1 + index * (depth - 4) / (count - 1)) for index in range(count)]


def _from_speculators(config_json: dict[str, Any]) -> dict[str, Any]:
    """Translate the `config.json` of the speculators library to the flat form of the runtimes."""
    model_type = config_json["speculators_model_type"]
    if not (isinstance(model_type, str) and model_type in _SPECULATORS_ARCHITECTURES):
        known = " or ".join(_SPECULATORS_ARCHITECTURES)
        raise InputError(
            f"its speculators_model_type is {model_type}, not {known}",
            cause=ConfigFault.UNSUPPORTED,
        )
    layer_config = config_json.get("transformer_layer_config")
    if not isinstance(layer_config, dict):
        raise InputError(
            "its config.json has no transformer_layer_config", cause=ConfigFault.MISSING
        )
    # These index transformers' `hidden_states`, whose entry 0 is the embedding.
    state_ids = config_json.get("aux_hidden_state_layer_ids")
    is_valid = isinstance(state_ids, list) and all(
        isinstance(state_id, int) and state_id > 0 for state_id in state_ids
    )
    if state_ids is None or not is_valid:
        raise invalid_value("aux_hidden_state_layer_ids", state_ids, "a list of layers from 1 on")

    sees_whole_block = config_json.get("sliding_window_non_causal", model_type == "dflash2")
    defaults = _speculators_layer_keys(layer_config) | {"sample_from_anchor": False}
    overrides = {
        "architectures": [_SPECULATORS_ARCHITECTURES[model_type]],
        "target_layer_ids": sorted(state_id - 1 for state_id in state_ids),
        # None makes only the sliding layers causal: speculators' full layers never are.
        "is_causal": False if sees_whole_block else None,
    }
    return defaults | config_json | overrides


def _speculators_layer_keys(layer_config: dict[str, Any]) -> dict[str, Any]:
    """Return speculators' `transformer_layer_config` as keys that Qwen3's config reads alike.

    The layers are always Qwen3's, but the keys may be another family's, whose defaults differ.
    """
    hidden_size = layer_config.get("hidden_size")
    heads = layer_config.get("num_attention_heads")
    keys = {"num_key_value_heads": heads}
    if isinstance(hidden_size, int) and isinstance(heads, int) and heads:
        keys["head_dim"] = hidden_size // heads
    keys |= {key: value for key, value in layer_config.items() if value is not None}
    rope = keys.get("rope_parameters")
    if isinstance(rope, dict):  # It may have one entry for each type of layer.
        keys["rope_parameters"] = rope.get("sliding_attention", rope)
    return keys


def draft_vocabulary(d2t: Tensor, draft_vocab_size: int, vocab_size: int) -> tuple[int, ...]:
    """Return the target's token ids that a reduced draft vocabulary keeps.

    `d2t` [draft_vocab_size] holds offsets: draft token `i` is the target's token `i + d2t[i]`.
    """
    if d2t.shape != (draft_vocab_size,) or d2t.is_floating_point():
        raise InputError(
            f"its tensor d2t should be {draft_vocab_size} integers, as draft_vocab_size says",
            cause=ConfigFault.INVALID,
        )
    ids = d2t + torch.arange(draft_vocab_size)
    if ids.min() < 0 or ids.max() >= vocab_size or len(ids.unique()) < draft_vocab_size:
        raise InputError(
            f"its tensor d2t should map to distinct token ids under {vocab_size}",
            cause=ConfigFault.INVALID,
        )
    return tuple(ids.tolist())


def own_tensors(tensors: dict[str, Tensor], config_json: dict[str, Any]) -> dict[str, Tensor]:
    """Return the stored tensors that are the drafter's own parameters, by the runtimes' names."""
    extras: tuple[str, ...] = ("d2t",)
    if "speculators_model_type" in config_json:
        extras = _SPECULATORS_EXTRA_TENSORS
    elif "target_num_hidden_layers" in config_json:  # TorchSpec saves the target's embedding too.
        extras = ("embed_tokens.",)
    return {
        _TORCHSPEC_NAMES.get(name, name): tensor
        for name, tensor in tensors.items()
        if not name.startswith(extras)
    }


def fold_attention_keys_into_weights(
    weights: dict[str, Tensor], config_json: dict[str, Any], head_dim: int
) -> None:
    """Rewrite `weights` in place, so that the layers and the export can ignore two config keys.

    `attention_value_scale` is multiplied into the value projections. `is_neox_style: false`, which
    is interleaved RoPE, becomes a permutation of the query and key channels.
    """
    keys = {**config_json, **(config_json.get("dflash_config") or {})}
    value_scale = keys.get("attention_value_scale")
    neox_flags = {bool(keys[key]) for key in ("is_neox_style", "rope_is_neox_style") if key in keys}
    if len(neox_flags) > 1:
        raise InputError(
            "its is_neox_style and its rope_is_neox_style disagree", cause=ConfigFault.INVALID
        )
    is_interleaved = neox_flags == {False}
    for name, weight in weights.items():
        module = name.split(".")[-2]
        if module == "v_proj" and value_scale is not None:
            weights[name] = weight.float() * value_scale
        elif module in _ROPE_MODULES and is_interleaved:
            # Rotating neighbours equals rotating halves, once a head's even channels come first.
            pairs = weight.unflatten(0, (-1, head_dim // 2, 2))
            weights[name] = pairs.transpose(1, 2).flatten(0, 2).contiguous()
