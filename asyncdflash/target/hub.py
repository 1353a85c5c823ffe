"""Loading from a folder or from the Hub, with errors that name the setting."""

import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    StrictDataclassError,
)
from safetensors import SafetensorError
from tqdm import tqdm
from transformers.utils import cached_file
from transformers.utils.logging import set_tqdm_hook

from asyncdflash.errors import InputError
from asyncdflash.target.remote_code import refusing_hub_kernels

_GATED = (
    "it is gated, and this account has no access; accept its terms on its page on the Hub, "
    "then run `hf auth login` or set HF_TOKEN"
)

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"

GGUF = (
    "it is a GGUF or Ollama model; give the transformers model that it was made from. llama.cpp "
    "can then serve the drafter with your GGUF (see serve.gguf). Ollama is not supported"
)
# A file, a repository as the Hub names them, or a tag of Ollama's.
_GGUF_NAME = re.compile(r".*gguf|\w[\w./-]*:[\w.-]+|hf\.co/.+", re.IGNORECASE)

_loading = threading.Lock()


@contextmanager
def loading(setting: str, name: str, trust_remote_code: bool = False) -> Iterator[None]:
    """Around a call that loads through transformers: alone, silent, and failing by `setting`.

    Alone, because `from_pretrained` changes the default dtype while it runs.
    """
    with _loading, nullcontext() if trust_remote_code else refusing_hub_kernels():
        hook = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **{**kwargs, "disable": True}))
        # Even a bar that is disabled would start tqdm's monitor, a thread that never ends.
        interval, tqdm.monitor_interval = tqdm.monitor_interval, 0
        try:
            yield
        except (OSError, ValueError, ImportError, HfHubHTTPError, HFValidationError) as error:
            cause = _GATED if _is_gated(error) else str(error).strip().partition("\n")[0]
            raise InputError(f"cannot load {name}: {cause}", setting=setting) from error
        except StrictDataclassError as error:
            cause = f"in its config.json: {error.__cause__ or error}"
            raise InputError(f"cannot load {name}: {cause}", setting=setting) from error
        except SafetensorError as error:
            cause = f"a file of its weights is damaged ({error})"
            raise InputError(f"cannot load {name}: {cause}", setting=setting) from error
        finally:
            set_tqdm_hook(hook)
            tqdm.monitor_interval = interval


def _is_gated(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, GatedRepoError) or _is_gated(error.__cause__))


def find_file(name: str, file: str, revision: str | None = None) -> Path:
    """A file of a folder or of a Hub model."""
    try:
        return _find_file(name, file, revision)
    except OSError as error:
        is_folder = Path(name).is_dir()
        is_gguf = has_only_gguf(name, None) if is_folder else _GGUF_NAME.fullmatch(name)
        if is_gguf and file == "config.json":
            raise OSError(GGUF) from error
        raise


def _find_file(name: str, file: str, revision: str | None) -> Path:
    folder = Path(name)
    if not folder.is_dir() and (folder.exists() or name.startswith((".", "/", "~"))):
        raise OSError("there is no such folder")
    try:
        found = cached_file(name, file, revision=revision)
    except OSError as error:
        if folder.is_dir():
            raise
        raise OSError(f"it is no folder, and the Hub gave no {file} for it") from error
    if found is None:
        raise OSError(f"it has no {file}")
    return Path(found)


def has_file(name: str, file: str, revision: str | None, trust_cache: bool = False) -> bool:
    """Whether a folder or a Hub model has this file. OSError if the Hub does not say.

    With `trust_cache`, a file that is not cached counts as absent while the Hub is out of reach.
    """
    if Path(name).is_dir():
        return Path(name, file).exists()
    cached = huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
    if cached is not None:
        return isinstance(cached, str)  # Otherwise the cache knows that it does not exist.
    listed = _cached_listing(name, revision)
    if listed is not None:
        return file in listed
    try:
        huggingface_hub.hf_hub_download(name, file, revision=revision)
    except LocalEntryNotFoundError as error:
        if trust_cache and not isinstance(error.__cause__, HfHubHTTPError):
            return False
        raise OSError(
            f"its {file} is not in the cache, and the Hub did not say whether it has one; "
            "run again with the Hub in reach, or give the model as a folder"
        ) from error
    except EntryNotFoundError:
        return False
    return True


def _cached_listing(name: str, revision: str | None) -> set[str] | None:
    """The model's files, if `hf download` has left a list of them in the cache."""
    with suppress(CachedRepoTreeNotFoundError):
        return {file.path for file in huggingface_hub.get_cached_repo_tree(name, revision=revision)}
    return None


def read_json(name: str, file: str, revision: str | None = None) -> dict[str, Any]:
    """The object in such a file."""
    try:
        found = json.loads(find_file(name, file, revision).read_bytes(), object_hook=_decode_float)
    except ValueError as error:
        raise ValueError(f"its {file} is no JSON: {error}") from error
    if not isinstance(found, dict):
        raise ValueError(f"its {file} holds no JSON object")
    return found


def _decode_float(stored: dict[str, Any]) -> dict[str, Any] | float:
    """JSON has no infinity or NaN, so transformers saves one as `{"__float__": "Infinity"}`."""
    tag = stored.get("__float__")
    return float(tag) if len(stored) == 1 and tag in ("Infinity", "-Infinity", "NaN") else stored


def has_only_gguf(name: str, revision: str | None) -> bool:
    """Whether a folder, or a Hub model whose list of files is cached, has no weights but GGUF."""
    if Path(name).is_dir():
        files = {file.name for file in Path(name).iterdir()}
    else:
        files = _cached_listing(name, revision) or set()
    suffixes = {Path(file).suffix.lower() for file in files}
    return ".gguf" in suffixes and suffixes.isdisjoint({".safetensors", ".bin"})


def read_index(name: str, revision: str | None) -> dict[str, Any] | None:
    """That of its shards, unless it has one file of weights, which transformers would prefer."""
    if Path(name, WEIGHTS).is_file():
        return None
    try:
        index = read_json(name, INDEX, revision)
    except OSError:
        return None
    files = index.get("weight_map")
    if not (files and isinstance(files, dict) and all(isinstance(x, str) for x in files.values())):
        raise ValueError(f"its {INDEX} has no weight_map from tensors to files")
    return index
