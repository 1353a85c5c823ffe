"""The variants by name, and by the architecture in a `config.json`."""

from dataclasses import replace
from typing import Any

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.dflash import DFlash
from asyncdflash.drafter.dflash2 import DFlash2
from asyncdflash.drafter.formats import from_speculators
from asyncdflash.errors import InputError

VARIANTS = {variant.name: variant for variant in (DFlash, DFlash2)}
DEFAULT_VARIANT = "dflash2"


def variant_of(config: DrafterConfig) -> type[DFlash]:
    return _with_architecture([config.architecture])


def make_drafter(config: DrafterConfig) -> DFlash:
    return variant_of(config)(config)


def with_variant(config: DrafterConfig, name: str) -> DrafterConfig:
    """The same layers in another variant. The options that both have keep their values."""
    variant = VARIANTS[name]
    options = variant.default_options(config.hidden_size) | config.options
    return replace(config, architecture=variant.architecture, options=options)


def parse_config(stored: dict[str, Any]) -> DrafterConfig:
    if "speculators_model_type" in stored:
        stored = from_speculators(stored)
    variant = _with_architecture(stored.get("architectures"))
    return DrafterConfig.from_json(stored, variant.default_options(width=1))


def _with_architecture(named: Any) -> type[DFlash]:
    for variant in VARIANTS.values():
        if named == [variant.architecture]:
            return variant
    known = " or ".join(repr([variant.architecture]) for variant in VARIANTS.values())
    raise InputError(f"its architecture is {named!r}, not {known}")
