"""Checking an existing drafter against the target and the settings."""

from dataclasses import replace
from enum import Enum, auto

from asyncdflash.config.settings import DrafterSettings
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.variants import VARIANTS, variant_of
from asyncdflash.errors import InputError
from asyncdflash.target.spec import TargetSpec


class Mismatch(Enum):
    """Why an existing drafter does not suit the target or the settings."""

    HIDDEN_SIZE = auto()
    VOCAB_SIZE = auto()
    TARGET_DEPTH = auto()
    TAP_TOO_DEEP = auto()
    CONTRADICTING_SETTING = auto()
    WINDOW_UNDER_BLOCK = auto()


def with_window(config: DrafterConfig, settings: DrafterSettings) -> DrafterConfig:
    """Return `config` with the sliding window that the settings ask for, if any. 0 turns it off.

    No weight depends on the window, so an existing drafter can continue training with another.
    """
    window = settings.sliding_window
    if window is None:
        return config
    if 0 < window < config.block_size:
        raise InputError(
            f"the window ({window}) should be 0, or at least the block of the existing drafter "
            f"({config.block_size})",
            setting="drafter.sliding_window",
            cause=Mismatch.WINDOW_UNDER_BLOCK,
        )
    return replace(config, sliding_window=window or None)


def check_compatible(
    config: DrafterConfig,
    target: TargetSpec,
    settings: DrafterSettings,
    *,
    setting: str = "drafter.model",
) -> None:
    """Refuse an existing drafter that was made for another target, or that a setting contradicts.

    `setting` is the one that named the drafter, and is blamed if that does not suit the target.
    """
    _check_against_target(config, target, setting)
    _check_against_settings(config, settings, setting)


def _check_against_target(config: DrafterConfig, target: TargetSpec, setting: str) -> None:
    """Refuse a drafter whose sizes or tapped layers are not the target's, and blame `setting`."""
    recorded_depth = config.target_layers or target.num_layers  # A published drafter may have none.
    comparisons = [
        (
            Mismatch.HIDDEN_SIZE,
            "hidden size",
            config.hidden_size,
            target.config_value("hidden_size"),
        ),
        (Mismatch.VOCAB_SIZE, "vocabulary", config.vocab_size, target.vocab_size),
        (Mismatch.TARGET_DEPTH, "number of target layers", recorded_depth, target.num_layers),
    ]
    for cause, quantity, drafter_value, target_value in comparisons:
        if drafter_value != target_value:
            raise InputError(
                f"its {quantity} is {drafter_value}, and the target's is {target_value}; "
                "give a drafter that was trained for this target",
                setting=setting,
                cause=cause,
            )
    if config.taps[-1] >= target.num_layers - 1:
        raise InputError(
            f"it taps layer {config.taps[-1]}; the target has {target.num_layers} "
            "layers, counted from 0, and its last cannot be tapped",
            setting=setting,
            cause=Mismatch.TAP_TOO_DEEP,
        )


def _check_against_settings(config: DrafterConfig, settings: DrafterSettings, source: str) -> None:
    """Refuse a `drafter.*` setting that asks for another shape than the existing drafter has.

    `source` is the setting that named that drafter, for the message.
    """
    variant = variant_of(config)
    # A drafter can continue training as a variant that subclasses its own, as DFlash2 does DFlash.
    if settings.variant and not issubclass(VARIANTS[settings.variant], variant):
        raise InputError(
            f"{settings.variant} contradicts {source}, which is a {variant.name}; leave it unset",
            setting="drafter.variant",
            cause=Mismatch.CONTRADICTING_SETTING,
        )
    actual_by_setting = {
        "layers": config.layers,
        "kv_heads": config.kv_heads,
        "intermediate_size": config.intermediate_size,
        "block_size": config.block_size,
        "taps": list(config.taps),
        "sliding_window": config.sliding_window or 0,  # The setting says 0 for no window.
        "mask_token_id": config.mask_token_id,
    }
    for name, actual in actual_by_setting.items():
        requested = getattr(settings, name)
        if requested is not None and requested != actual:
            raise InputError(
                f"{requested} contradicts {source}, which has {actual}; leave it unset",
                setting=f"drafter.{name}",
                cause=Mismatch.CONTRADICTING_SETTING,
            )
