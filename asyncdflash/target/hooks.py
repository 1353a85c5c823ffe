"""Forward hooks that record the hidden states which a target's layers put out."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle


def record_outputs(layer: nn.Module, recorded: list[Tensor]) -> RemovableHandle:
    """Append each output [batch, tokens, hidden] of the layer to `recorded`, by a forward hook."""

    def record_output(layer: nn.Module, inputs: Any, output: Any) -> None:
        # Some families' layers return a tuple, with the hidden states first.
        recorded.append(output if isinstance(output, Tensor) else output[0])

    return layer.register_forward_hook(record_output)


@contextmanager
def recording_outputs(
    layers: nn.ModuleList | list[nn.Module], taps: Sequence[int]
) -> Iterator[list[Tensor]]:
    """Yield a list that collects the outputs [batch, tokens, hidden] of the layers at `taps`.

    The outputs are in the order in which the layers run.
    """
    recorded: list[Tensor] = []
    with ExitStack() as hooks:
        for index in taps:
            hooks.enter_context(record_outputs(layers[index], recorded))
        yield recorded
