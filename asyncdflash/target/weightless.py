"""Running a target without its weights, on the CPU, in little time and memory at any size.

A meta model has no values, so it stops wherever code reads one, as MoE routing and sparse attention
do. Here a weight is a placeholder instead: one number, expanded to the weight's shape. Small
operations really run, and large ones only work out the shape of their result. So the code takes
its usual path, and its tensors have the right shapes and meaningless values.
"""

import copy
import math
from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from asyncdflash.target.model import Target
from asyncdflash.target.spec import TargetSpec

_CPU = torch.device("cpu")
# No operation on a tensor of more elements than this is computed.
_MAX_COMPUTED_ELEMENTS = 2**18


class WeightlessTarget(Target):
    """The target in fp32 with placeholders for weights, unquantised and without its adapter.

    Run it only inside `SkipLargeOperations`.
    """

    def __init__(self, spec: TargetSpec) -> None:
        spec = copy.copy(spec)
        spec.settings = spec.settings.model_copy(update={"adapter": None, "precision": "fp32"})
        spec.quant_fallback_reason = None
        super().__init__(spec, [_CPU], torch.float32)

    def _load_weights(self, devices: Sequence[torch.device]) -> Any:
        """Return a copy of the meta model, with a placeholder for each parameter and buffer."""
        meta_model = self.spec.meta_model
        # `deepcopy` takes what its memo holds in the place of the original.
        memo = {}
        for tensor in chain(meta_model.parameters(), meta_model.buffers()):
            if tensor.is_floating_point():
                stand_in = placeholder(tensor.shape)
            else:  # Some integers are divisors, so they are not zero.
                stand_in = torch.ones((), dtype=tensor.dtype).expand(tensor.shape)
            if isinstance(tensor, nn.Parameter):
                stand_in = nn.Parameter(stand_in, requires_grad=False)
            memo[id(tensor)] = stand_in
        model = copy.deepcopy(meta_model, memo)
        # The default, a grouped matmul, has no meta kernel for fp32.
        model.config._experts_implementation = "eager"
        return model


def placeholder(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """Return zeros of this shape that take the memory of a single one."""
    return torch.zeros((), dtype=dtype).expand(shape)


class SkipLargeOperations(TorchDispatchMode):
    """A context in which this thread's operations on large tensors give zeros of the right shape.

    They still check their arguments' shapes. All other operations run as usual.
    With `only_weights`, so do those on large tensors that owe nothing to a placeholder, such as an
    image's pixels and masks, from whose values a vision tower takes its shapes.
    """

    def __init__(self, only_weights: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._is_skipped = _reads_placeholder if only_weights else _is_skipped
        # The meta results, by operation and arguments. Meta kernels are slow, and layers are alike.
        self._meta_results: dict[tuple[Any, str], Any] = {}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self._is_skipped(func, args):
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            return kwargs.get("out", args[0])
        if func is torch.ops.aten.index.Tensor:
            args = (args[0], _without_masks(args[1]))
        key = (func, str(_outline([args, *kwargs.items()])))
        if key not in self._meta_results:
            meta_args, meta_kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
            if "device" in meta_kwargs:
                meta_kwargs["device"] = torch.device("meta")
            self._meta_results[key] = func(*meta_args, **meta_kwargs)
        return tree_map_only(Tensor, _zeros_like, self._meta_results[key])


def _is_skipped(func: Any, args: Sequence[Any]) -> bool:
    """Return whether an operation reads or creates a large tensor, or writes to a placeholder."""
    if func.is_view or torch.Tag.inplace_view in func.tags:
        return False
    if func.namespace == "asyncdflash":  # These write to caches that are not among their arguments.
        return True
    for argument, value in zip(func._schema.arguments, args, strict=False):
        if argument.name == "size" and math.prod(value) > _MAX_COMPUTED_ELEMENTS:
            return True
    if torch.Tag.pointwise in func.tags and _broadcast_size(args) > _MAX_COMPUTED_ELEMENTS:
        return True
    writes_to_placeholder = (
        func._schema.is_mutable and isinstance(args[0], Tensor) and 0 in args[0].stride()
    )
    return writes_to_placeholder or _has_large_tensor(args)


def _reads_placeholder(func: Any, args: Sequence[Any]) -> bool:
    """Return whether an operation that `_is_skipped` has a placeholder among its arguments."""
    tensors = (leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor))
    has_placeholder = any(
        tensor.untyped_storage().nbytes() == tensor.itemsize < tensor.nbytes for tensor in tensors
    )
    return (has_placeholder or func.namespace == "asyncdflash") and _is_skipped(func, args)


def _without_masks(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Replace boolean indices by integer ones, from which a meta kernel can tell the shape."""
    replaced: list[Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype == torch.bool:
            replaced += index.nonzero().unbind(1)
        else:
            replaced.append(index)
    return replaced


def _broadcast_size(args: Sequence[Any]) -> int:
    """Count the elements of an elementwise operation's result."""
    shapes = [reversed(value.shape) for value in args if isinstance(value, Tensor)]
    return math.prod(map(max, zip_longest(*shapes, fillvalue=1)))


def _has_large_tensor(value: Any) -> bool:
    """Return whether an argument is or holds a tensor that is too large, or has no values."""
    if isinstance(value, Tensor):
        return value.numel() > _MAX_COMPUTED_ELEMENTS or value.is_meta
    return isinstance(value, list | tuple) and any(map(_has_large_tensor, value))


def _outline(value: Any) -> Any:
    """Return an argument with each tensor in it replaced by its shape and dtype."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    return [_outline(item) for item in value] if isinstance(value, list | tuple) else value


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _zeros_like(meta_tensor: Tensor) -> Tensor:
    """Return zeros on the CPU for a skipped operation's result: a placeholder if it is large."""
    if meta_tensor.numel() > _MAX_COMPUTED_ELEMENTS:
        return placeholder(meta_tensor.shape, meta_tensor.dtype)
    return torch.zeros(meta_tensor.shape, dtype=meta_tensor.dtype)
