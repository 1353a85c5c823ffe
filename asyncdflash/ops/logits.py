"""What training and decoding need of a large vocabulary's logits, from one pass over them.

The vocabulary is cut into tiles. Each tile's maximum and logsumexp say where to look more closely.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from asyncdflash.ops import kernels

# The compiler reads a longer tile twice, at a third of the speed.
_TILE = 64
# Smaller probabilities add nothing, and as denormal numbers they slow a CPU down.
_NEGLIGIBLE = -60.0
# 65,536 over the golden ratio: its multiples spread evenly.
_STRIDE = 40_503
_FEW = 32


def cap(logits: Tensor, multiplier: float, softcap: float | None) -> Tensor:
    """Scale and soft-cap a head's raw output, as some families do."""
    if multiplier != 1:
        logits = logits * multiplier
    return logits if softcap is None else torch.tanh(logits / softcap) * softcap


def probability(logits: Tensor, total: Tensor) -> Tensor:
    """The probabilities, given the logarithm of their divisor."""
    return (logits - total).clamp_(min=_NEGLIGIBLE).exp_()


def _topk(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Our kernel's time grows with `count`."""
    is_ours = kernels.can_run(values) and count <= _FEW
    best, places = kernels.topk(values, count) if is_ours else values.topk(count)
    return best, places


class TiledLogits(NamedTuple):
    """`logits` [..., tiles, tile], and the `maxima` [..., tiles]."""

    logits: Tensor
    maxima: Tensor

    @classmethod
    def of(cls, logits: Tensor) -> "TiledLogits":
        if missing := -logits.shape[-1] % _TILE:
            logits = F.pad(logits, (0, missing), value=-torch.inf)
        logits = logits.unflatten(-1, (-1, _TILE))
        return cls(logits, logits.amax(-1))

    def logsumexps(self) -> Tensor:
        return probability(self.logits, self.maxima[..., None]).sum(-1).log() + self.maxima

    def topk(self, count: int) -> tuple[Tensor, Tensor]:
        """As `topk`: the best tokens lie in the tiles with the best maxima."""
        ids, logits = self.open(_topk(self.maxima, min(count, self.maxima.shape[-1]))[1])
        scores, places = _topk(logits.flatten(-2), count)
        return scores, ids.flatten(-2).gather(-1, places)

    def draw(self, shares: Tensor, excluded: Tensor, its_share: Tensor, count: int) -> Tensor:
        """A systematic sample [rows, count] of all tokens but `excluded` [rows, 1].

        `shares` are the tiles' probabilities. The sample's offset is a hash of the row, so
        that no generator has a state to keep.
        """
        places = torch.arange(shares.shape[-1], device=shares.device)
        shares = (shares - its_share * (places == excluded // _TILE)).clamp(min=0)
        rows = torch.arange(len(excluded), device=excluded.device)[:, None]
        phase = ((excluded + rows) * _STRIDE % 2**16 + 0.5) / 2**16
        ends = shares.cumsum(-1)
        points = (torch.arange(count, device=excluded.device) + phase) / count * ends[:, -1:]
        chosen = torch.searchsorted(ends, points).clamp(max=ends.shape[-1] - 1)
        beyond = (ends.gather(-1, chosen) - points) / shares.gather(-1, chosen).clamp(min=1e-30)

        ids, logits = self.open(chosen)
        inner = probability(logits, self.maxima.gather(-1, chosen)[..., None])
        inner = (inner * (ids != excluded[..., None])).cumsum(-1)
        passed = inner < (1 - beyond[..., None]).clamp(max=1) * inner[..., -1:]
        return chosen * _TILE + passed.sum(-1)

    def open(self, tiles: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens and the logits [..., chosen, tile] of some tiles [..., chosen]."""
        ids = tiles[..., None] * _TILE + torch.arange(_TILE, device=tiles.device)
        return ids, self.logits.gather(-2, tiles[..., None].expand_as(ids))
