"""A target executor's work in training: the taps of one row."""

from torch import Tensor

from asyncdflash.model.probe import Traits
from asyncdflash.model.target import Target
from asyncdflash.model.trunk import Trunk
from asyncdflash.runtime.graphs import Graphs
from asyncdflash.runtime.handoff import Buffer
from asyncdflash.runtime.streams import SideStream
from asyncdflash.settings import GraphMode

# FlexAttention's tiles of a wider head do not fit a GPU's shared memory.
_WIDEST_HEAD = 256


def target_graphs(target: Target, traits: Traits, mode: GraphMode) -> Graphs:
    """As much of `mode` as the target allows."""
    kinds = {device.type for device in target.devices}
    flexible = traits.static and max(max(dims) for _, *dims in traits.heads) <= _WIDEST_HEAD
    if not traits.packs or target.spec.quantised or not (flexible or kinds == {"cpu"}):
        mode = "eager"
    elif len(target.devices) > 1 and mode != "eager":
        mode = "off"  # A graph cannot span devices.
    return Graphs(mode, target.device)


class Teacher:
    def __init__(
        self, target: Target, traits: Traits, taps: tuple[int, ...], mode: GraphMode
    ) -> None:
        self.graphs = graphs = target_graphs(target, traits, mode)
        trunk = Trunk(target, traits, taps, graphs.flex)
        for layer in trunk.layers:
            layer.forward = graphs.compile(layer.forward)
        self._side = SideStream(next(trunk.layers[-1].parameters()).device)
        self._taps = graphs.capture(graphs.tree(trunk.taps))

    def warm_up(self, tokens: Tensor) -> None:
        self.graphs.warm_up(lambda: self._taps(tokens))

    def fill(self, tokens: Tensor, buffer: Buffer) -> None:
        """Write the taps of a row's `tokens` into a drafter executor's buffer."""
        buffer.fill(self._taps(tokens), self._side)
