"""A drafter's shape, and its `config.json` as vLLM, SGLang and llama.cpp read it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from transformers import Qwen3Config

from asyncdflash.ops.attention import LayerMask


@dataclass(frozen=True, kw_only=True)
class DrafterConfig:
    """The architecture of a drafter, whether a new one or one that another trainer published."""

    hidden_size: int
    vocab_size: int
    target_layers: int | None  # The target's depth. A published drafter may not record it.
    layers: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rope: dict[str, Any]  # As transformers' `rope_parameters`.
    max_positions: int
    block_size: int
    mask_token_id: int
    taps: tuple[int, ...]  # The target's layers whose hidden states are read, counted from 0.
    sliding_window: int | None = None
    logit_multiplier: float = 1.0
    logit_softcap: float | None = None
    architecture: str = "DFlashDraftModel"  # Names the variant.
    options: dict[str, Any] = field(default_factory=dict)  # The variant's own keys in config.json.
    # Whether the anchor's slot predicts a token too, which shifts all labels by one.
    sample_from_anchor: bool = False

    # Only published drafters depart from the defaults below.
    full_layers: tuple[int, ...] = ()  # Layers that ignore the sliding window.
    causal: bool | None = False  # Attention within a block. None: causal only in sliding layers.
    embedding_scale: float = 1.0
    attention_bias: bool = False
    # The only tokens that the drafter proposes. Empty means the target's whole vocabulary.
    vocabulary: tuple[int, ...] = field(default=(), repr=False)

    @property
    def num_verified_tokens(self) -> int:
        """The number of tokens that one pass of the target verifies: the anchor and the draft."""
        return self.block_size + 1 if self.sample_from_anchor else self.block_size

    @property
    def layer_masks(self) -> list[LayerMask]:
        """Each layer's sliding window, and whether its attention within a block is causal."""
        masks = []
        for layer in range(self.layers):
            window = None if layer in self.full_layers else self.sliding_window
            causal = window is not None if self.causal is None else self.causal
            masks.append(LayerMask(window, causal))
        return masks

    def to_json(self) -> dict[str, Any]:
        """Return the contents of the exported `config.json`.

        It is built key by key and never copied from the target's, where a stray key such as
        `partial_rotary_factor` would change how a runtime applies RoPE.
        """
        # Some runtimes look for these keys at the top level, and some in `dflash_config`.
        in_both_places = {
            "block_size": self.block_size,
            "mask_token_id": self.mask_token_id,
            "target_layer_ids": list(self.taps),
            "sample_from_anchor": self.sample_from_anchor,
            **self.options,
        }
        # Without `input_embedding_scale`, runtimes would scale Gemma's embeddings. Without
        # `causal`, they would make sliding layers causal.
        dflash_config: dict[str, Any] = {
            **in_both_places,
            "input_embedding_scale": self.embedding_scale,
        }
        if self.causal is not None:
            dflash_config["causal"] = self.causal
        if self.logit_multiplier != 1:
            dflash_config["output_multiplier"] = self.logit_multiplier
        if self.logit_softcap is not None:
            dflash_config["final_logit_softcapping"] = self.logit_softcap
        layer_types = [
            "sliding_attention" if mask.window else "full_attention" for mask in self.layer_masks
        ]
        return {
            "architectures": [self.architecture],
            "model_type": "qwen3",
            "hidden_size": self.hidden_size,
            "vocab_size": self.vocab_size,
            **({"draft_vocab_size": len(self.vocabulary)} if self.vocabulary else {}),
            "num_target_layers": self.target_layers,
            "num_hidden_layers": self.layers,
            "intermediate_size": self.intermediate_size,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": self.norm_eps,
            "attention_bias": self.attention_bias,
            "rope_theta": self.rope["rope_theta"],
            "rope_parameters": dict(self.rope),
            "max_position_embeddings": self.max_positions,
            **({} if self.causal is None else {"is_causal": self.causal}),
            "layer_types": layer_types,
            "sliding_window": self.sliding_window,
            "use_sliding_window": self.sliding_window is not None,
            **in_both_places,
            "dflash_config": dflash_config,
        }

    @cached_property
    def as_qwen3(self) -> Qwen3Config:
        """Return the config for the modules that the drafter takes from transformers' Qwen3.

        It is read back from the exported form, so that training runs as the serving runtimes do.
        """
        return Qwen3Config.from_dict(self.to_json())
