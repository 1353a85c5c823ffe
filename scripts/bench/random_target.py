"""Write a target with random weights at a real model's dimensions, to measure time and memory.

    python scripts/bench/random_target.py large runs/large-target

The folder is an ordinary transformers model, with ready tokens in `samples.jsonl`.
"""

import argparse
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)

WORDS = 4096  # The tokenizer's size. The embedding's other rows are unused, as a mask token needs.
END = "<|end|>"


@dataclass(frozen=True)
class Workload:
    """A target's dimensions, and the tokens in each of its samples."""

    layers: int
    width: int
    mlp: int
    heads: int
    tied: bool
    sample_length: int
    vocabulary: int = 151_936
    kv_heads: int = 8
    head_dim: int = 128
    family: str = "qwen3"
    more: dict[str, Any] = field(default_factory=dict)
    block_fp8: bool = False


WORKLOADS = {
    "large": Workload(36, 4096, 12_288, 32, tied=False, sample_length=3072),  # Qwen3-8B
    "medium": Workload(36, 2560, 9728, 32, tied=True, sample_length=2048),  # Qwen3-4B
    "small": Workload(28, 1024, 3072, 16, tied=True, sample_length=1024),  # Qwen3-0.6B
    # As many kernels as `large`, each with next to nothing to do: a step is the host's time.
    "hollow": Workload(36, 64, 128, 4, False, 128, vocabulary=WORDS + 1, kv_heads=2, head_dim=16),
    "tiny": Workload(6, 64, 128, 4, True, 128, vocabulary=WORDS + 1, kv_heads=2, head_dim=16),
}
_LARGE, _TINY = WORKLOADS["large"], WORKLOADS["tiny"]
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_FEW_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LINEAR = {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
_FEW_LINEAR = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
WORKLOADS |= {
    "dense": _LARGE,
    "fp8": replace(_LARGE, block_fp8=True),
    # Qwen3-30B-A3B, at a third of its depth.
    "moe": Workload(16, 2048, 6144, 32, False, 3072, kv_heads=4, family="qwen3_moe", more=_EXPERTS),
    # Qwen3.5-9B
    "hybrid": replace(
        _LARGE, layers=32, heads=16, kv_heads=4, head_dim=256, family="qwen3_5_text", more=_LINEAR
    ),
}
# What stands in for them without a GPU.
_WITHOUT_GPU = {
    "fp8": replace(_TINY, width=128, head_dim=64, block_fp8=True),
    "moe": replace(_TINY, family="qwen3_moe", more=_FEW_EXPERTS),
    "hybrid": replace(_TINY, family="qwen3_5_text", more=_FEW_LINEAR),
}


def model_config(workload: Workload) -> PreTrainedConfig:
    return AutoConfig.for_model(
        workload.family,
        vocab_size=workload.vocabulary,
        hidden_size=workload.width,
        intermediate_size=workload.mlp,
        num_hidden_layers=workload.layers,
        num_attention_heads=workload.heads,
        num_key_value_heads=workload.kv_heads,
        head_dim=workload.head_dim,
        max_position_embeddings=40_960,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        tie_word_embeddings=workload.tied,
        eos_token_id=0,
        **workload.more,
    )


def random_model(workload: Workload, device: str) -> PreTrainedModel:
    """The model in bf16, initialised where it will be: on a CPU, `large` takes minutes."""
    with torch.device(device):
        return AutoModelForCausalLM.from_config(model_config(workload), dtype=torch.bfloat16)


def word_tokenizer(size: int = WORDS) -> PreTrainedTokenizerFast:
    """The end token, then the words w1, w2 and so on. Any other word reads as w1."""
    words = {END: 0} | {f"w{index}": index for index in range(1, size)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="w1"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=END,
        pad_token=END,
        chat_template="{% for message in messages %}{{ message['content'] }} {% endfor %}",
    )


def random_samples(lengths: Iterable[int]) -> Iterator[dict[str, list[int]]]:
    """Ready tokens, of which the first eighth is prompt."""
    generator = np.random.default_rng(0)
    for length in lengths:
        loss_mask = [int(position >= length // 8) for position in range(length)]
        yield {"input_ids": generator.integers(1, WORDS, length).tolist(), "loss_mask": loss_mask}


def write_samples(file: Path, lengths: Iterable[int]) -> None:
    with file.open("w") as lines:
        for sample in random_samples(lengths):
            print(json.dumps(sample), file=lines)


def _in_block_fp8(model: PreTrainedModel) -> Iterator[tuple[str, torch.Tensor]]:
    """Its tensors as Qwen's FP8 checkpoints have them. Its configuration says so from then on."""
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    for name, tensor in model.state_dict().items():
        if name.endswith("proj.weight"):
            blocks = tensor.float().view(len(tensor) // 128, 128, -1, 128)
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            yield f"{name}_scale_inv", scales[:, 0, :, 0]
            tensor = (blocks / scales).to(torch.float8_e4m3fn).view_as(tensor)
        yield name, tensor


def write_target(workload: Workload, folder: Path, samples: int, device: str) -> None:
    torch.manual_seed(0)
    model = random_model(workload, device)
    tensors = dict(_in_block_fp8(model)) if workload.block_fp8 else None
    # In shards, so that the host never holds the whole model.
    model.save_pretrained(folder, state_dict=tensors, max_shard_size="4GB")
    word_tokenizer().save_pretrained(folder)
    write_samples(folder / "samples.jsonl", [workload.sample_length] * samples)


def add_folder_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--folder", type=Path, help="keep the target here, for the next time")


@contextmanager
def target_folder(name: str, kept: Path | None) -> Iterator[Path]:
    """That of a workload. Without a GPU its shape is tiny, whatever is asked."""
    with TemporaryDirectory() as scratch:
        folder, gpu = kept or Path(scratch), torch.cuda.is_available()
        if not (folder / "samples.jsonl").exists():
            workload = WORKLOADS[name] if gpu else _WITHOUT_GPU.get(name, _TINY)
            write_target(workload, folder, 0, "cuda" if gpu else "cpu")
        yield folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--samples", type=int, default=256)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--length", type=int, help="a sample's tokens, if not the workload's")
    given = parser.parse_args()
    workload = WORKLOADS[given.workload]
    workload = replace(workload, sample_length=given.length or workload.sample_length)
    write_target(workload, given.folder, given.samples, given.device)


if __name__ == "__main__":
    main()
