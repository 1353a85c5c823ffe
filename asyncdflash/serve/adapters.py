"""The features of a PEFT adapter that a runtime refuses, or runs differently from PEFT."""

from typing import Any

from asyncdflash.serve.runtimes import LLAMA_CPP, RUNTIMES, SGLANG, VLLM

# Keys of adapter_config.json that are empty or false in a plain LoRA, and the runtimes that lack
# them. SGLang and llama.cpp's converter ignore most of these, and so serve another model.
_UNSUPPORTED_BY = {
    "use_dora": RUNTIMES,
    "modules_to_save": RUNTIMES,
    "trainable_token_indices": RUNTIMES,
    "lora_bias": RUNTIMES,
    "layer_replication": RUNTIMES,
    "use_bdlora": RUNTIMES,
    "use_qalora": RUNTIMES,
    "alora_invocation_tokens": (VLLM, SGLANG),
    # SGLang scales every module by lora_alpha / r, and llama.cpp by lora_alpha / its own rank.
    "use_rslora": (SGLANG, LLAMA_CPP),
    "alpha_pattern": (SGLANG, LLAMA_CPP),
    "rank_pattern": (SGLANG,),
}
# These initialisations leave the base model's weights alone. Others, such as PiSSA, change them.
_PLAIN_INITIALISATIONS = ("gaussian", "eva", "orthogonal", "mica", "lora_ga")


def unsupported_adapter_feature(config: dict[str, Any], runtime: str) -> str | None:
    """Name the first setting in a LoRA's adapter_config.json that the runtime does not honour."""
    for key, runtimes in _UNSUPPORTED_BY.items():
        if config.get(key) and runtime in runtimes:
            return key
    if config.get("bias", "none") != "none":
        return f"bias = {config['bias']}"
    initialisation = config.get("init_lora_weights")
    if isinstance(initialisation, str) and initialisation.lower() not in _PLAIN_INITIALISATIONS:
        return f"init_lora_weights = {initialisation}"
    modules = config.get("target_modules")
    if runtime == SGLANG and isinstance(modules, str) and modules != "all-linear":
        return "a regular expression as target_modules"
    return None
