"""Which model to ask generate.server for, and whether it is the one that answers.

vLLM refuses a name that it does not serve, but SGLang, llama.cpp and many gateways answer anyway.
"""

import re
from dataclasses import dataclass
from typing import Any

from asyncdflash.config.settings import Settings
from asyncdflash.errors import InputError
from asyncdflash.remote.model_names import names_same_model, request_name

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_WAY_OUT = "serve the target there or, if that is the target, give its name as generate.model"


@dataclass(frozen=True)
class ServedModel:
    """`name` goes into requests. A response may carry any of `aliases`."""

    name: str
    aliases: tuple[str, ...]

    def check_answer(self, answered: str) -> None:
        if not any(names_same_model(answered, alias) for alias in self.aliases):
            raise InputError(
                f"generate.server was asked for {self.name}, and answers as {answered}; {_WAY_OUT}"
            )


def find_served_model(settings: Settings, cards: list[dict[str, Any]]) -> ServedModel:
    """`cards` are the entries of the server's /v1/models, or none if it has no such list."""
    given, target = settings.generate.model, settings.target
    wanted = given or target.adapter or target.model
    if not cards:
        if target.adapter and not given:
            raise InputError(
                "give the name under which generate.server has target.adapter",
                setting="generate.model",
            )
        return ServedModel(wanted, (wanted, target.adapter or target.model))

    found = [card for card in cards if request_name(card) == wanted]
    found = found or [card for card in cards if _is_card_of(card, wanted)]
    if not found:
        listed = ", ".join(request_name(card) for card in cards[:8])
        raise InputError(f"generate.server serves {listed}, and not {wanted}; {_WAY_OUT}")
    card = found[0]
    root = str(card.get("root") or card["id"])
    # A folder may have any name, but a Hub id says which model was loaded.
    both_on_hub = _HUB_ID.fullmatch(root) and _HUB_ID.fullmatch(wanted)
    if not given and both_on_hub and not names_same_model(root, wanted):
        raise InputError(f"generate.server has loaded {root} under the name {wanted}; {_WAY_OUT}")
    # vLLM answers under the first of the names that it was given for a model.
    aliases = [other["id"] for other in cards if other.get("root") == root]
    name = request_name(card)
    return ServedModel(name, (name, wanted, root, target.adapter or target.model, *aliases))


def _is_card_of(card: dict[str, Any], model: str) -> bool:
    return any(names_same_model(str(card.get(key) or ""), model) for key in ("id", "root"))
