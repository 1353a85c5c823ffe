"""DFlash2: convolutions and a selector let a slot follow from the slot before it."""

import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.dflash import DFlash, Distribution, LossTerms
from asyncdflash.drafter.draft import Draft, Noise, no_noise, walk
from asyncdflash.drafter.layers import Layer, Sublayer
from asyncdflash.drafter.parameters import ParameterSpec
from asyncdflash.ops.logits import TiledLogits


class Convolution(nn.Module):
    """Mixes each slot with those before it in its block, on the way into a sublayer and out.

    A kernel is a learnt base for each channel, plus the input's projection for each group of them.
    """

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        width, size = config.hidden_size, config.options["conv_kernel_size"]
        self._block, self._groups = config.block_size, width // config.options["conv_group_size"]
        self.base_kernel = nn.Parameter(torch.empty(2, size, width))
        self.kernel_projection = nn.Linear(width, 2 * size * self._groups, bias=False)

    def forward(self, sublayer: Sublayer, slots: Tensor) -> Tensor:
        """`slots` is [blocks · block, width]."""
        block, groups = self._block, self._groups
        bases = self.base_kernel.unflatten(-1, (groups, -1))
        added = self.kernel_projection(slots).view(-1, block, *bases.shape[:3], 1)

        def mix(side: int, values: Tensor) -> Tensor:
            grouped = values.view(-1, block, *bases.shape[2:])
            mixed = (bases[side, 0] + added[:, :, side, 0]) * grouped
            for back in range(1, bases.shape[1]):
                earlier = F.pad(grouped[:, :-back], (0, 0, 0, 0, min(back, block), 0))
                mixed = mixed + (bases[side, back] + added[:, :, side, back]) * earlier
            return mixed.view_as(values)  # type: ignore[no-any-return]

        return mix(1, sublayer(mix(0, slots)))


class ConvolvedLayer(Layer):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        self.attention_conv, self.mlp_conv = Convolution(config), Convolution(config)

    def run_attention(self, sublayer: Sublayer, slots: Tensor) -> Tensor:
        return self.attention_conv(sublayer, slots)  # type: ignore[no-any-return]

    def run_mlp(self, sublayer: Sublayer, slots: Tensor) -> Tensor:
        return self.mlp_conv(sublayer, slots)  # type: ignore[no-any-return]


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
    layer_class: ClassVar[type[Layer]] = ConvolvedLayer
    drafting = "probabilistic"

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        with torch.device("meta"):
            self.candidate_selector = Selector(config)

    @staticmethod
    def default_options(width: int) -> dict[str, Any]:
        return {
            "conv_kernel_size": 2,
            "conv_group_size": math.gcd(width, 16),
            "selector_rank": 256,
            "selector_top_k": 16,
        }

    def _specs(self, tap_scales: Tensor | None) -> dict[Tensor, ParameterSpec]:
        """Its parts start as if they were not there, so a trained DFlash can take them on."""
        specs, selector = super()._specs(tap_scales), self.candidate_selector
        identity = torch.eye(self.config.options["conv_kernel_size"], 1)
        for module in self.modules():
            if isinstance(module, Convolution):
                specs[module.base_kernel] = ParameterSpec(mean=identity)
                specs[module.kernel_projection.weight] = ParameterSpec(muon=True)
        specs[selector.predecessor_codebook] = ParameterSpec(std=0.1)
        specs[selector.successor_codebook] = ParameterSpec()
        return specs

    def reduce_logits(self, logits: TiledLogits, label_logits: Tensor) -> tuple[Tensor, ...]:
        return logits.topk(self.candidate_selector.top_k)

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
        previous = torch.cat([anchors[:, None], labels[:, :-1]], 1)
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
