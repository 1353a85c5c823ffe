"""The variants by name, and by the architecture in a `config.json`."""

from dataclasses import replace
from typing import Any

from asyncdflash.drafter.config import DrafterConfig, StoredKeys
from asyncdflash.drafter.dflash import DFlash
from asyncdflash.drafter.dflash2 import DFlash2
from asyncdflash.drafter.dspark import DSpark
from asyncdflash.drafter.formats import published_layout
from asyncdflash.drafter.lilicorr import LiLiCorr
from asyncdflash.errors import InputError

VARIANTS = {variant.name: variant for variant in (DFlash, DFlash2, LiLiCorr, DSpark)}
DEFAULT_VARIANT = "dflash2"


def variant_of(config: DrafterConfig) -> type[DFlash]:
    return _with_architecture([config.architecture])


def make_drafter(config: DrafterConfig) -> DFlash:
    return variant_of(config)(config)


def with_variant(config: DrafterConfig, name: str) -> DrafterConfig:
    """The same layers in another variant. The options that both have keep their values."""
    variant = VARIANTS[name]
    options = variant.default_options(config) | config.options
    try:
        return _as(variant, config, StoredKeys.of(replace(config, options=options).to_json()))
    except InputError as error:
        raise InputError(
            f"{name} does not suit this drafter: {error}", setting="drafter.variant"
        ) from None


def parse_config(stored: dict[str, Any]) -> DrafterConfig:
    stored = published_layout(stored)
    variant = _with_architecture(stored.get("architectures"))
    config = DrafterConfig.from_json({"sample_from_anchor": variant.sample_from_anchor} | stored)
    return _as(variant, config, StoredKeys.of(stored))


def _as(variant: type[DFlash], config: DrafterConfig, stored: StoredKeys) -> DrafterConfig:
    if not variant.caps_logits:
        config = replace(config, logit_multiplier=1.0, logit_softcap=None)
    options = variant.read_options(stored, config)
    return replace(config, architecture=variant.architecture, options=options)


def _with_architecture(named: Any) -> type[DFlash]:
    for variant in VARIANTS.values():
        if named == [variant.architecture]:
            return variant
    known = " or ".join(repr([variant.architecture]) for variant in VARIANTS.values())
    raise InputError(f"its architecture is {named!r}, not {known}")
