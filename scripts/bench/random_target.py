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

# The embedding's other rows are unused, which leaves one for the drafter's mask token.
TOKENIZER_SIZE = 4096
END_TOKEN = "<|end|>"
FP8_BLOCK = 128
FP8_MAX = 448


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A target's dimensions, and the tokens in each of its samples."""

    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    tied_embeddings: bool = False
    sample_length: int
    vocab_size: int = 151_936
    kv_heads: int = 8
    head_dim: int = 128
    model_type: str = "qwen3"
    extra_config: dict[str, Any] = field(default_factory=dict)
    block_fp8: bool = False


_QWEN3_8B = Workload(
    layers=36, hidden_size=4096, intermediate_size=12_288, heads=32, sample_length=3072
)
_QWEN3_4B = Workload(
    layers=36,
    hidden_size=2560,
    intermediate_size=9728,
    heads=32,
    tied_embeddings=True,
    sample_length=2048,
)
_TINY = Workload(
    layers=6,
    hidden_size=64,
    intermediate_size=128,
    heads=4,
    tied_embeddings=True,
    sample_length=128,
    vocab_size=TOKENIZER_SIZE + 1,
    kv_heads=2,
    head_dim=16,
)
WORKLOADS = {
    "large": _QWEN3_8B,
    "medium": _QWEN3_4B,
    # A third of its depth, so that the drafter's part of a step is larger.
    "shallow": replace(_QWEN3_4B, layers=12),
    # Qwen3-0.6B
    "small": Workload(
        layers=28,
        hidden_size=1024,
        intermediate_size=3072,
        heads=16,
        tied_embeddings=True,
        sample_length=1024,
    ),
    # As many kernels as `large`, each with next to nothing to do: a step is the host's time.
    "hollow": replace(_TINY, layers=36, tied_embeddings=False),
    "tiny": _TINY,
    "dense": _QWEN3_8B,
    "fp8": replace(_QWEN3_8B, block_fp8=True),
    # Qwen3-30B-A3B, at a third of its depth.
    "moe": Workload(
        layers=16,
        hidden_size=2048,
        intermediate_size=6144,
        heads=32,
        sample_length=3072,
        kv_heads=4,
        model_type="qwen3_moe",
        extra_config={"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    ),
    # Qwen3.5-9B
    "hybrid": replace(
        _QWEN3_8B,
        layers=32,
        heads=16,
        kv_heads=4,
        head_dim=256,
        model_type="qwen3_5_text",
        extra_config={"linear_num_key_heads": 16, "linear_num_value_heads": 32},
    ),
}
# Tiny models of the same kinds, which stand in for those workloads without a GPU.
_WITHOUT_GPU = {
    "fp8": replace(_TINY, hidden_size=128, head_dim=64, block_fp8=True),
    "moe": replace(
        _TINY,
        model_type="qwen3_moe",
        extra_config={"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    ),
    "hybrid": replace(
        _TINY,
        model_type="qwen3_5_text",
        extra_config={"linear_num_key_heads": 1, "linear_num_value_heads": 2},
    ),
}


def model_config(workload: Workload) -> PreTrainedConfig:
    return AutoConfig.for_model(
        workload.model_type,
        vocab_size=workload.vocab_size,
        hidden_size=workload.hidden_size,
        intermediate_size=workload.intermediate_size,
        num_hidden_layers=workload.layers,
        num_attention_heads=workload.heads,
        num_key_value_heads=workload.kv_heads,
        head_dim=workload.head_dim,
        max_position_embeddings=40_960,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        tie_word_embeddings=workload.tied_embeddings,
        eos_token_id=0,
        **workload.extra_config,
    )


def random_model(workload: Workload, device: str) -> PreTrainedModel:
    """Initialise the model in bf16, directly on `device`: on a CPU, `large` takes minutes."""
    with torch.device(device):
        return AutoModelForCausalLM.from_config(model_config(workload), dtype=torch.bfloat16)


def word_tokenizer(size: int = TOKENIZER_SIZE) -> PreTrainedTokenizerFast:
    """Build a tokenizer of the end token and the words w1, w2 and so on. Others read as w1."""
    words = {END_TOKEN: 0} | {f"w{index}": index for index in range(1, size)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="w1"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=END_TOKEN,
        pad_token=END_TOKEN,
        chat_template="{% for message in messages %}{{ message['content'] }} {% endfor %}",
    )


def random_samples(lengths: Iterable[int]) -> Iterator[dict[str, list[int]]]:
    """Yield a tokenised record of each length, of which the first eighth is the prompt."""
    generator = np.random.default_rng(0)
    for length in lengths:
        loss_mask = [int(position >= length // 8) for position in range(length)]
        input_ids = generator.integers(1, TOKENIZER_SIZE, length).tolist()
        yield {"input_ids": input_ids, "loss_mask": loss_mask}


def mixed_lengths(row_length: int, count: int) -> np.ndarray:
    """Draw log-normal sample lengths that fit a row. Their median is 600 in a row of 3,072."""
    median = row_length * 600 / 3072
    lengths = np.random.default_rng(0).lognormal(np.log(median), 1, count)
    return lengths.clip(16, row_length).astype(int)


def write_samples(file: Path, lengths: Iterable[int]) -> None:
    with file.open("w") as lines:
        for sample in random_samples(lengths):
            print(json.dumps(sample), file=lines)


def _block_fp8_tensors(model: PreTrainedModel) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the model's named tensors as Qwen's FP8 checkpoints have them, and mark its config.

    Each projection becomes FP8, with a scale for every square block of its weights.
    """
    block_size = [FP8_BLOCK, FP8_BLOCK]
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": block_size}
    for name, tensor in model.state_dict().items():
        if name.endswith("proj.weight"):
            blocks = tensor.float().view(len(tensor) // FP8_BLOCK, FP8_BLOCK, -1, FP8_BLOCK)
            scales = blocks.abs().amax((1, 3), keepdim=True) / FP8_MAX
            yield f"{name}_scale_inv", scales[:, 0, :, 0]
            tensor = (blocks / scales).to(torch.float8_e4m3fn).view_as(tensor)
        yield name, tensor


def write_target(workload: Workload, folder: Path, num_samples: int, device: str) -> None:
    """Save a random model, its tokenizer, and full-length samples in samples.jsonl."""
    torch.manual_seed(0)
    model = random_model(workload, device)
    tensors = dict(_block_fp8_tensors(model)) if workload.block_fp8 else None
    # In shards, so that the host never holds the whole model.
    model.save_pretrained(folder, state_dict=tensors, max_shard_size="4GB")
    word_tokenizer().save_pretrained(folder)
    write_samples(folder / "samples.jsonl", [workload.sample_length] * num_samples)


def add_folder_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--folder", type=Path, help="keep the target here, for the next time")


@contextmanager
def target_folder(name: str, kept_in: Path | None) -> Iterator[Path]:
    """Yield a folder with the named workload's target: `kept_in`, or else a temporary one.

    The target is written unless it is there already. Without a GPU its shape is always tiny.
    """
    with TemporaryDirectory() as scratch:
        folder = kept_in or Path(scratch)
        has_gpu = torch.cuda.is_available()
        if not (folder / "samples.jsonl").exists():
            workload = WORKLOADS[name] if has_gpu else _WITHOUT_GPU.get(name, _TINY)
            write_target(workload, folder, num_samples=0, device="cuda" if has_gpu else "cpu")
        yield folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--samples", type=int, default=256)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--length", type=int, help="a sample's tokens, if not the workload's")
    args = parser.parse_args()
    workload = WORKLOADS[args.workload]
    workload = replace(workload, sample_length=args.length or workload.sample_length)
    write_target(workload, args.folder, args.samples, args.device)


if __name__ == "__main__":
    main()
