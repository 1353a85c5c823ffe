"""A drafter's Qwen3-style layer. The parameters' names are those of the export."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.ops.attention import LayerMask, Mask, attend
from asyncdflash.ops.paged_attention import paged_attention

Sublayer = Callable[[Tensor], Tensor]


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, -1)
    return heads * cos + torch.cat([-second, first], -1) * sin


class Attention(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        width, self.dim, bias = config.hidden_size, config.head_dim, config.attention_bias
        self.q_proj = nn.Linear(width, config.heads * self.dim, bias)
        self.k_proj = nn.Linear(width, config.kv_heads * self.dim, bias)
        self.v_proj = nn.Linear(width, config.kv_heads * self.dim, bias)
        self.o_proj = nn.Linear(config.heads * self.dim, width, bias)
        self.q_norm = nn.RMSNorm(self.dim, config.norm_eps)
        self.k_norm = nn.RMSNorm(self.dim, config.norm_eps)

    def keys_values(self, states: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Both are [tokens, kv heads, dim]."""
        keys = self.k_norm(self.k_proj(states).unflatten(-1, (-1, self.dim)))
        return _rotate(keys, cos, sin), self.v_proj(states).view(keys.shape)

    def forward(
        self,
        slots: Tensor,
        context: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        mask: Mask | LayerMask,
    ) -> Tensor:
        """With a `LayerMask`, the context is in the paged cache."""
        count, both = slots.shape[0], slots if context is None else torch.cat([context, slots])
        query = self.q_norm(self.q_proj(slots).view(count, -1, self.dim))
        keys, values = self.keys_values(both, cos, sin)
        query = _rotate(query, cos[-count:], sin[-count:])
        if isinstance(mask, LayerMask):
            output = paged_attention(query, keys, values, mask.window, mask.causal)
        else:
            query, keys, values = (x[None].transpose(1, 2) for x in (query, keys, values))
            output = attend(query, keys, values, mask).transpose(1, 2)
        return self.o_proj(output.reshape(count, -1))  # type: ignore[no-any-return]


class Layer(nn.Module):
    # Vectors of the drafter's width that it keeps of each slot for the backward pass.
    kept_states = 3

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.norm_eps)
        self.mlp = Qwen3MLP(config.to_qwen3())

    def forward(
        self,
        slots: Tensor,
        context: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        mask: Mask | LayerMask,
    ) -> Tensor:
        slots = slots + self.run_attention(
            lambda x: self.self_attn(x, context, cos, sin, mask), self.input_layernorm(slots)
        )
        return slots + self.run_mlp(self.mlp, self.post_attention_layernorm(slots))

    def run_attention(self, sublayer: Sublayer, slots: Tensor) -> Tensor:
        """A variant's layer may put something around either sublayer."""
        return sublayer(slots)

    def run_mlp(self, sublayer: Sublayer, slots: Tensor) -> Tensor:
        return sublayer(slots)
