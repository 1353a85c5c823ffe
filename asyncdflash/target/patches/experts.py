"""Our function for a mixture's experts, registered with transformers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2CLS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from asyncdflash.ops import fp8
from asyncdflash.ops.grouped import grouped_matmul, route
from asyncdflash.ops.quantised_weight import QuantisedWeight

_NAME = "asyncdflash"


def is_experts(module: nn.Module) -> bool:
    """Whether it holds a mixture's experts, and takes a function that is registered for them."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def use_our_experts(module: Any, triton: bool) -> None:
    """Without `triton` they run one by one, and the host reads which were chosen."""
    module.config._experts_implementation = _NAME
    module.triton = triton
    plain = type(module)._apply_gate.__name__ == "_default_apply_gate" and not module.has_bias
    silu = type(getattr(module, "act_fn", None)) in (nn.SiLU, ACT2CLS["silu"])
    module.swiglu = triton and module.has_gate and plain and silu


def _experts(module: Any, states: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """`states` is [tokens, width]; the `chosen` experts and their `shares` are [tokens, top k]."""
    experts = chosen.flatten()
    routing = route(experts, module.down_proj.shape[0]) if module.triton else []

    def project(inputs: Tensor, name: str, swiglu: bool = False) -> Tensor:
        weight: Any = getattr(module, name)
        scales = []
        if module.is_transposed and isinstance(weight, Tensor):
            weight = weight.mT
        if not module.triton:
            outputs: Tensor = _one_by_one(inputs, weight, experts)
        else:
            if isinstance(weight, QuantisedWeight) and weight.fp8:
                inputs, own = fp8.quantise_blocks(inputs)
                scales = [own, weight.scales]
                weight = weight.in_fp8
            elif isinstance(weight, QuantisedWeight):
                weight = weight.expand()
            outputs = grouped_matmul(inputs.to(weight.dtype), weight, routing, scales, swiglu)
        return outputs + getattr(module, f"{name}_bias")[experts] if module.has_bias else outputs

    if module.swiglu:
        hidden = project(states, "gate_up_proj", swiglu=True)
    elif module.has_gate:
        hidden = module._apply_gate(project(states, "gate_up_proj"))
    else:
        hidden = module.act_fn(project(states, "up_proj"))
    outputs = project(hidden, "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        outputs = module._apply_post_expert_norm(outputs, experts)
    # Term by term, so that the compiler fuses the sum into what follows.
    terms = (outputs.view(*chosen.shape, -1) * shares.float()[..., None]).unbind(1)
    return sum(terms[1:], terms[0]).to(states.dtype)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _one_by_one(inputs: Tensor, weight: Tensor | QuantisedWeight, experts: Tensor) -> Tensor:
    outputs, shared = inputs.new_empty(len(experts), weight.shape[1]), len(experts) // len(inputs)
    for expert, rows in enumerate(experts.argsort().split(experts.bincount().tolist())):
        if len(rows):
            outputs[rows] = F.linear(inputs[rows // shared], weight[expert])
    return outputs


ALL_EXPERTS_FUNCTIONS.register(_NAME, _experts)
