"""Finding the target among the models that a server lists."""

from typing import Any, NamedTuple

from asyncdflash.benchmark.client import LiveServer
from asyncdflash.errors import InputError
from asyncdflash.remote.http import quoted
from asyncdflash.remote.model_names import names_same_model, request_name
from asyncdflash.serve.support import ADAPTER, TARGET_GGUF

Card = dict[str, Any]


class Wanted(NamedTuple):
    """The target. `gguf` is the file of `serve.gguf`, and `alias` the name in `bench.model`."""

    model: str
    adapter: str | None
    vocab_size: int
    hidden_size: int
    gguf: str | None = None
    alias: str | None = None


async def find_model(server: LiveServer, wanted: Wanted) -> str:
    """The name that asks this server for the target, with its adapter if it has one."""
    cards = await server.models()
    if not cards:
        return wanted.alias or wanted.model
    listed = quoted(server.api_key, ", ".join(map(request_name, cards)))
    if wanted.alias:
        if any(wanted.alias in _names(card) for card in cards):
            return wanted.alias
        raise InputError(
            f"{server.name} has no {wanted.alias}; it lists {listed}", setting="bench.model"
        )
    found = [card for card in cards if _is_wanted(card, cards, wanted)]
    if not found:
        what = f"{wanted.model} with {wanted.adapter}" if wanted.adapter else wanted.model
        raise InputError(
            f"{server.name} does not list the target, {what}, but only {listed}; if it serves "
            "the target under another name, give that name as bench.model"
        )
    exact = [card for card in found if card["id"] == (wanted.adapter or wanted.model)]
    return request_name((exact or found)[0])


def _is_wanted(card: Card, cards: list[Card], wanted: Wanted) -> bool:
    if card.get("owned_by") == "llamacpp":  # It lists no adapters.
        return _is_named(card, wanted.model) or _is_own_gguf(card, wanted)
    if not wanted.adapter:
        return not card.get("parent") and _is_named(card, wanted.model)
    bases = [other["id"] for other in cards if _is_named(other, wanted.model)]
    is_adapter = card["id"] == ADAPTER or _is_named(card, wanted.adapter)
    return is_adapter and card.get("parent") in bases


def _is_own_gguf(card: Card, wanted: Wanted) -> bool:
    """The file that our commands serve may have any name, so its dimensions must agree."""
    meta = card.get("meta")
    return (
        _is_named(card, wanted.gguf or TARGET_GGUF)
        and isinstance(meta, dict)
        and (meta.get("n_vocab"), meta.get("n_embd")) == (wanted.vocab_size, wanted.hidden_size)
    )


def _is_named(card: Card, name: str) -> bool:
    """vLLM's `root` is what it loaded, whatever `--served-model-name` says."""
    own = (card["id"], card.get("root"))
    return any(isinstance(each, str) and names_same_model(each, name) for each in own)


def _names(card: Card) -> list[str]:
    aliases = card.get("aliases")
    return [card["id"], request_name(card), *(aliases if isinstance(aliases, list) else [])]
