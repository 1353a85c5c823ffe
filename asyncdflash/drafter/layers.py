"""A drafter's Qwen3-style layer. The parameters' names are those of the export."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.ops.attention import Mask, attend

Sublayer = Callable[[Tensor], Tensor]


@dataclass
class LayerCache:
    """One layer's keys and values [context, kv heads, dim] of the context decoded so far."""

    keys: Tensor | None = None
    values: Tensor | None = None

    def extend(self, keys: Tensor, values: Tensor, slots: int) -> tuple[Tensor, Tensor]:
        """Put the past before these, and keep all but the last `slots`."""
        if self.keys is not None and self.values is not None:
            keys, values = torch.cat([self.keys, keys]), torch.cat([self.values, values])
        self.keys, self.values = keys[:-slots], values[:-slots]
        return keys, values


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, -1)
    return heads * cos + torch.cat([-second, first], -1) * sin


class Attention(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        width, self.dim = config.hidden_size, config.head_dim
        self.q_proj = nn.Linear(width, config.heads * self.dim, bias=False)
        self.k_proj = nn.Linear(width, config.kv_heads * self.dim, bias=False)
        self.v_proj = nn.Linear(width, config.kv_heads * self.dim, bias=False)
        self.o_proj = nn.Linear(config.heads * self.dim, width, bias=False)
        self.q_norm = nn.RMSNorm(self.dim, config.norm_eps)
        self.k_norm = nn.RMSNorm(self.dim, config.norm_eps)

    def forward(
        self,
        slots: Tensor,
        context: Tensor,
        cos: Tensor,
        sin: Tensor,
        mask: Mask,
        past: LayerCache | None,
    ) -> Tensor:
        count, both = len(slots), torch.cat([context, slots])
        query = self.q_norm(self.q_proj(slots).view(count, -1, self.dim))
        keys = self.k_norm(self.k_proj(both).view(len(both), -1, self.dim))
        values = self.v_proj(both).view(len(both), -1, self.dim)
        query, keys = _rotate(query, cos[-count:], sin[-count:]), _rotate(keys, cos, sin)
        if past is not None:
            keys, values = past.extend(keys, values, count)
        query, keys, values = (x[None].transpose(1, 2) for x in (query, keys, values))
        output = attend(query, keys, values, mask).transpose(1, 2).reshape(count, -1)
        return self.o_proj(output)  # type: ignore[no-any-return]


class Layer(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.norm_eps)
        self.mlp = Qwen3MLP(config.to_qwen3())

    def forward(
        self,
        slots: Tensor,
        context: Tensor,
        cos: Tensor,
        sin: Tensor,
        mask: Mask,
        past: LayerCache | None,
    ) -> Tensor:
        slots = slots + self.run_attention(
            lambda x: self.self_attn(x, context, cos, sin, mask, past), self.input_layernorm(slots)
        )
        return slots + self.run_mlp(self.mlp, self.post_attention_layernorm(slots))

    def run_attention(self, sublayer: Sublayer, slots: Tensor) -> Tensor:
        """A variant's layer may put something around either sublayer."""
        return sublayer(slots)

    def run_mlp(self, sublayer: Sublayer, slots: Tensor) -> Tensor:
        return sublayer(slots)
