"""Making sure that it is the target that writes the replies on `generate.server`.

vLLM refuses a name that it does not serve, but SGLang, llama.cpp and many gateways answer anyway.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from asyncdflash.errors import InputError
from asyncdflash.remote.model_list import ListedModel, WantedModel, find_model
from asyncdflash.target.model_names import names_same_model

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_MAX_NAMES_SHOWN = 8
_ADVICE = "serve the target there or, if that is the target, give its name as generate.model"


class WrongModel(Enum):
    """The signs that `generate.server` does not serve the target."""

    NOT_LISTED = auto()
    OTHER_WEIGHTS_LOADED = auto()
    ANSWERS_AS_OTHER = auto()
    ADAPTER_NAME_UNKNOWN = auto()


@dataclass(frozen=True)
class ServedModel:
    """The target on one server. Requests ask for `name`; a response may carry any of `aliases`."""

    name: str
    aliases: tuple[str, ...]

    def check_answer(self, answered_as: str) -> None:
        """Raise InputError unless `answered_as`, a response's `model` field, names this model."""
        if not any(names_same_model(answered_as, alias) for alias in self.aliases):
            raise InputError(
                f"it was asked for {self.name}, and answers as {answered_as}; {_ADVICE}",
                setting="generate.server",
                cause=WrongModel.ANSWERS_AS_OTHER,
            )


def find_served_model(listed: Sequence[ListedModel], wanted: WantedModel) -> ServedModel:
    """Return the names of the target on generate.server, or raise InputError if it has another.

    `listed` is the server's /v1/models, and is empty if it has no such list.
    """
    target_name = wanted.adapter or wanted.model
    if not listed:
        if wanted.adapter and not wanted.served_name:
            raise InputError(
                "give the name under which generate.server has target.adapter",
                setting="generate.model",
                cause=WrongModel.ADAPTER_NAME_UNKNOWN,
            )
        return ServedModel(wanted.name, aliases=(wanted.name, target_name))

    entry = find_model(listed, wanted)
    if entry is None:
        names = ", ".join(other.request_name for other in listed[:_MAX_NAMES_SHOWN])
        raise InputError(
            f"it serves {names}, and not {wanted.name}; {_ADVICE}",
            setting="generate.server",
            cause=WrongModel.NOT_LISTED,
        )
    loaded = entry.root or entry.id
    if not wanted.served_name and _are_different_hub_ids(loaded, target_name):
        raise InputError(
            f"it has loaded {loaded} under the name {target_name}; {_ADVICE}",
            setting="generate.server",
            cause=WrongModel.OTHER_WEIGHTS_LOADED,
        )
    # vLLM answers under the first of the names that it was given for a model.
    sibling_names = [other.id for other in listed if other.root == loaded]
    aliases = (entry.request_name, wanted.name, loaded, target_name, *sibling_names)
    return ServedModel(entry.request_name, aliases)


def _are_different_hub_ids(first: str, second: str) -> bool:
    """Return whether two names surely mean different models. A folder may have any name."""
    both_on_hub = bool(_HUB_ID.fullmatch(first) and _HUB_ID.fullmatch(second))
    return both_on_hub and not names_same_model(first, second)
