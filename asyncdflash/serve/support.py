"""Which runtimes can serve a drafter for its target."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asyncdflash.serve.adapters import unsupported_adapter_feature
from asyncdflash.serve.runtimes import (
    EMBEDDING_FAULTS_IN_VLLM,
    FAMILY_VERSIONS,
    LLAMA_CPP,
    RUNTIMES,
    SGLANG,
    TAPPED_BY,
    VLLM,
)

# Some older versions load a drafter without complaint, and then draft badly. Older vLLM also
# lacks the flags that keep a busy server fast.
LEAST_VERSIONS = {VLLM: "0.36", SGLANG: "0.5.19", LLAMA_CPP: "b10809"}
# The name by which a request asks for the target with its adapter.
ADAPTER = "adapter"
# The file in which llama.cpp's command looks for the target, without serve.gguf.
TARGET_GGUF = "target.gguf"


class _Method(NamedTuple):
    """What the runtimes call a variant, and the least `versions` that it needs beyond the usual.

    SGLang's `size_flag` counts the target's own token too, unless the method is `anchor_first`.
    """

    name: str = "dflash"
    size_flag: str = "--speculative-num-draft-tokens"
    anchor_first: bool = False
    versions: dict[str, str] = {}  # noqa: RUF012


_DSPARK = _Method("dspark", "--speculative-dspark-block-size", anchor_first=True)
LILICORR = _Method(versions={SGLANG: "0.5.22", LLAMA_CPP: "b12651"})
_SPECFORGE_DSPARK = "DSparkDraftModel"
# By a config's architecture, or its speculators_model_type.
_METHODS = {
    "Qwen3DSparkModel": _DSPARK,
    "dspark": _DSPARK,
    _SPECFORGE_DSPARK: _DSPARK._replace(versions={SGLANG: "1.0.1", LLAMA_CPP: "b12651"}),
    "LiLiCorrDraftModel": LILICORR,
}
# vLLM reads these DSpark keys only at the top of config.json. SpecForge writes them lower down.
_DSPARK_TOP_KEYS = ("markov_rank", "enable_confidence_head", "confidence_head_with_markov")


@dataclass(frozen=True, kw_only=True)
class Served:
    """What a server must be told to run the target as it ran in training."""

    # The target's model_type, and the dtype that its config.json names.
    family: str = "llama"
    dtype: str = "bfloat16"
    # Whether every layer of the target has full attention.
    all_full_attention: bool = True
    # The drafter's config.json.
    drafter: dict[str, Any] = field(default_factory=dict)
    revision: str | None = None
    trust_remote_code: bool = False
    adapter: str | None = None
    adapter_rank: int = 0
    # The adapter's adapter_config.json.
    adapter_config: dict[str, Any] = field(default_factory=dict)
    chat_template: str | None = None
    template_args: dict[str, Any] = field(default_factory=dict)
    gpus: int = 1
    # Whether the drafter samples when the target does, in each runtime that can.
    probabilistic: bool = False
    # Rows of (fewest requests, most requests, draft tokens), for vLLM.
    schedule: tuple[tuple[int, int, int], ...] = ()
    # The settings serve.concurrency and serve.gguf.
    concurrency: int | None = None
    gguf: str | None = None

    def obstacle(self, runtime: str) -> str | None:
        """Why the runtime would refuse the models, or run them otherwise than in training."""
        if runtime == VLLM and self._family in EMBEDDING_FAULTS_IN_VLLM:
            return EMBEDDING_FAULTS_IN_VLLM[self._family]
        if runtime not in TAPPED_BY.get(self._family, RUNTIMES):
            return f"it cannot tap a {self._family} target"
        for feature, runtimes in self._unsupported_drafter_features().items():
            if runtime in runtimes:
                return f"this drafter has {feature}, which it does not honour"
        if adapter_feature := unsupported_adapter_feature(self.adapter_config, runtime):
            return (
                f"the adapter has {adapter_feature}, which it does not honour; "
                "merge the adapter into the target's weights"
            )
        return None

    def least_version(self, runtime: str) -> str:
        needed = [
            LEAST_VERSIONS[runtime],
            self.method.versions.get(runtime),
            FAMILY_VERSIONS.get(self._family, {}).get(runtime),
        ]
        if runtime == SGLANG and (self.adapter or self.template_args):
            needed.append("1.0.1")
        if runtime == LLAMA_CPP and self.draws_in_llama_cpp:
            needed.append("b12651")
        return max(filter(None, needed), key=_version_numbers)

    def answers(self) -> dict[str, str]:
        """Of each runtime, whether it can serve the drafter."""
        return {runtime: self._answer(runtime) for runtime in RUNTIMES}

    def title(self, runtime: str) -> str:
        """The runtime's name and version, and what its command cannot say."""
        parts = [f"{runtime} {self.least_version(runtime)} or newer"]
        if self._family not in TAPPED_BY:
            parts.append(f"if it can tap a {self._family} target")
        if condition := self._condition(runtime):
            parts.append(condition)
        if runtime == LLAMA_CPP and not self.gguf:
            parts.append(f"with your GGUF of the target as {TARGET_GGUF}")
        if self.adapter and runtime == VLLM:
            parts.append(f"asking for the model {ADAPTER}")
        if self.adapter and runtime == SGLANG:
            parts.append(f"asking for the model base:{ADAPTER}")
        return ", ".join(parts)

    @property
    def draws_in_llama_cpp(self) -> bool:
        """llama.cpp samples drafts only for DFlash2."""
        return self.probabilistic and "selector_rank" in self._keys

    @property
    def drafter_dtype(self) -> str | None:
        """The dtype that the drafter's config.json names."""
        return self.drafter.get("dtype") or self.drafter.get("torch_dtype")

    @property
    def all_layers_slide(self) -> bool:
        """Whether each of the drafter's layers has a sliding window."""
        return set(self._layer_types) == {"sliding_attention"}

    @property
    def method(self) -> _Method:
        kind = self.drafter.get("speculators_model_type")
        return _METHODS.get(kind or self.drafter.get("architectures", [""])[0], _Method())

    def _answer(self, runtime: str) -> str:
        if reason := self.obstacle(runtime):
            return f"no: {reason}"
        if self._family not in TAPPED_BY:
            return f"unknown: look in its code for a hook that taps a {self._family} target"
        answer = f"yes, from {self.least_version(runtime)}"
        condition = self._condition(runtime)
        return f"{answer}, {condition}" if condition else answer

    def _condition(self, runtime: str) -> str | None:
        """An edit that the drafter's config.json needs before the runtime can load it."""
        nested = [key for key in _DSPARK_TOP_KEYS if key in self._keys and key not in self.drafter]
        if runtime == VLLM and nested:
            return f"once the top level of the drafter's config.json also has {', '.join(nested)}"
        return None

    def _unsupported_drafter_features(self) -> dict[str, tuple[str, ...]]:
        """Those of the drafter's features that some runtimes lack, with these runtimes."""
        keys = self._keys
        is_dspark = self.method.anchor_first
        rope = keys.get("rope_parameters") or keys.get("rope_scaling") or {}
        vocab_size = self._layer_keys.get("vocab_size")
        found: dict[str, tuple[str, ...]] = {}
        if "speculators_model_type" in keys and not is_dspark:
            found["the speculators format"] = (SGLANG, LLAMA_CPP)
        if is_dspark and (keys.get("draft_vocab_size") or vocab_size) != vocab_size:
            found["draft_vocab_size"] = (SGLANG,)
        if keys.get("projector_type") == _DSPARK.name and not is_dspark:
            found["ModelOpt's own layout"] = RUNTIMES
        if "target_num_hidden_layers" in keys and keys.get("model_type") == "dflash":
            found["TorchSpec's own layout"] = RUNTIMES
        if keys.get("sample_from_anchor") and not is_dspark:
            found["sample_from_anchor"] = (SGLANG, LLAMA_CPP)
        if keys.get("lilicorr_num_layers", 0) > keys.get("num_hidden_layers", 0):
            found["a reranker deeper than itself"] = (LLAMA_CPP,)
        if keys.get("attention_bias"):
            found["attention_bias"] = (LLAMA_CPP,)
        if rope.get("rope_type") == "llama3":
            found["llama3 RoPE scaling"] = (LLAMA_CPP,)
        if keys.get("is_neox_style") is False and "rope_is_neox_style" not in keys:
            found["is_neox_style"] = (LLAMA_CPP,)
        if keys.get("rope_is_neox_style") is False and "is_neox_style" not in keys:
            found["rope_is_neox_style"] = (VLLM,)
        if keys.get("use_swa") and "sliding_attention" not in self._layer_types:
            found["use_swa"] = (SGLANG,)
        return found

    @property
    def _family(self) -> str:
        return self.family.removesuffix("_text")

    @property
    def _keys(self) -> dict[str, Any]:
        return {**self.drafter, **(self.drafter.get("dflash_config") or {})}

    @property
    def _layer_keys(self) -> dict[str, Any]:
        """The speculators format keeps the layers' shape in a section of its own."""
        return self.drafter.get("transformer_layer_config") or self._keys

    @property
    def _layer_types(self) -> list[str]:
        return self._layer_keys.get("layer_types") or []


def _version_numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
