"""DSpark (arXiv 2607.05147): the token before a slot adds a bias to all of that slot's logits."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asyncdflash.drafter.config import DrafterConfig, StoredKeys
from asyncdflash.drafter.dflash import (
    DFlash,
    Distribution,
    LossTerms,
    Predicted,
    SlotCost,
    previous_tokens,
)
from asyncdflash.drafter.draft import Draft, Noise, no_noise, whole_vocabulary
from asyncdflash.drafter.parameters import ParameterSpec

_BIASES, _CONFIDENCE = "markov_head.markov_w2.weight", "confidence_head.proj."
# The paper's weights for the cross-entropy, and for the L1 distance from the wanted distribution.
_ENTROPY_WEIGHT, _L1_WEIGHT = 0.1, 0.9
_BORROWED = ("embed_tokens.", "lm_head.")
_MODELOPT_NAMES = {"^markov_w": "markov_head.markov_w", r"^confidence_proj\.": _CONFIDENCE}


class MarkovHead(nn.Module):
    """A low-rank table of biases: a row for the token before, and a column for the next."""

    def __init__(self, vocab_size: int, rank: int) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(vocab_size, rank)
        self.markov_w2 = nn.Linear(rank, vocab_size, bias=False)


class ConfidenceHead(nn.Module):
    """The logit of the chance that a slot is accepted. With it, a runtime can verify fewer."""

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self._with_markov = config.options["confidence_head_with_markov"]
        self.proj = nn.Linear(
            config.hidden_size + config.options["markov_rank"] * self._with_markov, 1
        )

    def forward(self, states: Tensor, previous: Tensor) -> Tensor:
        """`previous` [..., rank] is the Markov head's embedding of the token before."""
        logits: Tensor = self.proj(
            torch.cat([states, previous], -1) if self._with_markov else states
        )
        return logits[..., 0].float()


class DSpark(DFlash):
    name, architecture = "dspark", "Qwen3DSparkModel"
    sample_from_anchor, caps_logits, drafting = True, False, "probabilistic"

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        confident = config.options["enable_confidence_head"]
        with torch.device("meta"):
            self.markov_head = MarkovHead(config.vocab_size, config.options["markov_rank"])
            self.confidence_head = ConfidenceHead(config) if confident else None

    @staticmethod
    def default_options(config: DrafterConfig) -> dict[str, Any]:
        return {
            "markov_rank": 256,
            "markov_head_type": "vanilla",
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        }

    @staticmethod
    def read_options(stored: StoredKeys, config: DrafterConfig) -> dict[str, Any]:
        stored.only("dspark_draft_topk")
        stored.only("markov_head_type", "vanilla")
        return {
            "markov_rank": stored.whole("markov_rank"),
            "markov_head_type": "vanilla",
            "enable_confidence_head": stored.switch("enable_confidence_head"),
            "confidence_head_with_markov": stored.switch("confidence_head_with_markov"),
        }

    def from_stored(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Trainers save the target's embedding and head too, or no bias for the confidence."""
        weights = {name: x for name, x in weights.items() if not name.startswith(_BORROWED)}
        for theirs, ours in _MODELOPT_NAMES.items():
            weights = {re.sub(theirs, ours, name): x for name, x in weights.items()}
        if (confidence := weights.get(_CONFIDENCE + "weight")) is not None:
            weights.setdefault(_CONFIDENCE + "bias", confidence.new_zeros(1))
        kept, biases = self.config.vocabulary, weights.get(_BIASES)
        if kept and biases is not None and biases.shape[:-1] == (len(kept),):
            whole = biases.new_zeros(self.config.vocab_size, biases.shape[1])
            weights[_BIASES] = whole.index_copy(0, torch.tensor(kept), biases)
        return weights

    def _specs(self, tap_scales: Tensor | None) -> dict[Tensor, ParameterSpec]:
        """The bias starts at zero, so a trained DFlash can take it on."""
        specs = super()._specs(tap_scales)
        specs[self.markov_head.markov_w1.weight] = ParameterSpec(std=0.1)
        specs[self.markov_head.markov_w2.weight] = ParameterSpec()
        if self.confidence_head:
            specs[self.confidence_head.proj.weight] = ParameterSpec()
        return specs

    def slot_cost(self) -> SlotCost:
        """The biases and the logits' gradient are each written once, and read again."""
        biases, size = self.markov_head.markov_w2.weight, self.config.vocab_size
        kept = self.config.hidden_size + 2 * biases.shape[1]
        return SlotCost(biases.numel(), kept, traffic=12 * size, buffers=2)

    def logit_bias(self, anchors: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        markov = self.markov_head
        return markov.markov_w1(previous_tokens(anchors, labels)), markov.markov_w2.weight

    def label_weights(self, wanted: Tensor, predicted: Tensor) -> Tensor:
        """The L1 distance is twice the probability that the wanted tokens lack."""
        return _ENTROPY_WEIGHT * wanted + _L1_WEIGHT * 2 * predicted * (predicted < wanted)

    def reduce_logits(self, predicted: Predicted) -> tuple[Tensor, ...]:
        return *super().reduce_logits(predicted), predicted.wanted

    def loss_terms(
        self,
        states: Tensor,
        anchors: Tensor,
        labels: Tensor,
        wanted: Distribution,
        weights: Tensor,
        *reduced: Tensor,
    ) -> LossTerms:
        """The confidence learns the distributions' overlap, which is a draw's chance to be kept."""
        *others, predicted = reduced
        terms = super().loss_terms(states, anchors, labels, wanted, weights, *others)
        if self.confidence_head is None:
            return terms
        logits = self.confidence_head(states, self.logit_bias(anchors, labels)[0])
        overlap = predicted.minimum(wanted.probabilities).sum(-1)
        losses = F.softplus(logits) - logits * overlap
        return terms._replace(loss=(losses * weights).sum())

    def propose(
        self, states: Tensor, logits: Tensor, anchors: Tensor, noise: Noise = no_noise
    ) -> Draft:
        markov, candidates = self.markov_head, whole_vocabulary(logits)
        tokens, biases = [anchors], []
        for noisy in (logits + noise(candidates)).unbind(1):
            biases.append(markov.markov_w2(markov.markov_w1(tokens[-1])))
            tokens.append((noisy + biases[-1]).argmax(-1))
        return Draft(torch.stack(tokens[1:], 1), logits + torch.stack(biases, 1), candidates)
