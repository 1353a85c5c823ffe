"""Splitting one copy of a target over several devices, as in pipeline parallelism."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn


def make_device_map(
    meta_model: nn.Module, layers: nn.ModuleList, devices: Sequence[torch.device]
) -> dict[str, torch.device]:
    """Return the `device_map` with which `from_pretrained` spreads a model over `devices`.

    Each device gets an equal run of consecutive `layers`, which are the decoder layers of
    `meta_model`. Everything else goes to the first device.
    """
    layers_path = next(path for path, module in meta_model.named_modules() if module is layers)
    device_map = {}
    for index in range(len(layers)):
        device_map[f"{layers_path}.{index}"] = devices[index * len(devices) // len(layers)]

    # Walk down to the layers, and place all that branches off on the way.
    parent = meta_model
    prefix = ""
    for next_name in layers_path.split("."):
        members = [
            *parent.named_children(),
            *parent.named_parameters(recurse=False),
            *parent.named_buffers(recurse=False),
        ]
        for name, _ in members:
            if name != next_name:
                device_map[prefix + name] = devices[0]
        parent = parent.get_submodule(next_name)
        prefix += f"{next_name}."
    return device_map


def add_transfer_hooks(decoder: nn.Module, layers: nn.ModuleList) -> None:
    """Make each layer and child of a split decoder move its inputs to its own device.

    An input that all layers share, such as a mask, is copied once per device and forward pass.
    Each copy makes two devices wait for each other, and with few of them the first device can
    already begin the next row.
    """
    # Maps an input's id and a device to the input and its copy, until the forward pass ends.
    copies: dict[tuple[int, torch.device], tuple[Any, Any]] = {}

    def to_device(value: Any, device: torch.device) -> Any:
        """Return the value on `device`, reusing a copy that this forward pass has made."""
        if type(value) is tuple:
            return tuple(to_device(item, device) for item in value)
        if type(value) is dict:  # DeepSeek-V4 hands each layer its masks and RoPE tables so.
            return {name: to_device(item, device) for name, item in value.items()}
        if not hasattr(value, "to") or getattr(value, "device", None) == device:
            return value
        key = (id(value), device)
        if key not in copies:
            # The original is kept, so that no other object gets its id.
            copies[key] = (value, value.to(device))
        _, copied = copies[key]
        return copied

    def move_inputs(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Move a module's arguments to the device of its parameters, as a forward pre-hook."""
        device = next(module.parameters()).device
        return to_device(args, device), to_device(kwargs, device)

    for module in (*layers, *decoder.children()):
        has_parameters = next(module.parameters(), None) is not None
        if has_parameters:
            module.register_forward_pre_hook(move_inputs, with_kwargs=True)
    decoder.register_forward_hook(lambda *_: copies.clear())
