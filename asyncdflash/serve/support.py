"""Which runtimes can serve a drafter for its target."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

VLLM, SGLANG, LLAMA_CPP = RUNTIMES = ("vLLM", "SGLang", "llama.cpp")
# Some older versions load a drafter without complaint, and then draft badly.
LEAST_VERSIONS = {VLLM: "0.29", SGLANG: "0.5.19", LLAMA_CPP: "b10809"}
# The name by which a request asks for the target with its adapter.
ADAPTER = "adapter"

# Where a family's code has the hook for taps, in vLLM 0.36, SGLang 1.0.1 and llama.cpp as it is in
# llama-cpp-python 0.3.38.
_FAMILIES = {
    RUNTIMES: "llama mistral qwen3 qwen3_moe qwen3_next qwen3_5 qwen3_5_moe qwen3_vl gemma4 "
    "gpt_oss nemotron_h",
    (VLLM, SGLANG): "qwen3_vl_moe phi3 ministral3 deepseek_v2 deepseek_v3 glm_moe_dsa",
    (VLLM, LLAMA_CPP): "granite granitemoe minimax_m2 hunyuan_v1_dense",
    (VLLM,): "qwen2 qwen2_5_vl smollm3 olmo2 olmo3 apertus qwen2_moe gemma phi gpt_neox seed_oss",
    (SGLANG, LLAMA_CPP): "lfm2 lfm2_moe",
    (SGLANG,): "glm4_moe_lite",
    (LLAMA_CPP,): "mixtral granitemoehybrid",
    (): "gemma2 gemma3 gemma3n glm4 glm4_moe cohere2 exaone4 gpt2",
}
_TAPPED_BY = {name: runtimes for runtimes, names in _FAMILIES.items() for name in names.split()}
_LATE_IN_VLLM = ("granite", "granitemoe", "qwen2_moe", "gemma", "phi", "gpt_neox", "seed_oss")


class _Method(NamedTuple):
    """What the runtimes call a variant, and the least `versions` that it needs beyond the usual.

    SGLang's `size_flag` counts the target's own token too, unless the method is `anchor_first`.
    """

    name: str = "dflash"
    size_flag: str = "--speculative-num-draft-tokens"
    anchor_first: bool = False
    versions: dict[str, str] = {}  # noqa: RUF012


_DSPARK = _Method("dspark", "--speculative-dspark-block-size", anchor_first=True)
LILICORR = _Method(versions={VLLM: "0.31", SGLANG: "0.5.22", LLAMA_CPP: "b12651"})
# By a config's architecture, or its speculators_model_type.
_METHODS = {"Qwen3DSparkModel": _DSPARK, "dspark": _DSPARK, "LiLiCorrDraftModel": LILICORR}


@dataclass(frozen=True, kw_only=True)
class Served:
    """What a server must be told to run the target as it ran in training, on so many `gpus`.

    `family` is the target's `model_type`, and `drafter` the drafter's `config.json`.
    With `probabilistic`, the drafter samples when the target does, in each runtime that can.
    `schedule` has rows of (fewest requests, most requests, draft tokens), for vLLM.
    """

    family: str = "llama"
    drafter: dict[str, Any] = field(default_factory=dict)
    revision: str | None = None
    trust_remote_code: bool = False
    adapter: str | None = None
    adapter_rank: int = 0
    chat_template: str | None = None
    template_args: dict[str, Any] = field(default_factory=dict)
    gpus: int = 1
    probabilistic: bool = False
    schedule: tuple[tuple[int, int, int], ...] = ()

    def obstacle(self, runtime: str) -> str | None:
        """Why it would refuse the drafter, or run it otherwise than it was trained."""
        if runtime not in _TAPPED_BY.get(self._family, RUNTIMES):
            return f"it cannot tap a {self._family} target"
        keys = self._keys
        rope = keys.get("rope_parameters") or keys.get("rope_scaling") or {}
        sliding = "sliding_attention" in (keys.get("layer_types") or ())
        whole = (keys.get("transformer_layer_config") or keys).get("vocab_size")
        shifts = self.method.anchor_first
        lacks = {
            "the speculators format": (
                "speculators_model_type" in keys and not shifts,
                SGLANG,
                LLAMA_CPP,
            ),
            "draft_vocab_size": (
                shifts and (keys.get("draft_vocab_size") or whole) != whole,
                SGLANG,
            ),
            "ModelOpt's own layout": (
                keys.get("projector_type") == _DSPARK.name and not shifts,
                *RUNTIMES,
            ),
            "sample_from_anchor": (self._shifted_dflash, SGLANG, LLAMA_CPP),
            "a reranker deeper than itself": (
                keys.get("lilicorr_num_layers", 0) > keys.get("num_hidden_layers", 0),
                LLAMA_CPP,
            ),
            "attention_bias": (keys.get("attention_bias"), LLAMA_CPP),
            "llama3 RoPE scaling": (rope.get("rope_type") == "llama3", LLAMA_CPP),
            "is_neox_style": (
                keys.get("is_neox_style") is False and "rope_is_neox_style" not in keys,
                LLAMA_CPP,
            ),
            "rope_is_neox_style": (
                keys.get("rope_is_neox_style") is False and "is_neox_style" not in keys,
                VLLM,
            ),
            "use_swa": (keys.get("use_swa") and not sliding, SGLANG),
        }
        for name, (has, *runtimes) in lacks.items():
            if has and runtime in runtimes:
                return f"this drafter has {name}, which it does not honour"
        return None

    def least_version(self, runtime: str) -> str:
        family = self._family
        if runtime == VLLM and (family in _LATE_IN_VLLM or self._shifted_dflash):
            return "0.36"
        if runtime == SGLANG and (family == "gemma4" or self.adapter or self.template_args):
            return "1.0.1"
        if runtime == LLAMA_CPP and self.draws_in_llama_cpp:
            return "b12651"
        return (LEAST_VERSIONS | self.method.versions)[runtime]

    def answers(self) -> dict[str, str]:
        """Of each runtime, whether it can serve the drafter."""

        def answer(runtime: str) -> str:
            if why := self.obstacle(runtime):
                return f"no: {why}"
            if self._family not in _TAPPED_BY:
                return f"unknown: look in its code for a hook that taps a {self._family} target"
            return f"yes, from {self.least_version(runtime)}"

        return {runtime: answer(runtime) for runtime in RUNTIMES}

    def title(self, runtime: str) -> str:
        """Its name and version, and what its command cannot say."""
        title = f"{runtime} {self.least_version(runtime)} or newer"
        if self._family not in _TAPPED_BY:
            title += f", if it can tap a {self._family} target"
        if self.adapter and runtime != LLAMA_CPP:
            title += f", asking for the model {'base:' * (runtime == SGLANG)}{ADAPTER}"
        return title

    @property
    def draws_in_llama_cpp(self) -> bool:
        """It can for DFlash2 only."""
        return self.probabilistic and "selector_rank" in self._keys

    @property
    def method(self) -> _Method:
        kind = self.drafter.get("speculators_model_type")
        return _METHODS.get(kind or self.drafter.get("architectures", [""])[0], _Method())

    @property
    def _shifted_dflash(self) -> bool:
        return bool(self._keys.get("sample_from_anchor")) and not self.method.anchor_first

    @property
    def _family(self) -> str:
        return self.family.removesuffix("_text")

    @property
    def _keys(self) -> dict[str, Any]:
        return {**self.drafter, **(self.drafter.get("dflash_config") or {})}
