"""LiLiCorr (arXiv 2608.20530): a small transformer reranks all the slots' likeliest tokens."""

import math
import re
from collections.abc import Sequence
from typing import Any, Self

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
from asyncdflash.drafter.dflash import DFlash, Distribution, LossTerms, Predicted, SlotCost
from asyncdflash.drafter.draft import Draft, Noise, no_noise, walk
from asyncdflash.drafter.head import FrozenHead
from asyncdflash.drafter.layers import Layer
from asyncdflash.drafter.parameters import ParameterSpec
from asyncdflash.ops.logits import TiledLogits
from asyncdflash.ops.paged_attention import LayerPages, PagedBatch

_FEATURES = 5
# The paper's weight for each of its two loss terms.
_LOSS_WEIGHT = 0.25
_MODELOPT_NAMES = {
    r"feature_mlp\.0\.": "feature_norm.",
    r"(?<=feature_mlp\.)1|(?<=\.mlp\.)0": "up_proj",
    r"(?<=feature_mlp\.)3|(?<=\.mlp\.)2": "down_proj",
}


class MLP(nn.Module):
    def __init__(self, inputs: int, inner: int, outputs: int) -> None:
        super().__init__()
        self.up_proj, self.down_proj = nn.Linear(inputs, inner), nn.Linear(inner, outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.up_proj(inputs)))  # type: ignore[no-any-return]


