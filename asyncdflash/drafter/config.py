"""A drafter's shape, and its `config.json` as vLLM, SGLang and llama.cpp read it."""

import json
import math
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import Qwen3Config
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from asyncdflash.errors import InputError
from asyncdflash.ops.attention import LayerMask

_SIZES = (
    *("hidden_size", "vocab_size", "num_hidden_layers", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "max_position_embeddings"),
)
_QWEN3_KEYS = (
    *(*_SIZES, "rms_norm_eps", "attention_bias", "layer_types", "max_window_layers"),
    *("sliding_window", "use_sliding_window", "rope_parameters", "rope_scaling", "rope_theta"),
)
_SWITCHES = (
    *("is_causal", "causal", "use_swa", "sample_from_anchor", "sliding_window_non_causal"),
    *("is_neox_style", "rope_is_neox_style"),
)
_FACTORS = (
    *("output_multiplier", "logit_scale", "final_logit_softcapping", "input_embedding_scale"),
    *("attention_value_scale", "rms_norm_eps", "rope_theta", "factor"),
)


class StoredKeys(dict[str, Any]):
    """Those of a `config.json`. Each method refuses a wrong value by its key."""

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "StoredKeys":
        """The keys at the top and, before those, in `dflash_config`."""
        if not isinstance(own := stored.get("dflash_config") or {}, dict):
            raise InputError("its dflash_config should be a JSON object")
        return cls({key: x for part in (stored, own) for key, x in part.items() if x is not None})

    def whole(self, key: str, least: int = 1, most: float = math.inf) -> int:
        if type(value := self._needed(key)) is not int or value < least:
            raise InputError(
                f"its {key} should be a whole number from {least} on, not {value!r:.80}"
            )
        if value > most:
            raise InputError(f"its {key} should be at most {most}, not {value!r:.80}")
        return value

    def divisor(self, key: str, multiple: int) -> int:
        if multiple % (value := self.whole(key)):
            raise InputError(f"its {key} should divide {multiple}, and {value} does not")
        return value

    def positive(self, key: str) -> float:
        if type(value := self._needed(key)) not in (int, float) or not 0 < value < math.inf:
            raise InputError(f"its {key} should be a number over 0, not {value!r:.80}")
        return float(value)

    def switch(self, key: str) -> bool:
        """False, if it is left out."""
        if (value := self.get(key, False)) not in (True, False):
            raise InputError(f"its {key} should be true or false, not {value!r:.80}")
        return bool(value)

    def only(self, key: str, *allowed: Any) -> None:
        """It may also be left out."""
        if (value := self.get(key)) not in (None, *allowed):
            raise InputError(f"its {key} is {json.dumps(value)[:80]}, which is not run here")

    def _needed(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise InputError(f"its config.json has no {key}")
        return value


@dataclass(frozen=True, kw_only=True)
class DrafterConfig:
    """`architecture` names the variant, and `options` are that variant's own keys.

    Published drafters may have `full_layers` beside sliding ones, `causal` blocks (None: in the
    sliding layers only), scaled embeddings, biases, an anchor's slot that predicts too, a
    `vocabulary` of the only tokens that they propose, and no record of the `target_layers`.
    A new one has none of those.
    """

    hidden_size: int
    vocab_size: int
    target_layers: int | None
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
    attention_bias: bool = False
    sample_from_anchor: bool = False
    vocabulary: tuple[int, ...] = field(default=(), repr=False)

    @property
    def verified(self) -> int:
        """The tokens that a pass of the target verifies: the anchor, and the proposals."""
        return self.block_size + self.sample_from_anchor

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
            "sample_from_anchor": self.sample_from_anchor,
            **self.options,
        }
        # Left out, readers would make sliding layers causal, and scale Gemma's embeddings.
        dflash: dict[str, Any] = {**shared, "input_embedding_scale": self.embedding_scale}
        if self.causal is not None:
            dflash["causal"] = self.causal
        if self.logit_multiplier != 1:
            dflash["output_multiplier"] = self.logit_multiplier
        if self.logit_softcap is not None:
            dflash["final_logit_softcapping"] = self.logit_softcap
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
    def from_json(cls, stored: dict[str, Any]) -> "DrafterConfig":
        """Ours or a published one, but for its variant's `options`.

        What we would not run as its readers do is refused.
        """
        values = StoredKeys.of(stored)
        qwen = _read_qwen3(stored)
        _refuse_others(values, qwen)
        taps = _check_values(values, qwen)
        kinds = qwen.layer_types
        listed = "sliding_attention" in kinds
        window = None
        if listed or values.get("use_swa"):
            key = "swa_window_size" if "swa_window_size" in values else "sliding_window"
            window = values.whole(key, least=values["block_size"])
        return cls(
            hidden_size=qwen.hidden_size,
            vocab_size=qwen.vocab_size,
            target_layers=values.get("num_target_layers"),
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
            taps=taps,
            sliding_window=window,
            logit_multiplier=float(values.get("output_multiplier", values.get("logit_scale", 1))),
            logit_softcap=values.get("final_logit_softcapping") or None,
            architecture=stored["architectures"][0],
            full_layers=tuple(i for i, x in enumerate(kinds) if listed and x == "full_attention"),
            causal=values.get("is_causal", values.get("causal", None if listed else False)),
            embedding_scale=float(values.get("input_embedding_scale", 1)),
            attention_bias=qwen.attention_bias,
            sample_from_anchor=bool(values.get("sample_from_anchor")),
        )


