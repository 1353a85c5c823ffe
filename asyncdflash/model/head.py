"""What a drafter borrows from its target: the embedding and the output head, both frozen."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asyncdflash.model.config import DrafterConfig


def cap(logits: Tensor, multiplier: float, softcap: float | None) -> Tensor:
    """Scale and soft-cap a head's raw output, as some families do."""
    if multiplier != 1:
        logits = logits * multiplier
    return logits if softcap is None else torch.tanh(logits / softcap) * softcap


class Borrowed(nn.Module):
    """Both matrices are [vocabulary, width]."""

    def __init__(self, config: DrafterConfig, embedding: Tensor, head: Tensor) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Parameter(embedding, requires_grad=False)
        self.head = nn.Parameter(head, requires_grad=False)

    def blocks(self, anchors: Tensor) -> Tensor:
        """The slots [anchors · block, width] for these anchors, without the target's scaling."""
        ids = F.pad(
            anchors[:, None], (0, self.config.block_size - 1), value=self.config.mask_token_id
        )
        return F.embedding(ids.flatten(), self.embedding) * self.config.embedding_scale

    def logits(self, states: Tensor) -> Tensor:
        """[..., width] to [..., vocabulary], in fp32."""
        raw = self.project(states).float()
        return cap(raw, self.config.logit_multiplier, self.config.logit_softcap)

    def project(self, states: Tensor) -> Tensor:
        return F.linear(states, self.head)
