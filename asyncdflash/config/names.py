"""The names of settings: dotted, as environment variables, and as corrections of a misspelling."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

VARIABLE_PREFIX = "ASYNCDFLASH_"
# The short flags --target and --data, and the settings that they stand for.
SHORT_NAMES = {"target": "target.model", "data": "data.path"}

# difflib's similarity ratios, from 0 to 1, above which a name is suggested.
_MIN_SIMILARITY = 0.6
_MIN_SIMILARITY_WITH_SAME_KEY = 0.85


def fields_by_dotted_name(schema: type[BaseModel]) -> dict[str, FieldInfo]:
    """Return the pydantic field of every setting, by a name such as `output` or `train.lr`."""
    fields: dict[str, FieldInfo] = {}
    for name, field in schema.model_fields.items():
        section_fields = getattr(field.annotation, "model_fields", None)
        if section_fields is None:
            fields[name] = field
        else:
            fields |= {f"{name}.{key}": child for key, child in section_fields.items()}
    return fields


def flatten(tree: Mapping[str, Any], setting_names: Collection[str]) -> dict[str, Any]:
    """Turn `{"train": {"lr": 1}}` into `{"train.lr": 1}`.

    A mapping under one of `setting_names`, such as `data.roles`, is a value and stays whole. A
    section that is given as a pydantic model contributes only the fields that were set on it.
    """
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, BaseModel):
            value = value.model_dump(exclude_unset=True)
        if isinstance(value, Mapping) and name not in setting_names:
            flat |= {f"{name}.{key}": child for key, child in value.items()}
        else:
            flat[name] = value
    return flat


def variable_name(setting: str) -> str:
    """Return the environment variable of a setting: ASYNCDFLASH_TRAIN__LR for `train.lr`."""
    return VARIABLE_PREFIX + setting.upper().replace(".", "__")


def closest_name(unknown: str, known_names: Iterable[str]) -> str | None:
    """Return the known name that `unknown` was probably meant to be, or None.

    Names may be spelt as settings, flags or variables. A name with the right key under the wrong
    section, such as `train.block_size` for `drafter.block_size`, is preferred to a similar one.
    """
    known_by_dotted = {_as_dotted(name): name for name in known_names}
    wanted = _as_dotted(unknown)
    wanted = SHORT_NAMES.get(wanted, wanted)

    key = wanted.rpartition(".")[2]
    with_same_key = [name for name in known_by_dotted if name.rpartition(".")[2] == key]
    if with_same_key:
        similar = difflib.get_close_matches(
            wanted, with_same_key, cutoff=_MIN_SIMILARITY_WITH_SAME_KEY
        )
        matches = similar or with_same_key
    else:
        matches = difflib.get_close_matches(wanted, known_by_dotted, cutoff=_MIN_SIMILARITY)
    return known_by_dotted[matches[0]] if matches else None


def did_you_mean(suggestion: str | None) -> str:
    """Return the ending of an error message that offers this name, or "" without one."""
    return f"; did you mean {suggestion}?" if suggestion else ""


def _as_dotted(name: str) -> str:
    """Spell `--train.batch-tokens` or `TRAIN__BATCH_TOKENS` as `train.batch_tokens`."""
    return name.lower().lstrip("-").replace("-", "_").replace("__", ".")
