"""What the training loss gives to a drafter variant, and what the variant gives back."""

from typing import NamedTuple

import torch
from torch import Tensor

from asyncdflash.ops.logits import TiledLogits, scale_and_softcap


class TargetLogits(NamedTuple):
    """The target's logits for each slot's label, computed only for the tokens asked for."""

    hidden_states: Tensor  # [row_length, hidden_size]: the target's final ones.
    indices: Tensor  # [blocks, draft_len]: which of those predicts each slot's label.
    lm_head: Tensor  # [vocab, hidden_size]
    multiplier: float
    softcap: float | None

    def logits_of(self, tokens: Tensor) -> Tensor:
        """Compute the target's logits [blocks, draft_len, n] of `tokens` [blocks, draft_len, n]."""
        products = self.hidden_states[self.indices][:, :, None].float() * self.lm_head[tokens]
        return scale_and_softcap(products.sum(-1), self.multiplier, self.softcap)


class TeacherDistribution(NamedTuple):
    """The sparse distribution that each slot is trained to predict.

    Without distillation, k is 1, the token is the sample's own, and there are no `logits`.
    """

    tokens: Tensor  # [blocks, draft_len, k], the likeliest first.
    probabilities: Tensor  # [blocks, draft_len, k]
    logits: TargetLogits | None = None

    def probabilities_of(self, tokens: Tensor) -> Tensor:
        """Look up the probabilities of `tokens` [blocks, draft_len, n]: 0 outside the top k."""
        matches = tokens[..., None] == self.tokens[..., None, :]
        return (matches * self.probabilities[..., None, :]).sum(-1)


class DraftPredictions(NamedTuple):
    """The drafter's logits for one chunk of slots, with what the loss has derived from them."""

    logits: TiledLogits  # Of [slots, vocab].
    logsumexp: Tensor  # [slots, 1]
    label_logit: Tensor  # [slots]
    draft_probs: Tensor  # [slots, k]: the drafter's probabilities of the teacher's tokens.


class LossTerms(NamedTuple):
    """What a variant adds to the LM head's loss and to the step's metrics."""

    loss: Tensor | float  # Summed over the slots.
    correct: Tensor  # [blocks, draft_len]: whether a slot's best token is its label.
    metrics: dict[str, tuple[Tensor, Tensor]]  # A sum and a count for each of `DFlash.metrics`.


def previous_tokens(anchor_ids: Tensor, labels: Tensor) -> Tensor:
    """Return the true token before each of `labels` [blocks, draft_len], for teacher forcing.

    A block's first label follows its anchor, in `anchor_ids` [blocks].
    """
    return torch.cat([anchor_ids[:, None], labels[:, :-1]], 1)
