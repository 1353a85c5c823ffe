"""The inference runtimes, and the target families whose hidden states each can give a drafter."""

VLLM = "vLLM"
SGLANG = "SGLang"
LLAMA_CPP = "llama.cpp"
RUNTIMES = (VLLM, SGLANG, LLAMA_CPP)

# The `model_type`s that each set of runtimes has a hidden-state hook for. They were read from
# vLLM 0.36, SGLang 1.0.1, and the llama.cpp in llama-cpp-python 0.3.38.
_FAMILIES_BY_RUNTIMES = {
    RUNTIMES: "llama mistral qwen3 qwen3_moe qwen3_next qwen3_5 qwen3_5_moe qwen3_vl gemma4 "
    "gpt_oss nemotron_h muse_glimmer deepseek_v4",
    (VLLM, SGLANG): "qwen3_vl_moe phi3 ministral3 deepseek_v2 deepseek_v3 glm_moe_dsa kimi_k25 "
    "laguna glm5_next",
    (VLLM, LLAMA_CPP): "granite granitemoe minimax_m2 hunyuan_v1_dense",
    (VLLM,): "qwen2 qwen2_5_vl qwen2_moe mistral3 smollm3 olmo2 olmo3 apertus phi seed_oss",
    (SGLANG, LLAMA_CPP): "lfm2 lfm2_moe",
    (SGLANG,): "glm4_moe_lite",
    (LLAMA_CPP,): "mixtral granitemoehybrid qwen4_exp",
    (): "gemma gemma2 gemma3 gemma3n glm4 glm4_moe cohere2 exaone4 gpt2 gpt_neox",
}
# The same table by `model_type`. Nothing is known of a family that is missing.
RUNTIMES_BY_FAMILY = {
    family: runtimes
    for runtimes, families in _FAMILIES_BY_RUNTIMES.items()
    for family in families.split()
}
# Why a runtime would give the drafter other inputs than it had in training, or none, by family.
FAMILY_FAULTS = {
    VLLM: {
        "gemma": "it lends the drafter a gemma target's embedding with a scale that training lacks",
        "gpt_neox": "it cannot find a gpt_neox target's embedding, which the drafter shares",
        "idefics3": "it cannot tap an idefics3 target, such as SmolVLM",
        "qwen4_moe": "it cannot tap a qwen4_moe target",
        "smolvlm": "it cannot tap a smolvlm target",
    },
    SGLANG: dict.fromkeys(
        ("qwen4_exp", "qwen4_moe"),
        "it taps a learnt mix of the target's residual streams, and the drafter reads their mean",
    ),
}
# SGLang has a hook in these families for DSpark only.
DSPARK_ONLY_IN_SGLANG = ("deepseek_v4",)

# The oldest release of each runtime that serves a drafter well. Some older ones load it without
# complaint, and then draft badly. Older vLLM also lacks the flags that keep a busy server fast.
MIN_VERSIONS = {VLLM: "0.36", SGLANG: "0.5.19", LLAMA_CPP: "b10809"}
# The releases in which the newer features were seen to exist.
RECENT_SGLANG = "1.0.1"
RECENT_LLAMA_CPP = "b12651"
# The families whose hook needs a newer release than `MIN_VERSIONS` names.
MIN_VERSIONS_BY_FAMILY = {
    "deepseek_v4": {SGLANG: RECENT_SGLANG, LLAMA_CPP: RECENT_LLAMA_CPP},
    "glm5_next": {SGLANG: RECENT_SGLANG},
    "qwen4_exp": {LLAMA_CPP: RECENT_LLAMA_CPP},
    "gemma4": {SGLANG: RECENT_SGLANG},
    "kimi_k25": {SGLANG: RECENT_SGLANG},
    "laguna": {SGLANG: RECENT_SGLANG},
    "muse_glimmer": {SGLANG: RECENT_SGLANG, LLAMA_CPP: RECENT_LLAMA_CPP},
}
