"""LiLiCorr's reranker: a small transformer over the top-k candidates of all a block's slots.

A *node* is one candidate of one slot. The parameters' names are those of the export.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.parameters import INIT_STD, ParameterSpec

# The numbers that describe a candidate's probability and its rank.
_NUM_FEATURES = 5


class MLP(nn.Module):
    """A two-layer MLP with SiLU and no gate."""

    def __init__(self, in_features: int, intermediate_size: int, out_features: int) -> None:
        super().__init__()
        self.up_proj = nn.Linear(in_features, intermediate_size)
        self.down_proj = nn.Linear(intermediate_size, out_features)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.up_proj(inputs)))  # type: ignore[no-any-return]


class RerankerAttention(nn.Module):
    """Bidirectional multi-head self-attention with an additive, trained bias.

    It is written out because a block is short, and fused kernels are slow at a bias's gradient.
    """

    def __init__(self, reranker_size: int) -> None:
        super().__init__()
        self.in_proj_weight = nn.Parameter(torch.empty(3 * reranker_size, reranker_size))
        self.in_proj_bias = nn.Parameter(torch.empty(3 * reranker_size))
        self.out_proj = nn.Linear(reranker_size, reranker_size)

    def forward(self, nodes: Tensor, bias: Tensor) -> Tensor:
        """Attend among `nodes` [blocks, nodes, reranker_size]. `bias` is [heads, nodes, nodes]."""
        num_heads = len(bias)
        qkv = F.linear(nodes, self.in_proj_weight, self.in_proj_bias)
        # Each is [blocks, heads, nodes, head_dim].
        query, keys, values = qkv.unflatten(-1, (3, num_heads, -1)).permute(2, 0, 3, 1, 4)
        scores = (query @ keys.mT).float() * query.shape[-1] ** -0.5 + bias
        attended = scores.softmax(-1).to(values.dtype) @ values
        return self.out_proj(attended.transpose(1, 2).flatten(2))  # type: ignore[no-any-return]


class RerankerLayer(nn.Module):
    """A pre-norm transformer encoder layer."""

    def __init__(self, reranker_size: int, intermediate_size: int, norm_eps: float) -> None:
        super().__init__()
        self.attn_norm = nn.RMSNorm(reranker_size, norm_eps)
        self.attn = RerankerAttention(reranker_size)
        self.mlp_norm = nn.RMSNorm(reranker_size, norm_eps)
        self.mlp = MLP(reranker_size, intermediate_size, reranker_size)

    def forward(self, nodes: Tensor, bias: Tensor) -> Tensor:
        """Update `nodes` [blocks, nodes, reranker_size]. `bias` is [heads, nodes, nodes]."""
        nodes = nodes + self.attn(self.attn_norm(nodes), bias)
        return nodes + self.mlp(self.mlp_norm(nodes))  # type: ignore[no-any-return]


class Reranker(nn.Module):
    """A scorer of each transition from one slot's candidate to one of the next slot's.

    Each node gets an outgoing and an incoming vector, and a transition scores their cosine.
    """

    def __init__(self, config: DrafterConfig) -> None:
        """Build LiLiCorr's reranker. Its submodules' names are the keys of its exported weights."""
        super().__init__()
        options = config.options
        hidden_size = config.hidden_size
        size = options["lilicorr_hidden_size"]
        num_heads = options["lilicorr_num_heads"]
        factor_dim = options["lilicorr_factor_dim"]
        intermediate_size = int(size * options["lilicorr_mlp_ratio"])
        self.top_k: int = options["lilicorr_candidate_topk"]
        self._logit_scale: float = options["lilicorr_logit_scale"]
        self._min_norm: float = options["lilicorr_vector_eps"]

        # The inputs. `pass_hidden_proj` takes the drafter's output for each slot, and
        # `context_proj` the target's hidden states, as projected into the drafter's context.
        self.token_proj = nn.Identity() if size == hidden_size else nn.Linear(hidden_size, size)
        self.pass_hidden_proj = nn.Linear(hidden_size, size)
        self.context_proj = nn.Linear(hidden_size, size)
        self.feature_norm = nn.LayerNorm(_NUM_FEATURES)
        self.feature_mlp = MLP(_NUM_FEATURES, size, size)
        self.slot_embedding = nn.Parameter(torch.empty(1, 1, config.block_size - 1, 1, size))
        self.rank_embedding = nn.Parameter(torch.empty(1, 1, 1, self.top_k, size))

        # The transformer. The relative bias has a column for each distance, with 0 in the middle.
        self.relative_slot_bias = nn.Parameter(torch.empty(num_heads, 2 * config.block_size - 1))
        self.same_slot_bias = nn.Parameter(torch.empty(num_heads))
        self.layers = nn.ModuleList(
            RerankerLayer(size, intermediate_size, config.norm_eps)
            for _ in range(options["lilicorr_num_layers"])
        )

        # The outputs.
        self.output_norm = nn.RMSNorm(size, config.norm_eps)
        self.anchor_norm = nn.RMSNorm(size, config.norm_eps)
        self.factor_input_proj = nn.Linear(3 * size, size)
        self.out_head = nn.Linear(size, factor_dim)
        self.in_head = nn.Linear(size, factor_dim)
        self.anchor_out_head = nn.Linear(size, factor_dim)

    def encode_anchor(self, context: Tensor) -> Tensor:
        """Map the drafter's context [n, hidden_size] to anchor states [n, reranker_size].

        A block's anchor state comes from the context of the token just before its anchor.
        """
        return self.anchor_norm(self.context_proj(context))  # type: ignore[no-any-return]

    def forward(
        self, hidden_states: Tensor, anchor_states: Tensor, embeddings: Tensor, log_probs: Tensor
    ) -> Tensor:
        """Score every transition between the candidates of neighbouring slots.

        Returns [blocks, draft_len, k, k], whose entry [b, s, i, j] scores candidate j of slot s
        after candidate i of slot s - 1. The first slot follows the anchor, whatever i is.

        Args:
            hidden_states: [blocks, draft_len, hidden_size], the drafter's final ones.
            anchor_states: [blocks, reranker_size].
            embeddings: [blocks, draft_len, k, hidden_size], the candidates', likeliest first.
            log_probs: [blocks, draft_len, k], the drafter's for the candidates.
        """
        draft_len = hidden_states.shape[1]
        nodes = self.token_proj(embeddings) + self.pass_hidden_proj(hidden_states)[:, :, None]
        features = self.feature_norm(self._candidate_features(log_probs).to(nodes.dtype))
        slot_embedding = self.slot_embedding[0, :, :draft_len]
        nodes = nodes + self.feature_mlp(features) + slot_embedding + self.rank_embedding[0]

        nodes = nodes.flatten(1, 2)  # [blocks, draft_len * k, reranker_size]
        bias = self._attention_bias(draft_len)
        for layer in self.layers:
            nodes = layer(nodes, bias)
        nodes = self.output_norm(nodes)

        anchor = anchor_states[:, None].expand_as(nodes)
        factors = F.silu(self.factor_input_proj(torch.cat([nodes, anchor, nodes * anchor], -1)))
        # Both are [blocks, draft_len, k, factor_dim].
        incoming = self.in_head(factors).unflatten(1, log_probs.shape[1:])
        outgoing = self.out_head(factors).view_as(incoming)
        # Shift the outgoing vectors by one slot, so that each meets the next slot's incoming ones.
        from_anchor = self.anchor_out_head(anchor_states)[:, None, None].expand_as(incoming[:, :1])
        outgoing = torch.cat([from_anchor, outgoing[:, :-1]], 1)
        norms = self._clamped_norm(outgoing) * self._clamped_norm(incoming).mT
        scores: Tensor = self._logit_scale * (outgoing @ incoming.mT).float() / norms
        return scores

    def _candidate_features(self, log_probs: Tensor) -> Tensor:
        """Describe each candidate by five numbers [..., k, 5], from `log_probs` [..., k].

        A slot's candidates are sorted, the likeliest first.
        """
        rank = torch.arange(self.top_k, device=log_probs.device).expand_as(log_probs)
        gap_to_best = log_probs - log_probs[..., :1]
        relative_rank = rank / max(1, self.top_k - 1)
        return torch.stack(
            [log_probs, log_probs.exp(), gap_to_best, relative_rank, (rank == 0).float()], -1
        )

    def _attention_bias(self, draft_len: int) -> Tensor:
        """Return the attention bias [heads, nodes, nodes] for `draft_len` slots of k nodes each.

        A node is one candidate of a slot. The bias depends only on the distance between the slots.
        """
        slots = torch.arange(draft_len, device=self.slot_embedding.device)
        distance = slots[:, None] - slots
        zero_distance_column = self.slot_embedding.shape[2]  # The trained block's size, less one.
        bias = self.relative_slot_bias[:, zero_distance_column + distance].float()
        bias = bias + self.same_slot_bias[:, None, None] * (distance == 0)
        by_node = bias[:, :, None, :, None].expand(-1, -1, self.top_k, -1, self.top_k)
        return by_node.flatten(3).flatten(1, 2)

    def _clamped_norm(self, vectors: Tensor) -> Tensor:
        """Return the fp32 L2 norms [..., 1] of `vectors` [..., dim], kept away from zero."""
        norms: Tensor = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True, dtype=torch.float32)
        return norms.clamp(min=self._min_norm)

    def specs_by_parameter(self) -> dict[Tensor, ParameterSpec]:
        """Initialise the reranker to pick each slot's likeliest token, as plain DFlash does.

        So a trained DFlash can continue as a LiLiCorr and lose nothing. A transition scores the
        cosine of one candidate's outgoing vector and the next's incoming one. Channel 0 marks the
        likeliest candidate in its incoming vector, and all outgoing vectors point along channel 0.
        """
        size = self.in_head.in_features
        factor_dim = self.in_head.out_features
        zero_matrix = ParameterSpec(mean=0, muon=True)
        random_matrix = ParameterSpec(std=INIT_STD, muon=True)
        specs: dict[Tensor, ParameterSpec] = dict.fromkeys(self.parameters(), ParameterSpec(mean=0))

        # The inputs: channel 0 gets +2 for the likeliest candidate, and -2 for the others.
        sign_by_rank = 2 * torch.eye(self.top_k, 1) - 1
        specs[self.rank_embedding] = ParameterSpec(mean=2 * sign_by_rank * torch.eye(1, size))
        specs[self.pass_hidden_proj.weight] = zero_matrix
        specs[self.context_proj.weight] = random_matrix
        specs[self.feature_mlp.up_proj.weight] = ParameterSpec(std=_NUM_FEATURES**-0.5)
        specs[self.feature_mlp.down_proj.weight] = random_matrix
        if isinstance(self.token_proj, nn.Linear):
            specs[self.token_proj.weight] = random_matrix

        # The layers start as the identity.
        for module in self.modules():
            if isinstance(module, nn.RMSNorm | nn.LayerNorm):
                specs[module.weight] = ParameterSpec(mean=1)
            elif isinstance(module, RerankerLayer):
                specs[module.attn.in_proj_weight] = random_matrix
                specs[module.attn.out_proj.weight] = zero_matrix
                specs[module.mlp.up_proj.weight] = random_matrix
                specs[module.mlp.down_proj.weight] = zero_matrix

        # The outputs: a node passes through to its incoming vector, and outgoing ones are constant.
        specs[self.factor_input_proj.weight] = ParameterSpec(torch.eye(size, 3 * size), muon=True)
        specs[self.in_head.weight] = ParameterSpec(torch.eye(factor_dim, size), muon=True)
        along_channel_0 = math.sqrt(factor_dim) * torch.eye(1, factor_dim)[0]
        for head in (self.out_head, self.anchor_out_head):
            specs[head.weight] = zero_matrix
            specs[head.bias] = ParameterSpec(mean=along_channel_0)
        return specs
