"""Write a target with random weights at a real model's dimensions, to measure time and memory.

    python scripts/bench/random_target.py large runs/large-target

The folder is an ordinary transformers model, with ready tokens in `samples.jsonl`.
"""

import argparse
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast, Qwen3Config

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


WORKLOADS = {
    "large": Workload(36, 4096, 12_288, 32, tied=False, sample_length=3072),  # Qwen3-8B
    "medium": Workload(36, 2560, 9728, 32, tied=True, sample_length=2048),  # Qwen3-4B
    "small": Workload(28, 1024, 3072, 16, tied=True, sample_length=1024),  # Qwen3-0.6B
    # As many kernels as `large`, each with next to nothing to do: a step is the host's time.
    "hollow": Workload(36, 64, 128, 4, False, 128, vocabulary=WORDS + 1, kv_heads=2, head_dim=16),
    "tiny": Workload(6, 64, 128, 4, True, 128, vocabulary=WORDS + 1, kv_heads=2, head_dim=16),
}
WORKLOADS["dense"] = WORKLOADS["large"]


def random_model(workload: Workload, device: str) -> PreTrainedModel:
    """The model in bf16, initialised where it will be: on a CPU, `large` takes minutes."""
    config = Qwen3Config(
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
    )
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def word_tokenizer() -> PreTrainedTokenizerFast:
    """The end token, then the words w1, w2 and so on. Any other word reads as w1."""
    words = {END: 0} | {f"w{index}": index for index in range(1, WORDS)}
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


def write_target(workload: Workload, folder: Path, samples: int, device: str) -> None:
    torch.manual_seed(0)
    # In shards, so that the host never holds the whole model.
    random_model(workload, device).save_pretrained(folder, max_shard_size="4GB")
    word_tokenizer().save_pretrained(folder)
    write_samples(folder / "samples.jsonl", [workload.sample_length] * samples)


def add_folder_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--folder", type=Path, help="keep the target here, for the next time")


@contextmanager
def target_folder(given: argparse.Namespace) -> Iterator[Path]:
    """That of `given.workload`. Without a GPU its shape is tiny, whatever is asked."""
    with TemporaryDirectory() as scratch:
        folder, gpu = given.folder or Path(scratch), torch.cuda.is_available()
        if not (folder / "samples.jsonl").exists():
            write_target(
                WORKLOADS[given.workload if gpu else "tiny"], folder, 0, "cuda" if gpu else "cpu"
            )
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
