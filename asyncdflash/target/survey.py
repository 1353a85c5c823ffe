"""What a target's layers ask of us, found by a pass in which no token sees another."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from asyncdflash.ops.recurrence import Recurrence
from asyncdflash.target.patches.attention import AttentionCall
from asyncdflash.target.spec import TargetSpec


class LayerShape(NamedTuple):
    """Of an attention layer's keys and values. With a `window`, older ones need not be kept."""

    kv_heads: int
    key_dim: int
    value_dim: int
    device: torch.device
    window: int | None = None


class ConvolutionShape(NamedTuple):
    channels: int
    kernel: int
    device: torch.device


class RecurrenceShape(NamedTuple):
    heads: int
    key_dim: int
    value_dim: int
    device: torch.device


class Shapes(NamedTuple):
    """All that decoding keeps of a sequence, in the order in which a pass uses it."""

    attention: tuple[LayerShape, ...] = ()
    convolutions: tuple[ConvolutionShape, ...] = ()
    recurrences: tuple[RecurrenceShape, ...] = ()


class Survey:
    """Given to a decoder as its `attention=`, it returns each token's own value."""

    def __init__(self) -> None:
        self.shapes = Shapes()

    def __call__(self, call: AttentionCall) -> Tensor:
        (_, heads, _, dim), value = call.key.shape, call.value
        self._add("attention", LayerShape(heads, dim, value.shape[3], value.device, call.window))
        return value.repeat_interleave(call.query.shape[1] // heads, 1)

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        self._add("convolutions", ConvolutionShape(len(weight), weight.shape[1], weight.device))
        return inputs

    def recur(self, inputs: Recurrence) -> Tensor:
        _, heads, dim = (value := inputs.value).shape
        self._add("recurrences", RecurrenceShape(heads, inputs.key.shape[2], dim, value.device))
        return value

    def _add(self, kind: str, shape: Any) -> None:
        self.shapes = self.shapes._replace(**{kind: (*getattr(self.shapes, kind), shape)})

    def obstacle(self, spec: TargetSpec) -> str | None:
        """Why the layers that were seen are not all those that the configuration lists."""
        windows = [layer.window for layer in self.shapes.attention]
        sliding = "sliding_attention" in spec.layer_types
        if not windows or (sliding and not any(windows)):
            return "not all its layers describe their attention"
        if len(self.shapes.recurrences) < spec.recurrent_layers:
            return "its linear attention is neither the gated delta rule nor Mamba 2"
        return None
