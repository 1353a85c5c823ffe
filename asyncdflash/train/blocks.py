"""The positions and attention masks with which all the blocks of a packed row run in one pass."""

import torch
from torch import Tensor

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.ops.attention import LayerMask, Mask, make_mask


def lay_out_blocks(
    config: DrafterConfig, positions: Tensor, anchors: Tensor, flex: bool
) -> tuple[Tensor, dict[LayerMask, Mask]]:
    """The drafter's positions [row + anchors · block], and its masks.

    `positions` [row] restart with each sample, and `anchors` [anchors] index the row.
    """
    row, size, device = len(positions), config.block_size, positions.device
    slots = positions[anchors, None] + torch.arange(size, device=device)
    anchor = anchors[:, None].expand_as(slots)
    own = (row + size * torch.arange(len(anchors), device=device))[:, None].expand_as(slots)

    def mask(kind: LayerMask) -> Mask:
        """Among the keys, a slot's span is in two parts: in its sample, and in its block."""
        start, stop = (each - slots[:, :1] for each in kind.span(slots))
        starts, stops = torch.stack([anchor + start, own]), torch.stack([anchor, own + stop])
        return make_mask(starts.view(2, 1, -1), stops.view(2, 1, -1), row + slots.numel(), flex)

    masks = {kind: mask(kind) for kind in dict.fromkeys(config.layer_masks)}
    return torch.cat([positions, slots.flatten()]), masks
