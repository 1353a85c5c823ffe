"""DSpark (arXiv 2607.05147): the token before a slot adds a bias to all of that slot's logits."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.config_keys import ConfigKeys
from asyncdflash.drafter.dflash import DFlash, SlotCost
from asyncdflash.drafter.draft import Draft, Noise, no_noise, whole_vocabulary
from asyncdflash.drafter.loss_terms import (
    DraftPredictions,
    LossTerms,
    TeacherDistribution,
    previous_tokens,
)
from asyncdflash.drafter.parameters import ParameterSpec

# The paper's weights for the cross-entropy, and for the L1 distance from the teacher distribution.
_CROSS_ENTROPY_WEIGHT = 0.1
_L1_WEIGHT = 0.9
# In training, the Markov biases and the logits' gradient are each written once and read again.
_TRAFFIC_BYTES_PER_LOGIT = 12
# Copies of the target's tensors, which some trainers save with the drafter.
_TARGET_TENSOR_PREFIXES = ("embed_tokens.", "lm_head.")
# Regular expressions for ModelOpt's tensor names, with their replacements.
_MODELOPT_RENAMES = {
    "^markov_w": "markov_head.markov_w",
    r"^confidence_proj\.": "confidence_head.proj.",
}


class MarkovHead(nn.Module):
    """A low-rank bigram table: `markov_w2(markov_w1(token))` biases the next token's logits."""

    def __init__(self, vocab_size: int, rank: int) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(vocab_size, rank)
        self.markov_w2 = nn.Linear(rank, vocab_size, bias=False)


class ConfidenceHead(nn.Module):
    """A predictor of whether a draft token is accepted, with which a runtime can verify fewer."""

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self._with_markov = config.options["confidence_head_with_markov"]
        markov_features = config.options["markov_rank"] if self._with_markov else 0
        self.proj = nn.Linear(config.hidden_size + markov_features, 1)

    def forward(self, hidden_states: Tensor, previous_embedding: Tensor) -> Tensor:
        """Return the fp32 logit [...] of the probability that each slot's token is accepted.

        `hidden_states` is [..., hidden_size], and `previous_embedding` [..., rank] is the Markov
        head's embedding of the token before the slot.
        """
        features = hidden_states
        if self._with_markov:
            features = torch.cat([hidden_states, previous_embedding], -1)
        logits: Tensor = self.proj(features)
        return logits[..., 0].float()


