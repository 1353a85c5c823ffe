"""The part of the target that training runs: its layers up to the last tap."""

import torch
from torch import Tensor

from asyncdflash.model import fp8
from asyncdflash.model.probe import Traits
from asyncdflash.model.spec import layers_of
from asyncdflash.model.target import Target, tap
from asyncdflash.model.twin import Causal, copy_decoder, make_twin


class Trunk:
    """For a target that does not pack, a row must hold one sample, and runs on stock attention."""

    def __init__(self, target: Target, traits: Traits, taps: tuple[int, ...], flex: bool) -> None:
        self._traits = traits
        self._flex = flex
        self._decoder = make_twin(target) if traits.packs else copy_decoder(target)
        self.layers = layers_of(self._decoder, target.spec.depth)
        del self.layers[taps[-1] + 1 :]
        if target.spec.settings.precision == "fp8":
            fp8.convert(self.layers, fp8.Frozen)
        self._decoder.norm = torch.nn.Identity()
        self._seen: list[Tensor] = []
        for index in taps:
            tap(self.layers[index], self._seen)

    def taps(self, tokens: Tensor) -> Tensor:
        """Ids and positions [2, row] to the taps [row, taps · width], on the last tap's device."""
        ids, positions = tokens[:1], tokens[1:]
        packing = {}
        if self._traits.packs:
            attention = Causal(positions, self._traits.windows, self._flex)
            packing = {"position_ids": positions, "attention": attention}
        self._decoder(ids, use_cache=False, **packing)
        taps = torch.cat([each.to(self._seen[-1].device) for each in self._seen], -1)[0]
        self._seen.clear()
        return taps
