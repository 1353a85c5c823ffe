"""What is known of a target without its weights: its configuration and its tokenizer."""

from contextlib import AbstractContextManager
from typing import Any

import torch
import transformers

from asyncdflash.config.settings import TargetSettings
from asyncdflash.errors import InputError
from asyncdflash.target.adapter import read_adapter
from asyncdflash.target.generation import read_generation
from asyncdflash.target.hub import (
    GGUF_MESSAGE,
    INDEX_FILE,
    has_only_gguf,
    loading,
    read_index,
    read_json,
)
from asyncdflash.target.patches.experts import is_experts
from asyncdflash.target.quant.formats import UnknownLayout, check_scheme
from asyncdflash.target.quant.support import check_runnable, find_scheme, stored_bytes
from asyncdflash.target.remote_code import FORMATS_ON_HUB_KERNELS, reset_implementations
from asyncdflash.target.tokenizer import load_tokenizer

_ATTENTION = {"full_attention", "sliding_attention"}
_BOTH = {"hybrid"}
_RECURRENT = {"linear_attention", *_BOTH}
_FEED_FORWARD = {"mlp", "moe"}
_LOADERS = ("AutoModelForCausalLM", "AutoModelForImageTextToText")
_NEEDS_TRUST = "it runs code of its own; target.trust_remote_code allows that"


