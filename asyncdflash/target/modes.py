"""Choosing whether a target is compiled and captured in CUDA graphs, and telling the user."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from asyncdflash.config.settings import GraphMode
from asyncdflash.ops.recurrence import has_chunked_kernels
from asyncdflash.runtime.graphs import Graphs
from asyncdflash.target.model import Target
from asyncdflash.target.probe import Capabilities
from asyncdflash.target.spec import TargetSpec

# This completes the sentence "The target ...".
ON_SERVER = "runs on target.server"
MISSING_KERNELS = (
    "linear attention runs a token at a time without the package fla-core: "
    "pip install 'asyncdflash[hybrid]'"
)


class ModeDescription(NamedTuple):
    """How a target runs, in words that complete the sentence "The target ...".

    `slow` means that the target, or a missing package, costs speed that the run could have.
    """

    text: str
    slow: bool


def unchunked_reason(spec: TargetSpec, capabilities: Capabilities) -> str | None:
    """Return why this target must read a long sample's path in one pass, or None if it need not."""
    if capabilities.unpacked_reason:
        return capabilities.unpacked_reason
    if has_dynamic_rope(spec):
        return "its RoPE depends on the length of the whole sequence"
    return None


def reads_paths_whole(spec: TargetSpec) -> bool:
    """Return whether the config alone shows that this target has an `unchunked_reason`."""
    return bool(spec.unpackable_layer_types) or has_dynamic_rope(spec)


def has_dynamic_rope(spec: TargetSpec) -> bool:
    """Return whether transformers chooses RoPE's frequencies by a forward pass's last position."""
    rope = spec.config_value("rope_parameters", default={})
    return (rope.get("full_attention") or rope).get("rope_type") in ("dynamic", "longrope")


def target_graphs(target: Target, capabilities: Capabilities, mode: GraphMode) -> Graphs:
    """Return the compiler and CUDA graph policy: `mode`, lowered to what this target allows.

    `mode` is runtime.graphs, in which "off" compiles without CUDA graphs and "eager" does neither.
    """
    if capabilities.unpacked_reason or capabilities.uncompiled_reason:
        mode = "eager"
    elif len(target.devices) > 1 and mode != "eager":
        mode = "off"  # A CUDA graph cannot span devices, so a split target is only compiled.
    return Graphs(mode, target.device)


def decoding_graphs(target: Target, capabilities: Capabilities, mode: GraphMode) -> Graphs:
    """Return the compiler and CUDA graph policy with which this target decodes."""
    if target.device.type == "cpu":
        mode = "eager"
    elif mode == "trees":
        # Only compile: CUDA graph trees would record a graph for every batch size, as it comes.
        mode = "off"
    return target_graphs(target, capabilities, mode)


def describe_mode(
    capabilities: Capabilities, devices: Sequence[torch.device], mode: GraphMode
) -> ModeDescription:
    """Say whether a target on these devices packs samples, is compiled and is captured.

    Captured means in CUDA graphs, and `mode` is runtime.graphs. The text gives the reason for the
    first of the three that does not hold.
    """
    on_gpu = any(device.type == "cuda" for device in devices)
    if capabilities.unpacked_reason:
        text = f"runs uncompiled, one sample a row, because {capabilities.unpacked_reason}"
        return ModeDescription(text, slow=True)
    if mode == "eager" or (not on_gpu and mode != "off"):
        reason = "runtime.graphs is eager" if mode == "eager" else "it is on a CPU"
        return ModeDescription(f"packs, and runs uncompiled because {reason}", slow=False)

    if capabilities.uncompiled_reason:
        text = f"packs, and runs uncompiled because {capabilities.uncompiled_reason}"
    elif mode == "off" or len(set(devices)) > 1:
        reason = "runtime.graphs is off" if mode == "off" else "it is split"
        text = f"packs and is compiled, but is not captured because {reason}"
    else:
        text = "packs, is compiled and is captured"
    if on_gpu and capabilities.shapes.recurrences and not has_chunked_kernels():
        return ModeDescription(f"{text}; {MISSING_KERNELS}", slow=True)
    return ModeDescription(text, slow=bool(capabilities.uncompiled_reason))
