"""The files of a Qwen3-VL target of any size, but for its weights: config, tokenizer, processor."""

import json
from pathlib import Path
from typing import Any

from pictures import subject
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast, Qwen3VLConfig

PATCH_SIZE = 16
# An image's token covers two patches by two.
TOKEN_SIDE = 2 * PATCH_SIZE
END_TOKEN = "<|im_end|>"
IMAGE_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
    "video_token_id": "<|video_pad|>",
}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# The embedding has more rows, which leaves one for the drafter's mask token.
TOKENIZER_SIZE = 640


def write_target_files(folder: Path, text: dict[str, Any], vision: dict[str, Any]) -> Qwen3VLConfig:
    """Save all but the weights, and return the config. `text` and `vision` have its sizes."""
    tokenizer = _train_tokenizer()
    tokenizer.save_pretrained(folder)
    preprocessor = {
        "processor_class": "Qwen3VLProcessor",
        "patch_size": PATCH_SIZE,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "size": {"shortest_edge": 4 * TOKEN_SIDE**2, "longest_edge": 2048 * TOKEN_SIDE**2},
    }
    for name, kind in (
        ("preprocessor_config.json", {"image_processor_type": "Qwen2VLImageProcessor"}),
        ("video_preprocessor_config.json", {"video_processor_type": "Qwen3VLVideoProcessor"}),
    ):
        (folder / name).write_text(json.dumps(preprocessor | kind))

    # As in the real models, 3/8 of the frequencies are for time, and 5/16 for rows and for columns.
    sections = [share * text["head_dim"] // 32 for share in (6, 5, 5)]
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
    config = Qwen3VLConfig(
        text_config=text
        | {"rope_parameters": rope | {"mrope_section": sections}, "eos_token_id": 0},
        vision_config=vision | {"out_hidden_size": text["hidden_size"], "patch_size": PATCH_SIZE},
        architectures=["Qwen3VLForConditionalGeneration"],
        **{key: tokenizer.convert_tokens_to_ids(token) for key, token in IMAGE_TOKENS.items()},
    )
    config.save_pretrained(folder)
    return config


def _train_tokenizer() -> PreTrainedTokenizerFast:
    """Learn a byte-level BPE from the questions and the answers of `pictures.py`."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENIZER_SIZE,
        special_tokens=[END_TOKEN, "<|im_start|>", *IMAGE_TOKENS.values()],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    subjects = [subject(number, (64, 64)) for number in range(64)]
    core.train_from_iterator([f"{own.question} {own.answer}" for own in subjects], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=END_TOKEN, pad_token=END_TOKEN, chat_template=TEMPLATE
    )
