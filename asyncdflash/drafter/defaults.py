"""The drafter that suits a target: its shape, its taps and its mask token."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from asyncdflash.config.settings import DrafterSettings
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.export import read_config
from asyncdflash.drafter.variants import DEFAULT_VARIANT, VARIANTS, variant_of, with_variant
from asyncdflash.errors import InputError
from asyncdflash.target.spec import TargetSpec

# More taps give a better drafter. Their joined width is bounded, for the memory that it takes.
_FEWEST_TAPS, _MOST_TAPS, _TAPS_WIDTH = 5, 9, 7 * 4096
_HEAD_DIM = 128
# A server keeps the drafter's keys and values beside the target's, so each head costs KV cache.
_MOST_KV_HEADS = 8
_SHAPE_SETTINGS = (
    "layers",
    "kv_heads",
    "intermediate_size",
    "block_size",
    "taps",
    "sliding_window",
    "mask_token_id",
)
# A window is full for this share of the anchors, at least. Published drafters have the longest.
_FILLED, LONGEST_WINDOW = 1 / 4, 2048
# The scalings that every runtime applies to a drafter, with the keys that define them. llama.cpp's
# converter drops llama3's, and the others depend on the sequence's length.
_SCALINGS = {
    "linear": ("factor",),
    "yarn": ("factor", "beta_fast", "beta_slow", "truncate", "original_max_position_embeddings"),
}


def drafter_config(target: TargetSpec, settings: DrafterSettings) -> DrafterConfig:
    """The shape that is trained: that of `drafter.model` with the whole head, or else a new one."""
    if settings.model is None:
        return design_drafter(target, settings)
    config = with_window(read_config(settings.model), settings)
    check_fit(config, target, settings)
    config = replace(config, target_layers=target.depth, vocabulary=())
    return with_variant(config, settings.variant) if settings.variant else config


def design_drafter(target: TargetSpec, settings: DrafterSettings) -> DrafterConfig:
    """A new drafter: what the settings leave open follows from the target."""
    width = target.value("hidden_size")
    heads, kv_heads, head_dim = _heads(target)
    if settings.kv_heads and heads % settings.kv_heads:
        raise InputError(
            f"{settings.kv_heads} should divide the drafter's {heads} query heads",
            setting="drafter.kv_heads",
        )
    block_size = settings.block_size or 16
    mask = _mask_token(target) if settings.mask_token_id is None else settings.mask_token_id
    if mask >= target.vocab_size or mask in (*target.end_ids, target.tokenizer.pad_token_id):
        raise InputError(
            f"{mask} must be under {target.vocab_size}, "
            "and neither an end token nor the padding token",
            setting="drafter.mask_token_id",
        )
    taps = tuple(settings.taps or _even_taps(target.depth, width))
    if taps[-1] >= target.depth - 1:
        raise InputError(
            f"{taps[-1]} is too deep; the target has {target.depth} layers, counted "
            "from 0, and its last cannot be tapped",
            setting="drafter.taps",
        )
    variant = settings.variant or DEFAULT_VARIANT
    config = DrafterConfig(
        hidden_size=width,
        vocab_size=target.vocab_size,
        target_layers=target.depth,
        layers=settings.layers or 5,
        intermediate_size=settings.intermediate_size or _intermediate_size(target),
        heads=heads,
        kv_heads=settings.kv_heads or kv_heads,
        head_dim=head_dim,
        norm_eps=target.value("rms_norm_eps", default=1e-6),
        rope=_rope(target.value("rope_parameters", default={})),
        max_positions=target.value("max_position_embeddings", default=32768),
        block_size=block_size,
        mask_token_id=mask,
        taps=taps,
        sliding_window=settings.sliding_window or None,
        logit_multiplier=target.logit_multiplier,
        logit_softcap=target.logit_softcap,
        sample_from_anchor=VARIANTS[variant].sample_from_anchor,
    )
    return with_variant(config, variant)


def default_window(positions: np.ndarray, block_size: int) -> int:
    """For anchors at these positions in their samples.

    Past its window a drafter meets nothing new, if training has often filled it: neither longer
    distances, nor a context without a sample's first tokens, on which attention likes to rest.
    """
    filled = int(np.quantile(positions, 1 - _FILLED)) // 16 * 16
    return max(2 * block_size, min(filled, LONGEST_WINDOW))


def with_window(config: DrafterConfig, settings: DrafterSettings) -> DrafterConfig:
    """No weight depends on the window, so an existing drafter can be trained on with another."""
    if (window := settings.sliding_window) is None:
        return config
    if 0 < window < config.block_size:
        raise InputError(
            f"drafter.sliding_window ({window}) should be 0, or at least the block of "
            f"drafter.model ({config.block_size})"
        )
    return replace(config, sliding_window=window or None)


def check_fit(
    config: DrafterConfig,
    target: TargetSpec,
    settings: DrafterSettings,
    *,
    setting: str = "drafter.model",
) -> None:
    """Refuse an existing drafter made for another target, or that a setting contradicts.

    `setting` is the one that named the drafter, and is blamed if that does not fit the target.
    """
    needed = {
        "width": (config.hidden_size, target.value("hidden_size")),
        "vocabulary": (config.vocab_size, target.vocab_size),
        "number of target layers": (config.target_layers or target.depth, target.depth),
    }
    for name, (has, needs) in needed.items():
        if has != needs:
            raise InputError(f"its {name} is {has}, and the target's is {needs}", setting=setting)
    if config.taps[-1] >= target.depth - 1:
        raise InputError(
            f"it taps layer {config.taps[-1]}; the target has {target.depth} "
            "layers, counted from 0, and its last cannot be tapped",
            setting=setting,
        )
    own = variant_of(config)
    # A variant can grow into one that extends it.
    if settings.variant and not issubclass(VARIANTS[settings.variant], own):
        raise InputError(
            f"{settings.variant} contradicts {setting}, which is a {own.name}",
            setting="drafter.variant",
        )
    for name in _SHAPE_SETTINGS:
        has, asked = getattr(config, name), getattr(settings, name)
        if asked is not None and (tuple(asked) if name == "taps" else asked) != (has or 0):
            raise InputError(
                f"{asked} contradicts {setting}, which has {has}", setting=f"drafter.{name}"
            )


def _heads(target: TargetSpec) -> tuple[int, int, int]:
    """Query heads, KV heads and the head size: the target's own, but with few KV heads.

    Latent attention has very many heads because its low ranks make them cheap, as ours are not.
    """
    width, heads = target.value("hidden_size"), target.value("num_attention_heads")
    if not heads or target.value("kv_lora_rank", "q_lora_rank"):
        # A power of two, which any tensor parallelism divides.
        heads = 1 << ((width - 1) // _HEAD_DIM).bit_length()
        return heads, min(heads, _MOST_KV_HEADS), min(width, _HEAD_DIM)
    head_dim = target.value("head_dim", default=width // heads)
    kv_heads = target.value("num_key_value_heads", default=heads)
    if kv_heads > _MOST_KV_HEADS:
        # Any tensor parallel size that suits the target's heads also suits a power of two.
        kv_heads = math.gcd(kv_heads, _MOST_KV_HEADS)
    return heads, kv_heads, head_dim


def _intermediate_size(target: TargetSpec) -> int:
    """The target's own, unless that is the size of one small expert of a MoE."""
    hidden_size = target.value("hidden_size")
    size = target.value("intermediate_size")
    return size if isinstance(size, int) and size >= 2 * hidden_size else 3 * hidden_size


