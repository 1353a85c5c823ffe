"""LiLiCorr (arXiv 2608.20530): a small transformer reranks all the slots' likeliest tokens."""

import math
import re
from collections.abc import Sequence
from typing import Any, Self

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
from asyncdflash.drafter.head import FrozenHead
from asyncdflash.drafter.layers import Layer
from asyncdflash.drafter.loss_terms import DraftPredictions, LossTerms, TeacherDistribution
from asyncdflash.drafter.parameters import ParameterSpec
from asyncdflash.drafter.reranker import Reranker
from asyncdflash.ops.logits import TiledLogits
from asyncdflash.ops.paged_attention import LayerPages, PagedBatch

# The paper's weight for each of the reranker's two loss terms.
_LOSS_WEIGHT = 0.25
# The runtimes take a number of candidates that is a power of two up to this.
_MAX_CANDIDATES = 16
# Bounds on a stored config, so that an absurd one is refused before any module is built.
_MAX_RERANKER_SIZE = 2**16
_MAX_RERANKER_LAYERS = 64
# The memory traffic of training, for each activation that the reranker saves.
_TRAFFIC_BYTES_PER_ACTIVATION = 12
# Regular expressions for ModelOpt's tensor names, which index an `nn.Sequential`, with their
# replacements.
_MODELOPT_RENAMES = {
    r"feature_mlp\.0\.": "feature_norm.",
    r"(?<=feature_mlp\.)1|(?<=\.mlp\.)0": "up_proj",
    r"(?<=feature_mlp\.)3|(?<=\.mlp\.)2": "down_proj",
}


