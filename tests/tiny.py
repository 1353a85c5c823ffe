"""Tiny random targets, and the smallest job that uses every stage."""

import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from asyncdflash import Coordinator, Settings, Stepped
from asyncdflash.config.settings import DrafterSettings, TargetSettings
from asyncdflash.data.store.tree import Tokens
from asyncdflash.drafter.defaults import design_drafter
from asyncdflash.drafter.head import FrozenHead
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.target.model import Target
from asyncdflash.target.spec import TargetSpec

WORDS = [f"w{index}" for index in range(90)]
SPECIAL = ["<end>", "<user>", "<assistant>", "<unk>", "<pad>", "<spare>"]
TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
SHAPE = {
    "vocab_size": len(WORDS) + len(SPECIAL),
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "eos_token_id": 0,
    "pad_token_id": 4,
    "bos_token_id": None,
}


def qwen3(**changes):
    return transformers.Qwen3Config(**SHAPE | changes)


def save_target(folder, config=None, loader=transformers.AutoModelForCausalLM):
    vocabulary = {word: index for index, word in enumerate(SPECIAL + WORDS)}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(SPECIAL)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", pad_token="<pad>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        loader.from_config(config or qwen3()).save_pretrained(folder)
    return folder


def edit_config(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def save_prompts(file, count=40):
    rng = random.Random(0)
    prompts = (" ".join(rng.choices(WORDS, k=rng.randint(2, 12))) for _ in range(count))
    file.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return file


def save_tokens(file, count=60, longest=60):
    """Ready samples that a drafter learns within a few steps: they count upwards."""
    rng, lines = random.Random(0), []
    for _ in range(count):
        first, length = rng.randrange(len(WORDS)), rng.randint(longest // 4, longest)
        ids = [len(SPECIAL) + (first + index) % len(WORDS) for index in range(length)]
        lines.append({"input_ids": ids, "loss_mask": [int(i >= 4) for i in range(length)]})
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return file


def settings(target_folder, prompts_file, /, output, **changes):
    sections = {
        "target": {"model": str(target_folder), "precision": "fp32", "devices": ["cpu"]},
        "drafter": {"layers": 2, "block_size": 4, "precision": "fp32", "devices": ["cpu"]},
        "data": {"path": [str(prompts_file)], "max_length": 96},
        "generate": {"max_new_tokens": 20},
        "train": {"steps": 6, "batch_tokens": 192},
        "eval": {"limit": 2, "max_new_tokens": 12},
        "live": {},
        "plan": {},
        "report": {},
        "runtime": {},
    }
    merged = {name: {**values, **changes.get(name, {})} for name, values in sections.items()}
    return Settings(output=output, **merged)


async def run(settings, stop_at=None, samples=None):
    """All the events of a run, which is stopped once it has reported the step `stop_at`."""
    events = []
    async with Coordinator(settings, samples) as coordinator:
        async for event in coordinator:
            events.append(event)
            if isinstance(event, Stepped) and event.step == stop_at:
                coordinator.stop()
    return events


async def next_of(kind, run):
    while not isinstance(event := await anext(run), kind):
        pass
    return event


def logged_losses(folder):
    """Those of metrics.jsonl, which must have each step once."""
    events = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    steps = [event for event in events if event["event"] == "stepped"]
    assert [event["step"] for event in steps] == list(range(1, len(steps) + 1))
    return [event["loss"] for event in steps]


def of(kind, events):
    return [event for event in events if isinstance(event, kind)]


def losses(events):
    return [event.loss for event in of(Stepped, events)]


def load_target(folder, device="cpu", dtype=torch.float32, **settings):
    spec = TargetSpec(TargetSettings(model=str(folder), **settings))
    return Target(spec, [torch.device(name) for name in device.split(",")], dtype)


def random_drafter(target, shape=None, **settings):
    """With weights large enough, norms included, that every input moves the logits."""
    config = design_drafter(
        target.spec,
        DrafterSettings(**{"variant": "dflash", "layers": 2, "block_size": 4, **settings}),
    )
    config = replace(config, **shape or {})
    drafter, generator = make_drafter(config), torch.Generator().manual_seed(1)
    weights = {
        name: (len(shape) == 1) + 0.2 * torch.randn(shape, generator=generator)
        for name, shape in drafter.parameter_shapes().items()
    }
    drafter.assign_weights({name: weight.to(target.device) for name, weight in weights.items()})
    drafter.attach_frozen_head(
        head := FrozenHead.from_target(target, config, target.device, torch.float32)
    )
    return drafter, head


def random_sample(length, prompt, seed):
    ids = np.random.default_rng(seed).integers(len(SPECIAL), SHAPE["vocab_size"], length)
    return Tokens(ids.astype(np.int32), np.arange(length) >= prompt)
