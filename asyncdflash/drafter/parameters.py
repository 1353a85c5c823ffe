"""How a drafter's parameter starts, and which optimizer takes it."""

import zlib
from typing import NamedTuple

import torch
from torch import Tensor

from asyncdflash.ops.hashing import mix


class ParameterSpec(NamedTuple):
    """`muon` marks a projection; AdamW takes the rest.

    A projection with `input_scales` starts and learns as if its inputs had been multiplied by them.
    """

    mean: Tensor | float = 0
    std: float = 0
    muon: bool = False
    input_scales: Tensor | None = None

    def initial(self, key: str, like: Tensor) -> Tensor:
        """The same on every device, so that every layout starts from the same drafter."""
        weight = torch.zeros_like(like) + torch.as_tensor(self.mean, device=like.device)
        if self.std:
            weight += _noise(key, like.numel(), like.device).view_as(like) * self.std
        return weight if self.input_scales is None else weight * self.input_scales


def _noise(key: str, count: int, device: torch.device) -> Tensor:
    """Uniform, with a variance of 1. It is a hash of each place: generators differ by device."""
    bits = mix(torch.arange(count, device=device) + (zlib.crc32(key.encode()) << 31))
    return (bits >> 40).float() * (3**0.5 / 2**23)
