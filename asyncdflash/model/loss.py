"""The loss and its gradient, taken together chunk by chunk: a row's logits never exist at once."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from asyncdflash.model.head import Borrowed

Weighting = Literal["dpace", "decay"]

# Logits in a chunk. A GPU wants large products, and a CPU wants them to stay in its cache.
CHUNK_LOGITS = {"cuda": 300_000_000, "cpu": 8_000_000}
# Smaller chances add nothing, and as denormal numbers they slow a CPU down.
_NEGLIGIBLE = -60.0
# The paper's decay lengths, by block size.
_DECAY = {16: 7.0, 10: 5.0, 8: 4.0}


def slot_weights(weighting: Weighting, entropy: Tensor, valid: Tensor) -> Tensor:
    """Each slot's weight, from its cross-entropy. All are [anchors, block - 1]."""
    if weighting == "dpace":
        # What the slot adds to the expected acceptance: the smoothed chances of reaching it and
        # each slot after it.
        reached = ((1 + torch.exp(-entropy)) / 2).cumprod(-1) * valid
        return reached.flip(-1).cumsum(-1).flip(-1)
    size = valid.shape[-1] + 1
    length = _DECAY.get(size, size * 7 / 16)
    return torch.exp(-torch.arange(size - 1, device=valid.device) / length) * valid


class Loss(nn.Module):
    """The weighted cross-entropy, summed over slots. The frozen head needs no gradient."""

    def __init__(self, borrowed: Borrowed, weighting: Weighting) -> None:
        super().__init__()
        self.borrowed = borrowed
        self.weighting = weighting

    @torch.no_grad()
    def forward(self, states: Tensor, labels: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient for `states` [anchors, block, width], and four sums.

        The sums are of the loss, the weights, the leading slots that are right, and the anchors.
        """
        logits = labels.numel() * len(self.borrowed.head)
        size = math.ceil(len(labels) / math.ceil(logits / CHUNK_LOGITS[states.device.type]))
        gradients, sums = [], []
        for first in range(0, len(labels), size):
            part = slice(first, first + size)
            gradient, chunk_sums = self.chunk(states[part], labels[part], valid[part])
            gradients.append(gradient)
            sums.append(chunk_sums)
        return torch.cat(gradients), torch.stack(sums).sum(0)

    def chunk(self, states: Tensor, labels: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        head, config = self.borrowed.head, self.borrowed.config
        logits = self.borrowed.logits(states[:, 1:].contiguous())
        log_chances = logits.log_softmax(-1)
        entropy = -log_chances.gather(-1, labels[..., None])[..., 0]
        weights = slot_weights(self.weighting, entropy, valid)
        own = logits.gather(-1, labels[..., None])
        right = (own[..., 0] >= logits.amax(-1)) & valid

        # The gradient is the head's rows averaged by their chances, less the label's row. The
        # weights come in after the product, so the logits are done with in one pass.
        chances, label_rows = log_chances.clamp_(min=_NEGLIGIBLE).exp_(), head[labels].float()
        if config.logit_softcap is not None:
            chances = chances * (1 - (logits / config.logit_softcap) ** 2)
            label_rows = label_rows * (1 - (own / config.logit_softcap) ** 2)
        gradient = (chances.to(head.dtype) @ head).float() - label_rows
        gradient = gradient * (weights * config.logit_multiplier)[..., None]

        sums = [weights * entropy, weights, right.float().cumprod(-1), valid[:, 0].float()]
        padded = nn.functional.pad(gradient.to(states.dtype), (0, 0, 1, 0))
        return padded, torch.stack([part.sum() for part in sums])
