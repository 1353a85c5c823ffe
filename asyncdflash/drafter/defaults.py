"""Designing the drafter for a target: its shape, its taps, its window and its mask token."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from asyncdflash.config.settings import DrafterSettings
from asyncdflash.drafter.compatibility import check_compatible, with_window
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.loader import read_config
from asyncdflash.drafter.variants import DEFAULT_VARIANT, VARIANTS, with_variant
from asyncdflash.errors import InputError
from asyncdflash.target.spec import TargetSpec

# Published drafters have five. A server runs every layer in every step, so three serve as fast.
DEFAULT_LAYERS = 3
# The MLP is the target's, up to this multiple of the hidden size.
_MAX_MLP_RATIO = 3
_DEFAULT_BLOCK_SIZE = 16
# More taps give a better drafter, but their concatenated hidden states cost memory. So a target
# gets as many as fit in `_TAPPED_FEATURES` features, within these bounds.
_MIN_TAPS = 5
_MAX_TAPS = 9
_TAPPED_FEATURES = 7 * 4096
# The head size of a drafter that cannot copy its target's heads.
_FALLBACK_HEAD_DIM = 128
# A server keeps the drafter's keys and values beside the target's, so each head costs KV cache.
_MAX_KV_HEADS = 8
# At least this share of the training anchors have a context that fills the default window.
_FULL_WINDOW_SHARE = 1 / 4
_WINDOW_MULTIPLE = 16
# A drafter can copy only what is in its window. For editing files, this one accepted 12% more than
# the published drafters' 2,048, with the same KV cache in vLLM. Longer ones are unmeasured.
MAX_DEFAULT_WINDOW = 6144
# The RoPE scalings that every runtime applies to a drafter, with the keys that define them.
# llama.cpp's converter drops llama3's, and the others depend on the sequence's length.
_PORTABLE_ROPE_SCALINGS = {
    "linear": ("factor",),
    "yarn": ("factor", "beta_fast", "beta_slow", "truncate", "original_max_position_embeddings"),
}


def resolve_drafter_config(target: TargetSpec, settings: DrafterSettings) -> DrafterConfig:
    """Return the config to train: that of `drafter.model` if it is set, or else a new design.

    An existing drafter takes the window and the variant that the settings ask for, and trains on
    the target's whole vocabulary even if its own was reduced.
    """
    if settings.model is None:
        return design_drafter(target, settings)
    config = with_window(read_config(settings.model), settings)
    check_compatible(config, target, settings)
    config = replace(config, target_layers=target.num_layers, vocabulary=())
    return with_variant(config, settings.variant) if settings.variant else config


def design_drafter(target: TargetSpec, settings: DrafterSettings) -> DrafterConfig:
    """Return the config of a new drafter. What the settings leave open follows from the target."""
    heads, default_kv_heads, head_dim = _attention_shape(target)
    if settings.kv_heads and heads % settings.kv_heads:
        raise InputError(
            f"{settings.kv_heads} should divide the drafter's {heads} query heads",
            setting="drafter.kv_heads",
        )
    variant = settings.variant or DEFAULT_VARIANT
    config = DrafterConfig(
        hidden_size=target.config_value("hidden_size"),
        vocab_size=target.vocab_size,
        target_layers=target.num_layers,
        layers=settings.layers or DEFAULT_LAYERS,
        intermediate_size=settings.intermediate_size or _default_mlp_size(target),
        heads=heads,
        kv_heads=settings.kv_heads or default_kv_heads,
        head_dim=head_dim,
        norm_eps=target.config_value("rms_norm_eps", default=1e-6),
        rope=_portable_rope(target.config_value("rope_parameters", default={})),
        max_positions=target.config_value("max_position_embeddings", default=32768),
        block_size=settings.block_size or _DEFAULT_BLOCK_SIZE,
        mask_token_id=_choose_mask_token(target, settings.mask_token_id),
        taps=_choose_taps(target, settings.taps),
        sliding_window=settings.sliding_window or None,
        logit_multiplier=target.logit_multiplier,
        logit_softcap=target.logit_softcap,
        sample_from_anchor=VARIANTS[variant].sample_from_anchor,
    )
    return with_variant(config, variant)


def default_window(positions: np.ndarray, block_size: int) -> int:
    """Choose a sliding window, in tokens, that the contexts in training often fill.

    `positions` [anchors] are the training anchors' positions in their samples, and so the lengths
    of their contexts. Such a drafter meets nothing new in a context longer than its window: neither
    longer distances, nor one that lacks a sample's first tokens, which act as attention sinks.
    """
    often_reached = int(np.quantile(positions, 1 - _FULL_WINDOW_SHARE))
    window = often_reached // _WINDOW_MULTIPLE * _WINDOW_MULTIPLE
    return max(2 * block_size, min(window, MAX_DEFAULT_WINDOW))


def _attention_shape(target: TargetSpec) -> tuple[int, int, int]:
    """Return the drafter's query heads, KV heads and head size: the target's, with few KV heads.

    A target with no attention, or with latent attention (MLA), is not copied. MLA has very many
    heads because its low ranks make them cheap, which the drafter's are not.
    """
    hidden_size = target.config_value("hidden_size")
    heads = target.config_value("num_attention_heads")
    has_latent_attention = target.config_value("kv_lora_rank", "q_lora_rank")
    if not heads or has_latent_attention:
        # Round up to a power of two, which any tensor parallel size divides.
        heads = 1 << ((hidden_size - 1) // _FALLBACK_HEAD_DIM).bit_length()
        return heads, min(heads, _MAX_KV_HEADS), min(hidden_size, _FALLBACK_HEAD_DIM)
    head_dim = target.config_value("head_dim", default=hidden_size // heads)
    kv_heads = target.config_value("num_key_value_heads", default=heads)
    if kv_heads > _MAX_KV_HEADS:
        # Any tensor parallel size that suits the target's heads also suits a power of two.
        kv_heads = math.gcd(kv_heads, _MAX_KV_HEADS)
    return heads, kv_heads, head_dim


def target_mlp_size(target: TargetSpec) -> int:
    """Return the target's MLP size, or a usual one if it is so small as to be an expert's."""
    hidden_size = target.config_value("hidden_size")
    size = target.config_value("intermediate_size")
    return size if isinstance(size, int) and size >= 2 * hidden_size else 3 * hidden_size


def _default_mlp_size(target: TargetSpec) -> int:
    return min(target_mlp_size(target), _MAX_MLP_RATIO * target.hidden_size)


def _choose_taps(target: TargetSpec, requested: list[int] | None) -> tuple[int, ...]:
    """Return the target's layers that the drafter reads: as requested, or else evenly spaced."""
    taps = tuple(
        requested or _evenly_spaced_taps(target.num_layers, target.config_value("hidden_size"))
    )
    if taps[-1] >= target.num_layers - 1:
        raise InputError(
            f"{taps[-1]} is too deep; the target has {target.num_layers} layers, counted "
            "from 0, and its last cannot be tapped",
            setting="drafter.taps",
        )
    return taps


