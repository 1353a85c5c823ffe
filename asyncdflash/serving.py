"""Which runtimes can serve a drafter for its target, and the commands with which they do."""

import json
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

VLLM, SGLANG, LLAMA_CPP = RUNTIMES = ("vLLM", "SGLang", "llama.cpp")
# Some older versions load a drafter without complaint, and then draft badly.
LEAST_VERSIONS = {VLLM: "0.29", SGLANG: "0.5.19", LLAMA_CPP: "b10809"}
# The name by which a request asks for the target with its adapter.
ADAPTER = "adapter"
# What a model card has in place of its author's own folders and files.
PLACEHOLDERS = ("TARGET", "DRAFTER", "ADAPTER", "TEMPLATE")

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
_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)


class _Method(NamedTuple):
    """What the runtimes call a variant, and the least `versions` that it needs beyond the usual.

    SGLang's `size_flag` counts the target's own token too, unless the method is `anchor_first`.
    """

    name: str = "dflash"
    size_flag: str = "--speculative-num-draft-tokens"
    anchor_first: bool = False
    versions: dict[str, str] = {}  # noqa: RUF012


_DSPARK = _Method("dspark", "--speculative-dspark-block-size", anchor_first=True)
_LILICORR = _Method(versions={VLLM: "0.31", SGLANG: "0.5.22", LLAMA_CPP: "b12651"})
# By a config's architecture, or its speculators_model_type.
_METHODS = {"Qwen3DSparkModel": _DSPARK, "dspark": _DSPARK, "LiLiCorrDraftModel": _LILICORR}


@dataclass(frozen=True, kw_only=True)
class Served:
    """What a server must be told to run the target as it ran in training, on so many `gpus`.

    `family` is the target's `model_type`, and `drafter` the drafter's `config.json`.
    With `probabilistic`, the drafter samples when the target does, in each runtime that can.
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


def serving_commands(
    target: str, drafter: str, block_size: int, served: Served | None = None
) -> dict[str, str]:
    """Shell commands, one a line, by the runtimes that have no obstacle. They hold in any folder.

    `target` and `drafter` are Hub ids or folders. `block_size` counts the target's own token.
    """
    served, names = served or Served(), (_located(target), _located(drafter))
    writers = {VLLM: _vllm, SGLANG: _sglang, LLAMA_CPP: _llama_cpp}
    return {
        runtime: "\n".join(map(shlex.join, write(*names, block_size, served)))
        for runtime, write in writers.items()
        if not served.obstacle(runtime)
    }


def _vllm(target: str, drafter: str, block_size: int, served: Served) -> list[list[str]]:
    config = {
        "method": served.method.name,
        "model": drafter,
        "num_speculative_tokens": block_size - 1,
    }
    if served.probabilistic:
        config["draft_sample_method"] = "probabilistic"
    words = ["vllm", "serve", target, "--speculative-config", _json(config), *_shared(served)]
    if served.adapter:
        path = _located(served.adapter)
        # It splits the short form at these.
        module = (
            _json({"name": ADAPTER, "path": path}) if {*path} & {*",="} else f"{ADAPTER}={path}"
        )
        rank = next((x for x in _VLLM_RANKS if x >= served.adapter_rank), served.adapter_rank)
        words += ["--enable-lora", "--lora-modules", module, "--max-lora-rank", str(rank)]
    return [words]


def _sglang(target: str, drafter: str, block_size: int, served: Served) -> list[list[str]]:
    method = served.method
    words = [
        *("python", "-m", "sglang.launch_server", "--model-path", target),
        *("--speculative-algorithm", method.name.upper()),
        *("--speculative-draft-model-path", drafter),
        *(method.size_flag, str(block_size - method.anchor_first), "--enable-metrics"),
        *_shared(served),
    ]
    if served.adapter:
        words += ["--enable-lora", "--lora-paths", f"{ADAPTER}={_located(served.adapter)}"]
    # For the other variants it has no switch.
    if served.probabilistic and method is _LILICORR:
        words = ["env", "SGLANG_ENABLE_LILICORR_SAMPLING=1", *words]
    return [words]


def _shared(served: Served) -> list[str]:
    """The flags that vLLM and SGLang spell alike."""
    return (
        _flags(
            {
                "--revision": served.revision,
                "--tensor-parallel-size": served.gpus > 1 and str(served.gpus),
                "--chat-template": served.chat_template and _located(served.chat_template),
                "--default-chat-template-kwargs": served.template_args
                and _json(served.template_args),
            }
        )
        + ["--trust-remote-code"] * served.trust_remote_code
    )


def _llama_cpp(target: str, drafter: str, block_size: int, served: Served) -> list[list[str]]:
    lines: list[list[str]] = []

    def convert(script: str, name: str, role: str, *words: str, revision: str | None = None) -> str:
        """The converters read only folders. Returns the one that it reads."""
        if name not in PLACEHOLDERS and not Path(name).is_dir():
            folder = f"{role}-download"
            pinned = _flags({"--revision": revision})
            lines.append(["hf", "download", name, *pinned, "--local-dir", folder])
            name = folder
        output = ("--outtype", "bf16", "--outfile", f"{role}.gguf")
        lines.append(["python", f"convert_{script}_to_gguf.py", name, *words, *output])
        return name

    base = convert("hf", target, "target", revision=served.revision)
    convert("hf", drafter, "drafter", "--target-model-dir", base)
    if served.adapter:
        convert("lora", _located(served.adapter), "adapter", "--base", base)
    options = {
        "--spec-draft-sampling": served.draws_in_llama_cpp and "probabilistic",
        "--lora": served.adapter and "adapter.gguf",
        "--chat-template-file": served.chat_template and _located(served.chat_template),
        "--chat-template-kwargs": served.template_args and _json(served.template_args),
    }
    words = [
        *("llama-server", "-m", "target.gguf", "-md", "drafter.gguf"),
        *("--spec-type", f"draft-{served.method.name}", "--spec-draft-n-max", str(block_size - 1)),
        *("-fa", "on", "--jinja", "--metrics", *_flags(options)),
    ]
    return [*lines, words]


def _flags(values: dict[str, Any]) -> list[str]:
    return [word for flag, value in values.items() if value for word in (flag, value)]


def _located(name: str) -> str:
    """A server may start in any folder, and vLLM takes a path that it lacks for a Hub id."""
    return str(Path(name).resolve()) if name not in PLACEHOLDERS and Path(name).exists() else name


def _json(value: dict[str, Any]) -> str:
    return json.dumps(value, ensure_ascii=False)
