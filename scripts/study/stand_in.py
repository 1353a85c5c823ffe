"""Train a small stand-in target on this machine's Python sources, where no real one is at hand.

    python scripts/study/stand_in.py runs/stand-in-target

The folder is an ordinary transformers model, with `prompts.jsonl` for settings/stand-in-cpu.toml.
The default shape is for a GPU. With --start, it fine-tunes such a folder instead.
"""

import argparse
import json
import random
import site
import sysconfig
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import GenerationConfig, PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

END, RESERVED = "<|end_of_source|>", "<|reserved_0|>"
CONTENT_ONLY = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
HEAD_DIM = 64
LONGEST_SOURCE = 100_000  # Characters. Longer files are mostly generated tables.
FILES_AT_ONCE = 1024

Loss = Callable[[torch.Tensor], torch.Tensor]


@contextmanager
def phase(name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    print(f"{name}: {time.perf_counter() - started:.1f} s", flush=True)


def read_source(path: Path) -> str:
    with path.open(encoding="utf-8", errors="ignore") as file:
        return file.read(LONGEST_SOURCE)


def sources(pattern: str) -> Iterator[list[str]]:
    """The installed Python files in a seeded order, read a batch at a time."""
    roots = {sysconfig.get_path("stdlib"), *site.getsitepackages()}
    paths = sorted({path for root in roots for path in Path(root).rglob(pattern)})
    random.Random(0).shuffle(paths)
    with ThreadPoolExecutor(16) as pool:
        for start in range(0, len(paths), FILES_AT_ONCE):
            files = filter(Path.is_file, paths[start : start + FILES_AT_ONCE])
            yield list(pool.map(read_source, files))


def train_tokenizer(texts: list[str], size: int) -> Tokenizer:
    """Byte-level BPE. The last token never occurs, so that a drafter can mask with it."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size - 2,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_special_tokens([END, RESERVED])
    return tokenizer


def read_corpus(shape: argparse.Namespace) -> tuple[Tokenizer, np.ndarray]:
    """A tokenizer, and the tokens for all steps if the machine has as many."""
    batches, wanted = sources(shape.files), shape.steps * shape.batch * shape.length
    with phase("tokenizer"):
        texts = next(batches)
        if shape.start:
            tokenizer = Tokenizer.from_file(str(shape.start / "tokenizer.json"))
        else:
            tokenizer = train_tokenizer(texts, shape.vocabulary)
    with phase("corpus"):
        files: list[np.ndarray] = []
        while texts and sum(map(len, files)) < wanted:
            encoded = tokenizer.encode_batch_fast([text + END for text in texts])
            files += [np.array(each.ids, dtype=np.int32) for each in encoded]
            texts = next(batches, [])
    return tokenizer, np.concatenate(files)


def draw_prompts(tokenizer: Tokenizer, corpus: np.ndarray, count: int, length: int) -> list[str]:
    """Distinct passages of the corpus whose text gives the same `length` tokens again."""
    prompts: dict[str, None] = {}
    starts = np.random.default_rng(0).permutation(len(corpus) // length) * length
    for first in range(0, len(starts), count):
        windows = [corpus[at : at + length].tolist() for at in starts[first : first + count]]
        texts = tokenizer.decode_batch(windows)
        # The round trip drops windows that split a character or hold the end of a file.
        for window, text, again in zip(
            windows, texts, tokenizer.encode_batch_fast(texts), strict=True
        ):
            if again.ids == window and text == text.strip():
                prompts[text] = None
        if len(prompts) >= count:
            return list(prompts)[:count]
    raise SystemExit(f"the corpus holds only {len(prompts)} prompts: lower --prompts")


def build_model(shape: argparse.Namespace) -> Qwen3ForCausalLM:
    if shape.start:
        return Qwen3ForCausalLM.from_pretrained(shape.start).float().to(shape.device).train()
    heads = shape.width // HEAD_DIM
    config = Qwen3Config(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=3 * shape.width,
        num_hidden_layers=shape.layers,
        num_attention_heads=heads,
        num_key_value_heads=max(heads // 4, 1),
        head_dim=HEAD_DIM,
        max_position_embeddings=4096,
        tie_word_embeddings=False,
    )
    with torch.device(shape.device):
        return Qwen3ForCausalLM(config)


def loss_of(model: Qwen3ForCausalLM, compiled: bool) -> Loss:
    """The next-token loss of rows [batch, length + 1].

    It walks the layers itself: one compiled layer then serves all, and no mask is checked on the
    host, which would make every step wait for the GPU.
    """
    body = model.model

    @torch.compile(dynamic=False, disable=not compiled)
    def through(layer, hidden, rotation):
        return layer(hidden, position_embeddings=rotation)

    @torch.compile(dynamic=False, disable=not compiled)
    def score(hidden, labels):
        logits = model.lm_head(body.norm(hidden))
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())

    def loss(rows: torch.Tensor) -> torch.Tensor:
        with torch.autocast(rows.device.type, torch.bfloat16):
            hidden = body.embed_tokens(rows[:, :-1]).bfloat16()
            positions = torch.arange(hidden.shape[1], device=rows.device)[None]
            rotation = body.rotary_emb(hidden, positions)
            for layer in body.layers:
                hidden = through(layer, hidden, rotation)
            return score(hidden, rows[:, 1:].contiguous())

    return loss


def train(
    model: Qwen3ForCausalLM, loss: Loss, corpus: np.ndarray, shape: argparse.Namespace
) -> None:
    rows = torch.from_numpy(corpus).to(shape.device).unfold(0, shape.length + 1, shape.length)
    order = torch.randperm(max(len(rows), shape.steps * shape.batch), device=shape.device)
    weights = list(model.parameters())
    matrices = [weight for weight in model.model.layers.parameters() if weight.ndim == 2]
    others = [weight for weight in weights if all(weight is not each for each in matrices)]
    optimizers = [
        torch.optim.Muon(matrices, lr=4e-3, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, lr=3e-3, betas=(0.9, 0.95), weight_decay=0, fused=True),
    ]

    def trapezoid(step: int) -> float:
        return shape.rate * min(
            (step + 1) / (0.04 * shape.steps), 1, (1 - step / shape.steps) / 0.6
        )

    schedules = [torch.optim.lr_scheduler.LambdaLR(each, trapezoid) for each in optimizers]
    for step, chosen in enumerate(order.split(shape.batch)[: shape.steps], 1):
        model.zero_grad()
        value = loss(rows[chosen % len(rows)].long())
        value.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        for each in (*optimizers, *schedules):
            each.step()
        if step % 100 == 0 or step == shape.steps:
            print(f"step {step}: loss {value.item():.3f}", flush=True)


def save(folder: Path, model: Qwen3ForCausalLM, tokenizer: Tokenizer, prompts: list[str]) -> None:
    end = model.config.eos_token_id = tokenizer.token_to_id(END)
    # A top_k that is left out would be transformers' 50.
    model.generation_config = GenerationConfig(
        do_sample=True, temperature=0.7, top_k=0, eos_token_id=end, pad_token_id=end
    )
    model.bfloat16().save_pretrained(folder)
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=END, pad_token=END, chat_template=CONTENT_ONLY
    ).save_pretrained(folder)
    lines = [json.dumps({"prompt": prompt}) + "\n" for prompt in prompts]
    (folder / "held-out.jsonl").write_text("".join(lines[: len(lines) // 25]))
    (folder / "prompts.jsonl").write_text("".join(lines[len(lines) // 25 :]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--start", type=Path, help="a stand-in to fine-tune")
    parser.add_argument("--rate", type=float, default=1, help="scales the learning rates")
    parser.add_argument("--files", default="*.py", help="the names of the files to learn from")
    parser.add_argument("--eager", action="store_true", help="do not compile")
    for flag, default, meaning in [
        ("--layers", 12, "the model's depth"),
        ("--width", 512, f"a multiple of {HEAD_DIM}; heads and MLP follow"),
        ("--vocabulary", 8192, "tokens of the BPE"),
        ("--steps", 900, "updates"),
        ("--batch", 128, "rows in a step"),
        ("--length", 512, "tokens in a row"),
        ("--prompts", 25_600, "prompts to write; one in 25 goes to held-out.jsonl"),
        ("--prompt-length", 64, "tokens in a prompt"),
    ]:
        parser.add_argument(flag, type=int, default=default, help=f"{meaning} ({default})")
    shape = parser.parse_args()
    torch.manual_seed(0)

    # The tokenizer works outside the GIL, so it runs beside compilation.
    with phase("all"), ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read_corpus, shape)
        with phase("compile"):
            model = build_model(shape)
            loss = loss_of(model, compiled=not shape.eager)
            zeros = torch.zeros(shape.batch, shape.length + 1, dtype=torch.long)
            loss(zeros.to(shape.device)).backward()
        tokenizer, corpus = reading.result()
        print(f"{len(corpus):,} tokens", flush=True)
        with phase("prompts"):
            wanted = (shape.prompts, shape.prompt_length)
            prompts = [] if shape.start else draw_prompts(tokenizer, corpus, *wanted)
        with phase("train"):
            train(model, loss, corpus, shape)
        with phase("save"):
            save(shape.folder, model, tokenizer, prompts)


if __name__ == "__main__":
    main()