def _even_taps(depth: int, width: int) -> list[int]:
    """Evenly spaced from the first layer, which tells the token best, to the third from last."""
    count = min(max(_TAPS_WIDTH // width, _FEWEST_TAPS), _MOST_TAPS)
    return sorted({round(index * max(0, depth - 3) / (count - 1)) for index in range(count)})


def _rope(target: dict[str, Any]) -> dict[str, Any]:
    """The target's base and scaling. Where they differ by layer type, the full layers' count."""
    target = target.get("full_attention", target)
    kind = target.get("rope_type") if target.get("rope_type") in _SCALINGS else "default"
    scaling = {key: target[key] for key in _SCALINGS.get(str(kind), ()) if key in target}
    return {"rope_type": kind, "rope_theta": float(target.get("rope_theta", 10000)), **scaling}


def _mask_token(target: TargetSpec) -> int:
    """A row of the embedding that no text gives: a spare one, or an idle special token's."""
    tokenizer = target.tokenizer
    known: int = max(tokenizer.get_vocab().values()) + 1
    if known < target.vocab_size:
        return known
    busy = {*target.end_ids, tokenizer.pad_token_id, tokenizer.bos_token_id}
    special = [
        index
        for index, token in sorted(tokenizer.added_tokens_decoder.items(), reverse=True)
        if token.special and token.content not in str(tokenizer.chat_template)
    ]
    for index in (tokenizer.mask_token_id, *special):
        if index is not None and index < target.vocab_size and index not in busy:
            return int(index)
    raise InputError(
        "the target has no idle token; set this to one that never occurs",
        setting="drafter.mask_token_id",
    )
