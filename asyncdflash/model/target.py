"""The frozen target: transformers' own model, as it is served."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from asyncdflash.errors import InputError
from asyncdflash.model.config import DrafterConfig
from asyncdflash.model.head import Borrowed
from asyncdflash.model.spec import TargetSpec, layers_of, loading


class Target:
    """One copy on one device, with its own attention and cache."""

    def __init__(self, spec: TargetSpec, device: torch.device, dtype: torch.dtype) -> None:
        self.spec = spec
        self.device = device
        self.dtype = dtype
        name = spec.settings.model
        # PyTorch's fused attention would silently drop a soft cap.
        attention = "eager" if spec.value("attn_logit_softcapping") else None
        with loading("target.model", name):
            model, outcome = spec.loader.from_pretrained(
                name,
                dtype=dtype,
                device_map=device,
                attn_implementation=attention,
                output_loading_info=True,
                **spec.source,
            )
        if missing := sorted(outcome["missing_keys"]):
            raise InputError(
                f"target.model: {name} lacks {len(missing)} tensors, such as {missing[0]}"
            )
        self.model: Any = model.eval().requires_grad_(False)
        self.decoder: Any = model.get_decoder()
        self.layers = layers_of(self.decoder, spec.depth)
        # Transformers renamed this argument between 5.17 and 5.27.
        arguments = inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if "cache" in arguments else "past_key_values"

    def new_cache(self) -> Any:
        return DynamicCache(config=self.model.config)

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

    def lend(self, config: DrafterConfig, device: torch.device, dtype: torch.dtype) -> Borrowed:
        """The embedding and the head, for a drafter on this device."""
        head = self.head.to(device, dtype)
        tied = self.embedding is self.head
        return Borrowed(config, head if tied else self.embedding.to(device, dtype), head)


def tap(layer: nn.Module, seen: list[Tensor]) -> Any:
    """Append each output of the layer to `seen`, until the handle is removed."""

    def hook(layer: nn.Module, inputs: Any, output: Any) -> None:
        seen.append(output[0] if isinstance(output, tuple) else output)

    return layer.register_forward_hook(hook)


@contextmanager
def tapping(layers: nn.ModuleList, taps: Sequence[int]) -> Iterator[list[Tensor]]:
    """Collect the outputs [batch, tokens, width] of these layers."""
    seen: list[Tensor] = []
    handles = [tap(layers[index], seen) for index in taps]
    try:
        yield seen
    finally:
        for handle in handles:
            handle.remove()
