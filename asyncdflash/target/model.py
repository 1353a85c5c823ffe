"""The frozen target: transformers' own model, as it is served."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from torch import Tensor, nn
from transformers import DynamicCache

from asyncdflash.errors import InputError
from asyncdflash.ops.attention import changing_shapes
from asyncdflash.ops.quantised_weight import QuantisedWeight
from asyncdflash.target.adapter import apply_adapter
from asyncdflash.target.device_map import bridge, device_map
from asyncdflash.target.quant.formats import UnknownLayout, has_fp8_inputs
from asyncdflash.target.quant.hf_quantizer import METHOD
from asyncdflash.target.spec import TargetSpec, layers_of


class Target:
    """One copy, with its own attention and cache. Inputs and logits are on the first device."""

    def __init__(
        self, spec: TargetSpec, devices: Sequence[torch.device], dtype: torch.dtype
    ) -> None:
        self.spec = spec
        self.devices = list(dict.fromkeys(devices))
        self.device = devices[0]
        self.dtype = dtype
        name = spec.settings.model
        self.unread, split = spec.unread, len(devices) > 1
        with spec.loading(), _on_default_streams(self.devices):
            try:
                model, outcome = self._load(devices)
            except UnknownLayout as cause:
                spec.leave_to_transformers(cause)
                self.unread = str(cause)
                model, outcome = self._load(devices)
        if missing := sorted(outcome["missing_keys"]):
            raise InputError(
                f"{name} lacks {len(missing)} tensors, such as {missing[0]}", setting="target.model"
            )
        remove_hook_from_module(model, recurse=True)  # `bridge` does their work.
        if spec.settings.adapter:
            apply_adapter(model, spec.settings.adapter, spec.settings.adapter_revision)
        self.model: Any = model.eval().requires_grad_(False)
        self.decoder: Any = model.get_decoder()
        self.layers = layers_of(self.decoder, spec.depth)
        if split:
            bridge(self.decoder, self.layers)
        shared = (self.embedding, self.head)
        if not all(x.dtype.is_floating_point and x.itemsize > 1 for x in shared):
            raise InputError(
                f"{name} has a quantised embedding or head, and a drafter shares both",
                setting="target.model",
            )
        # Transformers renamed this argument between 5.17 and 5.27.
        arguments = inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if "cache" in arguments else "past_key_values"

    def _load(self, devices: Sequence[torch.device]) -> Any:
        spec, config = self.spec, copy.deepcopy(self.spec.config)
        if spec.scheme and not self.unread:
            fp8_inputs = has_fp8_inputs(spec.scheme)
            config.quantization_config = {"quant_method": METHOD, "fp8_inputs": fp8_inputs}
        layers, split = layers_of(spec.outline.get_decoder(), spec.depth), len(devices) > 1
        return spec.loader.from_pretrained(
            spec.settings.model,
            config=config,
            dtype=self.dtype,
            device_map=device_map(spec.outline, layers, devices) if split else self.device,
            # PyTorch's fused attention would silently drop a soft cap.
            attn_implementation="eager" if spec.value("attn_logit_softcapping") else None,
            use_kernels=False,  # Hub kernels are remote code, and would replace our own layers.
            output_loading_info=True,
            **spec.source,
        )

    @property
    def quantised_weights(self) -> list[QuantisedWeight]:
        return [each for each in self.decoder.modules() if isinstance(each, QuantisedWeight)]

    @property
    def expansion(self) -> int | None:
        """The bytes that a quantised checkpoint has grown to, if it is no longer as stored."""
        size: int = self.model.get_memory_footprint()
        dense = self.spec.parameters * self.dtype.itemsize
        return size if self.unread and size >= dense else None

    def new_cache(self) -> Any:
        return DynamicCache(config=self.model.config)

    @changing_shapes()
    def logits(self, ids: Tensor, cache: Any, last: int = 1, **inputs: Tensor) -> Tensor:
        """Append `ids` [batch, tokens] to the cache; return [batch, last, vocabulary]."""
        arguments = {self._cache_argument: cache, "use_cache": True, "logits_to_keep": last}
        logits: Tensor = self.model(input_ids=ids, **arguments, **inputs).logits
        return logits[:, -last:]

    @property
    def embedding(self) -> Tensor:
        return self.model.get_input_embeddings().weight  # type: ignore[no-any-return]

    @property
    def head(self) -> Tensor:
        return self.model.get_output_embeddings().weight  # type: ignore[no-any-return]


@contextmanager
def _on_default_streams(devices: list[torch.device]) -> Iterator[None]:
    """Transformers copies tensors on threads of its own, and joins them on this one at once."""
    streams = [torch.cuda.default_stream(device) for device in devices if device.type == "cuda"]
    with ExitStack() as stack:
        for stream in reversed(streams):
            stack.enter_context(torch.cuda.stream(stream))
        yield
    for stream in streams:
        stream.synchronize()


def tap(layer: nn.Module, seen: list[Tensor]) -> Any:
    """Append each output of the layer to `seen`, until the handle is removed."""

    def hook(layer: nn.Module, inputs: Any, output: Any) -> None:
        seen.append(output if isinstance(output, Tensor) else output[0])

    return layer.register_forward_hook(hook)


@contextmanager
def tapping(layers: nn.ModuleList | list[nn.Module], taps: Sequence[int]) -> Iterator[list[Tensor]]:
    """Collect the outputs [batch, tokens, width] of these layers."""
    seen: list[Tensor] = []
    with ExitStack() as hooks:
        for index in taps:
            hooks.enter_context(tap(layers[index], seen))
        yield seen
