"""Time the target's pass over samples with an image each, at Qwen3-VL-8B's dimensions.

    python scripts/bench/image_pass.py

The weights are random. Each sample has an image of about 1,000 tokens and text of log-normal
length, with a median of 400. It goes through the vision tower and all layers, but not the LM head.

We pack samples into rows. The peer is transformers' own model on the same weights, with the layers
of its tower and of its decoder compiled, in batches sorted by length and padded on the right. It is
timed at each of `--peer-tokens`, and its best counts. Its patch embedding is a matmul, as ours is.

Both get the images' pixels ready in pinned memory. `with_preprocessing` is our pass from the PNG
files, as in a run. Without a GPU the shapes are tiny. The last line is JSON.
"""

import argparse
import io
import json
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import anyio
import numpy as np
import torch
import torch.nn.functional as F
from gpu_trace import Trace
from pictures import subject
from targets import HAS_GPU, SHRINK, time_calls
from transformers import AutoModelForImageTextToText
from vision_target import TOKEN_SIDE, TOKENIZER_SIZE, write_target_files

from asyncdflash.config.settings import TargetSettings
from asyncdflash.data.images.library import Images
from asyncdflash.data.packing import make_row, pack_into_rows
from asyncdflash.data.store.tree import Tokens
from asyncdflash.ops.attention import without_cudnn_attention
from asyncdflash.runtime.devices import device_name, release_memory
from asyncdflash.runtime.executor import start_executor
from asyncdflash.runtime.torch_private import raised_recompile_limits
from asyncdflash.target.image_ids import FIRST_IMAGE_ID, image_spans, plain_ids
from asyncdflash.target.model import Target
from asyncdflash.target.patches.decoder import copy_decoder, unshare
from asyncdflash.target.pool import LoadedTarget
from asyncdflash.target.probe import probe
from asyncdflash.target.spec import TargetSpec
from asyncdflash.target.vision.probe import probe_images
from asyncdflash.train.hidden_states import TargetRunner

