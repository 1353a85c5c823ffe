"""DFlash: a few layers that fill in a block of slots in one pass. Other variants extend it."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from asyncdflash.config.settings import Drafting
from asyncdflash.drafter.config import DrafterConfig, StoredKeys
from asyncdflash.drafter.draft import Draft, Noise, no_noise, whole_vocabulary
from asyncdflash.drafter.head import FrozenHead
from asyncdflash.drafter.layers import Layer
from asyncdflash.drafter.parameters import ParameterSpec
from asyncdflash.ops.attention import LayerMask, Mask
from asyncdflash.ops.logits import TiledLogits, cap
from asyncdflash.ops.paged_attention import LayerPages, PagedBatch


class TargetLogits(NamedTuple):
    """Worked out only for the tokens that are asked for.

    The labels' `places` [blocks, labels] index the target's `final` states [row, width].
    """

    final: Tensor
    places: Tensor
    head: Tensor
    multiplier: float
    softcap: float | None

    def of(self, tokens: Tensor) -> Tensor:
        """[blocks, labels, n], as `tokens` is."""
        products = self.final[self.places][:, :, None].float() * self.head[tokens]
        return cap(products.sum(-1), self.multiplier, self.softcap)


class Distribution(NamedTuple):
    """What slots should predict: `tokens`, the likeliest first, and their `probabilities`.

    Both are [blocks, labels, k]. Without distillation, k is 1, the token is the sample's, and
    there are no `logits`.
    """

    tokens: Tensor
    probabilities: Tensor
    logits: TargetLogits | None = None

    def of(self, tokens: Tensor) -> Tensor:
        """The probabilities of other `tokens` [blocks, labels, n]."""
        same = tokens[..., None] == self.tokens[..., None, :]
        return (same * self.probabilities[..., None, :]).sum(-1)


class Predicted(NamedTuple):
    """Some slots' `logits`, and their logsumexp `total` [slots, 1].

    `label` [slots] is the label's logit, and `wanted` [slots, k] the wanted tokens' probabilities.
    """

    logits: TiledLogits
    total: Tensor
    label: Tensor
    wanted: Tensor


class LossTerms(NamedTuple):
    """What a variant adds to the head's loss, and which slots [blocks, labels] it would get right.

    `metrics` has a sum and a count for each name in the variant's own `metrics`.
    """

    loss: Tensor | float
    correct: Tensor
    metrics: dict[str, tuple[Tensor, Tensor]]


class SlotCost(NamedTuple):
    """What a variant adds to training one slot, for the estimates of time and memory.

    Outside the layers, it multiplies by so many `weights`, and has so many values `kept` for the
    backward pass. Its other work takes as long as the bytes of `traffic` would. It needs more
    `buffers` of the size of a chunk's logits.
    """

    weights: int = 0
    kept: int = 0
    traffic: float = 0
    buffers: int = 0


def previous_tokens(anchors: Tensor, labels: Tensor) -> Tensor:
    """The true token before each label."""
    return torch.cat([anchors[:, None], labels[:, :-1]], 1)


class DFlash(nn.Module):
    """Made without weights, so that no generator is drawn from: `adopt` gives it some.

    The parameters' names are those of the export.
    """

    name, architecture = "dflash", "DFlashDraftModel"
    # That of a new drafter, and of a config.json that does not say.
    sample_from_anchor: ClassVar[bool] = False
    # Whether the runtimes apply a config's `logit_multiplier` and `logit_softcap` to it.
    caps_logits: ClassVar[bool] = True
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
            self.layers = nn.ModuleList(self.make_layer() for _ in range(config.layers))
            self.norm = nn.RMSNorm(width, config.norm_eps)
        self.rotary = Qwen3RotaryEmbedding(config.to_qwen3())

    def make_layer(self) -> Layer:
        return Layer(self.config)

    @staticmethod
    def default_options(config: DrafterConfig) -> dict[str, Any]:
        """The variant's own keys in `config.json`, as a new drafter of this shape has them."""
        return {}

    @staticmethod
    def read_options(stored: StoredKeys, config: DrafterConfig) -> dict[str, Any]:
        """The same of an existing drafter. What we would not run as its readers do is refused."""
        return {}

    def from_stored(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """The tensors as any trainer saved them, in the names and shapes of the export."""
        return weights

    def slot_cost(self) -> SlotCost:
        return SlotCost()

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

    def logit_bias(self, anchors: Tensor, labels: Tensor) -> tuple[Tensor, Tensor] | None:
        """What training adds to the head's logits, as the product of two trained factors.

        They are [blocks, labels, rank] and [vocabulary, rank]. Such logits are not capped.
        """
        return None

    def label_weights(self, wanted: Tensor, predicted: Tensor) -> Tensor:
        """Minus the head's loss's slope against each wanted token's log-probability.

        Both give those tokens' probabilities [slots, k]. Here the loss is the cross-entropy.
        """
        return wanted

    def reduce_logits(self, predicted: Predicted) -> tuple[Tensor, ...]:
        """All that `loss_terms` needs of some slots' logits, which are not kept: [slots, ...]."""
        return predicted.logits.maxima.amax(-1), predicted.label

    def loss_terms(
        self,
        states: Tensor,
        anchors: Tensor,
        labels: Tensor,
        wanted: Distribution,
        weights: Tensor,
        *reduced: Tensor,
    ) -> LossTerms:
        """`anchors` are from `anchor_inputs`. The others are [blocks, labels, ...]."""
        best, own = reduced
        return LossTerms(0, own >= best, {})

    def propose(
        self, states: Tensor, logits: Tensor, anchors: Tensor, noise: Noise = no_noise
    ) -> Draft:
        """What is to follow the `anchors`, from those slots' states and logits."""
        candidates = whole_vocabulary(logits)
        return Draft((logits + noise(candidates)).argmax(-1), logits, candidates)
