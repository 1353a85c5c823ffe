"""A tiny configuration of each family of targets."""

import peft
import torch
import transformers as hf

from tests import tiny
from tests.tiny import SHAPE

WINDOW = 8
MIXED = ["sliding_attention", "full_attention"] * 3
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 4.0,
    "original_max_position_embeddings": 256,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LINEAR = {
    "layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
GROUPED = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 2,
    "topk_group": 1,
}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2}
LATENT = {
    "num_key_value_heads": 4,
    "head_dim": 8,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
GEMMA4 = {
    "sliding_window": WINDOW,
    "global_head_dim": 32,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": SHAPE["vocab_size"],
    "final_logit_softcapping": 30.0,
}
MROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [4, 2, 2]}
VISION = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 64,
}

CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**SHAPE, tie_word_embeddings=True),
    "llama3-rope": lambda: hf.LlamaConfig(**SHAPE, rope_parameters=dict(LLAMA3)),
    "mistral": lambda: hf.MistralConfig(**SHAPE, sliding_window=WINDOW),
    "qwen2": lambda: hf.Qwen2Config(**SHAPE),
    "qwen3": lambda: hf.Qwen3Config(**SHAPE),
    "qwen3-yarn": lambda: hf.Qwen3Config(**SHAPE, rope_parameters=dict(YARN)),
    "qwen3-moe": lambda: hf.Qwen3MoeConfig(**SHAPE, **EXPERTS),
    "gemma2": lambda: hf.Gemma2Config(
        **SHAPE, sliding_window=WINDOW, attn_logit_softcapping=0.5, final_logit_softcapping=3.0
    ),
    "gemma4": lambda **changes: hf.Gemma4TextConfig(
        **SHAPE | GEMMA4 | changes, layer_types=list(MIXED)
    ),
    "phi3": lambda: hf.Phi3Config(**SHAPE, partial_rotary_factor=0.5),
    "granite": lambda: hf.GraniteConfig(**SHAPE, logits_scaling=4.0, embedding_multiplier=3.0),
    "gpt-oss": lambda: hf.GptOssConfig(
        **SHAPE, sliding_window=WINDOW, num_local_experts=4, num_experts_per_tok=2
    ),
    "qwen3.5": lambda: hf.Qwen3_5TextConfig(**SHAPE, **LINEAR),
    "qwen3-next": lambda: hf.Qwen3NextConfig(
        **SHAPE, **LINEAR, **EXPERTS, shared_expert_intermediate_size=32
    ),
    "nemotron-h": lambda: hf.NemotronHConfig(
        **{name: value for name, value in SHAPE.items() if name != "num_hidden_layers"},
        **GROUPED,
        **MAMBA,
        hybrid_override_pattern="M*EM-*",
        moe_shared_expert_intermediate_size=32,
    ),
    "glm4-moe": lambda: hf.Glm4MoeConfig(**SHAPE, **GROUPED, first_k_dense_replace=1),
    "deepseek-v3": lambda: hf.DeepseekV3Config(
        **SHAPE | LATENT, **GROUPED, first_k_dense_replace=1
    ),
    "lfm2": lambda: hf.Lfm2Config(**SHAPE, layer_types=["conv", "full_attention"] * 3),
    "qwen3-vl": lambda: hf.Qwen3VLConfig(
        text_config={**SHAPE, "rope_parameters": dict(MROPE)},
        vision_config={**VISION, "deepstack_visual_indexes": [0]},
    ),
}
UNPACKED = {"lfm2"}
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8}
# These hybrids do not store `layer_types`, or have attention and a recurrence in one layer.
OTHER_HYBRIDS = {
    "bamba": lambda: hf.BambaConfig(**SHAPE, **MAMBA2, attn_layer_indices=[1, 4]),
    "falcon-h1": lambda: hf.FalconH1Config(**SHAPE, **MAMBA2, mamba_d_ssm=128),
    "zamba2": lambda: hf.Zamba2Config(
        **{name: value for name, value in SHAPE.items() if name != "head_dim"},
        layers_block_type=["linear_attention", "hybrid"] * 3,
        mamba_d_state=8,
    ),
    "jamba": lambda: hf.JambaConfig(**SHAPE, attn_layer_period=2, attn_layer_offset=1),
}
SHALLOW = SHAPE | {"num_hidden_layers": 4}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
INDEXER = {"index_head_dim": 16, "index_n_heads": 8, "index_topk": 16}
# These families carry several residual streams from layer to layer.
MULTI_STREAM = {
    "deepseek-v4": lambda **changes: hf.DeepseekV4Config(
        **SHALLOW | ROUTED | INDEXER | {"num_key_value_heads": 1} | changes,
        q_lora_rank=32,
        o_lora_rank=16,
        o_groups=2,
        sliding_window=WINDOW,
        hc_sinkhorn_iters=2,
    ),
    "glm5-next": lambda: hf.Glm5NextConfig(
        text_config=SHALLOW
        | ROUTED
        | INDEXER
        | LATENT
        | {"head_dim": 0, "qk_rope_head_dim": 0, "index_kpool": 4, "hc_sinkhorn_iters": 2}
        | {"linear_head_dim": 16, "linear_num_heads": 2},
        vision_config=VISION | {"projection_intermediate_size": 32},
    ),
    "qwen4": lambda: hf.Qwen4TextConfig(
        **SHALLOW | LINEAR | {"layer_types": None},
        hc_lowrank=8,
        indexer_head_dim=16,
        indexer_budget=16,
    ),
}
# A family, and what is done to it.
VARIANTS = ["qwen3+lora", "qwen3-vl+lora", "llama+nf4", "qwen3+nf4+lora"]


def loader_of(name):
    takes_images = name in ("qwen3-vl", "glm5-next")
    return hf.AutoModelForImageTextToText if takes_images else hf.AutoModelForCausalLM


def save_family(name, folder):
    config = (CONFIGS | OTHER_HYBRIDS | MULTI_STREAM)[name]()
    return tiny.save_target(folder, config, loader_of(name))


def save_variant(variant, folder):
    """Save a family with its changes, as in "qwen3+nf4+lora", and return the target's settings."""
    name, *changes = variant.split("+")
    model = save_family(name, folder / "model")
    settings = {"model": str(model)}
    if "lora" in changes:
        modules = ["q_proj", "v_proj", "down_proj"]
        config = peft.LoraConfig(r=4, target_modules=modules, init_lora_weights=False)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            adapted = peft.get_peft_model(loader_of(name).from_pretrained(model), config)
        adapted.save_pretrained(folder / "adapter")
        settings["adapter"] = str(folder / "adapter")
    if "nf4" in changes:
        config = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        packed = loader_of(name).from_pretrained(
            model, quantization_config=config, device_map="cpu"
        )
        packed.save_pretrained(model)
    return settings
