"""The frozen embedding and output head, which a drafter shares with its target."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.ops import fp8
from asyncdflash.ops.logits import cap
from asyncdflash.target.model import Target
from asyncdflash.target.shards import FrozenParts

_ROWS_SEEN = 1024


class FrozenHead(nn.Module):
    """Both matrices are [vocabulary, width]."""

    def __init__(self, config: DrafterConfig, embedding: Tensor, weight: Tensor) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Parameter(embedding, requires_grad=False)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self._left_out: Tensor | None = None

    @classmethod
    def of(
        cls,
        target: Target | FrozenParts,
        config: DrafterConfig,
        device: torch.device,
        dtype: torch.dtype,
    ) -> Self:
        """The target's own. On its device and in its dtype, nothing is copied."""
        weight, tied = target.head.to(device, dtype), target.embedding is target.head
        head = cls(config, weight if tied else target.embedding.to(device, dtype), weight)
        if config.vocabulary:
            kept = torch.tensor(config.vocabulary, device=device)
            head._left_out = weight.new_ones(len(weight), dtype=torch.bool).index_fill(0, kept, 0)
        return head

    def embed(self, anchors: Tensor, block_size: int | None = None) -> Tensor:
        """The slots [anchors · block, width] for these anchors, without the target's scaling."""
        masked = (block_size or self.config.block_size) - 1
        ids = F.pad(anchors[:, None], (0, masked), value=self.config.mask_token_id)
        return F.embedding(ids.flatten(), self.embedding) * self.config.embedding_scale

    def logits(self, states: Tensor) -> Tensor:
        """[..., width] to [..., vocabulary], in fp32."""
        raw = self.project(states).float()
        logits = cap(raw, self.config.logit_multiplier, self.config.logit_softcap)
        return logits if self._left_out is None else logits.masked_fill(self._left_out, -torch.inf)

    def spread(self) -> float:
        """The logits' standard deviation, for random states of unit size, from some of its rows."""
        rows = self.weight[:: 1 + len(self.weight) // _ROWS_SEEN].detach().cpu().double()
        return float(rows.var(0).sum().sqrt()) * self.config.logit_multiplier

    def project(self, states: Tensor) -> Tensor:
        return F.linear(states, self.weight)


class Float8Head(FrozenHead):
    """Quantised once, for the logits. The gradient takes its plain rows."""

    def __init__(self, config: DrafterConfig, embedding: Tensor, weight: Tensor) -> None:
        super().__init__(config, embedding, weight)
        self.rows, self.row_scales = map(nn.Buffer, fp8.quantise(weight))

    def project(self, states: Tensor) -> Tensor:
        return fp8.product(states, self.rows, self.row_scales)