class TargetSpec:
    """Its tokenizer belongs to the data executor."""

    def __init__(self, settings: TargetSettings) -> None:
        self.settings = settings
        name = settings.model
        self.source = {
            "revision": settings.revision,
            "trust_remote_code": settings.trust_remote_code,
        }
        with self.loading():
            stored = read_json(name, "config.json", settings.revision)
            if has_only_gguf(name, settings.revision):
                raise ValueError(GGUF_MESSAGE)
            own_config = self._uses_own_config(stored)
            self.scheme = find_scheme(stored, name, settings.revision)
            self.config: Any = transformers.AutoConfig.from_pretrained(
                name, revision=settings.revision, trust_remote_code=own_config
            )
            reset_implementations(self.config)
            self.tokenizer = load_tokenizer(settings, self.config)
            self.generation = read_generation(name, settings.revision, self.config)
            self.loader = self._find_loader()
            self.outline = outline = self._make_outline()
            index = None if settings.server else read_index(name, settings.revision)
            if index and not isinstance(index.get("metadata"), dict):
                raise ValueError(f'transformers needs "metadata": {{}} in its {INDEX_FILE}')
            self.quantised = bool(self.scheme)
            # Why we leave a quantised checkpoint to transformers' own quantizer, if we do.
            self.unread: str | None = None
            if self.scheme and not settings.server:
                try:
                    check_scheme(self.scheme)
                except UnknownLayout as cause:
                    self.unread, self.quantised = str(cause), self.leave_to_transformers(cause)
            self._stored_bytes = stored_bytes(name, settings.revision) if self.quantised else None
        if settings.adapter:
            read_adapter(settings.adapter, settings.adapter_revision)
        self.text: Any = self.config.get_text_config()
        self._values: dict[str, Any] = self.text.to_dict()
        # Some families work these out, and do not store them.
        self.layer_types: list[str] = getattr(self.text, "layer_types", None) or []
        self.parameters = sum(parameter.numel() for parameter in outline.parameters())
        self.vocab_size: int = len(outline.get_input_embeddings().weight)
        self.depth = len(layers_of(outline.get_decoder(), self.text.num_hidden_layers))
        eos = self.generation.eos_token_id
        ends = [*(eos if isinstance(eos, list) else [eos]), self.tokenizer.eos_token_id]
        self.end_ids = tuple(dict.fromkeys(end for end in ends if end is not None))

    def loading(self) -> AbstractContextManager[None]:
        """The context for any call that loads a part of the target through transformers."""
        return loading("target.model", self.settings.model, self.settings.trust_remote_code)

    def leave_to_transformers(self, cause: UnknownLayout) -> bool:
        """Whether it then stays as stored. Raises a `ValueError` if it cannot run at all."""
        method = self.scheme.get("quant_method")
        if method == "modelopt":
            raise ValueError(str(cause))
        as_stored = check_runnable(self.scheme, may_expand=self.settings.precision != "auto")
        if as_stored and method in FORMATS_ON_HUB_KERNELS and not self.settings.trust_remote_code:
            raise ValueError(
                f"{cause}, so transformers would run {method} with kernels from the Hub; "
                "target.trust_remote_code allows that"
            )
        return as_stored

    def _make_outline(self) -> Any:
        """The model without weights."""
        trusted = self.settings.trust_remote_code
        try:
            with torch.device("meta"):
                return self.loader.from_config(self.config, trust_remote_code=trusted)
        except KeyError as error:
            raise ValueError(f"in its config.json, transformers does not know {error}") from error

    def _uses_own_config(self, stored: dict[str, Any]) -> bool:
        """Whether to run the config class that comes with the model.

        Transformers' own model needs transformers' own config.
        """
        auto_map = stored.get("auto_map") or {}
        is_unknown = stored.get("model_type") not in transformers.CONFIG_MAPPING
        if "auto_map" in stored and is_unknown and not self.settings.trust_remote_code:
            raise ValueError(_NEEDS_TRUST)
        has_own_model = any(loader in auto_map for loader in _LOADERS)
        return self.settings.trust_remote_code and (is_unknown or has_own_model)

    def _find_loader(self) -> Any:
        kind = type(self.config)
        if self.config.is_encoder_decoder:
            raise ValueError("it is an encoder-decoder model, and DFlash drafts for decoders")
        own_loaders = [x for x in _LOADERS if x in (getattr(self.config, "auto_map", None) or {})]
        if own_loaders and self.settings.trust_remote_code:
            return getattr(transformers, own_loaders[0])
        if kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM
        if kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
        if own_loaders:
            raise ValueError(_NEEDS_TRUST)
        raise ValueError(f"a {self.config.model_type} model does not generate text")

    @property
    def active_parameters(self) -> int:
        """Those that one token uses: of a mixture's experts, only the ones that it is sent to."""
        chosen = self.value("num_experts_per_tok", "top_k_experts", "moe_topk", default=0)
        idle = sum(
            parameter.numel() * (1 - chosen / len(parameter))
            for module in self.outline.modules()
            if chosen and is_experts(module)
            for parameter in module.parameters(recurse=False)
        )
        return int(self.parameters - idle)

    def loaded_bytes(self, dtype: torch.dtype) -> int:
        return int(self._stored_bytes or self.parameters * dtype.itemsize)

    def value(self, *names: str, default: Any = None) -> Any:
        """The first of these that the text configuration sets."""
        for name in names:
            value = self._values.get(self.text.attribute_map.get(name, name))
            if value is not None:
                return value
        return default

    @property
    def other_layers(self) -> set[str]:
        """The kinds of layer that are neither full nor sliding attention, such as linear."""
        return set(self.layer_types) - _ATTENTION

    @property
    def embedding_parameters(self) -> int:
        """Those of its embedding and head."""
        matrices = 2 - bool(self.value("tie_word_embeddings"))
        return int(matrices * self.vocab_size * self.value("hidden_size"))

    @property
    def attention_layers(self) -> int:
        return self.depth - sum(kind in self.other_layers - _BOTH for kind in self.layer_types)

    @property
    def recurrent_layers(self) -> int:
        return sum(kind in _RECURRENT for kind in self.layer_types)

    @property
    def unpacked_layers(self) -> set[str]:
        """The kinds of layer in which we could not keep samples apart."""
        return self.other_layers - _RECURRENT - _FEED_FORWARD

    @property
    def logit_multiplier(self) -> float:
        scale = self.value("output_multiplier", "logit_scale", default=1)
        return float(scale / self.value("logits_scaling", default=1))

    @property
    def logit_softcap(self) -> float | None:
        return self.value("final_logit_softcapping") or None


def layers_of(decoder: torch.nn.Module, depth: int) -> torch.nn.ModuleList:
    """The decoder's stack of layers, whatever its family calls it."""
    for child in decoder.children():
        if isinstance(child, torch.nn.ModuleList) and len(child) == depth:
            return child
    raise InputError(
        f"found no stack of {depth} layers to tap in {type(decoder).__name__}",
        setting="target.model",
    )
