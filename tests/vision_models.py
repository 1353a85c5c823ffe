"""Tiny random targets that take images, and transformers' results for them."""

import numpy as np
import torch
import transformers as hf

from asyncdflash.config.settings import TargetSettings
from asyncdflash.data.images.library import Images
from asyncdflash.target.image_ids import image_spans, plain_ids
from asyncdflash.target.model import Target
from asyncdflash.target.spec import TargetSpec
from tests import tiny
from tests.families import GEMMA4, LINEAR, MIXED, MROPE
from tests.images import PATCH_SIZE, add_processor

# Longer than Gemma's images, as the real one is.
WINDOW = 80
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "initializer_range": 0.1}


def vision_config(family, tokenizer):
    text = tiny.SHAPE | {"vocab_size": len(tokenizer), "pad_token_id": 1}
    token = tokenizer.convert_tokens_to_ids
    tower = _TOWER | {"patch_size": PATCH_SIZE}
    if family == "smolvlm":
        tower |= {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
        return hf.Idefics3Config(
            text_config={"model_type": "llama", **text},
            vision_config=tower,
            image_token_id=token("<image>"),
            pad_token_id=1,
        )
    if family == "gemma4":
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
        tower |= heads | {"num_hidden_layers": 2, "pooling_kernel_size": 2}
        text |= GEMMA4 | {"vocab_size_per_layer_input": len(tokenizer), "layer_types": list(MIXED)}
        return hf.Gemma4Config(
            text_config=text | {"sliding_window": WINDOW, "use_bidirectional_attention": "vision"},
            vision_config=tower | {"position_embedding_size": 128},
            image_token_id=token("<|image|>"),
            video_token_id=token("<|video|>"),
            audio_token_id=token("<|audio|>"),
            boi_token_id=token("<|image>"),
            eoi_token_id=token("<image|>"),
            tie_word_embeddings=False,
        )
    tower |= {"depth": 3, "num_heads": 2, "out_hidden_size": text["hidden_size"]}
    tower["num_position_embeddings"] = 16
    text["rope_parameters"] = MROPE | {"rope_theta": 100.0}
    if family == "qwen3_vl":
        tower["deepstack_visual_indexes"] = [0, 1]
    else:
        text |= LINEAR | {"partial_rotary_factor": 1.0}
    return (hf.Qwen3VLConfig if family == "qwen3_vl" else hf.Qwen3_5Config)(
        text_config=text,
        vision_config=tower,
        image_token_id=token("<|image_pad|>"),
        video_token_id=token("<|video_pad|>"),
        vision_start_token_id=token("<|vision_start|>"),
        vision_end_token_id=token("<|vision_end|>"),
    )


def save_vision_target(folder, family):
    config = vision_config(family, add_processor(folder, family))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        hf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return folder


def vision_spec(folder):
    spec = TargetSpec(TargetSettings(model=str(folder)))
    spec.use_images(Images(spec.settings))
    return spec


def load_vision_target(folder, device="cpu", dtype=torch.float32):
    return Target(vision_spec(folder), [torch.device(device)], dtype)


def sequence(target, *parts):
    """Join ids: for a number, that many of random text, and for a file's bytes, its image's."""
    images, vocab_size = target.spec.images, target.spec.vocab_size
    return np.concatenate(
        [
            images.ids(images.add(part))
            if isinstance(part, bytes)
            else np.random.default_rng([part, index]).integers(30, vocab_size, part)
            for index, part in enumerate(parts)
        ]
    ).astype(np.int32)


class Reference:
    """Transformers' own model, on what its image processor makes of all of a sequence's images."""

    def __init__(self, folder, images):
        self.model = hf.AutoModelForImageTextToText.from_pretrained(
            folder, attn_implementation="eager", dtype=torch.float32
        )
        self._processor = hf.AutoImageProcessor.from_pretrained(folder)
        self._images = images

    def inputs(self, ids):
        token_id = self._images.token_id
        inputs = {"input_ids": torch.tensor(plain_ids(ids, token_id))[None].long()}
        if pictures := [self._images.picture(span.key) for span in image_spans(ids)]:
            inputs |= self._processor([pictures], return_tensors="pt")
            inputs.pop("num_soft_tokens_per_image", None)
            if self.model.config.model_type != "idefics3":
                inputs["mm_token_type_ids"] = (inputs["input_ids"] == token_id).long()
        return inputs

    @torch.no_grad()
    def states(self, ids, taps):
        """Return what vLLM taps, which is each next layer's input, and then the final states."""
        decoder, seen = self.model.get_decoder(), []
        hooks = [
            decoder.layers[tap + 1].register_forward_pre_hook(lambda _, args: seen.append(args[0]))
            for tap in taps
        ]
        hooks.append(decoder.register_forward_hook(lambda *call: seen.append(call[2][0])))
        self.model.model.rope_deltas = None
        self.model(**self.inputs(ids), use_cache=False)
        for hook in hooks:
            hook.remove()
        return torch.cat(seen, -1)[0]

    def reply(self, prompt, length):
        self.model.model.rope_deltas = None
        config = self.model.config
        output = self.model.generate(
            **self.inputs(prompt),
            max_new_tokens=length,
            do_sample=False,
            eos_token_id=None,
            suppress_tokens=[config.image_token_id],
        )
        return output[0, len(prompt) :].tolist()