class Attention(nn.Module):
    """Written out: a block is short, and the fused kernels are slow to give a bias's gradient."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.in_proj_weight = nn.Parameter(torch.empty(3 * width, width))
        self.in_proj_bias = nn.Parameter(torch.empty(3 * width))
        self.out_proj = nn.Linear(width, width)

    def forward(self, nodes: Tensor, bias: Tensor) -> Tensor:
        """`nodes` is [blocks, nodes, width], and `bias` [heads, nodes, nodes]."""
        joined = F.linear(nodes, self.in_proj_weight, self.in_proj_bias)
        query, keys, values = joined.unflatten(-1, (3, len(bias), -1)).permute(2, 0, 3, 1, 4)
        scores = (query @ keys.mT).float() * query.shape[-1] ** -0.5 + bias
        mixed = scores.softmax(-1).to(values.dtype) @ values
        return self.out_proj(mixed.transpose(1, 2).flatten(2))  # type: ignore[no-any-return]


class RerankerLayer(nn.Module):
    def __init__(self, width: int, inner: int, eps: float) -> None:
        super().__init__()
        self.attn_norm, self.attn = nn.RMSNorm(width, eps), Attention(width)
        self.mlp_norm, self.mlp = nn.RMSNorm(width, eps), MLP(width, inner, width)

    def forward(self, nodes: Tensor, bias: Tensor) -> Tensor:
        nodes = nodes + self.attn(self.attn_norm(nodes), bias)
        return nodes + self.mlp(self.mlp_norm(nodes))  # type: ignore[no-any-return]


class Reranker(nn.Module):
    """A node is one of a slot's `top_k` candidates. A step between two nodes scores a cosine."""

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        own = {key.removeprefix("lilicorr_"): value for key, value in config.options.items()}
        outer, block, eps = config.hidden_size, config.block_size, config.norm_eps
        width, heads, factor = own["hidden_size"], own["num_heads"], own["factor_dim"]
        self.top_k: int = own["candidate_topk"]
        self._scale: float = own["logit_scale"]
        self._least_norm: float = own["vector_eps"]
        self.token_proj = nn.Identity() if width == outer else nn.Linear(outer, width)
        self.pass_hidden_proj, self.context_proj = nn.Linear(outer, width), nn.Linear(outer, width)
        self.feature_norm, self.feature_mlp = nn.LayerNorm(_FEATURES), MLP(_FEATURES, width, width)
        self.slot_embedding = nn.Parameter(torch.empty(1, 1, block - 1, 1, width))
        self.rank_embedding = nn.Parameter(torch.empty(1, 1, 1, self.top_k, width))
        self.relative_slot_bias = nn.Parameter(torch.empty(heads, 2 * block - 1))
        self.same_slot_bias = nn.Parameter(torch.empty(heads))
        self.layers = nn.ModuleList(
            RerankerLayer(width, int(width * own["mlp_ratio"]), eps)
            for _ in range(own["num_layers"])
        )
        self.output_norm, self.anchor_norm = nn.RMSNorm(width, eps), nn.RMSNorm(width, eps)
        self.factor_input_proj = nn.Linear(3 * width, width)
        self.out_head, self.in_head = nn.Linear(width, factor), nn.Linear(width, factor)
        self.anchor_out_head = nn.Linear(width, factor)

    def read_context(self, context: Tensor) -> Tensor:
        """A block's `anchors` input, from the drafter's context at the token before its anchor."""
        return self.anchor_norm(self.context_proj(context))  # type: ignore[no-any-return]

    def forward(
        self, states: Tensor, anchors: Tensor, embeddings: Tensor, log_probs: Tensor
    ) -> Tensor:
        """The scores [blocks, labels, k, k] for `walk`.

        The candidates' `embeddings` and `log_probs` are [blocks, labels, k, ...], likeliest first.
        """
        nodes = self.token_proj(embeddings) + self.pass_hidden_proj(states)[:, :, None]
        features = self.feature_norm(self._features(log_probs).to(nodes.dtype))
        slots = self.slot_embedding[0, :, : nodes.shape[1]]
        nodes = nodes + self.feature_mlp(features) + slots + self.rank_embedding[0]
        nodes, bias = nodes.flatten(1, 2), self._attention_bias(nodes.shape[1])
        for layer in self.layers:
            nodes = layer(nodes, bias)
        nodes, context = self.output_norm(nodes), anchors[:, None].expand_as(nodes)
        factors = F.silu(self.factor_input_proj(torch.cat([nodes, context, nodes * context], -1)))
        entering = self.in_head(factors).unflatten(1, log_probs.shape[1:])
        leaving = self.out_head(factors).view_as(entering)
        first = self.anchor_out_head(anchors)[:, None, None].expand_as(entering[:, :1])
        leaving = torch.cat([first, leaving[:, :-1]], 1)
        norms = self._norm(leaving) * self._norm(entering).mT
        return self._scale * (leaving @ entering.mT).float() / norms  # type: ignore[no-any-return]

    def _features(self, log_probs: Tensor) -> Tensor:
        rank = torch.arange(self.top_k, device=log_probs.device).expand_as(log_probs)
        behind, depth = log_probs - log_probs[..., :1], rank / max(1, self.top_k - 1)
        return torch.stack([log_probs, log_probs.exp(), behind, depth, (rank == 0).float()], -1)

    def _attention_bias(self, labels: int) -> Tensor:
        slot = torch.arange(labels, device=self.slot_embedding.device)
        ahead = slot[:, None] - slot
        bias = self.relative_slot_bias[:, self.slot_embedding.shape[2] + ahead].float()
        bias = bias + self.same_slot_bias[:, None, None] * (ahead == 0)
        by_node = bias[:, :, None, :, None].expand(-1, -1, self.top_k, -1, self.top_k)
        return by_node.flatten(3).flatten(1, 2)

    def _norm(self, vectors: Tensor) -> Tensor:
        norms: Tensor = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True, dtype=torch.float32)
        return norms.clamp(min=self._least_norm)

    def first_specs(self) -> dict[Tensor, ParameterSpec]:
        """It starts by picking each slot's likeliest token, so a trained DFlash can take it on.

        Channel 0 marks that token, and every step looks for the mark.
        """
        width, factor = self.in_head.in_features, self.in_head.out_features
        likeliest = 2 * torch.eye(self.top_k, 1) - 1
        zero, others = ParameterSpec(muon=True), ParameterSpec(std=0.02, muon=True)
        sought = ParameterSpec(mean=math.sqrt(factor) * torch.eye(1, factor)[0])
        specs = dict.fromkeys(self.parameters(), ParameterSpec()) | {
            self.rank_embedding: ParameterSpec(mean=2 * likeliest * torch.eye(1, width)),
            self.pass_hidden_proj.weight: zero,
            self.context_proj.weight: others,
            self.feature_mlp.up_proj.weight: ParameterSpec(std=_FEATURES**-0.5),
            self.feature_mlp.down_proj.weight: others,
            self.factor_input_proj.weight: ParameterSpec(torch.eye(width, 3 * width), muon=True),
            self.in_head.weight: ParameterSpec(torch.eye(factor, width), muon=True),
        }
        for head in (self.out_head, self.anchor_out_head):
            specs |= {head.weight: zero, head.bias: sought}
        for module in self.modules():
            if isinstance(module, nn.RMSNorm | nn.LayerNorm):
                specs[module.weight] = ParameterSpec(mean=1)
            elif isinstance(module, RerankerLayer):
                specs |= {module.attn.in_proj_weight: others, module.attn.out_proj.weight: zero}
                specs |= {module.mlp.up_proj.weight: others, module.mlp.down_proj.weight: zero}
        if isinstance(self.token_proj, nn.Linear):
            specs[self.token_proj.weight] = others
        return specs


