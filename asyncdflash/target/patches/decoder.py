"""Copies of a target's decoder that share its weights, and run our functions."""

import copy
from itertools import chain
from typing import Any, TypeVar

from torch import nn

from asyncdflash.ops.quantised_weight import QuantisedLinear
from asyncdflash.target.patches.attention import use_our_attention
from asyncdflash.target.patches.experts import is_experts, use_our_experts
from asyncdflash.target.patches.linear_attention import wrap_linear_attention

Leaf = TypeVar("Leaf", bound=nn.Module)


def copy_decoder(decoder: nn.Module) -> Any:
    """Return a copy of the decoder that shares its weights and its leaf modules.

    The copy's layers can be dropped, hooked and compiled without touching the original.
    """
    # A module of MoE experts is copied, since each copy chooses its own way to run them.
    leaves = (
        module
        for module in decoder.modules()
        if not any(module.children()) and not is_experts(module)
    )
    shared = chain(decoder.parameters(), decoder.buffers(), leaves)
    # `deepcopy` does not copy what its memo already holds.
    return copy.deepcopy(decoder, memo={id(item): item for item in shared})


def unshare(model: nn.Module, leaf: Leaf) -> Leaf:
    """Give a copy from `copy_decoder` its own copy of a leaf module, to hook, and return that."""
    path = next(path for path, module in model.named_modules() if module is leaf)
    shared = chain(leaf.parameters(), leaf.buffers())
    own = copy.deepcopy(leaf, memo={id(tensor): tensor for tensor in shared})
    model.set_submodule(path, own)
    return own


def patched_decoder(decoder: nn.Module, triton: bool) -> Any:
    """Return a weight-sharing copy of the decoder whose layers call its `attention=` argument.

    With `triton`, the copy's MoE experts and quantised projections run on our kernels too.
    """
    patched = copy_decoder(decoder)
    use_our_attention(patched)
    wrap_linear_attention(patched)
    if triton:
        for module in patched.modules():
            if isinstance(module, QuantisedLinear):
                module.triton = True
            elif is_experts(module):
                use_our_experts(module, triton=True)
    return patched
