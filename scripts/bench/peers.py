"""The training steps of SpecForge and speculators, through their installed packages.

    pip install --no-deps --constraint constraints.txt specforge speculators hs-connectors
    pip install datasets liger-kernel loguru openai

Each gets FlexAttention, its fused kernels, bf16 weights, and fused AdamW on fp32 copies. Their
target is transformers' own eager forward pass: in production they use an inference server.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import torch
from random_target import random_samples
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, Qwen3Config

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.runtime.devices import release_memory

# Ids, the loss mask, the joined taps and the last states, all [samples, tokens, ...], to a loss.
Forward = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
DECAY = 7.0
WARM_UP = 3


def papers_taps(depth: int) -> list[int]:
    """Five, evenly spaced from layer 1 to the third from last."""
    return sorted({round(1 + index * (depth - 4) / 4) for index in range(5)})


def specforge(target: Any, config: DrafterConfig, anchors: int) -> tuple[nn.Module, Forward]:
    from specforge.algorithms.common.dflash_family_model import OnlineDFlashModel
    from specforge.modeling.draft.dflash import DFlashDraftModel
    from specforge.modeling.draft.dflash_kernels import load_liger_dflash_kernels

    gpu, layers = target.device.type == "cuda", Qwen3Config.from_dict(config.to_json())
    layers._attn_implementation = backend = "flex_attention" if gpu else "sdpa"
    drafter = DFlashDraftModel(layers, load_liger_dflash_kernels() if gpu else None)
    trainer = OnlineDFlashModel(
        drafter,
        target.lm_head,
        target.model.embed_tokens,
        config.mask_token_id,
        config.block_size,
        attention_backend=backend,
        num_anchors=anchors,
        loss_decay_gamma=DECAY,
    )
    return drafter, lambda ids, mask, taps, _: trainer(ids, taps, mask)[0]


def speculators(target: Any, config: DrafterConfig, anchors: int) -> tuple[nn.Module, Forward]:
    from speculators.losses import resolve_loss_config
    from speculators.models.dflash.core import DFlashDraftModel

    gpu = target.device.type == "cuda"
    drafter = DFlashDraftModel.from_training_args(
        Qwen3Config.from_dict(config.to_json()),
        verifier_name_or_path=target.name_or_path,
        draft_vocab_size=config.vocab_size,
        block_size=config.block_size,
        mask_token_id=config.mask_token_id,
        target_layer_ids=[tap + 1 for tap in config.taps],
        draft_attn_impl="simple_flex_attention" if gpu else "sdpa",
    )
    # Torch 2.11 cannot trace its fused cross-entropy.
    losses = {
        name: (torch.compiler.disable(loss), weight)
        for name, (loss, weight) in resolve_loss_config("ce", "fused" if gpu else "eager").items()
    }

    def forward(ids: Tensor, mask: Tensor, taps: Tensor, last: Tensor) -> Tensor:
        """It takes a step's samples as one row."""
        grid = torch.meshgrid(
            *(torch.arange(n, device=ids.device) for n in ids.shape), indexing="ij"
        )
        row = (x.flatten(0, 1)[None] for x in (taps, ids, mask, last, *grid))
        return drafter(*row, loss_config=losses, gamma=DECAY, max_anchors=anchors * len(ids))[1]

    return drafter, forward


PEERS = {"specforge": specforge, "speculators": speculators}


def time_peer(
    name: str, folder: Path, config: DrafterConfig, rows: int, anchors: int, length: int, steps: int
) -> dict[str, float]:
    """The median milliseconds of a step and of the drafter's part, in as few pieces as fit."""
    for at_once in (size for size in range(rows, 0, -1) if rows % size == 0):
        with suppress(torch.OutOfMemoryError):
            found = _time(name, folder, config, rows, at_once, anchors, length, steps)
            return found | {"samples_at_once": at_once}
        release_memory()
        torch.cuda.reset_peak_memory_stats()
    raise SystemExit(f"{name} does not fit this GPU")


def _time(
    name: str,
    folder: Path,
    config: DrafterConfig,
    rows: int,
    at_once: int,
    anchors: int,
    length: int,
    steps: int,
) -> dict[str, float]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    target = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map=device)
    drafter, forward = PEERS[name](target.requires_grad_(False), config, anchors)
    weights = [x for x in drafter.to(device, torch.bfloat16).parameters() if x.requires_grad]
    masters = [weight.detach().float() for weight in weights]
    optimizer = torch.optim.AdamW(masters, 6e-4, weight_decay=0, fused=True)
    samples = list(random_samples([length] * rows * (WARM_UP + steps)))
    batches = (
        torch.tensor([x[key] for x in samples], device=device).split(rows) for key in samples[0]
    )

    def now() -> float:
        torch.get_device_module(device).synchronize()
        return 1000 * time.perf_counter()

    times = []
    for ids, mask in zip(*batches, strict=True):
        ids = ids % config.vocab_size
        began = now()
        with torch.no_grad():
            states = target.model(ids, output_hidden_states=True, use_cache=False).hidden_states
            taps, last = torch.cat([states[tap + 1] for tap in config.taps], -1), states[-1]
            del states
        tapped = now()
        for piece in zip(*(x.split(at_once) for x in (ids, mask.float(), taps, last)), strict=True):
            forward(*piece).backward()
        for master, weight in zip(masters, weights, strict=True):
            master.grad, weight.grad = weight.grad.float(), None
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_copy_(weights, masters)
        times.append((began, tapped, now()))
    return {
        "step_ms": median(end - began for began, _, end in times[WARM_UP:]),
        "drafter_ms": median(end - tapped for _, tapped, end in times[WARM_UP:]),
    }
