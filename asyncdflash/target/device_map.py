"""One copy of a target over several devices: its layers in equal runs, the rest on the first."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn


def device_map(
    outline: nn.Module, layers: nn.ModuleList, devices: Sequence[torch.device]
) -> dict[str, torch.device]:
    """For `from_pretrained`. `layers` are those of `outline`, a model without weights."""
    path = next(name for name, module in outline.named_modules() if module is layers)
    placed = {f"{path}.{i}": devices[i * len(devices) // len(layers)] for i in range(len(layers))}
    module, prefix = outline, ""
    for part in path.split("."):
        own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        names = [name for name, _ in (*module.named_children(), *own) if name != part]
        placed |= {prefix + name: devices[0] for name in names}
        module, prefix = module.get_submodule(part), f"{prefix}{part}."
    return placed


def bridge(decoder: nn.Module, layers: nn.ModuleList) -> None:
    """Have each part of the decoder fetch its inputs to its own device.

    What all layers are given, such as masks, is copied once a pass. Each copy makes two devices
    wait for each other, and without those the first can begin the next row.
    """
    copies: dict[tuple[int, torch.device], tuple[Any, Any]] = {}

    def fetch(value: Any, device: torch.device) -> Any:
        if type(value) is tuple:
            return tuple(fetch(item, device) for item in value)
        if not hasattr(value, "to") or getattr(value, "device", None) == device:
            return value
        if (id(value), device) not in copies:
            # The original is kept, so that no other object gets its id.
            copies[id(value), device] = value, value.to(device)
        return copies[id(value), device][1]

    def hook(part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        device = next(part.parameters()).device
        return fetch(args, device), {name: fetch(item, device) for name, item in kwargs.items()}

    for part in (*layers, *decoder.children()):
        if any(True for _ in part.parameters()):
            part.register_forward_pre_hook(hook, with_kwargs=True)
    decoder.register_forward_hook(lambda *_: copies.clear())
