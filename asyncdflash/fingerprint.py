"""Telling whether the weights in a folder are still the same, without reading them all."""

import hashlib
from pathlib import Path

from asyncdflash.settings import TargetSettings

_PLACES, _BYTES = 1024, 512


def fingerprint(target: TargetSettings) -> str:
    """Of the target and its adapter, where they are folders. On the Hub, a revision does this."""
    digest = hashlib.blake2b(digest_size=8)
    for folder in filter(None, (target.model, target.adapter)):
        for path in sorted(Path(folder).glob("*.safetensors")):
            size = path.stat().st_size
            with path.open("rb", buffering=0) as file:
                for place in range(_PLACES):
                    file.seek(size * place // _PLACES)
                    digest.update(file.read(_BYTES))
    return digest.hexdigest()
