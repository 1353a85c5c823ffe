"""A multimodal model's towers, which are the models in it beside its decoder, and their sizes."""

import math
from typing import Any, NamedTuple, Self

import torch
from torch import nn
from transformers import PreTrainedModel

# Encoded images are cached in this share of a GPU's memory, or in this much of the host's.
_GPU_CACHE_SHARE = 0.04
_CPU_CACHE_BYTES = 2**29
# On a GPU that is nearly full, the cache takes only this share of what is free.
_MAX_SHARE_OF_FREE = 0.1
# The temporaries of one of the tower's layers, in vectors of its width for each patch.
_VECTORS_PER_PATCH = 32
# A live run, which knows no image beforehand, makes room for one of this many tokens.
_LARGE_IMAGE_TOKENS = 4096
# The keys that say how many patches on a side are merged into a token. Most families have 2.
_MERGE_KEYS = ("spatial_merge_size", "pooling_kernel_size", "scale_factor", "downsample_factor")
_USUAL_MERGE = 2
# Where a config does not give the tower's width, that of SigLIP's SO400M is assumed.
_USUAL_WIDTH = 1152


class TowerShape(NamedTuple):
    """The sizes of a vision tower from which its memory and its time are estimated.

    `tile_patches` is the number of patches that attend to one another, or 0 for a whole image's.
    `feature_sets` counts the vectors that it gives for each token: more than one with a deepstack.
    """

    width: int
    patches_per_token: int
    tile_patches: int
    feature_sets: int

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """Read the shape from a multimodal model's config."""
        values = config.to_dict() | config.vision_config.to_dict()

        def first(*keys: str, default: int) -> int:
            found = (values[key] for key in keys if isinstance(values.get(key), int))
            return int(next(found, default))

        tile_patches = (first("image_size", default=0) // first("patch_size", default=1)) ** 2
        patches_per_token = first(*_MERGE_KEYS, default=_USUAL_MERGE) ** 2
        if tile_patches and (tile_tokens := first("mm_tokens_per_image", default=0)):
            patches_per_token = tile_patches // tile_tokens
        return cls(
            width=first("embed_dim", "hidden_size", default=_USUAL_WIDTH),
            patches_per_token=patches_per_token,
            tile_patches=tile_patches,
            feature_sets=1 + len(values.get("deepstack_visual_indexes") or ()),
        )

    def workspace_bytes(self, image_tokens: int, dtype: torch.dtype) -> int:
        """Return the memory of the tower's pass over an image. One of 0 tokens is yet unknown."""
        patches = (image_tokens or _LARGE_IMAGE_TOKENS) * self.patches_per_token
        return patches * _VECTORS_PER_PATCH * self.width * dtype.itemsize


def image_cache_bytes(device_gib: float, free_bytes: float = math.inf) -> int:
    """Return the size of the cache of encoded images on a device. A CPU's memory is infinite.

    `free_bytes` is what the target's weights and other processes have left.
    """
    if math.isinf(device_gib):
        return _CPU_CACHE_BYTES
    return int(min(_GPU_CACHE_SHARE * device_gib * 2**30, _MAX_SHARE_OF_FREE * free_bytes))


def tower_modules(model: Any) -> list[nn.Module]:
    """Return every module in the model's vision and audio towers. A text model has none."""
    if model.config.get_text_config() is model.config:
        return []
    in_decoder = set(model.get_decoder().modules())
    modules: dict[nn.Module, None] = {}
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and in_decoder.isdisjoint(part.modules()):
            modules |= dict.fromkeys(part.modules())
    return list(modules)


def tower_layers(model: Any) -> list[nn.Module]:
    """Return the layers of the model's vision tower: its longest stack of modules."""
    tower = model.get_encoder(modality="image")
    in_towers = set(tower_modules(model))
    stacks = (module for module in tower.modules() if isinstance(module, nn.ModuleList))
    return list(max(filter(in_towers.__contains__, stacks), key=len, default=()))


def count_tower_parameters(model: Any) -> int:
    modules = tower_modules(model)
    return sum(weight.numel() for module in modules for weight in module.parameters(recurse=False))


def drop_towers(model: Any) -> frozenset[str]:
    """Free the towers' weights, and return the names that those had in the model's state dict."""
    modules = tower_modules(model)
    if not modules:
        return frozenset()
    names = frozenset(model.state_dict())
    for module in modules:
        tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, _ in tensors:
            setattr(module, name, None)
    return names.difference(model.state_dict())
