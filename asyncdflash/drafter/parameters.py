"""How a drafter's parameter is initialised, and which optimizer updates it."""

import zlib
from typing import NamedTuple

import torch
from torch import Tensor

from asyncdflash.ops.hashing import hash_int64

# The standard deviation with which a projection starts, as in transformers.
INIT_STD = 0.02


class ParameterSpec(NamedTuple):
    """The initialisation and the optimizer of one parameter. The default is zeros, under AdamW."""

    mean: Tensor | float = 0  # Broadcasts to the parameter's shape.
    std: float = 0
    muon: bool = False  # Marks a projection matrix, which Muon may update. AdamW takes the rest.
    # [in_features]. The projection starts and learns as if its inputs were multiplied by these.
    input_scales: Tensor | None = None

    def initial_value(self, key: str, like: Tensor) -> Tensor:
        """Return the parameter's initial value, with the shape, dtype and device of `like`.

        The random part is seeded only by `key`, so all device layouts start from the same drafter.
        """
        weight = torch.zeros_like(like) + torch.as_tensor(self.mean, device=like.device)
        if self.std:
            weight += _unit_variance_noise(key, like.numel(), like.device).view_as(like) * self.std
        return weight if self.input_scales is None else weight * self.input_scales


def _unit_variance_noise(key: str, count: int, device: torch.device) -> Tensor:
    """Return `count` uniform random numbers with mean 0 and variance 1, seeded by `key`.

    Each is a hash of its index, because torch's generators give other numbers on each device.
    """
    seed = zlib.crc32(key.encode()) << 31
    bits = hash_int64(torch.arange(count, device=device) + seed)
    # The top 24 bits are a signed integer in [-2**23, 2**23), which is scaled to +-sqrt(3).
    return (bits >> 40).float() * (3**0.5 / 2**23)
