"""The memory that training needs, worked out from the shapes alone."""

import torch

from asyncdflash.model.config import DrafterConfig
from asyncdflash.model.drafter import Drafter
from asyncdflash.model.loss import CHUNK_LOGITS
from asyncdflash.model.spec import TargetSpec
from asyncdflash.settings import Settings
from asyncdflash.training.plan import row_shape


def plan_memory(
    settings: Settings,
    spec: TargetSpec,
    config: DrafterConfig,
    target_dtype: torch.dtype,
    drafter_dtype: torch.dtype,
) -> dict[str, float]:
    """GiB by part, for one target and one drafter executor and the longest row that may come."""
    length, anchors = row_shape(settings, settings.data.longest_sample, trained=1, packs=True)
    parameters = sum(shape.numel() for shape in Drafter(config).shapes().values())
    slots, width, size = anchors * config.block_size, config.hidden_size, drafter_dtype.itemsize
    # What a layer keeps for its backward pass, for each slot and for each key.
    for_slot = 3 * width + 3 * config.heads * config.head_dim + 3 * config.intermediate_size
    for_key = width + 3 * config.kv_heads * config.head_dim
    kept = config.layers * (slots * for_slot + (slots + length) * for_key)
    logits = 2 * min(CHUNK_LOGITS["cuda"], slots * config.vocab_size)
    taps = 5 * length * len(config.taps) * width
    moments = 1 if settings.train.optimizer == "muon" else 2
    parts = {
        "target": spec.loaded_bytes(target_dtype),
        "drafter and optimizer": parameters * (size + 4 * (2 + moments)),
        "one row": (kept + logits + taps + parameters // 2) * size,
    }
    return {part: round(count / 2**30, 2) for part, count in parts.items()}
