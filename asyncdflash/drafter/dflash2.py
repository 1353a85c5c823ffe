"""DFlash2: convolutions and a selector let a slot follow from the slot before it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asyncdflash.drafter.config import DrafterConfig, StoredKeys
from asyncdflash.drafter.convolution import (
    TRAFFIC,
    ConvolvedLayer,
    convolution_options,
    convolution_specs,
    read_convolution,
)
from asyncdflash.drafter.dflash import (
    DFlash,
    Distribution,
    LossTerms,
    Predicted,
    SlotCost,
    previous_tokens,
)
from asyncdflash.drafter.draft import Draft, Noise, no_noise, walk
from asyncdflash.drafter.layers import Layer
from asyncdflash.drafter.parameters import ParameterSpec
from asyncdflash.ops.logits import TiledLogits


class Selector(nn.Module):
    """Chooses among a slot's likeliest tokens by how well each follows the token before."""

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        rank, self.top_k = config.options["selector_rank"], config.options["selector_top_k"]
        self.hidden_projection = nn.Linear(config.hidden_size, rank, bias=False)
        self.predecessor_codebook = nn.Parameter(torch.empty(config.vocab_size, rank))
        self.successor_codebook = nn.Parameter(torch.empty(config.vocab_size, rank))

    def forward(self, states: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        """What to add to the logits of `candidates` [..., k], after the tokens `previous` [...]."""
        predecessors = F.embedding(previous, self.predecessor_codebook)
        query: Tensor = predecessors * self.hidden_projection(states)
        successors = F.embedding(candidates, self.successor_codebook)
        return (query[..., None, :].float() * successors.float()).sum(-1)


class DFlash2(DFlash):
    name, architecture = "dflash2", "DFlash2DraftModel"
    drafting = "probabilistic"

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        with torch.device("meta"):
            self.candidate_selector = Selector(config)

    def make_layer(self) -> Layer:
        return ConvolvedLayer(self.config)

    @staticmethod
    def default_options(config: DrafterConfig) -> dict[str, Any]:
        return convolution_options(config.hidden_size) | {
            "selector_rank": 256,
            "selector_top_k": 16,
        }

    @staticmethod
    def read_options(stored: StoredKeys, config: DrafterConfig) -> dict[str, Any]:
        selector = {key: stored.whole(key) for key in ("selector_rank", "selector_top_k")}
        return read_convolution(stored, config.hidden_size) | selector

    def slot_cost(self) -> SlotCost:
        return SlotCost(traffic=TRAFFIC)

    def _specs(self, tap_scales: Tensor | None) -> dict[Tensor, ParameterSpec]:
        """Its parts start as if they were not there, so a trained DFlash can take them on."""
        specs = super()._specs(tap_scales) | convolution_specs(self)
        selector = self.candidate_selector
        specs[selector.predecessor_codebook] = ParameterSpec(std=0.1)
        specs[selector.successor_codebook] = ParameterSpec()
        return specs

    def reduce_logits(self, predicted: Predicted) -> tuple[Tensor, ...]:
        return predicted.logits.topk(self.candidate_selector.top_k)

    def loss_terms(
        self,
        states: Tensor,
        anchors: Tensor,
        labels: Tensor,
        wanted: Distribution,
        weights: Tensor,
        *reduced: Tensor,
    ) -> LossTerms:
        """The selector's cross-entropy among a slot's candidates, given the true token before.

        A wanted token that is no candidate adds nothing.
        """
        logits, candidates = reduced
        previous = previous_tokens(anchors, labels)
        scores = logits + self.candidate_selector(states, previous, candidates)
        loss = -(scores.log_softmax(-1) * wanted.of(candidates) * weights[..., None]).sum()
        chosen = candidates.gather(-1, scores.argmax(-1, keepdim=True))[..., 0]
        return LossTerms(loss, chosen == labels, {})

    def propose(
        self, states: Tensor, logits: Tensor, anchors: Tensor, noise: Noise = no_noise
    ) -> Draft:
        selector = self.candidate_selector
        scores, candidates = TiledLogits.of(logits).topk(selector.top_k)
        before = torch.cat([anchors.view(-1, 1, 1).expand_as(candidates[:, :1]), candidates], 1)
        pairs = selector(states[:, :, None], before[:, :-1], candidates[:, :, None])
        return walk(scores[:, :, None] + pairs, candidates, noise)
