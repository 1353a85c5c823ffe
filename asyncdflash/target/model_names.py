"""Telling whether two names mean one model, as the Hub, a folder and the servers each spell it."""

import re

# A snapshot in the Hub's cache is named after its commit, and its grandparent after the model.
_HUB_SNAPSHOT = re.compile(r"models--(?:[^/]+--)?(?P<model>[^/]+)/snapshots/[0-9a-f]+$")
# A suffix that says how a model is stored or quantised, and not which model it is.
_STORAGE_SUFFIX = re.compile(
    r"[-_.:](?:gguf|\d{5}-of-\d{5}|latest|b?f16|f32|fp(?:4|8|16|32)|[mn][xv]fp[48]|int[48]|awq|gptq"
    r"|w\da\d+|dynamic|i?q\d(?:_[a-z0-9]{1,3})*)$"
)


def names_same_model(first: str, second: str) -> bool:
    """Return whether two Hub ids, paths or served names mean the same model.

    For example, `Qwen/Qwen3-8B`, `/models/qwen3-8b/` and `Qwen3-8B-Q4_K_M.gguf` all do.
    """
    return _canonical_name(first) == _canonical_name(second)


def _canonical_name(name: str) -> str:
    """Strip a model's name of its owner or folder, its storage suffixes, case and separators."""
    path = name.lower().replace("\\", "/").rstrip("/")
    snapshot = _HUB_SNAPSHOT.search(path)
    model = snapshot["model"] if snapshot else path.rpartition("/")[2]
    while _STORAGE_SUFFIX.search(model):
        model = _STORAGE_SUFFIX.sub("", model)
    return re.sub(r"[-_: ]", "", model)