def _evenly_spaced_taps(num_layers: int, hidden_size: int) -> list[int]:
    """Pick the target's layers to read, evenly from the first to the third from last.

    The first layer is included because its hidden states identify the token best.
    """
    num_taps = min(max(_TAPPED_FEATURES // hidden_size, _MIN_TAPS), _MAX_TAPS)
    deepest = max(0, num_layers - 3)
    return sorted({round(index * deepest / (num_taps - 1)) for index in range(num_taps)})


def _portable_rope(target_rope: dict[str, Any]) -> dict[str, Any]:
    """Return the drafter's RoPE: the target's base, and its scaling if all runtimes support that.

    Where the target's parameters differ by layer type, those of full attention are taken, or those
    of sliding attention if the full layers have no RoPE.
    """
    target_rope = (
        target_rope.get("full_attention") or target_rope.get("sliding_attention") or target_rope
    )
    rope_type = target_rope.get("rope_type", "default")
    if rope_type not in _PORTABLE_ROPE_SCALINGS:
        rope_type = "default"
    scaling_keys = _PORTABLE_ROPE_SCALINGS.get(rope_type, ())
    scaling = {key: target_rope[key] for key in scaling_keys if key in target_rope}
    theta = float(target_rope.get("rope_theta", 10000))
    return {"rope_type": rope_type, "rope_theta": theta, **scaling}


def _choose_mask_token(target: TargetSpec, requested: int | None) -> int:
    """Return the token id that fills a block's masked slots: as requested, or an unused one."""
    token_id = _unused_token(target) if requested is None else requested
    reserved_ids = (*target.end_ids, target.tokenizer.pad_token_id)
    if token_id >= target.vocab_size or token_id in reserved_ids:
        raise InputError(
            f"{token_id} must be under {target.vocab_size}, "
            "and neither an end token nor the padding token",
            setting="drafter.mask_token_id",
        )
    return token_id


def _unused_token(target: TargetSpec) -> int:
    """Find a row of the target's embedding that no text produces, to serve as the mask token.

    A spare row beyond the tokenizer's vocabulary is best. Next come the tokenizer's own mask token,
    and the special tokens that the chat template does not use.
    """
    tokenizer = target.tokenizer
    first_spare_id: int = max(tokenizer.get_vocab().values()) + 1
    if first_spare_id < target.vocab_size:
        return first_spare_id
    used_ids = {*target.end_ids, tokenizer.pad_token_id, tokenizer.bos_token_id}
    special_ids = [
        token_id
        for token_id, token in sorted(tokenizer.added_tokens_decoder.items(), reverse=True)
        if token.special and token.content not in str(tokenizer.chat_template)
    ]
    for token_id in (tokenizer.mask_token_id, *special_ids):
        if token_id is not None and token_id < target.vocab_size and token_id not in used_ids:
            return int(token_id)
    raise InputError(
        "the target has no unused token to serve as the mask; set this to the id of a token that "
        "never occurs in your data",
        setting="drafter.mask_token_id",
    )
