"""The frozen target: transformers' own model, as it is served."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from accelerate.hooks import remove_hook_from_module
from torch import Tensor
from transformers import DynamicCache

from asyncdflash.errors import InputError
from asyncdflash.ops.attention import without_cudnn_attention
from asyncdflash.ops.quantised_weight import QuantisedWeight
from asyncdflash.target.adapter import apply_adapter
from asyncdflash.target.device_map import add_transfer_hooks, make_device_map
from asyncdflash.target.loading import LoadFault
from asyncdflash.target.quant.formats import UnknownLayout, is_quantised
from asyncdflash.target.quant.hf_quantizer import our_quant_config
from asyncdflash.target.spec import TargetSpec, decoder_layers
from asyncdflash.target.vision.encoder import ImageEncoder
from asyncdflash.target.vision.tower import drop_towers

# The text on each side of the image with which the vision tower is tried.
_TRIAL_TEXT_TOKENS = 12


class Target:
    """One loaded copy of the target, with transformers' own attention and KV cache.

    Its layers may be split over several devices. Its inputs and logits are on the first.

    Attributes:
        quant_fallback_reason: Why transformers' quantizer, and not ours, loaded a quantised
            checkpoint. None if ours did, or if the checkpoint is not quantised.
        dropped_names: The tensors of its towers, if those were freed for lack of images.
    """

    def __init__(
        self, spec: TargetSpec, devices: Sequence[torch.device], dtype: torch.dtype
    ) -> None:
        """Load the target's weights onto `devices`, add its adapter, and freeze it."""
        self.spec = spec
        self.devices = list(dict.fromkeys(devices))
        self.device = devices[0]
        self.dtype = dtype
        self.quant_fallback_reason = spec.quant_fallback_reason

        model = self._load_weights(devices)
        # `add_transfer_hooks` does the work of accelerate's hooks, with fewer copies.
        remove_hook_from_module(model, recurse=True)
        if spec.settings.adapter:
            apply_adapter(model, spec.settings.adapter, spec.settings.adapter_revision)
        self._images = spec.images
        self.dropped_names = drop_towers(model) if spec.images is None else frozenset()
        self.model: Any = model.eval().requires_grad_(False)
        self.decoder: Any = model.get_decoder()
        self.layers = decoder_layers(self.decoder, spec.num_layers)
        if len(devices) > 1:
            add_transfer_hooks(self.decoder, self.layers)
        if is_quantised(self.embedding) or is_quantised(self.lm_head):
            raise InputError(
                f"{spec.settings.model} has a quantised embedding or LM head, and a drafter "
                "shares both; use a checkpoint that leaves them in 16 bits",
                setting="target.model",
                cause=LoadFault.UNSUPPORTED_QUANTISATION,
            )
        # Transformers renamed this argument between 5.17 and 5.27.
        forward_arguments = inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if "cache" in forward_arguments else "past_key_values"

    def _load_weights(self, devices: Sequence[torch.device]) -> Any:
        """Return the loaded model, and refuse a checkpoint that lacks some of its tensors.

        If our quantizer meets a layout that it cannot read, transformers' own gets a second try.
        """
        with self.spec.loading(), _on_default_streams(self.devices):
            try:
                model, loading_info = self._from_pretrained(devices)
            except UnknownLayout as reason:
                self.spec.check_quant_fallback(reason)
                self.quant_fallback_reason = str(reason)
                model, loading_info = self._from_pretrained(devices)
        if missing := sorted(loading_info["missing_keys"]):
            raise InputError(
                f"{self.spec.settings.model} lacks {len(missing)} tensors, such as {missing[0]}",
                setting="target.model",
                cause=LoadFault.MISSING_TENSORS,
            )
        return model

    def _from_pretrained(self, devices: Sequence[torch.device]) -> Any:
        """Call transformers' `from_pretrained`, and return the model and its loading info."""
        spec = self.spec
        config = copy.deepcopy(spec.config)
        if spec.quant_config and not self.quant_fallback_reason:
            # This selects our quantizer, which keeps the weights as small as they are stored.
            config.quantization_config = our_quant_config(spec.quant_config)
        device_map: torch.device | dict[str, torch.device] = self.device
        if len(devices) > 1:
            meta_layers = decoder_layers(spec.meta_model.get_decoder(), spec.num_layers)
            device_map = make_device_map(spec.meta_model, meta_layers, devices)
        return spec.auto_class.from_pretrained(
            spec.settings.model,
            revision=spec.settings.revision,
            trust_remote_code=spec.settings.trust_remote_code,
            config=config,
            dtype=self.dtype,
            device_map=device_map,
            # PyTorch's fused attention would silently drop a soft cap.
            attn_implementation="eager" if spec.config_value("attn_logit_softcapping") else None,
            use_kernels=False,  # Hub kernels are remote code, and would replace our own layers.
            output_loading_info=True,
        )

    @cached_property
    def image_encoder(self) -> ImageEncoder | None:
        """Return the vision tower, or None in a job without images. The first call runs it."""
        if self._images is None:
            return None
        # A vocabulary has its control tokens at its ends.
        text_ids = self.spec.vocab_size // 3 + np.arange(_TRIAL_TEXT_TOKENS)
        return ImageEncoder(self.model, self._images, text_ids)

    @property
    def quantised_weights(self) -> list[QuantisedWeight]:
        return [module for module in self.decoder.modules() if isinstance(module, QuantisedWeight)]

    @property
    def dequantised_bytes(self) -> int | None:
        """Return the model's bytes if transformers dequantised it while loading, or else None."""
        loaded_bytes: int = self.model.get_memory_footprint()
        unquantised_bytes = self.spec.num_parameters * self.dtype.itemsize
        if self.quant_fallback_reason and loaded_bytes >= unquantised_bytes:
            return loaded_bytes
        return None

    def new_cache(self) -> Any:
        """Return an empty KV cache of transformers' own kind."""
        return DynamicCache(config=self.model.config)

    @without_cudnn_attention()
    def logits(self, ids: Tensor, cache: Any, logits_to_keep: int = 1, **inputs: Tensor) -> Tensor:
        """Append `ids` [batch, tokens] to the KV cache, and return the last few tokens' logits.

        The result is [batch, kept tokens, vocabulary]. `inputs` go to the model's `forward`.
        """
        arguments = {
            self._cache_argument: cache,
            "use_cache": True,
            "logits_to_keep": logits_to_keep,
        }
        logits: Tensor = self.model(input_ids=ids, **arguments, **inputs).logits
        return logits[:, -logits_to_keep:]

    @property
    def embedding(self) -> Tensor:
        """Return the input embedding's weight [vocabulary, hidden]."""
        weight: Tensor = self.model.get_input_embeddings().weight
        return weight

    @property
    def lm_head(self) -> Tensor:
        """Return the LM head's weight [vocabulary, hidden]."""
        weight: Tensor = self.model.get_output_embeddings().weight
        return weight


@contextmanager
def _on_default_streams(devices: list[torch.device]) -> Iterator[None]:
    """Run the enclosed loading on each GPU's default stream, and wait for those streams after it.

    Transformers copies tensors on threads of its own, which use the default stream, and then
    merges them on this thread without a wait.
    """
    streams = [torch.cuda.default_stream(device) for device in devices if device.type == "cuda"]
    with ExitStack() as stack:
        # Entering a stream also selects its device, so the first device is entered last.
        for stream in reversed(streams):
            stack.enter_context(torch.cuda.stream(stream))
        yield
    for stream in streams:
        stream.synchronize()