class LiLiCorr(DFlash):
    """DFlash with a reranker, and with DFlash2's convolutions unless it was published without."""

    name = "lilicorr"
    architecture = "LiLiCorrDraftModel"
    caps_logits = False
    drafting = "probabilistic"

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        with torch.device("meta"):
            self.lilicorr = Reranker(config)

    @property
    def _has_convolutions(self) -> bool:
        return "conv_kernel_size" in self.config.options

    def make_layer(self) -> Layer:
        return ConvolvedLayer(self.config) if self._has_convolutions else super().make_layer()

    # Config and weights

    @staticmethod
    def default_options(config: DrafterConfig) -> dict[str, Any]:
        """Return LiLiCorr's own `config.json` keys for a new drafter.

        The reranker sees eight candidates for each slot, so, as in the paper, its hidden size is
        about a quarter of the drafter's.
        """
        quarter = config.hidden_size // 4 // 64 * 64  # Rounded down to a multiple of 64.
        reranker_size = min(config.hidden_size, max(256, min(1024, quarter)))
        return default_convolution_options(config.hidden_size) | {
            "lilicorr_enabled": True,
            "lilicorr_candidate_topk": 8,
            "lilicorr_hidden_size": reranker_size,
            "lilicorr_factor_dim": reranker_size,
            # llama.cpp takes no more layers in the reranker than in the drafter.
            "lilicorr_num_layers": min(2, config.layers),
            "lilicorr_num_heads": math.gcd(reranker_size, 8),
            "lilicorr_mlp_ratio": 2.0,
            "lilicorr_logit_scale": 8.0,
            "lilicorr_vector_eps": 1e-4,
        }

    @staticmethod
    def read_options(keys: ConfigKeys, config: DrafterConfig) -> dict[str, Any]:
        """Read and validate LiLiCorr's own keys from an existing drafter's `config.json`."""
        keys.check_supported("lilicorr_enabled", supported=(True,))
        keys.check_supported("sample_from_anchor", supported=(False,))
        stored_size = keys.integer("lilicorr_hidden_size", minimum=0, maximum=_MAX_RERANKER_SIZE)
        reranker_size = stored_size or config.hidden_size  # As in the runtimes, 0 is the drafter's.
        options: dict[str, Any] = {
            "lilicorr_enabled": True,
            "lilicorr_hidden_size": reranker_size,
            "lilicorr_num_heads": keys.divisor_of("lilicorr_num_heads", reranker_size),
            "lilicorr_candidate_topk": keys.divisor_of("lilicorr_candidate_topk", _MAX_CANDIDATES),
            "lilicorr_factor_dim": keys.integer("lilicorr_factor_dim", maximum=_MAX_RERANKER_SIZE),
            "lilicorr_num_layers": keys.integer(
                "lilicorr_num_layers", maximum=_MAX_RERANKER_LAYERS
            ),
        }
        for key in ("lilicorr_mlp_ratio", "lilicorr_logit_scale", "lilicorr_vector_eps"):
            options[key] = keys.positive_number(key)
        if keys.get("conv_kernel_size") or keys.get("conv_group_size"):
            options |= read_convolution_options(keys, config.hidden_size)
        return options

    def convert_stored_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Rename the reranker's tensors from ModelOpt's names to those of the export."""
        for pattern, replacement in _MODELOPT_RENAMES.items():
            weights = {
                re.sub(pattern, replacement, name): weight for name, weight in weights.items()
            }
        return weights

    @staticmethod
    def shorten_block(weights: dict[str, Tensor], block_size: int) -> dict[str, Tensor]:
        """Cut the reranker's per-slot tensors down to the first slots of a smaller `block_size`."""
        slot_embedding = weights["lilicorr.slot_embedding"]  # [1, 1, block_size - 1, 1, size]
        # [heads, 2 * block_size - 1], with distance 0 in the middle, so both ends are cut.
        slot_bias = weights["lilicorr.relative_slot_bias"]
        num_dropped_slots = slot_embedding.shape[2] + 1 - block_size
        slot_embedding = slot_embedding[:, :, : block_size - 1]
        slot_bias = slot_bias.narrow(1, num_dropped_slots, 2 * block_size - 1)
        return weights | {
            "lilicorr.slot_embedding": slot_embedding.contiguous(),
            "lilicorr.relative_slot_bias": slot_bias.contiguous(),
        }

    def _specs_by_parameter(self, tap_scales: Tensor | None) -> dict[Tensor, ParameterSpec]:
        """Add the initialisation of the convolutions and of the reranker to DFlash's."""
        specs = super()._specs_by_parameter(tap_scales)
        return specs | convolution_specs(self) | self.lilicorr.specs_by_parameter()

    def assign_weights(self, weights: dict[str, Tensor]) -> Self:
        """Make these very tensors the parameters, even if they were trained for a longer block.

        The reranker then reads only the entries for its first slots, as vLLM does.
        """
        # These two take their shapes from `weights`, or loading would refuse them.
        for name in ("slot_embedding", "relative_slot_bias"):
            setattr(self.lilicorr, name, nn.Parameter(weights[f"lilicorr.{name}"]))
        return super().assign_weights(weights)

    def attach_frozen_head(self, head: FrozenHead) -> None:
        """Keep the target's embedding matrix, with which the reranker embeds its candidates."""
        self._target_embedding = head.embedding.data  # As a parameter, it would be exported.

    def slot_cost(self) -> SlotCost:
        """Return what the reranker and the convolutions add to the cost of training one slot.

        The reranker's sequence has one position, a node, for each of every slot's k candidates.
        """
        reranker = self.lilicorr
        options = self.config.options
        size = options["lilicorr_hidden_size"]
        nodes_per_block = reranker.top_k * (self.config.block_size - 1)

        # The activations that one node saves for the backward pass.
        saved_per_layer = (8 + 2 * options["lilicorr_mlp_ratio"]) * size
        saved_per_layer += 3 * options["lilicorr_num_heads"] * nodes_per_block  # Attention scores.
        saved_elsewhere = self.config.hidden_size + 8 * size + 2 * options["lilicorr_factor_dim"]
        saved = int(reranker.top_k * (saved_elsewhere + len(reranker.layers) * saved_per_layer))

        matrix_weights = sum(weight.numel() for weight in reranker.parameters() if weight.ndim == 2)
        # `context_proj` and `pass_hidden_proj`, which is as large, do not run for every node.
        weights_per_node = matrix_weights - 2 * reranker.context_proj.weight.numel()
        convolution_traffic = CONVOLUTION_TRAFFIC_BYTES if self._has_convolutions else 0
        return SlotCost(
            matmul_weights=reranker.top_k * weights_per_node,
            saved_activations=saved,
            traffic_bytes=convolution_traffic + _TRAFFIC_BYTES_PER_ACTIVATION * saved,
        )

    # Training

    def anchor_inputs(
        self,
        anchor_ids: Tensor,
        target_hidden_states: Tensor,
        anchor_indices: Tensor,
        anchor_positions: Tensor,
    ) -> Tensor:
        """Encode the token before each anchor as the reranker's anchor state [blocks, size].

        `anchor_indices` [blocks] point into `target_hidden_states` [context, taps * hidden_size].
        An anchor at position 0 of its sample has no token before it, and gets zeros.
        """
        context = self._project_context(target_hidden_states[(anchor_indices - 1).clamp(min=0)])
        return self.lilicorr.encode_anchor(context) * (anchor_positions > 0)[:, None]

    def reduce_logits(self, predicted: DraftPredictions) -> tuple[Tensor, ...]:
        """Keep, for the reranker, each slot's top log-probabilities and token ids [slots, k]."""
        top_logits, candidates = predicted.logits.topk(self.lilicorr.top_k)
        return top_logits - predicted.logsumexp, candidates

    def loss_terms(
        self,
        hidden_states: Tensor,
        anchor_inputs: Tensor,
        labels: Tensor,
        teacher: TeacherDistribution,
        slot_weights: Tensor,
        *reduced_logits: Tensor,
    ) -> LossTerms:
        """Return the reranker's cross-entropy over each slot's candidates, with teacher forcing.

        With distillation, a candidate also costs the amount by which the target's logit for it
        falls below the label's. A block counts only up to its first label that is no candidate.

        Args:
            hidden_states: [blocks, draft_len, hidden_size].
            anchor_inputs: [blocks, reranker_size], the anchor states.
            labels, slot_weights: [blocks, draft_len].
            reduced_logits: The top-k log-probabilities and their token ids, [blocks, draft_len, k].
        """
        log_probs, candidates = reduced_logits
        is_label = candidates == labels[..., None]
        # [blocks, draft_len]: which of the previous slot's candidates is its label.
        previous_ranks = F.pad(is_label[:, :-1].int().argmax(-1), (1, 0))
        transitions = self._transition_scores(hidden_states, anchor_inputs, candidates, log_probs)
        scores = transitions.take_along_dim(previous_ranks[..., None, None], 2)[:, :, 0]
        losses = -scores.log_softmax(-1) * teacher.probabilities_of(candidates)
        if teacher.logits:
            target_logits = teacher.logits.logits_of(candidates)
            shortfall = (target_logits * is_label).sum(-1, keepdim=True) - target_logits
            losses = losses + scores.softmax(-1) * shortfall.clamp(min=0)
        is_reachable = is_label.any(-1).float().cumprod(-1)
        loss = _LOSS_WEIGHT * (losses.sum(-1) * slot_weights * is_reachable).sum()
        correct = is_label.gather(-1, scores.argmax(-1, keepdim=True))[..., 0]
        return LossTerms(loss=loss, correct=correct, metrics={})

    def _transition_scores(
        self, hidden_states: Tensor, anchor_states: Tensor, candidates: Tensor, log_probs: Tensor
    ) -> Tensor:
        """Embed the `candidates` [blocks, draft_len, k], and run the reranker on them.

        `hidden_states` is [blocks, draft_len, hidden_size], `anchor_states` is
        [blocks, reranker_size], and `log_probs` is shaped as `candidates`. Returns
        [blocks, draft_len, k, k]: each candidate's score after each of the previous slot's.
        """
        embeddings = F.embedding(candidates, self._target_embedding)
        scores: Tensor = self.lilicorr(hidden_states, anchor_states, embeddings, log_probs)
        return scores

    # Decoding

    def cache_shapes(self) -> list[tuple[int, int, int]]:
        """Return (KV heads, key size, value size) for each cached layer, and for one extra.

        The reranker needs a projection of the token before a block, its anchor state. That may be
        any token, so the extra layer keeps every token's, half as a key and half as a value.
        """
        size = self.lilicorr.context_proj.out_features
        return [*super().cache_shapes(), (1, size - size // 2, size // 2)]

    def _write_kv_cache(
        self, context: Tensor, batch: PagedBatch, kv_cache: Sequence[LayerPages]
    ) -> None:
        """Cache the layers' keys and values of `context` [tokens, hidden_size], and anchor states.

        A token's anchor state is what the reranker reads of it if a block follows. The cache's last
        layer takes that, half as a key and half as a value.
        """
        super()._write_kv_cache(context, batch, kv_cache[:-1])
        first_half, second_half = self.lilicorr.encode_anchor(context)[:, None].chunk(2, -1)
        batch.write(kv_cache[-1], first_half, second_half)

    def cached_anchor_inputs(
        self, anchor_ids: Tensor, batch: PagedBatch, kv_cache: Sequence[LayerPages]
    ) -> Tensor:
        """Read the anchor states [blocks, reranker_size] of the tokens just before the blocks.

        The cache's last layer holds each in two halves, as a key and a value.
        """
        return torch.cat(batch.read_previous_token(kv_cache[-1]), -1)[:, 0]

    def propose(
        self, hidden_states: Tensor, logits: Tensor, anchor_inputs: Tensor, noise: Noise = no_noise
    ) -> Draft:
        """Draft from left to right among each slot's top-k tokens, by the reranker's scores.

        `hidden_states` is [blocks, draft_len, hidden_size], `logits` is [blocks, draft_len, vocab],
        and `anchor_inputs` [blocks, reranker_size] has the anchor states.
        """
        top_logits, candidates = TiledLogits.of(logits).topk(self.lilicorr.top_k)
        log_probs = top_logits - logits.logsumexp(-1, keepdim=True)
        transitions = self._transition_scores(hidden_states, anchor_inputs, candidates, log_probs)
        return walk_lattice(transitions, candidates, noise)
