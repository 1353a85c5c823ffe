"""The training forward: all the blocks of one packed row, in one pass."""

from typing import NamedTuple

import torch
from torch import Tensor

from asyncdflash.model.attention import Mask, make_mask
from asyncdflash.model.config import DrafterConfig, Sight


class Blocks(NamedTuple):
    """`positions` [row + anchors · block] and `masks` are the drafter's inputs.

    `tokens` [anchors] are the anchors' own. `labels` and `valid` [anchors, block - 1] are for the
    slots after the first.
    """

    tokens: Tensor
    positions: Tensor
    masks: dict[Sight, Mask]
    labels: Tensor
    valid: Tensor


def make_blocks(
    config: DrafterConfig,
    ids: Tensor,
    positions: Tensor,
    anchors: Tensor,
    reach: Tensor,
    flex: bool,
) -> Blocks:
    """Lay out a row's blocks.

    `ids` and `positions` are [row], and positions restart with each sample. `anchors` [anchors]
    index the row, and `reach` counts the labels that follow each: none, for an unused place.
    """
    row, size = len(ids), config.block_size
    slot = torch.arange(size, device=ids.device)
    places = anchors[:, None] + slot
    first = (anchors - positions[anchors])[:, None].expand_as(places)
    own = (row + size * torch.arange(len(anchors), device=ids.device))[:, None].expand_as(places)

    def mask(sight: Sight) -> Mask:
        """A slot sees its sample strictly before the anchor, and its own block."""
        start = torch.maximum(first, places - sight.window + 1) if sight.window else first
        ends = [anchors[:, None].expand_as(places), own + (slot + 1 if sight.causal else size)]
        starts, stops = torch.stack([start, own]), torch.stack(ends)
        return make_mask(starts.view(2, 1, -1), stops.view(2, 1, -1), row + places.numel(), flex)

    return Blocks(
        tokens=ids[anchors],
        positions=torch.cat([positions, (positions[anchors, None] + slot).flatten()]),
        masks={sight: mask(sight) for sight in dict.fromkeys(config.sights)},
        labels=ids[places[:, 1:].clamp(max=row - 1)],
        valid=slot[1:] <= reach[:, None],
    )
