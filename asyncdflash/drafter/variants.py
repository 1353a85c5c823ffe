"""The registry of drafter variants, by name and by the architecture in a `config.json`."""

from dataclasses import replace
from typing import Any

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.config_keys import ConfigFault, ConfigKeys
from asyncdflash.drafter.config_parser import parse_shared_keys
from asyncdflash.drafter.dflash import DFlash
from asyncdflash.drafter.dflash2 import DFlash2
from asyncdflash.drafter.dspark import DSpark
from asyncdflash.drafter.formats import to_runtime_config
from asyncdflash.drafter.lilicorr import LiLiCorr
from asyncdflash.errors import InputError

VARIANTS = {variant.name: variant for variant in (DFlash, DFlash2, LiLiCorr, DSpark)}
DEFAULT_VARIANT = "dflash2"


def variant_of(config: DrafterConfig) -> type[DFlash]:
    """Return the drafter class that implements this config's architecture."""
    return _variant_for_architectures([config.architecture])


def make_drafter(config: DrafterConfig) -> DFlash:
    """Build the config's drafter as a meta model, which has no weights yet."""
    return variant_of(config)(config)


def with_variant(config: DrafterConfig, name: str) -> DrafterConfig:
    """Return `config` converted to the variant `name`, such as "dflash2", with its sizes kept.

    Options that both variants have keep their values, and the others take their defaults.
    """
    variant = VARIANTS[name]
    options = variant.default_options(config) | config.options
    try:
        keys = ConfigKeys.flattened(replace(config, options=options).to_json())
        return _apply_variant(variant, config, keys)
    except InputError as error:
        raise InputError(
            f"{name} does not suit this drafter: {error}",
            setting="drafter.variant",
            cause=error.cause,
        ) from None


def parse_config(config_json: dict[str, Any]) -> DrafterConfig:
    """Parse and validate the `config.json` of a drafter of any variant, from any known trainer."""
    config_json = to_runtime_config(config_json)
    variant = _variant_for_architectures(config_json.get("architectures"))
    defaults = {"sample_from_anchor": variant.sample_from_anchor}
    config = parse_shared_keys(defaults | config_json)
    return _apply_variant(variant, config, ConfigKeys.flattened(config_json))


def _apply_variant(variant: type[DFlash], config: DrafterConfig, keys: ConfigKeys) -> DrafterConfig:
    """Return `config` with this variant's architecture, and with its options as `keys` has them."""
    if not variant.caps_logits:  # The runtimes ignore both keys for such a variant.
        config = replace(config, logit_multiplier=1.0, logit_softcap=None)
    options = variant.read_options(keys, config)
    return replace(config, architecture=variant.architecture, options=options)


def _variant_for_architectures(architectures: Any) -> type[DFlash]:
    """Return the drafter class that the `architectures` list of a `config.json` names."""
    for variant in VARIANTS.values():
        if architectures == [variant.architecture]:
            return variant
    known = " or ".join(repr([variant.architecture]) for variant in VARIANTS.values())
    raise InputError(
        f"its architecture is {architectures!r}, not {known}", cause=ConfigFault.UNSUPPORTED
    )
