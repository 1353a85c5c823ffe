"""Copies of a target's decoder that share its weights, and run our functions."""

import copy
from itertools import chain
from typing import Any

from torch import nn

from asyncdflash.ops.quantised_weight import QuantisedLinear
from asyncdflash.target.patches.attention import use_our_attention
from asyncdflash.target.patches.experts import is_experts, use_our_experts
from asyncdflash.target.patches.linear_attention import wrap_linear_attention


def copy_decoder(decoder: nn.Module) -> Any:
    """One that can be cut, hooked and compiled without touching the target's own."""
    leaves = (x for x in decoder.modules() if not any(x.children()) and not is_experts(x))
    shared = chain(decoder.parameters(), decoder.buffers(), leaves)
    return copy.deepcopy(decoder, {id(item): item for item in shared})


def with_our_functions(decoder: nn.Module, triton: bool) -> Any:
    """Its caller passes `attention=`. Without `triton`, experts and quantised weights are as in
    the target's own."""
    ours = copy_decoder(decoder)
    use_our_attention(ours)
    wrap_linear_attention(ours)
    for module in ours.modules() if triton else ():
        if isinstance(module, QuantisedLinear):
            module.triton = True
        elif is_experts(module):
            use_our_experts(module, triton=True)
    return ours
