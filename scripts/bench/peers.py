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
from typing import Any, NamedTuple

import torch
from random_target import random_samples
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, Qwen3Config

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.defaults import target_mlp_size
from asyncdflash.runtime.devices import release_memory
from asyncdflash.target.spec import TargetSpec

# Computes a loss from the token ids, the loss mask, the tapped layers' concatenated hidden states,
# and the last layer's hidden states. Each is [samples, tokens, ...].
LossFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
# The DFlash paper's values: the gamma of the loss's decay along a block, and AdamW's rate.
LOSS_DECAY_GAMMA = 7.0
LEARNING_RATE = 6e-4
WARM_UP_STEPS = 3
PAPERS_LAYERS = 5


class StepShape(NamedTuple):
    """The size of a training step. The tokens and the anchors are those of one sample."""

    samples: int
    tokens: int
    anchors: int


def papers_taps(num_layers: int) -> list[int]:
    """Return the DFlash paper's taps: five layers, evenly spaced from 1 to the third from last."""
    return sorted({round(1 + index * (num_layers - 4) / 4) for index in range(5)})


def papers_drafter(spec: TargetSpec) -> dict[str, Any]:
    """Return the drafter settings for the paper's shape: five layers with the target's MLP."""
    return {
        "layers": PAPERS_LAYERS,
        "intermediate_size": target_mlp_size(spec),
        "taps": papers_taps(spec.num_layers),
    }


def specforge(target: Any, config: DrafterConfig, anchors: int) -> tuple[nn.Module, LossFunction]:
    """Build SpecForge's DFlash drafter for a transformers `target`, and its loss function."""
    from specforge.algorithms.common.dflash_family_model import OnlineDFlashModel
    from specforge.modeling.draft.dflash import DFlashDraftModel
    from specforge.modeling.draft.dflash_kernels import load_liger_dflash_kernels

    on_gpu = target.device.type == "cuda"
    attention_backend = "flex_attention" if on_gpu else "sdpa"
    hf_config = Qwen3Config.from_dict(config.to_json())
    hf_config._attn_implementation = attention_backend
    drafter = DFlashDraftModel(hf_config, load_liger_dflash_kernels() if on_gpu else None)
    trainer = OnlineDFlashModel(
        drafter,
        target.lm_head,
        target.model.embed_tokens,
        config.mask_token_id,
        config.block_size,
        attention_backend=attention_backend,
        num_anchors=anchors,
        loss_decay_gamma=LOSS_DECAY_GAMMA,
    )

    def loss(ids: Tensor, loss_mask: Tensor, tapped_states: Tensor, _last_states: Tensor) -> Tensor:
        return trainer(ids, tapped_states, loss_mask)[0]

    return drafter, loss


def speculators(target: Any, config: DrafterConfig, anchors: int) -> tuple[nn.Module, LossFunction]:
    """Build speculators' DFlash drafter for a transformers `target`, and its loss function."""
    from speculators.losses import resolve_loss_config
    from speculators.models.dflash.core import DFlashDraftModel

    on_gpu = target.device.type == "cuda"
    drafter = DFlashDraftModel.from_training_args(
        Qwen3Config.from_dict(config.to_json()),
        verifier_name_or_path=target.name_or_path,
        draft_vocab_size=config.vocab_size,
        block_size=config.block_size,
        mask_token_id=config.mask_token_id,
        target_layer_ids=[tap + 1 for tap in config.taps],
        draft_attn_impl="simple_flex_attention" if on_gpu else "sdpa",
    )
    stock_losses = resolve_loss_config("ce", "fused" if on_gpu else "eager")
    # Torch 2.11 cannot trace the fused cross-entropy.
    loss_config = {
        name: (torch.compiler.disable(function), weight)
        for name, (function, weight) in stock_losses.items()
    }

    def loss(ids: Tensor, loss_mask: Tensor, tapped_states: Tensor, last_states: Tensor) -> Tensor:
        """Pack the [samples, tokens, ...] inputs into one row, as speculators takes them."""
        document_ids, position_ids = torch.meshgrid(
            *(torch.arange(size, device=ids.device) for size in ids.shape), indexing="ij"
        )
        inputs = (tapped_states, ids, loss_mask, last_states, document_ids, position_ids)
        packed = (tensor.flatten(0, 1)[None] for tensor in inputs)
        return drafter(
            *packed, loss_config=loss_config, gamma=LOSS_DECAY_GAMMA, max_anchors=anchors * len(ids)
        )[1]

    return drafter, loss


