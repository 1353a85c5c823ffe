"""What training and decoding need of a large vocabulary's logits, from one pass over them.

The vocabulary is cut into stretches. Each stretch's peak and mass say where to look more closely.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# The compiler reads a longer stretch twice, at a third of the speed.
_STRETCH = 64
# Smaller chances add nothing, and as denormal numbers they slow a CPU down.
_NEGLIGIBLE = -60.0
# 65,536 over the golden ratio: its multiples spread evenly.
_STRIDE = 40_503


def chance(logits: Tensor, total: Tensor) -> Tensor:
    """The chances, given the logarithm of their divisor."""
    return (logits - total).clamp_(min=_NEGLIGIBLE).exp_()


class Stretches(NamedTuple):
    """`logits` [..., stretches, stretch], and the `peaks` [..., stretches]."""

    logits: Tensor
    peaks: Tensor

    @classmethod
    def of(cls, logits: Tensor) -> "Stretches":
        if missing := -logits.shape[-1] % _STRETCH:
            logits = F.pad(logits, (0, missing), value=-torch.inf)
        logits = logits.unflatten(-1, (-1, _STRETCH))
        return cls(logits, logits.amax(-1))

    def masses(self) -> Tensor:
        """Each stretch's logsumexp."""
        return chance(self.logits, self.peaks[..., None]).sum(-1).log() + self.peaks

    def best(self, count: int) -> tuple[Tensor, Tensor]:
        """As `topk`: the best tokens lie in the stretches that peak best."""
        ids, logits = self._open(self.peaks.topk(min(count, self.peaks.shape[-1])).indices)
        scores, places = logits.flatten(-2).topk(count)
        return scores, ids.flatten(-2).gather(-1, places)

    def draw(self, shares: Tensor, barred: Tensor, its_share: Tensor, count: int) -> Tensor:
        """Tokens [rows, count] at even steps through the chances of all but `barred` [rows, 1].

        `shares` are the stretches' chances. Where the first step falls is a hash of the row, so
        that no generator has a state to keep.
        """
        places = torch.arange(shares.shape[-1], device=shares.device)
        shares = (shares - its_share * (places == barred // _STRETCH)).clamp(min=0)
        rows = torch.arange(len(barred), device=barred.device)[:, None]
        phase = ((barred + rows) * _STRIDE % 2**16 + 0.5) / 2**16
        ends = shares.cumsum(-1)
        points = (torch.arange(count, device=barred.device) + phase) / count * ends[:, -1:]
        chosen = torch.searchsorted(ends, points).clamp(max=ends.shape[-1] - 1)
        beyond = (ends.gather(-1, chosen) - points) / shares.gather(-1, chosen).clamp(min=1e-30)

        ids, logits = self._open(chosen)
        inner = chance(logits, self.peaks.gather(-1, chosen)[..., None])
        inner = (inner * (ids != barred[..., None])).cumsum(-1)
        passed = inner < (1 - beyond[..., None]).clamp(max=1) * inner[..., -1:]
        return chosen * _STRETCH + passed.sum(-1)

    def _open(self, stretches: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens and the logits [..., chosen, stretch] of some stretches [..., chosen]."""
        ids = stretches[..., None] * _STRETCH + torch.arange(_STRETCH, device=stretches.device)
        return ids, self.logits.gather(-2, stretches[..., None].expand_as(ids))
