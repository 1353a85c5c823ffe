"""Whether two names are of one model, as the Hub, a folder and the servers each spell it."""

import re
from typing import Any

# A snapshot in the Hub's cache is named after its commit, and its grandparent after the model.
_SNAPSHOT = re.compile(r"models--(?:[^/]+--)?([^/]+)/snapshots/[0-9a-f]+$")
# Suffixes that say how a model is stored, and not which model it is.
_STORAGE = re.compile(
    r"[-_.:](?:gguf|\d{5}-of-\d{5}|latest|b?f16|f32|fp(?:4|8|16|32)|[mn][xv]fp[48]|int[48]|awq|gptq"
    r"|w\da\d+|dynamic|i?q\d(?:_[a-z0-9]{1,3})*)$"
)


def names_same_model(first: str, second: str) -> bool:
    """For example, `Qwen/Qwen3-8B`, `/models/qwen3-8b/` and `Qwen3-8B-Q4_K_M.gguf` are one."""
    return _core(first) == _core(second)


def request_name(card: dict[str, Any]) -> str:
    """The name that asks for an entry of /v1/models. SGLang takes an adapter as `base:adapter`."""
    if card.get("parent") and card.get("owned_by") == "sglang":
        return f"{card['parent']}:{card['id']}"
    return str(card["id"])


def _core(name: str) -> str:
    name = name.lower().replace("\\", "/").rstrip("/")
    snapshot = _SNAPSHOT.search(name)
    name = snapshot[1] if snapshot else name.rpartition("/")[2]
    while _STORAGE.search(name):
        name = _STORAGE.sub("", name)
    return re.sub(r"[-_: ]", "", name)