class DSpark(DFlash):
    """DFlash with a Markov head that biases the logits, and an optional confidence head."""

    name = "dspark"
    architecture = "Qwen3DSparkModel"
    sample_from_anchor = True
    caps_logits = False
    drafting = "probabilistic"

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        has_confidence_head = config.options["enable_confidence_head"]
        with torch.device("meta"):
            self.markov_head = MarkovHead(config.vocab_size, config.options["markov_rank"])
            self.confidence_head = ConfidenceHead(config) if has_confidence_head else None

    @staticmethod
    def default_options(config: DrafterConfig) -> dict[str, Any]:
        """Return DSpark's own `config.json` keys for a new drafter, with the published values."""
        return {
            "markov_rank": 256,
            "markov_head_type": "vanilla",
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        }

    @staticmethod
    def read_options(keys: ConfigKeys, config: DrafterConfig) -> dict[str, Any]:
        """Read and validate DSpark's own keys from an existing drafter's `config.json`."""
        keys.check_supported("dspark_draft_topk", supported=())  # Any value is refused.
        keys.check_supported("markov_head_type", supported=("vanilla",))
        return {
            "markov_rank": keys.integer("markov_rank"),
            "markov_head_type": "vanilla",
            "enable_confidence_head": keys.boolean("enable_confidence_head"),
            "confidence_head_with_markov": keys.boolean("confidence_head_with_markov"),
        }

    def convert_stored_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Give the DSpark tensors that another trainer saved the names and shapes of the export."""
        weights = {
            name: weight
            for name, weight in weights.items()
            if not name.startswith(_TARGET_TENSOR_PREFIXES)
        }
        for pattern, replacement in _MODELOPT_RENAMES.items():
            weights = {
                re.sub(pattern, replacement, name): weight for name, weight in weights.items()
            }

        # Some trainers' confidence head has no bias.
        confidence_weight = weights.get("confidence_head.proj.weight")
        if confidence_weight is not None:
            weights.setdefault("confidence_head.proj.bias", confidence_weight.new_zeros(1))

        # A reduced vocabulary's Markov head has only its own tokens' rows. The others become zero.
        vocabulary = self.config.vocabulary
        w2_name = "markov_head.markov_w2.weight"
        w2 = weights.get(w2_name)
        if vocabulary and w2 is not None and w2.shape[:-1] == (len(vocabulary),):
            full_w2 = w2.new_zeros(self.config.vocab_size, w2.shape[1])
            weights[w2_name] = full_w2.index_copy(0, torch.tensor(vocabulary), w2)
        return weights

    def _specs_by_parameter(self, tap_scales: Tensor | None) -> dict[Tensor, ParameterSpec]:
        """Add the Markov and confidence heads to DFlash's specs, with outputs that start at zero.

        So a trained DFlash can continue training as a DSpark.
        """
        specs = super()._specs_by_parameter(tap_scales)
        specs[self.markov_head.markov_w1.weight] = ParameterSpec(std=0.1)
        specs[self.markov_head.markov_w2.weight] = ParameterSpec(mean=0)
        if self.confidence_head:
            specs[self.confidence_head.proj.weight] = ParameterSpec(mean=0)
        return specs

    def slot_cost(self) -> SlotCost:
        """Return what the Markov and confidence heads add to the cost of training one slot."""
        vocab_size, rank = self.markov_head.markov_w2.weight.shape
        return SlotCost(
            matmul_weights=vocab_size * rank,
            saved_activations=self.config.hidden_size + 2 * rank,
            traffic_bytes=_TRAFFIC_BYTES_PER_LOGIT * vocab_size,
            logit_buffers=2,  # The Markov biases, and the logits' gradient.
        )

    def logit_bias(self, anchor_inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the Markov bias as two factors, [blocks, draft_len, rank] and [vocab, rank].

        Each slot follows the true token before it, from the anchors' ids `anchor_inputs` [blocks]
        and from `labels` [blocks, draft_len].
        """
        previous_ids = previous_tokens(anchor_inputs, labels)
        return self.markov_head.markov_w1(previous_ids), self.markov_head.markov_w2.weight

    def label_weights(self, teacher_probs: Tensor, draft_probs: Tensor) -> Tensor:
        """Return -dL/d(log p) for the drafter's p of each teacher token. All are [slots, k].

        L is a weighted sum of the cross-entropy and the L1 distance. That distance is twice the
        probability by which the drafter falls short on the teacher's tokens.
        """
        return _CROSS_ENTROPY_WEIGHT * teacher_probs + _L1_WEIGHT * 2 * draft_probs * (
            draft_probs < teacher_probs
        )

    def reduce_logits(self, predicted: DraftPredictions) -> tuple[Tensor, ...]:
        """Also keep, for the confidence loss, the drafter's probabilities of the teacher tokens."""
        return *super().reduce_logits(predicted), predicted.draft_probs

    def loss_terms(
        self,
        hidden_states: Tensor,
        anchor_inputs: Tensor,
        labels: Tensor,
        teacher: TeacherDistribution,
        slot_weights: Tensor,
        *reduced_logits: Tensor,
    ) -> LossTerms:
        """Return the confidence head's binary cross-entropy, and which slots predict their label.

        The head learns the overlap of the drafter's and the teacher's distributions, which is the
        probability that a sampled draft token is accepted.

        Args:
            hidden_states: [blocks, draft_len, hidden_size].
            anchor_inputs: [blocks], the anchors' token ids.
            labels, slot_weights: [blocks, draft_len].
            reduced_logits: DFlash's, then the drafter's probabilities of the teacher's tokens.
        """
        *dflash_reduced, draft_probs = reduced_logits
        terms = super().loss_terms(
            hidden_states, anchor_inputs, labels, teacher, slot_weights, *dflash_reduced
        )
        if self.confidence_head is None:
            return terms
        previous_embedding, _ = self.logit_bias(anchor_inputs, labels)
        confidence_logits = self.confidence_head(hidden_states, previous_embedding)
        overlap = draft_probs.minimum(teacher.probabilities).sum(-1)
        losses = F.softplus(confidence_logits) - confidence_logits * overlap
        return terms._replace(loss=(losses * slot_weights).sum())

    def propose(
        self, hidden_states: Tensor, logits: Tensor, anchor_inputs: Tensor, noise: Noise = no_noise
    ) -> Draft:
        """Draft from left to right, adding to each slot's logits the previous token's Markov bias.

        `logits` is [blocks, draft_len, vocab], and `anchor_inputs` [blocks] has the anchors' ids.
        """
        markov = self.markov_head
        candidates = whole_vocabulary(logits)
        tokens = [anchor_inputs]
        biases = []
        for noisy_logits in (logits + noise(candidates)).unbind(1):
            biases.append(markov.markov_w2(markov.markov_w1(tokens[-1])))
            tokens.append((noisy_logits + biases[-1]).argmax(-1))
        return Draft(torch.stack(tokens[1:], 1), logits + torch.stack(biases, 1), candidates)
