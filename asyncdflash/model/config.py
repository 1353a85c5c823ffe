"""A drafter's shape, and its `config.json` as vLLM, SGLang and llama.cpp read it."""

from dataclasses import dataclass
from typing import Any

from transformers import Qwen3Config

from asyncdflash.errors import InputError

ARCHITECTURE = "DFlashDraftModel"


@dataclass(frozen=True, kw_only=True)
class DrafterConfig:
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

    def to_json(self) -> dict[str, Any]:
        """Only these keys: a stray one of the target's would change how a runtime rotates."""
        # Some readers look for these at the top, and some in `dflash_config`.
        shared = {
            "block_size": self.block_size,
            "mask_token_id": self.mask_token_id,
            "target_layer_ids": list(self.taps),
        }
        # Left out, readers would make sliding layers causal, and scale Gemma's embeddings.
        dflash: dict[str, Any] = {**shared, "causal": False, "input_embedding_scale": 1.0}
        if self.logit_multiplier != 1:
            dflash["output_multiplier"] = self.logit_multiplier
        if self.logit_softcap is not None:
            dflash["final_logit_softcapping"] = self.logit_softcap
        sliding = self.sliding_window is not None
        return {
            "architectures": [ARCHITECTURE],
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
            "is_causal": False,
            "layer_types": ["sliding_attention" if sliding else "full_attention"] * self.layers,
            "sliding_window": self.sliding_window,
            "use_sliding_window": sliding,
            **shared,
            "dflash_config": dflash,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "DrafterConfig":
        """Read ours or a published one. What we would not run as its readers do is refused."""
        if stored.get("architectures") != [ARCHITECTURE]:
            raise InputError(
                f"its architecture is {stored.get('architectures')}, not {ARCHITECTURE}"
            )
        qwen: Any = Qwen3Config.from_dict(dict(stored))
        values = {**stored, **stored.get("dflash_config", {})}
        sliding = "sliding_attention" in qwen.layer_types
        unsupported = {
            "layers of mixed types": len(set(qwen.layer_types)) > 1,
            "causal blocks": values.get("causal", values.get("is_causal", sliding)),
            "scaled embeddings": values.get("input_embedding_scale", 1) != 1,
            f"the activation {qwen.hidden_act}": qwen.hidden_act != "silu",
        }
        for feature, present in unsupported.items():
            if present:
                raise InputError(f"it has {feature}, which asyncdflash does not run")
        for key in ("num_target_layers", "block_size", "mask_token_id", "target_layer_ids"):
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
        )
