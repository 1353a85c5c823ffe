"""The runtimes, and the target families whose hidden states each can hand to a drafter."""

VLLM, SGLANG, LLAMA_CPP = RUNTIMES = ("vLLM", "SGLang", "llama.cpp")

# Read from vLLM 0.36, SGLang 1.0.1, and the llama.cpp in llama-cpp-python 0.3.38.
_FAMILIES = {
    RUNTIMES: "llama mistral qwen3 qwen3_moe qwen3_next qwen3_5 qwen3_5_moe qwen3_vl gemma4 "
    "gpt_oss nemotron_h muse_glimmer",
    (VLLM, SGLANG): "qwen3_vl_moe phi3 ministral3 deepseek_v2 deepseek_v3 glm_moe_dsa kimi_k25 "
    "laguna",
    (VLLM, LLAMA_CPP): "granite granitemoe minimax_m2 hunyuan_v1_dense",
    (VLLM,): "qwen2 qwen2_5_vl qwen2_moe mistral3 smollm3 olmo2 olmo3 apertus phi seed_oss",
    (SGLANG, LLAMA_CPP): "lfm2 lfm2_moe",
    (SGLANG,): "glm4_moe_lite",
    (LLAMA_CPP,): "mixtral granitemoehybrid",
    (): "gemma gemma2 gemma3 gemma3n glm4 glm4_moe cohere2 exaone4 gpt2 gpt_neox",
}
# By the target's model_type. Nothing is known of a family that is missing.
TAPPED_BY = {name: runtimes for runtimes, names in _FAMILIES.items() for name in names.split()}
# vLLM has the hook for these, but the embedding that it lends to the drafter is of no use.
EMBEDDING_FAULTS_IN_VLLM = {
    "gemma": "it lends the drafter a gemma target's embedding with a scale that training lacks",
    "gpt_neox": "it cannot find a gpt_neox target's embedding, which the drafter shares",
}
# The first release that was seen to tap the family, where the runtime's least version does not.
FAMILY_VERSIONS = {
    "gemma4": {SGLANG: "1.0.1"},
    "kimi_k25": {SGLANG: "1.0.1"},
    "laguna": {SGLANG: "1.0.1"},
    "muse_glimmer": {SGLANG: "1.0.1", LLAMA_CPP: "b12651"},
}
