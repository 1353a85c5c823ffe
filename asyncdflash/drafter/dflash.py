"""DFlash (arXiv 2602.06036): a few layers that draft a whole block of tokens in one pass.

The other variants extend it, by overriding the hooks here.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from asyncdflash.config.settings import Drafting
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.config_keys import ConfigKeys
from asyncdflash.drafter.draft import Draft, Noise, no_noise, whole_vocabulary
from asyncdflash.drafter.head import FrozenHead
from asyncdflash.drafter.layers import Layer
from asyncdflash.drafter.loss_terms import DraftPredictions, LossTerms, TeacherDistribution
from asyncdflash.drafter.parameters import INIT_STD, ParameterSpec
from asyncdflash.ops.attention import LayerMask, Mask
from asyncdflash.ops.paged_attention import LayerPages, PagedBatch


class SlotCost(NamedTuple):
    """What a variant adds to DFlash's cost of training one slot, for the time and memory plans."""

    matmul_weights: int = 0  # Weights outside the decoder layers that a slot is multiplied by.
    saved_activations: int = 0  # Activations outside those layers, saved for the backward pass.
    traffic_bytes: float = 0  # Bytes of memory traffic that would take as long as its other work.
    logit_buffers: int = 0  # Further buffers, each the size of one chunk's logits.


