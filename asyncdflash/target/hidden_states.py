"""The part of the target that training runs: its layers up to the last that is needed."""

import torch
from torch import Tensor

from asyncdflash.ops import fp8
from asyncdflash.target.model import Target, tap
from asyncdflash.target.patches.attention import PackedAttention
from asyncdflash.target.patches.decoder import copy_decoder, with_our_functions
from asyncdflash.target.probe import Capabilities
from asyncdflash.target.spec import layers_of


class TapModel:
    """For a target that does not pack, a row must hold one sample, and runs on stock attention.

    With `final`, all layers run, and the states that the head takes follow the taps.
    """

    def __init__(
        self,
        target: Target,
        capabilities: Capabilities,
        taps: tuple[int, ...],
        flex: bool,
        final: bool = False,
    ) -> None:
        self._capabilities = capabilities
        self._flex, self._final = flex, final
        own = target.decoder
        self._decoder = with_our_functions(own, flex) if capabilities.packs else copy_decoder(own)
        self.layers = layers_of(self._decoder, target.spec.depth)
        if not final:
            del self.layers[taps[-1] + 1 :]
            self._decoder.norm = torch.nn.Identity()
        if target.spec.settings.precision == "fp8":
            fp8.convert(self.layers, fp8.FrozenLinear)
        self._seen: list[Tensor] = []
        for index in taps:
            tap(self.layers[index], self._seen)

    def taps(self, tokens: Tensor) -> Tensor:
        """Ids and positions [2, row] to the taps [row, taps · width], on the last tap's device."""
        ids, positions = tokens[:1], tokens[1:]
        packing = {}
        if self._capabilities.packs:
            attention = PackedAttention(positions, self._capabilities.windows, self._flex)
            packing = {"position_ids": positions, "attention": attention}
        output = self._decoder(ids, use_cache=False, **packing)
        if self._final:
            self._seen.append(output.last_hidden_state)
        taps = torch.cat([each.to(self._seen[-1].device) for each in self._seen], -1)[0]
        self._seen.clear()
        return taps
