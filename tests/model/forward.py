"""The packed training forward, put together as the executors do."""

import numpy as np
import torch

from asyncdflash.data.packing import make_row
from asyncdflash.model.blocks import make_blocks
from asyncdflash.model.probe import probe
from asyncdflash.model.trunk import Trunk


def pack(samples, length=96, places=16):
    row = make_row(samples, length, places, np.random.default_rng(0))
    return torch.from_numpy(row.tokens), torch.from_numpy(row.anchors)


@torch.no_grad()
def training_logits(target, drafter, borrowed, tokens, anchors):
    """[anchors, block - 1, vocabulary]"""
    config = drafter.config
    taps = Trunk(target, probe(target), config.taps, flex=False).taps(tokens)
    blocks = make_blocks(config, *tokens, *anchors, flex=False)
    states = drafter(taps, borrowed.blocks(blocks.tokens), blocks.positions, blocks.masks)
    return borrowed.logits(states.view(-1, config.block_size, config.hidden_size)[:, 1:])
