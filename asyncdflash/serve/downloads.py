"""The commands that download a model from the Hub, where a runtime must be given a folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from asyncdflash.serve.arguments import PLACEHOLDERS, Command, absolute_if_local
from asyncdflash.serve.support import ServingSetup


class ModelFolder(NamedTuple):
    """A model's folder, and the commands that must run first to download it there."""

    path: str
    downloads: list[Command]


def model_folder(model: str, download_to: str, download_flags: Sequence[str] = ()) -> ModelFolder:
    """Return a model's folder, with the command that downloads it if `model` is a Hub id."""
    if model in PLACEHOLDERS or Path(model).is_dir():
        return ModelFolder(model, downloads=[])
    download = ["hf", "download", model, *download_flags, "--local-dir", download_to]
    return ModelFolder(download_to, downloads=[download])


def adapter_folder(setup: ServingSetup) -> ModelFolder:
    """Return the folder of the target's LoRA adapter, at the revision that was trained for.

    Given a Hub id, vLLM and SGLang would load the adapter's `main` branch.
    """
    assert setup.adapter
    revision = setup.adapter_revision or "main"
    # With a folder for each revision, a failed download cannot leave a server on another one.
    # The path ends in the adapter's name, by which it is found in a server's /v1/models.
    download_to = f"adapter-download/{revision}/{setup.adapter}"
    return model_folder(absolute_if_local(setup.adapter), download_to, ["--revision", revision])


def adapter_downloads(setup: ServingSetup) -> list[Command]:
    """Return the command that downloads the target's adapter, if it has one that is on the Hub."""
    return adapter_folder(setup).downloads if setup.adapter else []
