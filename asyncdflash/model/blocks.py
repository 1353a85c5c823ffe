"""The training forward: all the blocks of one packed row, in one pass."""

from typing import NamedTuple

import torch
from torch import Tensor

from asyncdflash.model.attention import Mask, make_mask
from asyncdflash.model.config import DrafterConfig


class Blocks(NamedTuple):
    """`positions` [row + anchors · block] and `mask` are the drafter's inputs.

    `tokens` [anchors] are the anchors' own. `labels` and `valid` [anchors, block - 1] are for the
    slots after the first.
    """

    tokens: Tensor
    positions: Tensor
    mask: Mask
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
    start = (anchors - positions[anchors])[:, None].expand_as(places)
    if config.sliding_window is not None:
        start = torch.maximum(start, places - config.sliding_window + 1)
    own = (row + size * torch.arange(len(anchors), device=ids.device))[:, None].expand_as(places)
    # A slot sees its sample strictly before the anchor, and the whole of its own block.
    starts = torch.stack([start, own]).view(2, 1, -1)
    stops = torch.stack([anchors[:, None].expand_as(places), own + size]).view(2, 1, -1)
    return Blocks(
        tokens=ids[anchors],
        positions=torch.cat([positions, (positions[anchors, None] + slot).flatten()]),
        mask=make_mask(starts, stops, row + places.numel(), flex),
        labels=ids[places[:, 1:].clamp(max=row - 1)],
        valid=slot[1:] <= reach[:, None],
    )
