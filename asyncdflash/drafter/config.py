"""A drafter's shape, and its `config.json` as vLLM, SGLang and llama.cpp read it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from transformers import Qwen3Config

from asyncdflash.errors import InputError
from asyncdflash.ops.attention import LayerMask


@dataclass(frozen=True, kw_only=True)
class DrafterConfig:
    """`architecture` names the variant, and `options` are that variant's own keys.

    Published drafters may have `full_layers` beside sliding ones, `causal` blocks (None: in the
    sliding layers only) and scaled embeddings. A new one has none of those.
    """

    hidden_size: int
    vocab_size: int
    target_layers: int
    layers: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rope: dict[str, Any]
    max_positions: int
    block_size: int
    mask_token_id: int
    taps: tuple[int, ...]
    sliding_window: int | None = None
    logit_multiplier: float = 1.0
    logit_softcap: float | None = None
    architecture: str = "DFlashDraftModel"
    options: dict[str, Any] = field(default_factory=dict)
    full_layers: tuple[int, ...] = ()
    causal: bool | None = False
    embedding_scale: float = 1.0

    @property
    def layer_masks(self) -> list[LayerMask]:
        masks = []
        for layer in range(self.layers):
            window = None if layer in self.full_layers else self.sliding_window
            causal = window is not None if self.causal is None else self.causal
            masks.append(LayerMask(window, causal))
        return masks

    def to_json(self) -> dict[str, Any]:
        """Only these keys: a stray one of the target's would change how a runtime rotates."""
        # Some readers look for these at the top, and some in `dflash_config`.
        shared = {
            "block_size": self.block_size,
            "mask_token_id": self.mask_token_id,
            "target_layer_ids": list(self.taps),
        }
        # Left out, readers would make sliding layers causal, and scale Gemma's embeddings.
        dflash: dict[str, Any] = {**shared, "input_embedding_scale": self.embedding_scale}
        if self.causal is not None:
            dflash["causal"] = self.causal
        dflash |= self.options
        if self.logit_multiplier != 1:
            dflash["output_multiplier"] = self.logit_multiplier
        if self.logit_softcap is not None:
            dflash["final_logit_softcapping"] = self.logit_softcap
        return {
            "architectures": [self.architecture],
            "model_type": "qwen3",
            "hidden_size": self.hidden_size,
            "vocab_size": self.vocab_size,
            "num_target_layers": self.target_layers,
            "num_hidden_layers": self.layers,
            "intermediate_size": self.intermediate_size,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": self.norm_eps,
            "attention_bias": False,
            "rope_theta": self.rope["rope_theta"],
            "rope_parameters": dict(self.rope),
            "max_position_embeddings": self.max_positions,
            **({} if self.causal is None else {"is_causal": self.causal}),
            "layer_types": [
                "sliding_attention" if x.window else "full_attention" for x in self.layer_masks
            ],
            "sliding_window": self.sliding_window,
            "use_sliding_window": self.sliding_window is not None,
            **shared,
            "dflash_config": dflash,
        }

    def to_qwen3(self) -> Qwen3Config:
        """For transformers' modules. From the exported form, so that we run as its readers do."""
        return Qwen3Config.from_dict(self.to_json())

    @classmethod
    def from_json(cls, stored: dict[str, Any], options: Iterable[str]) -> "DrafterConfig":
        """Read ours or a published one. What we would not run as its readers do is refused."""
        qwen: Any = Qwen3Config.from_dict(dict(stored))
        values = {**stored, **stored.get("dflash_config", {})}
        sliding = "sliding_attention" in qwen.layer_types
        if qwen.hidden_act != "silu":
            raise InputError(f"its activation is {qwen.hidden_act}, and only silu is run here")
        needed = ("num_target_layers", "block_size", "mask_token_id", "target_layer_ids")
        for key in (*needed, *options):
            if values.get(key) is None:
                raise InputError(f"its config.json has no {key}")
        return cls(
            hidden_size=qwen.hidden_size,
            vocab_size=qwen.vocab_size,
            target_layers=values["num_target_layers"],
            layers=qwen.num_hidden_layers,
            intermediate_size=qwen.intermediate_size,
            heads=qwen.num_attention_heads,
            kv_heads=qwen.num_key_value_heads,
            head_dim=qwen.head_dim,
            norm_eps=qwen.rms_norm_eps,
            rope=dict(qwen.rope_parameters),
            max_positions=qwen.max_position_embeddings,
            block_size=values["block_size"],
            mask_token_id=values["mask_token_id"],
            taps=tuple(values["target_layer_ids"]),
            sliding_window=qwen.sliding_window if sliding else None,
            logit_multiplier=float(values.get("output_multiplier", 1)),
            logit_softcap=values.get("final_logit_softcapping") or None,
            architecture=stored["architectures"][0],
            options={key: values[key] for key in options},
            full_layers=tuple(
                i for i, kind in enumerate(qwen.layer_types) if sliding and kind == "full_attention"
            ),
            causal=values.get("causal", values.get("is_causal", None if sliding else False)),
            embedding_scale=float(values.get("input_embedding_scale", 1)),
        )
