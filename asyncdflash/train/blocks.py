"""The positions and attention masks with which all the blocks of a packed row run at once."""

import torch
from torch import Tensor

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.ops.attention import LayerMask, Mask, make_mask


def lay_out_blocks(
    config: DrafterConfig, positions: Tensor, anchors: Tensor, flex: bool
) -> tuple[Tensor, dict[LayerMask, Mask]]:
    """Return the drafter's position ids, and an attention mask for each kind of its layers.

    `positions` [length] restart with each sample, and `anchors` [blocks] index the row. The
    queries are the blocks' slots. The keys are the row's tokens and then those slots, and the
    position ids [length + blocks · block_size] are in that order. With `flex`, the masks are for
    FlexAttention.
    """
    length = len(positions)
    block_size = config.block_size
    device = positions.device
    # These three are [blocks, block_size].
    slot_positions = positions[anchors, None] + torch.arange(block_size, device=device)
    anchor_key = anchors[:, None].expand_as(slot_positions)
    block_key = length + block_size * torch.arange(len(anchors), device=device)
    block_key = block_key[:, None].expand_as(slot_positions)

    def layer_mask(kind: LayerMask) -> Mask:
        """Let each slot see two spans of keys: its sample before the anchor, and its own block."""
        start_position, stop_position = kind.span(slot_positions)
        anchor_position = slot_positions[:, :1]
        start_offset = start_position - anchor_position
        stop_offset = stop_position - anchor_position
        starts = torch.stack([anchor_key + start_offset, block_key])
        stops = torch.stack([anchor_key, block_key + stop_offset])
        key_count = length + slot_positions.numel()
        return make_mask(starts.view(2, 1, -1), stops.view(2, 1, -1), key_count, flex)

    masks = {kind: layer_mask(kind) for kind in dict.fromkeys(config.layer_masks)}
    return torch.cat([positions, slot_positions.flatten()]), masks