def _read_qwen3(stored: dict[str, Any]) -> Any:
    """With transformers' defaults, and its reading of each way to write RoPE's parameters."""
    for key in _SIZES:
        if stored.get(key) is not None:
            StoredKeys(stored).whole(key)
    try:
        return Qwen3Config(**deepcopy({key: stored[key] for key in _QWEN3_KEYS if key in stored}))
    except (StrictDataclassError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"its config.json is wrong: {' '.join(str(error).split())}") from error


def _refuse_others(values: StoredKeys, qwen: Any) -> None:
    """Each key here changes the arithmetic, and may have only these values."""
    allowed: dict[str, tuple[Any, ...]] = {
        "hidden_act": ("silu",),
        "rope_type": ("default", *ROPE_INIT_FUNCTIONS),
        # With these, the runtimes rotate a part of each head, and transformers' Qwen3 all of it.
        "partial_rotary_factor": (1,),
        "rope_dim": (qwen.head_dim,),
        "attention_sink_bias": (False,),
        "add_swa_attention_sink_bias": (False,),
        "use_aux_hidden_state": (True,),
        "target_hidden_size": (qwen.hidden_size,),
        "quantization_config": ({},),
    }
    for source in (values, StoredKeys(qwen.rope_parameters)):
        for key, fine in allowed.items():
            source.only(key, *fine)
    if others := {*qwen.layer_types} - {"full_attention", "sliding_attention"}:
        raise InputError(f"its layer_types has {min(others)}, which is not run here")
    if "rope_theta" not in qwen.rope_parameters or any(
        isinstance(value, dict) for value in qwen.rope_parameters.values()
    ):
        raise InputError("its rope_parameters differ by layer, which is not run here")


def _check_values(values: StoredKeys, qwen: Any) -> tuple[int, ...]:
    """Returns the taps."""
    values.whole("block_size", least=2)
    for key in values.keys() & {"num_target_layers", "draft_vocab_size"}:
        values.whole(key)
    if values.whole("mask_token_id", least=0) >= qwen.vocab_size:
        raise InputError(f"its mask_token_id should be under its vocab_size, {qwen.vocab_size}")
    for key in _SWITCHES:
        values.switch(key)
    for key, value in (values | qwen.rope_parameters).items():
        if key in _FACTORS and not (isinstance(value, int | float) and math.isfinite(value)):
            raise InputError(f"its {key} should be a number, not {value!r:.80}")
    if (taps := values.get("target_layer_ids")) is None:
        raise InputError("its config.json has no target_layer_ids")
    are_layers = isinstance(taps, list) and all(isinstance(x, int) and x >= 0 for x in taps)
    if not (are_layers and taps and taps == sorted(set(taps))):
        raise InputError(f"its target_layer_ids should be layers that ascend, not {taps!r:.80}")
    return tuple(taps)
