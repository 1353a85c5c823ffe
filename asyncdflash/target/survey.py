"""Recording the shapes of a target's attention, convolution and recurrent layers."""

from typing import NamedTuple

import torch
from torch import Tensor

from asyncdflash.ops.recurrence import Recurrence
from asyncdflash.target.patches.attention import AttentionCall


class AttentionShape(NamedTuple):
    """The shape of one attention layer's KV cache. Keys beyond a `window` need not be kept."""

    kv_heads: int
    key_dim: int
    value_dim: int
    device: torch.device
    window: int | None = None


class ConvolutionShape(NamedTuple):
    """The shape of one causal convolution in a hybrid model. The kernel's size is in tokens."""

    channels: int
    kernel_size: int
    device: torch.device


class RecurrenceShape(NamedTuple):
    """The shape of one linear-attention layer's recurrent state."""

    heads: int
    key_dim: int
    value_dim: int
    device: torch.device


class Shapes(NamedTuple):
    """The shapes of all that decoding caches for a sequence, in the order of the layers."""

    attention: tuple[AttentionShape, ...] = ()
    convolutions: tuple[ConvolutionShape, ...] = ()
    recurrences: tuple[RecurrenceShape, ...] = ()


class ShapeRecorder:
    """A stand-in for a decoder's `attention=` that records the shape of each layer that calls it.

    Each token gets its own value back, so no token sees another through the recorder.
    """

    def __init__(self) -> None:
        self._attention: list[AttentionShape] = []
        self._convolutions: list[ConvolutionShape] = []
        self._recurrences: list[RecurrenceShape] = []

    @property
    def shapes(self) -> Shapes:
        return Shapes(tuple(self._attention), tuple(self._convolutions), tuple(self._recurrences))

    def __call__(self, call: AttentionCall) -> Tensor:
        """Record an attention layer's shape, and return its values [batch, heads, tokens, dim]."""
        query_heads = call.query.shape[1]
        _, kv_heads, _, key_dim = call.key.shape
        value_dim = call.value.shape[3]
        shape = AttentionShape(kv_heads, key_dim, value_dim, call.value.device, call.window)
        self._attention.append(shape)
        return call.value.repeat_interleave(query_heads // kv_heads, dim=1)

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """Record the shape of `weight` [channels, kernel]. Return `inputs` [tokens, channels]."""
        channels, kernel_size = weight.shape
        self._convolutions.append(ConvolutionShape(channels, kernel_size, weight.device))
        return inputs

    def recur(self, inputs: Recurrence) -> Tensor:
        """Record a recurrent state's shape, and return the values [tokens, heads, value dim]."""
        _, heads, value_dim = inputs.value.shape
        key_dim = inputs.key.shape[2]
        self._recurrences.append(RecurrenceShape(heads, key_dim, value_dim, inputs.value.device))
        return inputs.value
