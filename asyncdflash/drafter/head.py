"""The frozen embedding and LM head, which a drafter shares with its target."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.ops import fp8
from asyncdflash.ops.logits import scale_and_softcap
from asyncdflash.target.model import Target
from asyncdflash.target.shards import FrozenParts

# The most rows of the LM head from which the logits' standard deviation is estimated.
_STD_SAMPLE_ROWS = 1024


class FrozenHead(nn.Module):
    """The target's `embedding` and LM head `weight`, both [vocab, hidden_size], never trained."""

    def __init__(self, config: DrafterConfig, embedding: Tensor, weight: Tensor) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Parameter(embedding, requires_grad=False)
        self.weight = nn.Parameter(weight, requires_grad=False)
        # [vocab]: the tokens that a drafter with a reduced vocabulary never proposes.
        self._excluded_tokens: Tensor | None = None

    @classmethod
    def from_target(
        cls,
        target: Target | FrozenParts,
        config: DrafterConfig,
        device: torch.device,
        dtype: torch.dtype,
    ) -> Self:
        """Wrap the target's embedding and LM head, copied only for another device or dtype."""
        weight = target.lm_head.to(device, dtype)
        is_tied = target.embedding is target.lm_head
        embedding = weight if is_tied else target.embedding.to(device, dtype)
        head = cls(config, embedding, weight)
        if config.vocabulary:
            draft_vocabulary = torch.tensor(config.vocabulary, device=device)
            all_tokens = weight.new_ones(len(weight), dtype=torch.bool)
            head._excluded_tokens = all_tokens.index_fill(0, draft_vocabulary, 0)
        return head

    def copy_from(self, target: Target) -> None:
        """Take the target's new embedding and LM head, in place. Shared ones are new already."""
        for own, new in ((self.weight, target.lm_head), (self.embedding, target.embedding)):
            if own.data_ptr() != new.data_ptr():
                own.copy_(new)

    def embed_blocks(self, anchor_ids: Tensor, block_size: int | None = None) -> Tensor:
        """Embed a block for each of `anchor_ids` [blocks]: the anchor's token, then mask tokens.

        Returns [blocks * block_size, hidden_size]. The target's own scaling of its embeddings, such
        as Gemma's, is not applied.
        """
        num_masked = (block_size or self.config.block_size) - 1
        ids = F.pad(anchor_ids[:, None], (0, num_masked), value=self.config.mask_token_id)
        return F.embedding(ids.flatten(), self.embedding) * self.config.embedding_scale

    def logits(self, hidden_states: Tensor) -> Tensor:
        """Map [..., hidden_size] to scaled and soft-capped fp32 logits [..., vocab].

        Tokens outside a reduced draft vocabulary get minus infinity.
        """
        raw = self.project(hidden_states).float()
        logits = scale_and_softcap(raw, self.config.logit_multiplier, self.config.logit_softcap)
        if self._excluded_tokens is None:
            return logits
        return logits.masked_fill(self._excluded_tokens, -torch.inf)

    def logit_std(self) -> float:
        """Estimate the logits' standard deviation for random hidden states of unit variance."""
        stride = 1 + len(self.weight) // _STD_SAMPLE_ROWS
        rows = self.weight[::stride].detach().cpu().double()
        return float(rows.var(0).sum().sqrt()) * self.config.logit_multiplier

    def project(self, hidden_states: Tensor) -> Tensor:
        """Multiply [..., hidden_size] by the LM head, to raw logits [..., vocab]."""
        return F.linear(hidden_states, self.weight)


class Float8Head(FrozenHead):
    """A frozen head whose logits come from an FP8 copy. Gradients use the unquantised `weight`."""

    def __init__(self, config: DrafterConfig, embedding: Tensor, weight: Tensor) -> None:
        super().__init__(config, embedding, weight)
        fp8_weight, row_scales = fp8.quantise_weight(weight)
        self.fp8_weight = nn.Buffer(fp8_weight)
        self.row_scales = nn.Buffer(row_scales)

    def copy_from(self, target: Target) -> None:
        """Take the target's new embedding and LM head in place, and refill the FP8 copy."""
        super().copy_from(target)
        fp8_weight, row_scales = fp8.quantise_weight(self.weight)
        self.fp8_weight.copy_(fp8_weight)
        self.row_scales.copy_(row_scales)

    def project(self, hidden_states: Tensor) -> Tensor:
        """Multiply [..., hidden_size] by the LM head in FP8, to raw logits [..., vocab]."""
        return fp8.rowwise_linear(hidden_states, self.fp8_weight, self.row_scales)
