"""The DFlash drafter: a few Qwen3-style layers that fill in a block of slots in one pass.

The parameters' names are those of the export.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from asyncdflash.model.attention import Mask, attend
from asyncdflash.model.config import DrafterConfig, Sight
from asyncdflash.model.dflash2 import Convolution, Selector

_PREDECESSOR_SPREAD = 0.1
_MIXER = 0x5851F42D4C957F2D


@dataclass
class Past:
    """One layer's keys and values [context, kv heads, dim] of the context decoded so far."""

    keys: Tensor | None = None
    values: Tensor | None = None

    def extend(self, keys: Tensor, values: Tensor, slots: int) -> tuple[Tensor, Tensor]:
        """Put the past before these, and keep all but the last `slots`."""
        if self.keys is not None and self.values is not None:
            keys, values = torch.cat([self.keys, keys]), torch.cat([self.values, values])
        self.keys, self.values = keys[:-slots], values[:-slots]
        return keys, values


def initial_weight(name: str, shape: torch.Size, seed: int, device: torch.device) -> Tensor:
    """The same on every device, so that every layout starts from the same drafter.

    DFlash2's parts start as if they were not there, so a trained DFlash drafter can take them on.
    """
    weight = torch.zeros(shape, device=device)
    if name.endswith("norm.weight"):
        weight += 1
    elif name.endswith("base_kernel"):
        weight[:, 0] = 1
    elif not name.endswith(("kernel_projection.weight", "successor_codebook")):
        spread = _PREDECESSOR_SPREAD if name.endswith("codebook") else 0.02
        weight += _noise(f"{seed} {name}", shape.numel(), device).view(shape) * spread
    return weight


def _noise(key: str, count: int, device: torch.device) -> Tensor:
    """Uniform, with a variance of 1. It is a hash of each place: generators differ by device."""
    bits = torch.arange(count, device=device) + (zlib.crc32(key.encode()) << 31)
    for _ in range(3):
        bits ^= (bits >> 32) & 0xFFFFFFFF
        bits *= _MIXER
    return (bits >> 40).float() * (3**0.5 / 2**23)


def _plainly(sublayer: Callable[[Tensor], Tensor], slots: Tensor) -> Tensor:
    return sublayer(slots)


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
        past: Past | None,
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


class MLP(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, slots: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(slots)) * self.up_proj(slots))  # type: ignore[no-any-return]


class Layer(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.norm_eps)
        self.mlp = MLP(config)
        self.attention_conv, self.mlp_conv = (
            Convolution(config, config.additions) if config.additions else _plainly
            for _ in range(2)
        )

    def forward(
        self,
        slots: Tensor,
        context: Tensor,
        cos: Tensor,
        sin: Tensor,
        mask: Mask,
        past: Past | None,
    ) -> Tensor:
        slots = slots + self.attention_conv(
            lambda x: self.self_attn(x, context, cos, sin, mask, past), self.input_layernorm(slots)
        )
        return slots + self.mlp_conv(self.mlp, self.post_attention_layernorm(slots))


class Drafter(nn.Module):
    """Made without weights, so that no generator is drawn from: `adopt` gives it some."""

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        with torch.device("meta"):
            self.fc = nn.Linear(len(config.taps) * width, width, bias=False)
            self.hidden_norm = nn.RMSNorm(width, config.norm_eps)
            self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
            self.norm = nn.RMSNorm(width, config.norm_eps)
            additions = config.additions
            self.candidate_selector = Selector(config, additions) if additions else None
        # Built from the exported form, so that we rotate as its readers do.
        self.rotary = Qwen3RotaryEmbedding(Qwen3Config.from_dict(config.to_json()))

    def shapes(self) -> dict[str, torch.Size]:
        return {name: parameter.shape for name, parameter in self.named_parameters()}

    def adopt(self, weights: dict[str, Tensor]) -> "Drafter":
        """Use these very tensors as the parameters."""
        self.load_state_dict(weights, assign=True)
        self.rotary.to(self.fc.weight.device)
        return self

    def forward(
        self,
        taps: Tensor,
        slots: Tensor,
        positions: Tensor,
        masks: dict[Sight, Mask],
        pasts: list[Past] | None = None,
    ) -> Tensor:
        """The final states [slots, width].

        `taps` is [context, taps · width], `slots` holds embeddings [slots, width], and `positions`
        [context + slots] covers both. A mask's keys are the past, the context, then the slots.
        """
        context = self.hidden_norm(self.fc(taps))
        cos, sin = (x[0, :, None] for x in self.rotary(slots, positions[None]))
        for index, sight in enumerate(self.config.sights):
            past = pasts[index] if pasts else None
            slots = self.layers[index](slots, context, cos, sin, masks[sight], past)
        return self.norm(slots)  # type: ignore[no-any-return]
