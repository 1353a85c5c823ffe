"""What the runtimes make of a drafter's config.json: its method, and the features they lack."""

from dataclasses import dataclass, field, replace
from typing import Any

from asyncdflash.serve.runtimes import (
    LLAMA_CPP,
    RECENT_LLAMA_CPP,
    RECENT_SGLANG,
    RUNTIMES,
    SGLANG,
    VLLM,
)


@dataclass(frozen=True)
class SpeculativeMethod:
    """A drafter variant as the runtimes know it.

    Attributes:
        name: The value for vLLM's `method`, and for the like flags of the other runtimes.
        sglang_size_flag: SGLang's flag for the size of a block.
        min_versions: The releases that the variant needs, where they are newer than usual.
    """

    name: str
    sglang_size_flag: str = "--speculative-num-draft-tokens"
    min_versions: dict[str, str] = field(default_factory=dict)

    @property
    def is_dspark(self) -> bool:
        return self.name == "dspark"


_DFLASH = SpeculativeMethod("dflash")
_DSPARK = SpeculativeMethod("dspark", sglang_size_flag="--speculative-dspark-block-size")
_SPECFORGE_DSPARK = replace(
    _DSPARK, min_versions={SGLANG: RECENT_SGLANG, LLAMA_CPP: RECENT_LLAMA_CPP}
)
LILICORR = replace(_DFLASH, min_versions={SGLANG: "0.5.22", LLAMA_CPP: RECENT_LLAMA_CPP})
# The keys are a config's architecture, or its speculators_model_type. Any other is DFlash.
_METHODS = {
    "Qwen3DSparkModel": _DSPARK,
    "dspark": _DSPARK,
    "DSparkDraftModel": _SPECFORGE_DSPARK,
    "LiLiCorrDraftModel": LILICORR,
}
# vLLM reads these DSpark keys only at the top of config.json. SpecForge writes them lower down.
_DSPARK_TOP_LEVEL_KEYS = ("markov_rank", "enable_confidence_head", "confidence_head_with_markov")


def speculative_method(config: dict[str, Any]) -> SpeculativeMethod:
    """Return the method by which a runtime serves the drafter with this config.json."""
    kind = config.get("speculators_model_type") or config.get("architectures", [""])[0]
    return _METHODS.get(kind, _DFLASH)


def is_dflash2(config: dict[str, Any]) -> bool:
    """Return whether a drafter's config.json has DFlash2's candidate selector."""
    return "selector_rank" in _flattened(config)


def has_only_sliding_layers(config: dict[str, Any]) -> bool:
    """Return whether a drafter's config.json gives every layer sliding-window attention."""
    return set(_layer_types(config)) == {"sliding_attention"}


def keys_hidden_from_vllm(config: dict[str, Any]) -> list[str]:
    """List the DSpark keys that a config.json has only in `dflash_config`, unseen by vLLM."""
    all_keys = _flattened(config)
    return [key for key in _DSPARK_TOP_LEVEL_KEYS if key in all_keys and key not in config]


def unsupported_drafter_feature(config: dict[str, Any], runtime: str) -> str | None:
    """Name the first feature in a drafter's config.json that the runtime does not honour."""
    for feature, runtimes in _features_lacking_support(config).items():
        if runtime in runtimes:
            return feature
    return None


def _features_lacking_support(config: dict[str, Any]) -> dict[str, tuple[str, ...]]:
    """Map each troublesome feature in a drafter's config.json to the runtimes that lack it."""
    keys = _flattened(config)
    is_dspark = speculative_method(config).is_dspark
    rope = keys.get("rope_parameters") or keys.get("rope_scaling") or {}
    vocab_size = _layer_config(config).get("vocab_size")
    draft_vocab_size = keys.get("draft_vocab_size") or vocab_size

    lacking: dict[str, tuple[str, ...]] = {}
    if "speculators_model_type" in keys and not is_dspark:
        lacking["the speculators format"] = (SGLANG, LLAMA_CPP)
    if is_dspark and draft_vocab_size != vocab_size:
        lacking["draft_vocab_size"] = (SGLANG,)
    if keys.get("projector_type") == "dspark" and not is_dspark:
        lacking["ModelOpt's own layout"] = RUNTIMES
    if "target_num_hidden_layers" in keys and keys.get("model_type") == "dflash":
        lacking["TorchSpec's own layout"] = RUNTIMES
    if keys.get("sample_from_anchor") and not is_dspark:
        lacking["sample_from_anchor"] = (SGLANG, LLAMA_CPP)
    if keys.get("lilicorr_num_layers", 0) > keys.get("num_hidden_layers", 0):
        lacking["a reranker deeper than itself"] = (LLAMA_CPP,)
    if keys.get("attention_bias"):
        lacking["attention_bias"] = (LLAMA_CPP,)
    if rope.get("rope_type") == "llama3":
        lacking["llama3 RoPE scaling"] = (LLAMA_CPP,)
    if keys.get("is_neox_style") is False and "rope_is_neox_style" not in keys:
        lacking["is_neox_style"] = (LLAMA_CPP,)
    if keys.get("rope_is_neox_style") is False and "is_neox_style" not in keys:
        lacking["rope_is_neox_style"] = (VLLM,)
    if keys.get("use_swa") and "sliding_attention" not in _layer_types(config):
        lacking["use_swa"] = (SGLANG,)
    return lacking


def _flattened(config: dict[str, Any]) -> dict[str, Any]:
    """Merge the `dflash_config` section of a drafter's config.json into its top level."""
    return {**config, **(config.get("dflash_config") or {})}


def _layer_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the keys for the layers' shape, which the speculators format keeps in a section."""
    return config.get("transformer_layer_config") or _flattened(config)


def _layer_types(config: dict[str, Any]) -> list[str]:
    return _layer_config(config).get("layer_types") or []
