"""Forward hooks that record the hidden states which a target's layers put out."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle


def record_outputs(layer: nn.Module, recorded: list[Tensor], hidden_size: int) -> RemovableHandle:
    """Append each output [batch, tokens, hidden] of the layer to `recorded`, by a forward hook."""

    def record_output(layer: nn.Module, inputs: Any, output: Any) -> None:
        # Some families' layers return a tuple, with the hidden states first.
        states = output if isinstance(output, Tensor) else output[0]
        recorded.append(_mean_of_streams(states, hidden_size))

    return layer.register_forward_hook(record_output)


@contextmanager
def recording_outputs(
    layers: nn.ModuleList | list[nn.Module], taps: Sequence[int], hidden_size: int
) -> Iterator[list[Tensor]]:
    """Yield a list that collects the outputs [batch, tokens, hidden] of the layers at `taps`.

    The outputs are in the order in which the layers run.
    """
    recorded: list[Tensor] = []
    with ExitStack() as hooks:
        for index in taps:
            hooks.enter_context(record_outputs(layers[index], recorded, hidden_size))
        yield recorded


def _mean_of_streams(states: Tensor, hidden_size: int) -> Tensor:
    """Return what the runtimes tap of a layer's output: the mean of its residual streams.

    Most families have one stream, [batch, tokens, hidden]. With hyper-connections, the output is
    [batch, tokens, streams, hidden] as in DeepSeek-V4, or [batch, tokens, streams * hidden] as in
    Qwen4. The result is [batch, tokens, hidden].
    """
    if states.shape[2:] == (hidden_size,):
        return states
    return torch.unflatten(states.flatten(2), 2, (-1, hidden_size)).mean(2)
