"""Typed, validated access to the keys of a drafter's `config.json`.

The messages say "its", because the caller puts the drafter's name in front of them.
"""

import json
import math
from enum import Enum, auto
from typing import Any

from asyncdflash.errors import InputError


class ConfigFault(Enum):
    """Why a key of a drafter's `config.json`, or a file or tensor that goes with it, is refused."""

    MISSING = auto()
    INVALID = auto()  # Its value has the wrong type, or is out of range.
    UNSUPPORTED = auto()  # Its value is valid, but asks for arithmetic that is not implemented.


def invalid_value(key: str, value: Any, expected: str) -> InputError:
    """Return the error for a key whose `value` is not as `expected`, such as "a number"."""
    return InputError(
        f"its {key} should be {expected}, not {value!r:.80}", cause=ConfigFault.INVALID
    )


def unsupported(description: str) -> InputError:
    """Return the error for an unimplemented feature, given a clause like "its hidden_act is x"."""
    return InputError(
        f"{description}, which asyncdflash does not support", cause=ConfigFault.UNSUPPORTED
    )


class ConfigKeys(dict[str, Any]):
    """The keys of a `config.json`, with getters that refuse a wrong value and name its key."""

    @classmethod
    def flattened(cls, config_json: dict[str, Any]) -> "ConfigKeys":
        """Merge the top-level keys with those in `dflash_config`, which win. Nulls are left out."""
        dflash_config = config_json.get("dflash_config") or {}
        if not isinstance(dflash_config, dict):
            raise invalid_value("dflash_config", dflash_config, "a JSON object")
        keys = cls()
        for section in (config_json, dflash_config):
            keys.update({key: value for key, value in section.items() if value is not None})
        return keys

    def required(self, key: str) -> Any:
        """Return the value of a key that must be present and not null."""
        value = self.get(key)
        if value is None:
            raise InputError(f"its config.json has no {key}", cause=ConfigFault.MISSING)
        return value

    def integer(self, key: str, minimum: int = 1, maximum: float = math.inf) -> int:
        """Return a required integer within the bounds, which are inclusive."""
        value = self.required(key)
        if type(value) is not int or value < minimum:  # `isinstance` would let a bool through.
            raise invalid_value(key, value, f"a whole number of at least {minimum}")
        if value > maximum:
            raise invalid_value(key, value, f"at most {maximum}")
        return value

    def divisor_of(self, key: str, number: int) -> int:
        """Return a required positive integer that divides `number`."""
        value = self.integer(key)
        if number % value:
            raise invalid_value(key, value, f"a divisor of {number}")
        return value

    def positive_number(self, key: str) -> float:
        """Return a required finite number above 0."""
        value = self.required(key)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise invalid_value(key, value, "a number over 0")
        return float(value)

    def boolean(self, key: str) -> bool:
        """Return an optional true or false, which is False if the key is absent."""
        value = self.get(key, False)
        if value not in (True, False):
            raise invalid_value(key, value, "true or false")
        return bool(value)

    def check_supported(self, key: str, supported: tuple[Any, ...]) -> None:
        """Refuse a key that is present, unless it has one of the `supported` values."""
        value = self.get(key)
        if value is not None and value not in supported:
            raise unsupported(f"its {key} is {json.dumps(value)[:80]}")
