"""Our forward function for the experts of an MoE layer, registered with transformers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2CLS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from asyncdflash.ops import fp8
from asyncdflash.ops.grouped import group_rows_by_expert, grouped_matmul
from asyncdflash.ops.quantised_weight import QuantisedWeight

_IMPLEMENTATION = "asyncdflash"


def is_experts(module: nn.Module) -> bool:
    """Return whether the module holds an MoE layer's stacked experts.

    Transformers sets these attributes on the modules whose forward function can be replaced.
    """
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def use_our_experts(module: Any, triton: bool) -> None:
    """Make a module of MoE experts run our forward function.

    With `triton`, all experts run in one grouped matmul. Without it they run one by one, and the
    host reads which were chosen.
    """
    module.config._experts_implementation = _IMPLEMENTATION
    module.triton = triton
    has_default_gate = type(module)._apply_gate.__name__ == "_default_apply_gate"
    uses_silu = type(getattr(module, "act_fn", None)) in (nn.SiLU, ACT2CLS["silu"])
    is_plain_swiglu = module.has_gate and has_default_gate and uses_silu and not module.has_bias
    module.fuses_swiglu = triton and is_plain_swiglu


def _experts_forward(
    module: Any, hidden_states: Tensor, topk_ids: Tensor, topk_weights: Tensor
) -> Tensor:
    """Run each token through its top k experts, and return the weighted sum [tokens, hidden].

    `hidden_states` is [tokens, hidden]. `topk_ids` and `topk_weights` are [tokens, top k].
    """
    expert_ids = topk_ids.flatten()
    num_experts = module.down_proj.shape[0]
    routing = group_rows_by_expert(expert_ids, num_experts) if module.triton else []

    def project(inputs: Tensor, name: str, swiglu: bool = False) -> Tensor:
        """Apply each chosen expert's projection `name`, giving [tokens * top k, out features].

        `inputs` is [tokens, in features], or [tokens * top k, in features]. With `swiglu`, the
        kernel also computes `silu(gate) * up`, which halves the features.
        """
        weight: Any = getattr(module, name)
        if module.is_transposed and isinstance(weight, Tensor):
            weight = weight.mT
        if module.triton:
            scales = []
            if isinstance(weight, QuantisedWeight) and weight.fp8_matmul:
                inputs, input_scales = fp8.quantise_blocks(inputs)
                scales = [input_scales, weight.scales]
                weight = weight.fp8_values
            elif isinstance(weight, QuantisedWeight):
                weight = weight.dequantise()
            outputs: Tensor = grouped_matmul(
                inputs.to(weight.dtype), weight, routing, scales, swiglu
            )
        else:
            outputs = _matmul_expert_by_expert(inputs, weight, expert_ids)
        if module.has_bias:
            outputs = outputs + getattr(module, f"{name}_bias")[expert_ids]
        return outputs

    if module.fuses_swiglu:
        activations = project(hidden_states, "gate_up_proj", swiglu=True)
    elif module.has_gate:
        activations = module._apply_gate(project(hidden_states, "gate_up_proj"))
    else:
        activations = module.act_fn(project(hidden_states, "up_proj"))
    outputs = project(activations, "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        outputs = module._apply_post_expert_norm(outputs, expert_ids)
    # The k terms are added one by one, so that the compiler fuses the sum into what follows.
    terms = (outputs.view(*topk_ids.shape, -1) * topk_weights.float()[..., None]).unbind(1)
    return sum(terms[1:], terms[0]).to(hidden_states.dtype)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _matmul_expert_by_expert(
    inputs: Tensor, weight: Tensor | QuantisedWeight, expert_ids: Tensor
) -> Tensor:
    """Multiply each routed row by its expert's matrix, in a Python loop over the experts.

    Args:
        inputs: [rows, in features], or [tokens, in features] if a token's rows share their input.
        weight: [experts, out features, in features].
        expert_ids: [rows], where rows = tokens * top k.

    Returns:
        [rows, out features].
    """
    outputs = inputs.new_empty(len(expert_ids), weight.shape[1])
    rows_per_input = len(expert_ids) // len(inputs)
    rows_by_expert = expert_ids.argsort().split(expert_ids.bincount().tolist())
    for expert, rows in enumerate(rows_by_expert):
        if len(rows):
            outputs[rows] = F.linear(inputs[rows // rows_per_input], weight[expert])
    return outputs


ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, _experts_forward)
