"""A target executor's work in training: the taps of one row."""

from torch import Tensor

from asyncdflash.model.probe import Traits
from asyncdflash.model.target import Target
from asyncdflash.model.trunk import Trunk
from asyncdflash.runtime.graphs import Graphs
from asyncdflash.runtime.handoff import Buffer
from asyncdflash.settings import GraphMode


def target_graphs(target: Target, traits: Traits, mode: GraphMode) -> Graphs:
    """As much of `mode` as the target allows."""
    if not traits.packs or not (traits.static or target.device.type == "cpu"):
        mode = "eager"
    return Graphs(mode, target.device)


class Teacher:
    def __init__(
        self, target: Target, traits: Traits, taps: tuple[int, ...], mode: GraphMode
    ) -> None:
        self._graphs = graphs = target_graphs(target, traits, mode)
        trunk = Trunk(target, traits, taps, graphs.flex)
        for layer in trunk.layers:
            layer.forward = graphs.compile(layer.forward)
        self._taps = graphs.capture(graphs.tree(trunk.taps))

    def warm_up(self, tokens: Tensor) -> None:
        self._graphs.warm_up(lambda: self._taps(tokens))

    def fill(self, tokens: Tensor, buffer: Buffer) -> None:
        """Write the taps of a row's `tokens` into a drafter executor's buffer."""
        buffer.fill(self._taps(tokens))
