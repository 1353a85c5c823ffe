"""Drafters that other trainers saved, turned into our form. docs/serving.md lists the keys."""

from typing import Any

import torch
from torch import Tensor

from asyncdflash.drafter.config import StoredKeys
from asyncdflash.errors import InputError

_ARCHITECTURES = {
    "dflash": "DFlashDraftModel",
    "dflash2": "DFlash2DraftModel",
    "dspark": "Qwen3DSparkModel",
}
# Frozen copies of the target's own tensors, and the maps of a reduced vocabulary.
_BORROWED = ("embed_tokens.", "lm_head.", "verifier_lm_head.", "verifier_norm.", "d2t", "t2d")
_ROTATED = ("q_proj", "k_proj", "q_norm", "k_norm")


def published_layout(stored: dict[str, Any]) -> dict[str, Any]:
    """Any trainer's `config.json`, with the keys that the runtimes read."""
    if "speculators_model_type" in stored:
        return _from_speculators(stored)
    if "target_num_hidden_layers" in stored:
        # TorchSpec's num_target_layers counts the taps, and this key the target's layers.
        stored = stored | {"num_target_layers": stored["target_num_hidden_layers"]}
    own = StoredKeys.of(stored)
    if own.get("projector_type") == "dspark":  # ModelOpt and SpecForge mark a DSpark so.
        confident = own.switch("use_confidence_head")
        keys = dict.fromkeys(("enable_confidence_head", "confidence_head_with_markov"), confident)
        keys["sample_from_anchor"] = own.get("shift_label", True)
        return keys | stored | {"architectures": [_ARCHITECTURES["dspark"]]}
    if stored.get("architectures") == ["DSparkDraftModel"]:  # SpecForge's name for it.
        return stored | {"architectures": [_ARCHITECTURES["dspark"]]}
    return stored


def _from_speculators(stored: dict[str, Any]) -> dict[str, Any]:
    kind, layers = stored["speculators_model_type"], stored.get("transformer_layer_config")
    if not (isinstance(kind, str) and kind in _ARCHITECTURES):
        raise InputError(f"its speculators_model_type is {kind}, not {' or '.join(_ARCHITECTURES)}")
    if not isinstance(layers, dict):
        raise InputError("its config.json has no transformer_layer_config")
    states = stored.get("aux_hidden_state_layer_ids")
    if not (isinstance(states, list) and all(isinstance(x, int) and x > 0 for x in states)):
        raise InputError(
            f"its aux_hidden_state_layer_ids should be a list of layers from 1 on, not {states}"
        )
    # The layers are Qwen3's, but their keys may be another family's, whose defaults differ.
    width, heads = layers.get("hidden_size"), layers.get("num_attention_heads")
    shape = {"num_key_value_heads": heads}
    if isinstance(width, int) and isinstance(heads, int) and heads:
        shape["head_dim"] = width // heads
    shape |= {key: value for key, value in layers.items() if value is not None}
    if isinstance(rope := shape.get("rope_parameters"), dict):
        shape["rope_parameters"] = rope.get("sliding_attention", rope)
    # Its full layers always see the whole block. So do ours, without an `is_causal`.
    sees_block = stored.get("sliding_window_non_causal", kind == "dflash2")
    return (
        shape
        | {"sample_from_anchor": False}
        | stored
        | {
            "architectures": [_ARCHITECTURES[kind]],
            "target_layer_ids": sorted(state - 1 for state in states),
            "is_causal": False if sees_block else None,
        }
    )


def draft_vocabulary(offsets: Tensor, size: int, whole: int) -> tuple[int, ...]:
    """The target's ids that a reduced vocabulary keeps. `offsets` is the tensor `d2t`."""
    if offsets.shape != (size,) or offsets.is_floating_point():
        raise InputError(f"its tensor d2t should be {size} integers, as draft_vocab_size says")
    ids = offsets + torch.arange(size)
    if ids.min() < 0 or ids.max() >= whole or len(ids.unique()) < size:
        raise InputError(f"its tensor d2t should lead to different tokens under {whole}")
    return tuple(ids.tolist())


def own_tensors(weights: dict[str, Tensor], stored: dict[str, Any]) -> dict[str, Tensor]:
    borrowed = _BORROWED if "speculators_model_type" in stored else ("d2t",)
    return {name: x for name, x in weights.items() if not name.startswith(borrowed)}


def fold_keys(weights: dict[str, Tensor], stored: dict[str, Any], head_dim: int) -> None:
    """Move into the weights what two keys do, so that neither we nor an export need the keys."""
    values = {**stored, **(stored.get("dflash_config") or {})}
    scale = values.get("attention_value_scale")
    styles = {bool(values[key]) for key in ("is_neox_style", "rope_is_neox_style") if key in values}
    if len(styles) > 1:
        raise InputError("its is_neox_style and its rope_is_neox_style disagree")
    for name, weight in weights.items():
        module = name.split(".")[-2]
        if module == "v_proj" and scale is not None:
            weights[name] = weight.float() * scale
        elif module in _ROTATED and styles == {False}:
            # Rotating neighbours is rotating halves, once each head has its even channels first.
            pairs = weight.unflatten(0, (-1, head_dim // 2, 2))
            weights[name] = pairs.transpose(1, 2).flatten(0, 2).contiguous()
