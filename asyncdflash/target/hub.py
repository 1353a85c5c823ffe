"""Finding and reading the files of a model, which is a local folder or a repository on the Hub.

Call these inside `loading`, which puts the setting and the model's name before their errors.
"""

import json
import re
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    EntryNotFoundError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
)
from transformers.utils import cached_file

from asyncdflash.errors import InputError
from asyncdflash.target.loading import FileUnavailable, LoadFault

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

GGUF_MESSAGE = (
    "it is a GGUF or Ollama model; give the transformers model that it was made from. llama.cpp "
    "can then serve the drafter with your GGUF (see serve.gguf). Ollama is not supported"
)
# Matches model.gguf, org/Model-GGUF, and Ollama's names: llama3.2:3b and hf.co/org/model.
_GGUF_NAME = re.compile(r".*gguf|\w[\w./-]*:[\w.-]+|hf\.co/.+", re.IGNORECASE)


def find_file(name: str, file: str, revision: str | None = None) -> Path:
    """Return the local path of a file of the model `name`, downloading it if it is on the Hub.

    Raises OSError if there is no such file. For a missing config.json, the error says so if the
    model looks like a GGUF.
    """
    try:
        return _locate_or_download(name, file, revision)
    except OSError as error:
        is_folder = Path(name).is_dir()
        is_gguf = has_only_gguf(name, None) if is_folder else _GGUF_NAME.fullmatch(name)
        if is_gguf and file == "config.json":
            raise FileUnavailable(GGUF_MESSAGE, LoadFault.GGUF) from error
        raise


def _locate_or_download(name: str, file: str, revision: str | None) -> Path:
    """Return the path of a file in the folder `name`, or else in the Hub repository `name`."""
    folder = Path(name)
    is_local_path = folder.exists() or name.startswith((".", "/", "~"))
    if is_local_path and not folder.is_dir():
        raise FileUnavailable("there is no such folder", LoadFault.NOT_FOUND)
    try:
        path = cached_file(name, file, revision=revision)
    except OSError as error:
        if folder.is_dir():
            raise
        raise FileUnavailable(
            f"it is no folder, and the Hub gave no {file} for it", LoadFault.NOT_FOUND
        ) from error
    if path is None:
        raise FileUnavailable(f"it has no {file}", LoadFault.NOT_FOUND)
    return Path(path)


def has_file(name: str, file: str, revision: str | None, trust_cache: bool = False) -> bool:
    """Return whether a folder or a Hub model has this file. Raise OSError if the Hub cannot say.

    With `trust_cache`, a file that is not cached counts as absent while the Hub is out of reach.
    """
    if Path(name).is_dir():
        return Path(name, file).exists()
    cached = huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
    if cached is not None:
        return isinstance(cached, str)  # Otherwise the cache knows that it does not exist.
    listing = _cached_listing(name, revision)
    if listing is not None:
        return file in listing
    try:
        huggingface_hub.hf_hub_download(name, file, revision=revision)
    except LocalEntryNotFoundError as error:
        if isinstance(error.__cause__, HfHubHTTPError):
            # A mirror answers with a bare 404, without the header that the Hub adds to it.
            if error.__cause__.response.status_code == HTTPStatus.NOT_FOUND:
                return False
        elif trust_cache:
            return False
        raise FileUnavailable(
            f"its {file} is not in the cache, and the Hub did not say whether it has one; "
            "run again with the Hub in reach, or give the model as a folder",
            LoadFault.HUB_UNREACHABLE,
        ) from error
    except EntryNotFoundError:
        return False
    return True


def _cached_listing(name: str, revision: str | None) -> set[str] | None:
    """Return the names of a Hub model's files, if `hf download` has left a list in the cache."""
    with suppress(CachedRepoTreeNotFoundError):
        return {file.path for file in huggingface_hub.get_cached_repo_tree(name, revision=revision)}
    return None


def read_json(name: str, file: str, revision: str | None = None) -> dict[str, Any]:
    """Return the JSON object in a file of the model `name`, which is a folder or a Hub id."""
    try:
        content = find_file(name, file, revision).read_bytes()
        parsed = json.loads(content, object_hook=_decode_float)
    except ValueError as error:
        raise InputError(f"its {file} is no JSON: {error}", cause=LoadFault.BAD_JSON) from error
    if not isinstance(parsed, dict):
        raise InputError(f"its {file} holds no JSON object", cause=LoadFault.BAD_JSON)
    return parsed


def _decode_float(stored: dict[str, Any]) -> dict[str, Any] | float:
    """Turn `{"__float__": "Infinity"}` into a float, and return any other JSON object as it is.

    JSON has no infinity or NaN, so transformers saves them in this form.
    """
    text = stored.get("__float__")
    if len(stored) == 1 and text in ("Infinity", "-Infinity", "NaN"):
        return float(text)
    return stored


def has_only_gguf(name: str, revision: str | None) -> bool:
    """Return whether all the weights of a model are GGUF files.

    A Hub model is judged by its cached list of files. Without such a list, the answer is no.
    """
    if Path(name).is_dir():
        files = {file.name for file in Path(name).iterdir()}
    else:
        files = _cached_listing(name, revision) or set()
    suffixes = {Path(file).suffix.lower() for file in files}
    return ".gguf" in suffixes and suffixes.isdisjoint({".safetensors", ".bin"})


def read_index(name: str, revision: str | None) -> dict[str, Any] | None:
    """Return the index of a model's safetensors shards, or None if the model is not sharded.

    An index beside a single model.safetensors is ignored, as transformers ignores it.
    """
    if Path(name, WEIGHTS_FILE).is_file():
        return None
    try:
        index = read_json(name, INDEX_FILE, revision)
    except OSError:
        return None
    weight_map = index.get("weight_map")
    shards = weight_map.values() if isinstance(weight_map, dict) else ()
    if not shards or not all(isinstance(shard, str) for shard in shards):
        raise InputError(
            f"its {INDEX_FILE} has no weight_map from tensors to files", cause=LoadFault.BAD_INDEX
        )
    return index