class LiLiCorr(DFlash):
    """With DFlash2's convolutions, unless it was published without."""

    name, architecture = "lilicorr", "LiLiCorrDraftModel"
    caps_logits, drafting = False, "probabilistic"

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        with torch.device("meta"):
            self.lilicorr = Reranker(config)

    def make_layer(self) -> Layer:
        convolved = "conv_kernel_size" in self.config.options
        return ConvolvedLayer(self.config) if convolved else super().make_layer()

    @staticmethod
    def default_options(config: DrafterConfig) -> dict[str, Any]:
        """A slot has eight nodes, so the reranker keeps the paper's quarter of the width."""
        outer = config.hidden_size
        width = min(outer, max(256, min(1024, outer // 256 * 64)))
        return convolution_options(outer) | {
            "lilicorr_enabled": True,
            "lilicorr_candidate_topk": 8,
            "lilicorr_hidden_size": width,
            "lilicorr_factor_dim": width,
            "lilicorr_num_layers": min(2, config.layers),  # llama.cpp takes no more than those.
            "lilicorr_num_heads": math.gcd(width, 8),
            "lilicorr_mlp_ratio": 2.0,
            "lilicorr_logit_scale": 8.0,
            "lilicorr_vector_eps": 1e-4,
        }

    @staticmethod
    def read_options(stored: StoredKeys, config: DrafterConfig) -> dict[str, Any]:
        stored.only("lilicorr_enabled", True)
        stored.only("sample_from_anchor", False)
        # As in the runtimes, 0 is the drafter's own width.
        width = stored.whole("lilicorr_hidden_size", least=0, most=2**16) or config.hidden_size
        options: dict[str, Any] = {
            "lilicorr_enabled": True,
            "lilicorr_hidden_size": width,
            "lilicorr_num_heads": stored.divisor("lilicorr_num_heads", width),
            "lilicorr_candidate_topk": stored.divisor("lilicorr_candidate_topk", 16),
            "lilicorr_factor_dim": stored.whole("lilicorr_factor_dim", most=2**16),
            "lilicorr_num_layers": stored.whole("lilicorr_num_layers", most=64),
        }
        for key in ("lilicorr_mlp_ratio", "lilicorr_logit_scale", "lilicorr_vector_eps"):
            options[key] = stored.positive(key)
        if stored.get("conv_kernel_size") or stored.get("conv_group_size"):
            options |= read_convolution(stored, config.hidden_size)
        return options

    def from_stored(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        for theirs, ours in _MODELOPT_NAMES.items():
            weights = {re.sub(theirs, ours, name): x for name, x in weights.items()}
        return weights

    def _specs(self, tap_scales: Tensor | None) -> dict[Tensor, ParameterSpec]:
        return super()._specs(tap_scales) | convolution_specs(self) | self.lilicorr.first_specs()

    def slot_cost(self) -> SlotCost:
        own, options = self.lilicorr, self.config.options
        width, nodes = own.in_head.in_features, own.top_k * (self.config.block_size - 1)
        in_layer = (8 + 2 * options["lilicorr_mlp_ratio"]) * width
        in_layer += 3 * options["lilicorr_num_heads"] * nodes
        in_node = self.config.hidden_size + 8 * width + 2 * own.in_head.out_features
        kept = int(own.top_k * (in_node + len(own.layers) * in_layer))
        matrices = sum(x.numel() for x in own.parameters() if x.ndim == 2)
        weights = own.top_k * (matrices - 2 * own.context_proj.weight.numel())
        return SlotCost(weights, kept, TRAFFIC * ("conv_kernel_size" in options) + 12 * kept)

    def adopt(self, weights: dict[str, Tensor]) -> Self:
        """They may be for a longer block. It then uses the first slots', as vLLM does."""
        for name in ("slot_embedding", "relative_slot_bias"):
            setattr(self.lilicorr, name, nn.Parameter(weights[f"lilicorr.{name}"]))
        return super().adopt(weights)

    def borrow(self, head: FrozenHead) -> None:
        self._embedding = head.embedding.data

    def anchor_inputs(self, ids: Tensor, taps: Tensor, anchors: Tensor, places: Tensor) -> Tensor:
        context = self.hidden_norm(self.fc(taps[(anchors - 1).clamp(min=0)]))
        return self.lilicorr.read_context(context) * (places > 0)[:, None]

    def cached_anchor_inputs(
        self, ids: Tensor, batch: PagedBatch, cache: Sequence[LayerPages]
    ) -> Tensor:
        return torch.cat(batch.preceding(cache[-1]), -1)[:, 0]

    def cache_shapes(self) -> list[tuple[int, int, int]]:
        """Any token may come before an anchor. Its input is cached as a key and a value."""
        width = self.lilicorr.context_proj.out_features
        return [*super().cache_shapes(), (1, width - width // 2, width // 2)]

    def _cache(self, context: Tensor, batch: PagedBatch, cache: Sequence[LayerPages]) -> None:
        super()._cache(context, batch, cache[:-1])
        batch.write(cache[-1], *self.lilicorr.read_context(context)[:, None].chunk(2, -1))

    def reduce_logits(self, predicted: Predicted) -> tuple[Tensor, ...]:
        best, candidates = predicted.logits.topk(self.lilicorr.top_k)
        return best - predicted.total, candidates

    def loss_terms(
        self,
        states: Tensor,
        anchors: Tensor,
        labels: Tensor,
        wanted: Distribution,
        weights: Tensor,
        *reduced: Tensor,
    ) -> LossTerms:
        """The cross-entropy among a slot's candidates, given the true token before.

        With the target's logits, a candidate also costs what it falls below the label. A block
        counts as far as a walk could follow its labels.
        """
        log_probs, candidates = reduced
        is_label = candidates == labels[..., None]
        before = F.pad(is_label[:, :-1].int().argmax(-1), (1, 0))
        steps = self._scores(states, anchors, candidates, log_probs)
        scores = steps.take_along_dim(before[..., None, None], 2)[:, :, 0]
        losses = -scores.log_softmax(-1) * wanted.of(candidates)
        if wanted.logits:
            logits = wanted.logits.of(candidates)
            shortfall = (logits * is_label).sum(-1, keepdim=True) - logits
            losses = losses + scores.softmax(-1) * shortfall.clamp(min=0)
        reached = is_label.any(-1).float().cumprod(-1)
        loss = _LOSS_WEIGHT * (losses.sum(-1) * weights * reached).sum()
        return LossTerms(loss, is_label.gather(-1, scores.argmax(-1, keepdim=True))[..., 0], {})

    def propose(
        self, states: Tensor, logits: Tensor, anchors: Tensor, noise: Noise = no_noise
    ) -> Draft:
        best, candidates = TiledLogits.of(logits).topk(self.lilicorr.top_k)
        log_probs = best - logits.logsumexp(-1, keepdim=True)
        return walk(self._scores(states, anchors, candidates, log_probs), candidates, noise)

    def _scores(
        self, states: Tensor, anchors: Tensor, candidates: Tensor, log_probs: Tensor
    ) -> Tensor:
        embeddings = F.embedding(candidates, self._embedding)
        return self.lilicorr(states, anchors, embeddings, log_probs)  # type: ignore[no-any-return]
