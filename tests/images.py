"""Small processors of the families that take images, and images to give them."""

import base64
import io
import json
import re
from pathlib import Path

import numpy as np
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

FAMILIES = ("qwen3_vl", "qwen3_5", "gemma4", "smolvlm")
# Their ids are 0 and 1 in every family.
END, PAD = "<|im_end|>", "<pad>"
PATCH_SIZE = 4

_MARK = re.compile(r"<[/|]?\w+\|?>")
_QWEN = {
    "placeholder": "<|vision_start|><|image_pad|><|vision_end|>",
    "tokens": ["<|video_pad|>"],
    "named_tokens": {},
    "processor": {"processor_class": "Qwen3VLProcessor"},
    # From 4 to 30 tokens, each of 8 x 8 pixels.
    "image_processor": {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": PATCH_SIZE,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "size": {"shortest_edge": 4 * 64, "longest_edge": 30 * 64},
    },
    "video_processor": {"video_processor_type": "Qwen3VLVideoProcessor"},
}
_BY_FAMILY = {
    "qwen3_vl": _QWEN,
    "qwen3_5": _QWEN,
    "gemma4": {
        "placeholder": "<|image|>",
        "tokens": ["<|video|>"],
        "named_tokens": {
            "image_token": "<|image|>",
            "boi_token": "<|image>",
            "eoi_token": "<image|>",
            "audio_token": "<|audio|>",
            "boa_token": "<|audio>",
            "eoa_token": "<audio|>",
        },
        "processor": {"processor_class": "Gemma4Processor", "image_seq_length": 70},
        # The processor allows no fewer tokens.
        "image_processor": {
            "image_processor_type": "Gemma4ImageProcessor",
            "patch_size": PATCH_SIZE,
            "pooling_kernel_size": 2,
            "max_soft_tokens": 70,
        },
        "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
    },
    "smolvlm": {
        "placeholder": "<image>",
        "tokens": [
            *("<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
            *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
        ],
        "named_tokens": {},
        "processor": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        # Two or four tiles of 16 x 16 pixels and the whole, each 4 tokens at a scale_factor of 2.
        "image_processor": {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
        },
    },
}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}PLACEHOLDER{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def add_processor(folder, family, template=None):
    """Save a byte-level tokenizer, a chat template and a processor's config. Return the first."""
    parts = _BY_FAMILY[family]
    template = template or _TEMPLATE.replace("PLACEHOLDER", parts["placeholder"])
    marks = [*_MARK.findall(parts["placeholder"] + template), *parts["named_tokens"].values()]
    special = list(dict.fromkeys([END, PAD, *marks, *parts["tokens"]]))
    pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(special)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token=END,
        pad_token=PAD,
        chat_template=template,
        **parts["named_tokens"],
    )
    tokenizer.save_pretrained(folder)
    names = ("image_processor", "video_processor", "feature_extractor")
    config = parts["processor"] | {name: parts[name] for name in names if name in parts}
    Path(folder, "processor_config.json").write_text(json.dumps(config))
    return tokenizer


def picture(seed=0, width=40, height=24):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def png(seed=0, width=40, height=24):
    return encoded(picture(seed, width, height))


def data_url(content):
    return "data:image/png;base64," + base64.b64encode(content).decode()


def image_part(source):
    """OpenAI's part for a file's bytes, or for a path or a URL."""
    url = data_url(source) if isinstance(source, bytes) else str(source)
    return {"type": "image_url", "image_url": {"url": url}}


def asking(text, *sources):
    """A user's turn with images, and then a text."""
    return {"role": "user", "content": [*map(image_part, sources), {"type": "text", "text": text}]}