PEERS = {"specforge": specforge, "speculators": speculators}


def time_peer(
    name: str, target_folder: Path | str, config: DrafterConfig, shape: StepShape, steps: int
) -> dict[str, float]:
    """Time a peer's training step, with the largest micro-batch that fits in memory.

    Returns the median milliseconds of a step and of its drafter's part, and the micro-batch size.
    """
    divisors = [size for size in range(shape.samples, 0, -1) if shape.samples % size == 0]
    for micro_batch_size in divisors:
        with suppress(torch.OutOfMemoryError):
            timing = _time_steps(name, target_folder, config, shape, micro_batch_size, steps)
            return timing | {"samples_at_once": micro_batch_size}
        release_memory()
        torch.cuda.reset_peak_memory_stats()
    raise SystemExit(f"{name} does not fit this GPU")


def _time_steps(
    name: str,
    target_folder: Path | str,
    config: DrafterConfig,
    shape: StepShape,
    micro_batch_size: int,
    steps: int,
) -> dict[str, float]:
    """Train a peer on random samples. Return the median ms of a step and of the drafter's part."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    target = AutoModelForCausalLM.from_pretrained(
        target_folder, dtype=torch.bfloat16, device_map=device
    )
    drafter, compute_loss = PEERS[name](target.requires_grad_(False), config, shape.anchors)
    drafter.to(device, torch.bfloat16)
    weights = [weight for weight in drafter.parameters() if weight.requires_grad]
    masters = [weight.detach().float() for weight in weights]
    optimizer = torch.optim.AdamW(masters, LEARNING_RATE, weight_decay=0, fused=True)

    samples = list(random_samples([shape.tokens] * shape.samples * (WARM_UP_STEPS + steps)))
    all_ids = torch.tensor([sample["input_ids"] for sample in samples], device=device)
    all_masks = torch.tensor([sample["loss_mask"] for sample in samples], device=device)

    def synchronised_ms() -> float:
        torch.get_device_module(device).synchronize()
        return 1000 * time.perf_counter()

    step_ms = []
    drafter_ms = []
    for ids, mask in zip(all_ids.split(shape.samples), all_masks.split(shape.samples), strict=True):
        ids = ids % config.vocab_size
        step_start = synchronised_ms()
        with torch.no_grad():
            states = target.model(ids, output_hidden_states=True, use_cache=False).hidden_states
            tapped_states = torch.cat([states[tap + 1] for tap in config.taps], -1)
            last_states = states[-1]
            del states
        drafter_start = synchronised_ms()
        for micro_batch in zip(
            ids.split(micro_batch_size),
            mask.float().split(micro_batch_size),
            tapped_states.split(micro_batch_size),
            last_states.split(micro_batch_size),
            strict=True,
        ):
            compute_loss(*micro_batch).backward()
        for master, weight in zip(masters, weights, strict=True):
            master.grad = weight.grad.float()
            weight.grad = None
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_copy_(weights, masters)
        step_end = synchronised_ms()
        step_ms.append(step_end - step_start)
        drafter_ms.append(step_end - drafter_start)
    return {
        "step_ms": median(step_ms[WARM_UP_STEPS:]),
        "drafter_ms": median(drafter_ms[WARM_UP_STEPS:]),
    }