# The sizes of the decoder and of the tower. The tower's defaults are those of Qwen3-VL-8B.
LARGE = (
    {"hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 36, "head_dim": 128}
    | {"num_attention_heads": 32, "num_key_value_heads": 8},
    {},
)
TINY = (
    {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "head_dim": 32}
    | {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 1024},
    {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    | {"deepstack_visual_indexes": [0]},
)
IMAGE_TOKENS = 1000 // SHRINK
MEDIAN_TEXT_TOKENS = 400 // SHRINK
MAX_TEXT_TOKENS = 2048 // SHRINK
FIRST_TEXT_ID = 16


class RandomTarget(Target):
    """A target whose weights are drawn on its device, which is far quicker than loading any."""

    def _load_weights(self, devices: Sequence[torch.device]) -> Any:
        with torch.device(self.device):
            return AutoModelForImageTextToText.from_config(self.spec.config, dtype=self.dtype)


def make_sample(images: Images, number: int) -> np.ndarray:
    """Return the ids of a little text, an image of a shape of its own, and the rest of the text."""
    rng = np.random.default_rng(number)
    ratio, scale = rng.uniform(1, 1.6), rng.uniform(0.9, 1.1)
    height = TOKEN_SIDE * (scale * IMAGE_TOKENS / ratio) ** 0.5
    file = io.BytesIO()
    subject(number, (int(ratio * height), int(height))).picture.save(file, "PNG")
    length = int(np.clip(rng.lognormal(np.log(MEDIAN_TEXT_TOKENS), 0.8), 8, MAX_TEXT_TOKENS))
    text = rng.integers(FIRST_TEXT_ID, TOKENIZER_SIZE, length)
    return np.concatenate([text[:4], images.ids(images.add(file.getvalue())), text[4:]])


def without_last_row(samples: list[np.ndarray], row_length: int) -> list[np.ndarray]:
    """Leave out the samples of the emptiest row. Among an epoch's rows, one would not count."""
    rows = pack_into_rows([len(ids) for ids in samples], row_length)
    rows.sort(key=lambda row: sum(len(samples[index]) for index in row))
    return [samples[index] for row in rows[1:] for index in row]


def time_packed(
    loaded: LoadedTarget, samples: list[np.ndarray], pixels: dict[str, Any], args: Any
) -> dict[str, float]:
    """Return the seconds of our pass over all the samples, with and without preprocessing."""
    target = loaded.target
    row_length = args.row // SHRINK
    rows = []
    for indexes in pack_into_rows([len(ids) for ids in samples], row_length):
        members = [Tokens(samples[index], samples[index] < FIRST_IMAGE_ID) for index in indexes]
        row = torch.from_numpy(make_row(members, row_length, 1, np.random.default_rng(0)).tokens)
        rows.append(row.pin_memory() if HAS_GPU else row)
    keys = [span.key for row in rows for span in image_spans(row[0].numpy())]
    runner = TargetRunner.from_loaded(loaded, (target.spec.num_layers - 1,), args.graphs)
    runner.warm_up(torch.zeros_like(rows[0]))
    reader = runner.images
    assert reader

    def one_pass() -> float:
        reader.encoder.forget()
        reader.expect(keys)
        return time_calls(runner.hidden_states, rows, target.device)

    with patch.object(reader.encoder.images, "inputs", pixels.__getitem__):
        one_pass()  # As for the peer, the first pass fills the allocator's cache.
        seconds = {"ready": one_pass()}
        if args.kernels:
            trace = Trace()
            one_pass()
            trace.end(args.kernels)
    seconds["with_preprocessing"] = one_pass()
    # The cache now has the images, if they all fit.
    if all(key in reader.encoder for key in keys):
        seconds["without_tower"] = time_calls(runner.hidden_states, rows, target.device)
    return seconds


def sorted_batches(
    samples: list[np.ndarray], pixels: dict[str, Any], image_token_id: int, batch_tokens: int
) -> Iterator[dict[str, torch.Tensor]]:
    """Yield the model's inputs for right-padded batches of about `batch_tokens`, longest first."""
    remaining = sorted(samples, key=len, reverse=True)
    while remaining:
        count = max(1, batch_tokens // len(remaining[0]))
        members, remaining = remaining[:count], remaining[count:]
        ids = torch.nn.utils.rnn.pad_sequence(
            [torch.from_numpy(plain_ids(own, image_token_id)) for own in members], batch_first=True
        )
        own_pixels = [pixels[image_spans(own)[0].key] for own in members]
        batch = {name: torch.cat([own[name] for own in own_pixels]) for name in own_pixels[0]}
        batch |= {"input_ids": ids, "mm_token_type_ids": (ids == image_token_id).long()}
        yield {name: value.pin_memory() if HAS_GPU else value for name, value in batch.items()}


@without_cudnn_attention()
def time_padded(
    target: Target, samples: list[np.ndarray], pixels: dict[str, Any], args: Any
) -> float:
    """Return the seconds of transformers' pass over the samples, at its best tokens per batch."""
    model = copy_decoder(target.model.model)
    convolution = unshare(model, model.visual.patch_embed.proj)
    weight = convolution.weight.flatten(1)
    convolution.forward = lambda patches: F.linear(patches.flatten(1), weight, convolution.bias)
    if HAS_GPU or args.graphs == "off":
        for layer in (*model.visual.blocks, *model.language_model.layers):
            layer.forward = torch.compile(layer.forward, dynamic=True)

    def forward(batch: dict[str, torch.Tensor]) -> None:
        inputs = {name: value.to(target.device, non_blocking=True) for name, value in batch.items()}
        model(**inputs, use_cache=False)

    times = []
    for batch_tokens in args.peer_tokens:
        token_id = target.model.config.image_token_id
        batches = list(sorted_batches(samples, pixels, token_id, batch_tokens // SHRINK))
        with raised_recompile_limits():
            time_calls(forward, batches, target.device)
            times.append(time_calls(forward, batches, target.device))
        print(f"transformers, {batch_tokens} tokens: {times[-1]:.3f} s", flush=True)
    return min(times)


@torch.no_grad()
def measure(args: argparse.Namespace, folder: Path, device: torch.device) -> dict[str, Any]:
    write_target_files(folder, *(LARGE if HAS_GPU else TINY))
    spec = TargetSpec(TargetSettings(model=str(folder)))
    images = Images(spec.settings)
    spec.use_images(images)
    target = RandomTarget(spec, [device], torch.bfloat16 if HAS_GPU else torch.float32)
    loaded = LoadedTarget(target, probe(target))
    probe_images(*loaded)

    def ready_pixels(ids: np.ndarray) -> tuple[str, dict[str, torch.Tensor]]:
        key = image_spans(ids)[0].key
        inputs = images.inputs(key)
        return key, {name: own.pin_memory() if HAS_GPU else own for name, own in inputs.items()}

    with ThreadPoolExecutor() as threads:
        samples = list(threads.map(partial(make_sample, images), range(args.samples)))
        samples = without_last_row(samples, args.row // SHRINK)
        pixels = dict(threads.map(ready_pixels, samples))
    ours = time_packed(loaded, samples, pixels, args)
    print("ours", ours, flush=True)
    release_memory()
    peer = time_padded(target, samples, pixels, args)
    tokens = sum(map(len, samples))
    return {
        "tokens": tokens,
        "image_tokens": sum(int((ids >= FIRST_IMAGE_ID).sum()) for ids in samples),
        "seconds": {name: round(value, 3) for name, value in (ours | {"peer": peer}).items()},
        "tokens_per_s": round(tokens / ours["ready"]),
        "ratio": round(peer / ours["ready"], 2),
        "device": device_name(device),
    }


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--row", type=int, default=8192, help="the tokens in one of our rows")
    parser.add_argument("--peer-tokens", type=int, nargs="+", default=[8192, 16_384])
    parser.add_argument("--graphs", default="auto", help="as runtime.graphs")
    parser.add_argument("--kernels", type=int, default=0, help="show this many of our kernels")
    device = torch.device("cuda:0" if HAS_GPU else "cpu")
    with tempfile.TemporaryDirectory() as folder:
        async with start_executor("target", device) as executor:
            print(
                json.dumps(await executor.run(measure, parser.parse_args(), Path(folder), device))
            )


if __name__ == "__main__":
    anyio.run(main)
