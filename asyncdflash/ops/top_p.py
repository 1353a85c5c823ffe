"""Top-p's cutoff: the lowest logit among the likeliest tokens that together have `top_p`."""

from typing import Any

import torch
from torch import Tensor

from asyncdflash.ops.kernels import is_compiling_for_gpu

# This many rows of logits are sorted at a time, to bound the memory of the sort.
_ROWS_PER_SORT = 64


def sorted_top_p_cutoff(sorted_logits: Tensor, top_p: float) -> Tensor:
    """Return the lowest logit [n, 1] that top-p keeps, of logits [n, k] that descend."""
    cumulative = sorted_logits.softmax(-1).cumsum(-1)
    last_kept = (cumulative[:, :-1] < top_p).sum(-1, keepdim=True)
    return sorted_logits.gather(1, last_kept)


def top_p_cutoff(logits: Tensor, top_p: float) -> Tensor:
    """Return the lowest logit [n, 1] that top-p keeps, of fp32 logits [n, vocab] in any order."""
    cutoffs: Tensor = _top_p_cutoff(logits, top_p, is_compiling_for_gpu(logits))
    return cutoffs


@torch.library.custom_op("asyncdflash::top_p_cutoff", mutates_args=())
def _top_p_cutoff(logits: Tensor, top_p: float, use_triton: bool) -> Tensor:
    """Find the cutoffs by our Triton kernel, or else by sorting."""
    if not use_triton:
        parts = (rows.sort(descending=True).values for rows in logits.split(_ROWS_PER_SORT))
        return torch.cat([sorted_top_p_cutoff(part, top_p) for part in parts])
    from asyncdflash.ops.triton import top_p as triton_kernels

    cutoffs: Tensor = _empty_cutoffs(logits)
    triton_kernels.find_cutoffs(logits.contiguous(), top_p, cutoffs)
    return cutoffs


@_top_p_cutoff.register_fake
def _empty_cutoffs(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape[0], 1)
