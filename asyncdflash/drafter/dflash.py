"""DFlash: a few layers that fill in a block of slots in one pass. Other variants extend it."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.draft import Draft, Noise, no_noise, whole_vocabulary
from asyncdflash.drafter.head import FrozenHead
from asyncdflash.drafter.layers import Layer
from asyncdflash.drafter.parameters import ParameterSpec
from asyncdflash.ops.attention import LayerMask, Mask
from asyncdflash.ops.logits import TiledLogits
from asyncdflash.ops.paged_attention import LayerPages, PagedBatch
from asyncdflash.settings import Drafting


class Distribution(NamedTuple):
    """What slots should predict: `tokens`, the likeliest first, and their `probabilities`.

    Both are [blocks, labels, k]. Without distillation, k is 1 and the token is the sample's.
    """

    tokens: Tensor
    probabilities: Tensor

    def of(self, tokens: Tensor) -> Tensor:
        """The probabilities of other `tokens` [blocks, labels, n]."""
        same = tokens[..., None] == self.tokens[..., None, :]
        return (same * self.probabilities[..., None, :]).sum(-1)


class LossTerms(NamedTuple):
    """What a variant adds to the head's loss, and which slots [blocks, labels] it would get right.

    `metrics` has a sum and a count for each name in the variant's own `metrics`.
    """

    loss: Tensor | float
    correct: Tensor
    metrics: dict[str, tuple[Tensor, Tensor]]


class DFlash(nn.Module):
    """Made without weights, so that no generator is drawn from: `adopt` gives it some.

    The parameters' names are those of the export.
    """

    name, architecture = "dflash", "DFlashDraftModel"
    layer_class: ClassVar[type[Layer]] = Layer
    metrics: ClassVar[tuple[str, ...]] = ()
    # For a target that samples. Slots that are drawn each on its own do not fit together.
    drafting: ClassVar[Drafting] = "greedy"

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.config = config
        # The first slot that predicts a token. Its label is the one after the anchor.
        self.first_slot = 0 if config.sample_from_anchor else 1
        width = config.hidden_size
        with torch.device("meta"):
            self.fc = nn.Linear(len(config.taps) * width, width, bias=False)
            self.hidden_norm = nn.RMSNorm(width, config.norm_eps)
            self.layers = nn.ModuleList(self.layer_class(config) for _ in range(config.layers))
            self.norm = nn.RMSNorm(width, config.norm_eps)
        self.rotary = Qwen3RotaryEmbedding(config.to_qwen3())

    @staticmethod
    def default_options(width: int) -> dict[str, Any]:
        """The variant's own keys in `dflash_config`, as a new drafter of this width has them."""
        return {}

    def shapes(self) -> dict[str, torch.Size]:
        return {name: parameter.shape for name, parameter in self.named_parameters()}

    def parameter_specs(self, tap_scales: Tensor | None = None) -> dict[str, ParameterSpec]:
        """Given `tap_scales`, those of the tuned recipe."""
        specs = self._specs(tap_scales)
        return {name: specs[parameter] for name, parameter in self.named_parameters()}

    def _specs(self, tap_scales: Tensor | None) -> dict[Tensor, ParameterSpec]:
        specs: dict[Tensor, ParameterSpec] = {}
        for module in self.modules():
            if isinstance(module, nn.Linear):
                specs[module.weight] = ParameterSpec(std=0.02, muon=True)
                if module.bias is not None:
                    specs[module.bias] = ParameterSpec()
            elif isinstance(module, nn.RMSNorm):
                specs[module.weight] = ParameterSpec(mean=1)
        if tap_scales is not None:  # All taps start with an equal say, and no layer adds anything.
            specs[self.fc.weight] = specs[self.fc.weight]._replace(input_scales=tap_scales)
            for layer in self.modules():
                if isinstance(layer, Layer):
                    for output in (layer.self_attn.o_proj, layer.mlp.down_proj):
                        specs[output.weight] = ParameterSpec(muon=True)
        return specs

    def adopt(self, weights: dict[str, Tensor]) -> Self:
        """Use these very tensors as the parameters."""
        self.load_state_dict(weights, assign=True)
        self.rotary.to(self.fc.weight.device)
        return self

    def borrow(self, head: FrozenHead) -> None:
        """Keep whatever the variant's own modules read of the target's frozen matrices."""

    def forward(
        self, taps: Tensor, slots: Tensor, positions: Tensor, masks: dict[LayerMask, Mask]
    ) -> Tensor:
        """The final states [blocks, block, width], in training.

        `taps` is [context, taps · width], `slots` holds embeddings [slots, width], and `positions`
        [context + slots] covers both. A mask's keys are the context, then the slots.
        """
        return self._run(self.hidden_norm(self.fc(taps)), slots, positions, masks)

    def anchor_inputs(self, ids: Tensor, taps: Tensor, anchors: Tensor, places: Tensor) -> Tensor:
        """What `loss_terms` gets of each block's anchor [blocks, ...]: here its token in `ids`.

        `anchors` index the row's `taps`, and `places` are their positions in their samples.
        """
        return ids

    def cached_anchor_inputs(
        self, ids: Tensor, batch: PagedBatch, cache: Sequence[LayerPages]
    ) -> Tensor:
        """In decoding: the same for `propose`, given the blocks' `batch`."""
        return ids

    def cache_shapes(self) -> list[tuple[int, int, int]]:
        """In decoding: the heads, and the keys' and the values' width, of each part of `cache`."""
        config = self.config
        return [(config.kv_heads, config.head_dim, config.head_dim)] * config.layers

    def cache_context(self, taps: Tensor, batch: PagedBatch, cache: Sequence[LayerPages]) -> None:
        """In decoding: keep each layer's keys and values for the batch's `taps`."""
        self._cache(self.hidden_norm(self.fc(taps)), batch, cache)

    def _cache(self, context: Tensor, batch: PagedBatch, cache: Sequence[LayerPages]) -> None:
        angles = self._angles(context, batch.positions.flatten())
        for layer, pages in zip(self.layers, cache, strict=True):
            assert isinstance(layer, Layer)
            batch.write(pages, *layer.self_attn.keys_values(context, *angles))

    def draft(self, slots: Tensor, batch: PagedBatch, cache: Sequence[LayerPages]) -> Tensor:
        """In decoding: the states [blocks, labels, width] of the slots that predict."""
        masks = {kind: kind for kind in self.config.layer_masks}
        with batch.attending(cache):
            return self._run(None, slots, batch.positions.flatten(), masks)[:, self.first_slot :]

    def _run(
        self,
        context: Tensor | None,
        slots: Tensor,
        positions: Tensor,
        masks: Mapping[LayerMask, Mask | LayerMask],
    ) -> Tensor:
        cos, sin = self._angles(slots, positions)
        for layer, kind in zip(self.layers, self.config.layer_masks, strict=True):
            slots = layer(slots, context, cos, sin, masks[kind])
        states: Tensor = self.norm(slots)
        return states.view(-1, self.config.block_size, self.config.hidden_size)

    def _angles(self, like: Tensor, positions: Tensor) -> list[Tensor]:
        return [x[0, :, None] for x in self.rotary(like, positions[None])]

    def labels(self, ids: Tensor, anchors: Tensor, reach: Tensor) -> tuple[Tensor, Tensor]:
        """What the slots from `first_slot` on predict, and whether it is trained: [blocks, labels].

        `anchors` index the row `ids`, and `reach` counts the trained tokens after each.
        """
        ahead = 1 + torch.arange(self.config.block_size - self.first_slot, device=ids.device)
        return ids[(anchors[:, None] + ahead).clamp(max=len(ids) - 1)], ahead <= reach[:, None]

    def reduce_logits(self, logits: TiledLogits, label_logits: Tensor) -> tuple[Tensor, ...]:
        """All that `loss_terms` needs of some slots' logits, which are not kept: [slots, ...]."""
        return logits.maxima.amax(-1), label_logits

    def loss_terms(
        self,
        states: Tensor,
        anchors: Tensor,
        labels: Tensor,
        wanted: Distribution,
        weights: Tensor,
        *reduced: Tensor,
    ) -> LossTerms:
        """`anchors` [blocks] are tokens. The others are [blocks, labels, ...]."""
        best, own = reduced
        return LossTerms(0, own >= best, {})

    def propose(
        self, states: Tensor, logits: Tensor, anchors: Tensor, noise: Noise = no_noise
    ) -> Draft:
        """What is to follow the tokens `anchors`, from those slots' states and logits."""
        candidates = whole_vocabulary(logits)
        return Draft((logits + noise(candidates)).argmax(-1), logits, candidates)
