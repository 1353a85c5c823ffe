"""How much of `runtime.graphs` a target allows, and how to say so."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from asyncdflash.config.settings import GraphMode
from asyncdflash.ops.recurrence import has_chunked_kernels
from asyncdflash.runtime.graphs import Graphs
from asyncdflash.target.model import Target
from asyncdflash.target.probe import Capabilities

ON_SERVER = "runs on target.server"
MISSING_KERNELS = (
    "linear attention runs a token at a time without the package fla-core: "
    "pip install 'asyncdflash[hybrid]'"
)


class Description(NamedTuple):
    """It is `slow` if the target, or a missing package, costs speed that the run could have."""

    text: str
    slow: bool


def target_graphs(target: Target, capabilities: Capabilities, mode: GraphMode) -> Graphs:
    if capabilities.obstacle or capabilities.eager:
        mode = "eager"
    elif len(target.devices) > 1 and mode != "eager":
        mode = "off"  # A graph cannot span devices.
    return Graphs(mode, target.device)


def decoding_graphs(target: Target, capabilities: Capabilities, mode: GraphMode) -> Graphs:
    """As `target_graphs`. Trees would record a graph for every size of batch, as it comes."""
    mode = "eager" if target.device.type == "cpu" else "off" if mode == "trees" else mode
    return target_graphs(target, capabilities, mode)


def describe_mode(
    capabilities: Capabilities, devices: Sequence[torch.device], mode: GraphMode
) -> Description:
    """Whether a copy on these devices packs, compiles and is captured, and why not."""
    gpu = any(device.type == "cuda" for device in devices)
    if obstacle := capabilities.obstacle:
        return Description(f"runs uncompiled, one sample a row, because {obstacle}", True)
    if mode == "eager" or (not gpu and mode != "off"):
        cause = "runtime.graphs is eager" if mode == "eager" else "it is on a CPU"
        return Description(f"packs, and runs uncompiled because {cause}", False)
    if capabilities.eager:
        text = f"packs, and runs uncompiled because {capabilities.eager}"
    elif mode == "off" or len(set(devices)) > 1:
        cause = "runtime.graphs is off" if mode == "off" else "it is split"
        text = f"packs and is compiled, but is not captured because {cause}"
    else:
        text = "packs, is compiled and is captured"
    lacking = gpu and bool(capabilities.shapes.recurrences) and not has_chunked_kernels()
    return Description(text + f"; {MISSING_KERNELS}" * lacking, lacking or bool(capabilities.eager))
