"""DFlash2: convolutions and a selector let each draft token depend on the one before it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.config_keys import ConfigKeys
from asyncdflash.drafter.convolution import (
    CONVOLUTION_TRAFFIC_BYTES,
    ConvolvedLayer,
    convolution_specs,
    default_convolution_options,
    read_convolution_options,
)
from asyncdflash.drafter.dflash import DFlash, SlotCost
from asyncdflash.drafter.draft import Draft, Noise, no_noise, walk_lattice
from asyncdflash.drafter.layers import Layer
from asyncdflash.drafter.loss_terms import (
    DraftPredictions,
    LossTerms,
    TeacherDistribution,
    previous_tokens,
)
from asyncdflash.drafter.parameters import ParameterSpec
from asyncdflash.ops.logits import TiledLogits


class Selector(nn.Module):
    """A low-rank bigram model that scores how well a slot's candidates follow the token before."""

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        rank = config.options["selector_rank"]
        self.top_k = config.options["selector_top_k"]
        self.hidden_projection = nn.Linear(config.hidden_size, rank, bias=False)
        self.predecessor_codebook = nn.Parameter(torch.empty(config.vocab_size, rank))
        self.successor_codebook = nn.Parameter(torch.empty(config.vocab_size, rank))

    def forward(self, hidden_states: Tensor, previous_ids: Tensor, candidates: Tensor) -> Tensor:
        """Return the bias [..., k] to add to the logits of the token ids `candidates` [..., k].

        `hidden_states` [..., hidden_size] are the slot's, and `previous_ids` [...] is the token
        before it. The leading dimensions broadcast.
        """
        predecessors = F.embedding(previous_ids, self.predecessor_codebook)
        query: Tensor = predecessors * self.hidden_projection(hidden_states)
        successors = F.embedding(candidates, self.successor_codebook)
        return (query[..., None, :].float() * successors.float()).sum(-1)


class DFlash2(DFlash):
    """DFlash with convolutions in its layers, and a selector among each slot's top-k tokens."""

    name = "dflash2"
    architecture = "DFlash2DraftModel"
    drafting = "probabilistic"

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        with torch.device("meta"):
            self.candidate_selector = Selector(config)

    def make_layer(self) -> Layer:
        return ConvolvedLayer(self.config)

    @staticmethod
    def default_options(config: DrafterConfig) -> dict[str, Any]:
        """Return DFlash2's own `config.json` keys for a new drafter, with the published values."""
        selector_options = {"selector_rank": 256, "selector_top_k": 16}
        return default_convolution_options(config.hidden_size) | selector_options

    @staticmethod
    def read_options(keys: ConfigKeys, config: DrafterConfig) -> dict[str, Any]:
        """Read and validate DFlash2's own keys from an existing drafter's `config.json`."""
        selector_options = {key: keys.integer(key) for key in ("selector_rank", "selector_top_k")}
        return read_convolution_options(keys, config.hidden_size) | selector_options

    def slot_cost(self) -> SlotCost:
        """Return what DFlash2 adds to DFlash's cost of training one slot: memory traffic."""
        return SlotCost(traffic_bytes=CONVOLUTION_TRAFFIC_BYTES)

    def _specs_by_parameter(self, tap_scales: Tensor | None) -> dict[Tensor, ParameterSpec]:
        """Add the convolutions and the selector to DFlash's specs, initialised as no-ops.

        So a trained DFlash can continue training as a DFlash2, and lose nothing.
        """
        specs = super()._specs_by_parameter(tap_scales) | convolution_specs(self)
        selector = self.candidate_selector
        specs[selector.predecessor_codebook] = ParameterSpec(std=0.1)
        specs[selector.successor_codebook] = ParameterSpec(mean=0)
        return specs

    def reduce_logits(self, predicted: DraftPredictions) -> tuple[Tensor, ...]:
        """Keep, for the selector's loss, each slot's top logits and their token ids [slots, k]."""
        return predicted.logits.topk(self.candidate_selector.top_k)

    def loss_terms(
        self,
        hidden_states: Tensor,
        anchor_inputs: Tensor,
        labels: Tensor,
        teacher: TeacherDistribution,
        slot_weights: Tensor,
        *reduced_logits: Tensor,
    ) -> LossTerms:
        """Return the selector's cross-entropy over each slot's candidates, with teacher forcing.

        A teacher token that is not among the candidates adds nothing.

        Args:
            hidden_states: [blocks, draft_len, hidden_size].
            anchor_inputs: [blocks], the anchors' token ids.
            labels, slot_weights: [blocks, draft_len].
            reduced_logits: The top-k logits and their token ids, [blocks, draft_len, k].
        """
        top_logits, candidates = reduced_logits
        previous_ids = previous_tokens(anchor_inputs, labels)
        scores = top_logits + self.candidate_selector(hidden_states, previous_ids, candidates)
        loss = -(
            scores.log_softmax(-1) * teacher.probabilities_of(candidates) * slot_weights[..., None]
        ).sum()
        chosen = candidates.gather(-1, scores.argmax(-1, keepdim=True))[..., 0]
        return LossTerms(loss=loss, correct=chosen == labels, metrics={})

    def propose(
        self, hidden_states: Tensor, logits: Tensor, anchor_inputs: Tensor, noise: Noise = no_noise
    ) -> Draft:
        """Draft from left to right among each slot's top-k tokens, as the selector rescores them.

        `hidden_states` is [blocks, draft_len, hidden_size], `logits` is [blocks, draft_len, vocab],
        and `anchor_inputs` [blocks] has the anchors' token ids.
        """
        selector = self.candidate_selector
        top_logits, candidates = TiledLogits.of(logits).topk(selector.top_k)
        # The anchor stands in for all k candidates of the slot before the first.
        anchor_ids = anchor_inputs.view(-1, 1, 1).expand_as(candidates[:, :1])
        previous_ids = torch.cat([anchor_ids, candidates], 1)[:, :-1]
        # [blocks, draft_len, k, k]: for each previous candidate, and each of the slot's own.
        pair_biases = selector(hidden_states[:, :, None], previous_ids, candidates[:, :, None])
        return walk_lattice(top_logits[:, :, None] + pair_biases, candidates, noise)
