"""A worker extension that gives the drafter of vLLM's CPU build the positions that 0.36 gives it.

That build has only the V1 model runner. With an M-RoPE target, it takes the first axis of the
target's positions for the drafter's, and for its slots in the KV cache. So an image's tokens write
over one another. vLLM 0.36 uses each token's index in its sequence, as this does.
"""

from typing import Any

import torch
from vllm.v1.spec_decode.dflash import DFlashProposer

_stock = DFlashProposer.set_inputs_first_pass


def _with_plain_positions(self: Any, *, cad: Any, **inputs: Any) -> Any:
    """Call the proposer's own method, with each token's index for its position."""
    stops = cad.seq_lens.tolist()
    lengths = cad.query_start_loc.diff().tolist()
    spans = (torch.arange(stop - length, stop) for stop, length in zip(stops, lengths, strict=True))
    return _stock(self, cad=cad, **inputs | {"target_positions": torch.cat(list(spans))})


DFlashProposer.set_inputs_first_pass = _with_plain_positions


class PlainPositions:
    """The class to name as --worker-extension-cls, which makes each worker import this module."""
