"""The packed training forward, put together as the executors do."""

from weakref import WeakKeyDictionary

import numpy as np
import torch

from asyncdflash.data.packing import make_row
from asyncdflash.target.hidden_states import TapModel
from asyncdflash.target.probe import probe
from asyncdflash.train.blocks import lay_out_blocks

_capabilities = WeakKeyDictionary()


def probed(target):
    """Return the target's capabilities. As in a run, each loaded target is probed once."""
    if target not in _capabilities:
        _capabilities[target] = probe(target)
    return _capabilities[target]


def pack(samples, length=96, places=16):
    """Pack samples into one row, and return its tokens and its anchors."""
    row = make_row(samples, length, places, np.random.default_rng(0))
    return torch.from_numpy(row.tokens), torch.from_numpy(row.anchors)


@torch.no_grad()
def training_logits(target, drafter, head, tokens, anchors):
    """Return the drafter's logits [anchors, block size - 1, vocabulary] for a packed row."""
    config = drafter.config
    taps = TapModel(target, probed(target), config.taps, flex=False).hidden_states(tokens)
    blocks = lay_out_blocks(config, tokens[1], anchors[0], flex=False)
    states = drafter(taps, head.embed_blocks(tokens[0, anchors[0]]), *blocks)
    return head.logits(states[:, 1:])
