"""A drafter's Qwen3-style decoder layer. The parameters' names are those of the export."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.ops.attention import LayerMask, Mask, attend
from asyncdflash.ops.paged_attention import paged_attention

# A layer's attention or MLP, from and to [slots, hidden_size].
Sublayer = Callable[[Tensor], Tensor]


def _apply_rope(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply NeoX-style RoPE to [tokens, heads, head_dim]. `cos` and `sin` have just one head."""
    first_half, second_half = heads.chunk(2, -1)
    return heads * cos + torch.cat([-second_half, first_half], -1) * sin


class Attention(nn.Module):
    """Grouped-query attention from a block's slots to the target's context and to the block."""

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        query_size = config.heads * config.head_dim
        kv_size = config.kv_heads * config.head_dim
        self.q_proj = nn.Linear(config.hidden_size, query_size, config.attention_bias)
        self.k_proj = nn.Linear(config.hidden_size, kv_size, config.attention_bias)
        self.v_proj = nn.Linear(config.hidden_size, kv_size, config.attention_bias)
        self.o_proj = nn.Linear(query_size, config.hidden_size, config.attention_bias)
        self.q_norm = nn.RMSNorm(config.head_dim, config.norm_eps)
        self.k_norm = nn.RMSNorm(config.head_dim, config.norm_eps)

    def project_kv(self, hidden_states: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Project [tokens, hidden_size] to keys and values [tokens, kv_heads, head_dim].

        The keys get RoPE, by `cos` and `sin` [tokens, 1, head_dim].
        """
        keys = self.k_norm(self.k_proj(hidden_states).unflatten(-1, (-1, self.head_dim)))
        return _apply_rope(keys, cos, sin), self.v_proj(hidden_states).view(keys.shape)

    def forward(
        self,
        hidden_states: Tensor,
        context: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        mask: Mask | LayerMask,
    ) -> Tensor:
        """Attend from the blocks' slots to the context and the slots. Returns [slots, hidden_size].

        Args:
            hidden_states: [slots, hidden_size], all blocks one after another.
            context: [context, hidden_size], the target's projected hidden states. None in decoding,
                where their keys and values are in the paged KV cache.
            cos, sin: [context + slots, 1, head_dim], for RoPE.
            mask: In training, a mask over the context and then the slots. In decoding, a
                `LayerMask`, which has only the window and whether a block is causal.
        """
        num_slots = hidden_states.shape[0]
        kv_inputs = hidden_states if context is None else torch.cat([context, hidden_states])
        query = self.q_norm(self.q_proj(hidden_states).view(num_slots, -1, self.head_dim))
        keys, values = self.project_kv(kv_inputs, cos, sin)
        query = _apply_rope(query, cos[-num_slots:], sin[-num_slots:])
        if isinstance(mask, LayerMask):
            output = paged_attention(query, keys, values, mask.window, mask.causal)
        else:
            query = query[None].transpose(1, 2)
            keys = keys[None].transpose(1, 2)
            values = values[None].transpose(1, 2)
            output = attend(query, keys, values, mask).transpose(1, 2)
        return self.o_proj(output.reshape(num_slots, -1))  # type: ignore[no-any-return]


class Layer(nn.Module):
    """A pre-norm decoder layer. A variant's subclass may wrap its attention and its MLP."""

    # How many vectors of the hidden size it saves for the backward pass, for each slot.
    saved_vectors_per_slot = 3

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.norm_eps)
        self.mlp = Qwen3MLP(config.as_qwen3)

    def forward(
        self,
        hidden_states: Tensor,
        context: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        mask: Mask | LayerMask,
    ) -> Tensor:
        """Update the slots' `hidden_states` [slots, hidden_size] by attention and by the MLP.

        `context` [context, hidden_size] only supplies keys and values, and is not normed here. It
        is None in decoding. `cos` and `sin` are [context + slots, 1, head_dim].
        """
        hidden_states = hidden_states + self.run_attention(
            lambda normed: self.self_attn(normed, context, cos, sin, mask),
            self.input_layernorm(hidden_states),
        )
        return hidden_states + self.run_mlp(self.mlp, self.post_attention_layernorm(hidden_states))

    def run_attention(self, attention: Sublayer, hidden_states: Tensor) -> Tensor:
        """Apply the attention to [slots, hidden_size]. A variant overrides this to wrap it."""
        return attention(hidden_states)

    def run_mlp(self, mlp: Sublayer, hidden_states: Tensor) -> Tensor:
        """Apply the MLP to [slots, hidden_size]. A variant overrides this to wrap it."""
        return mlp(hidden_states)