class DFlash(nn.Module):
    """A block-parallel drafter that attends to the target's hidden states.

    The drafter is built as a meta model, so that no random generator is drawn from, and is given
    its weights afterwards. The parameters' names are those of the export.
    """

    name: ClassVar[str] = "dflash"  # In the setting `drafter.variant`.
    architecture: ClassVar[str] = "DFlashDraftModel"  # In config.json.
    # The config's `sample_from_anchor` in a new drafter, and where a config.json does not say.
    sample_from_anchor: ClassVar[bool] = False
    # Whether the runtimes apply a config's `logit_multiplier` and `logit_softcap` to this variant.
    caps_logits: ClassVar[bool] = True
    # The names of the metrics that `loss_terms` reports.
    metrics: ClassVar[tuple[str, ...]] = ()
    # How it drafts by default for a target that samples. DFlash's slots are independent of each
    # other, so tokens sampled from them would not fit together.
    drafting: ClassVar[Drafting] = "greedy"

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.config = config
        # The first slot that predicts a token. Its label is the token after the anchor.
        self.first_draft_slot = 0 if config.sample_from_anchor else 1
        hidden_size = config.hidden_size
        with torch.device("meta"):
            self.fc = nn.Linear(len(config.taps) * hidden_size, hidden_size, bias=False)
            self.hidden_norm = nn.RMSNorm(hidden_size, config.norm_eps)
            self.layers = nn.ModuleList(self.make_layer() for _ in range(config.layers))
            self.norm = nn.RMSNorm(hidden_size, config.norm_eps)
        self.rotary = Qwen3RotaryEmbedding(config.as_qwen3)

    def make_layer(self) -> Layer:
        """Build one decoder layer. A variant overrides this to use another kind."""
        return Layer(self.config)

    # Config and weights

    @staticmethod
    def default_options(config: DrafterConfig) -> dict[str, Any]:
        """Return the variant's own `config.json` keys for a new drafter. DFlash has none."""
        return {}

    @staticmethod
    def read_options(keys: ConfigKeys, config: DrafterConfig) -> dict[str, Any]:
        """Read the variant's own keys from an existing `config.json`. DFlash has none.

        An override refuses any value that it would not compute as the serving runtimes do.
        """
        return {}

    def convert_stored_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Give the tensors that another trainer saved the names and shapes of the export.

        All trainers agree on DFlash's, so only other variants have anything to convert.
        """
        return weights

    @staticmethod
    def shorten_block(weights: dict[str, Tensor], block_size: int) -> dict[str, Tensor]:
        """Cut the tensors that depend on the block size down to a smaller `block_size`.

        None of DFlash's do. A variant with a weight for each position in a block overrides this.
        """
        return weights

    def parameter_shapes(self) -> dict[str, torch.Size]:
        """Return each parameter's shape, by its name."""
        return {name: parameter.shape for name, parameter in self.named_parameters()}

    def parameter_specs(self, tap_scales: Tensor | None = None) -> dict[str, ParameterSpec]:
        """Return how each parameter is initialised and which optimizer updates it, by its name.

        `tap_scales` [taps * hidden_size] bring all channels of the target's hidden states to the
        same magnitude. Giving them selects our initialisation (train.tuned), and None the paper's.
        """
        specs = self._specs_by_parameter(tap_scales)
        return {name: specs[parameter] for name, parameter in self.named_parameters()}

    def _specs_by_parameter(self, tap_scales: Tensor | None) -> dict[Tensor, ParameterSpec]:
        """Return each parameter's initialisation and optimizer. A variant adds its own modules'.

        `tap_scales` [taps * hidden_size] bring all input channels to the same magnitude. Giving
        them selects our initialisation (train.tuned), and None the paper's.
        """
        specs: dict[Tensor, ParameterSpec] = {}
        for module in self.modules():
            if isinstance(module, nn.Linear):
                specs[module.weight] = ParameterSpec(std=INIT_STD, muon=True)
                if module.bias is not None:
                    specs[module.bias] = ParameterSpec(mean=0)
            elif isinstance(module, nn.RMSNorm):
                specs[module.weight] = ParameterSpec(mean=1)
        if tap_scales is not None:
            # All input channels start with an equal say, and every decoder layer as the identity.
            specs[self.fc.weight] = specs[self.fc.weight]._replace(input_scales=tap_scales)
            for module in self.modules():
                if isinstance(module, Layer):
                    for projection in (module.self_attn.o_proj, module.mlp.down_proj):
                        specs[projection.weight] = ParameterSpec(mean=0, muon=True)
        return specs

    def assign_weights(self, weights: dict[str, Tensor]) -> Self:
        """Make these very tensors the parameters, without copying them."""
        self.load_state_dict(weights, assign=True)
        self.rotary.to(self.fc.weight.device)
        return self

    def attach_frozen_head(self, head: FrozenHead) -> None:
        """Let a variant hold on to the target's embedding or LM head. DFlash needs neither."""

    def slot_cost(self) -> SlotCost:
        """Return what the variant adds to plain DFlash's cost of training one slot."""
        return SlotCost()

    # The forward pass

    def forward(
        self,
        target_hidden_states: Tensor,
        slot_embeddings: Tensor,
        positions: Tensor,
        masks: dict[LayerMask, Mask],
    ) -> Tensor:
        """Run all blocks of a training row, to final hidden states [blocks, block_size, hidden].

        Args:
            target_hidden_states: [context, taps * hidden_size], of the target's tapped layers.
            slot_embeddings: [blocks * block_size, hidden_size].
            positions: [context + blocks * block_size], for RoPE.
            masks: The attention mask for each kind of layer, over the context and then the slots.
        """
        return self._run_layers(
            self._project_context(target_hidden_states), slot_embeddings, positions, masks
        )

    def _project_context(self, target_hidden_states: Tensor) -> Tensor:
        """Fuse the target's tapped layers, [tokens, taps * hidden_size] to [tokens, hidden_size].

        Every drafter layer takes its context's keys and values from this one tensor.
        """
        return self.hidden_norm(self.fc(target_hidden_states))  # type: ignore[no-any-return]

    def _run_layers(
        self,
        context: Tensor | None,
        hidden_states: Tensor,
        positions: Tensor,
        masks: Mapping[LayerMask, Mask | LayerMask],
    ) -> Tensor:
        """Run the decoder layers and the final norm. Returns [blocks, block_size, hidden_size].

        `hidden_states` [slots, hidden_size] are the slots' embeddings. `context` is
        [context, hidden_size], or None if it is in the KV cache. `positions` is [context + slots],
        or then only [slots].
        """
        cos, sin = self._rope_cos_sin(hidden_states, positions)
        for layer, layer_kind in zip(self.layers, self.config.layer_masks, strict=True):
            hidden_states = layer(hidden_states, context, cos, sin, masks[layer_kind])
        normed: Tensor = self.norm(hidden_states)
        return normed.view(-1, self.config.block_size, self.config.hidden_size)

    def _rope_cos_sin(self, like: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return RoPE's cos and sin [n, 1, head_dim] at `positions` [n], in `like`'s dtype."""
        cos, sin = self.rotary(like, positions[None])
        return cos[0, :, None], sin[0, :, None]

    # Training

    def labels(
        self, input_ids: Tensor, anchor_indices: Tensor, num_trained: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the token that each slot should predict, and whether that slot is trained.

        Both are [blocks, draft_len]. `anchor_indices` [blocks] point into the row's `input_ids`
        [row_length], and `num_trained` [blocks] counts the trainable tokens after each anchor.
        """
        draft_len = self.config.block_size - self.first_draft_slot
        offsets = 1 + torch.arange(draft_len, device=input_ids.device)
        label_indices = (anchor_indices[:, None] + offsets).clamp(max=len(input_ids) - 1)
        return input_ids[label_indices], offsets <= num_trained[:, None]

    def anchor_inputs(
        self,
        anchor_ids: Tensor,
        target_hidden_states: Tensor,
        anchor_indices: Tensor,
        anchor_positions: Tensor,
    ) -> Tensor:
        """Return what the variant's loss needs of each block's anchor: by default its token id.

        Args:
            anchor_ids: [blocks], the anchors' tokens.
            target_hidden_states: [context, taps * hidden_size].
            anchor_indices: [blocks], the anchors' indices in `target_hidden_states`.
            anchor_positions: [blocks], the anchors' positions within their own samples.
        """
        return anchor_ids

    def logit_bias(self, anchor_inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return the two low-rank factors of a bias that training adds to the logits, or None.

        The factors are [blocks, draft_len, rank] and [vocab, rank], for `labels`
        [blocks, draft_len]. Logits with such a bias are not soft-capped.
        """
        return None

    def label_weights(self, teacher_probs: Tensor, draft_probs: Tensor) -> Tensor:
        """Return -dL/d(log p) of the LM head's loss L, for the drafter's p of each teacher token.

        The teacher's tokens are the k that a slot is trained towards. Both arguments and the result
        are [slots, k]. Here L is the cross-entropy.
        """
        return teacher_probs

    def reduce_logits(self, predicted: DraftPredictions) -> tuple[Tensor, ...]:
        """Reduce a chunk's logits, which are not kept, to the tensors that `loss_terms` needs.

        Each is [slots, ...]. Here they are the largest logit and the label's logit.
        """
        return predicted.logits.maxima.amax(-1), predicted.label_logit

    def loss_terms(
        self,
        hidden_states: Tensor,
        anchor_inputs: Tensor,
        labels: Tensor,
        teacher: TeacherDistribution,
        slot_weights: Tensor,
        *reduced_logits: Tensor,
    ) -> LossTerms:
        """Return the variant's extra loss, 0 for DFlash, and whether each slot predicts its label.

        Args:
            hidden_states: [blocks, draft_len, hidden_size], the drafter's final ones.
            anchor_inputs: [blocks, ...], as the method `anchor_inputs` gave them.
            labels: [blocks, draft_len].
            teacher: The distribution that each slot should predict.
            slot_weights: [blocks, draft_len], each slot's weight in the loss.
            reduced_logits: Each [blocks, draft_len, ...], as `reduce_logits` gave them.
        """
        max_logit, label_logit = reduced_logits
        return LossTerms(loss=0, correct=label_logit >= max_logit, metrics={})

    # Decoding

    def cache_shapes(self) -> list[tuple[int, int, int]]:
        """Return (KV heads, key size, value size) for each layer of the drafter's KV cache."""
        config = self.config
        return [(config.kv_heads, config.head_dim, config.head_dim)] * config.layers

    def cache_context(
        self, target_hidden_states: Tensor, batch: PagedBatch, kv_cache: Sequence[LayerPages]
    ) -> None:
        """Add the target's hidden states [tokens, taps * hidden_size] to the drafter's KV cache.

        `batch` says at which sequences and positions they belong.
        """
        self._write_kv_cache(self._project_context(target_hidden_states), batch, kv_cache)

    def _write_kv_cache(
        self, context: Tensor, batch: PagedBatch, kv_cache: Sequence[LayerPages]
    ) -> None:
        """Store each layer's keys and values of `context` [tokens, hidden_size] in its pages."""
        cos, sin = self._rope_cos_sin(context, batch.positions.flatten())
        for layer, pages in zip(self.layers, kv_cache, strict=True):
            assert isinstance(layer, Layer)
            batch.write(pages, *layer.self_attn.project_kv(context, cos, sin))

    def forward_cached(
        self, slot_embeddings: Tensor, batch: PagedBatch, kv_cache: Sequence[LayerPages]
    ) -> Tensor:
        """Run one block for each sequence in `batch`, against the context in the KV cache.

        `slot_embeddings` is [blocks * block_size, hidden_size]. Returns the final hidden states
        [blocks, draft_len, hidden_size] of the slots that predict a token.
        """
        # Paged attention needs no built mask: a layer's window and causality describe it.
        masks = {layer_kind: layer_kind for layer_kind in self.config.layer_masks}
        with batch.using_kv_caches(kv_cache):
            hidden_states = self._run_layers(
                None, slot_embeddings, batch.positions.flatten(), masks
            )
        return hidden_states[:, self.first_draft_slot :]

    def cached_anchor_inputs(
        self, anchor_ids: Tensor, batch: PagedBatch, kv_cache: Sequence[LayerPages]
    ) -> Tensor:
        """Return what `propose` needs of each block's anchor: by default its token id [blocks].

        This is the decoding counterpart of `anchor_inputs`. `batch` has the blocks' positions.
        """
        return anchor_ids

    def propose(
        self, hidden_states: Tensor, logits: Tensor, anchor_inputs: Tensor, noise: Noise = no_noise
    ) -> Draft:
        """Choose the draft tokens: here each slot's argmax, independently of the other slots.

        This is captured in a CUDA graph, so an override must read nothing on the host.

        Args:
            hidden_states: [blocks, draft_len, hidden_size], the drafter's final ones.
            logits: [blocks, draft_len, vocab], the LM head's on those.
            anchor_inputs: [blocks, ...], as `cached_anchor_inputs` gave them.
            noise: Gives what to add to the candidates' scores before each argmax.
        """
        candidates = whole_vocabulary(logits)
        tokens = (logits + noise(candidates)).argmax(-1)
        return Draft(tokens, logits, candidates)
