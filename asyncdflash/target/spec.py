"""What is known of a target without its weights: its configuration and its tokenizer."""

from contextlib import AbstractContextManager
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from asyncdflash.config.settings import TargetSettings
from asyncdflash.errors import InputError
from asyncdflash.target.adapter import read_adapter
from asyncdflash.target.generation import read_generation_defaults
from asyncdflash.target.hub import GGUF_MESSAGE, INDEX_FILE, has_only_gguf, read_index, read_json
from asyncdflash.target.loading import LoadFault, loading
from asyncdflash.target.patches.experts import is_experts
from asyncdflash.target.quant.formats import UnknownLayout, check_quant_config
from asyncdflash.target.quant.support import check_runnable, read_quant_config, stored_bytes
from asyncdflash.target.remote_code import FORMATS_ON_HUB_KERNELS, reset_implementations
from asyncdflash.target.tokenizer import load_tokenizer
from asyncdflash.target.vision.source import ImageSource
from asyncdflash.target.vision.tower import count_tower_parameters

# These are values of a config's `layer_types`. A "hybrid" layer has attention and a recurrence.
_ATTENTION_TYPES = {"full_attention", "sliding_attention"}
_RECURRENT_TYPES = {"linear_attention", "hybrid"}
_FEED_FORWARD_TYPES = {"mlp", "moe"}

_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText")
_NEEDS_TRUST = "it runs code of its own; target.trust_remote_code allows that"


class TargetSpec:
    """All that is known of a target before its weights are loaded.

    Attributes:
        config: The model's transformers config.
        text_config: The config of its language model. Without images, this is `config`.
        tokenizer: Its tokenizer, which only the data executor may use.
        generation: Its default sampling parameters.
        auto_class: The transformers class, such as `AutoModelForCausalLM`, that loads it.
        meta_model: The model on the meta device.
        quant_config: Its `quantization_config`, which is empty if it is not quantised.
        quantised: Whether its weights stay quantised in memory.
        quant_fallback_reason: Why transformers' quantizer, and not ours, has to load it.
        end_ids: The tokens that end a reply.
        num_parameters: Its parameters, but for the `tower_parameters` of its vision tower.
        images: The job's images, once `use_images` has been called. Without, no tower is kept.
    """

    def __init__(self, settings: TargetSettings) -> None:
        """Read the target's small files, and refuse a model that could not be run."""
        self.settings = settings
        self.images: ImageSource | None = None
        name = settings.model
        revision = settings.revision
        with self.loading():
            config_json = read_json(name, "config.json", revision)
            if has_only_gguf(name, revision):
                raise InputError(GGUF_MESSAGE, cause=LoadFault.GGUF)
            runs_own_code = self._must_run_own_code(config_json)
            self.quant_config = read_quant_config(config_json, name, revision)
            self.config: Any = transformers.AutoConfig.from_pretrained(
                name, revision=revision, trust_remote_code=runs_own_code
            )
            if settings.trust_remote_code and not runs_own_code:
                vars(self.config).pop("auto_map", None)  # Transformers would prefer its classes.
            reset_implementations(self.config)
            self.tokenizer = load_tokenizer(settings, self.config)
            self.generation = read_generation_defaults(name, revision, self.config)
            self.auto_class = self._find_auto_class()
            self.meta_model = self._make_meta_model()
            self.quantised = bool(self.quant_config)
            self.quant_fallback_reason: str | None = None
            if not settings.server:
                self._check_index()
                self._choose_quantizer()
            self._stored_bytes = stored_bytes(name, revision) if self.quantised else None
        if settings.adapter:
            # A bad adapter is refused now, and not after the weights have loaded.
            read_adapter(settings.adapter, settings.adapter_revision)

        self.text_config: Any = self.config.get_text_config()
        self._text_values: dict[str, Any] = self.text_config.to_dict()
        # Some families compute `layer_types` in a property, so `to_dict` leaves it out.
        self.layer_types: list[str] = getattr(self.text_config, "layer_types", None) or []
        self._count_parameters()
        self.hidden_size: int = self.config_value("hidden_size")
        self.vocab_size: int = len(self.meta_model.get_input_embeddings().weight)
        self.num_layers = len(
            decoder_layers(self.meta_model.get_decoder(), self.text_config.num_hidden_layers)
        )
        self.end_ids = self._find_end_ids()
        if settings.server:
            self._check_streams_are_averaged()

    @property
    def takes_images(self) -> bool:
        """Whether the checkpoint has a vision tower, and layers that let images be packed."""
        has_tower = getattr(self.config, "vision_config", None) is not None
        return has_tower and not self.unpackable_layer_types

    def use_images(self, images: ImageSource) -> None:
        """From now on, have the target loaded with its vision tower."""
        self.images = images
        # For some families, such as Qwen3.5, the class for text leaves the tower out.
        if type(self.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            self.auto_class = transformers.AutoModelForImageTextToText
            with self.loading():
                self.meta_model = self._make_meta_model()
            self._count_parameters()

    def _count_parameters(self) -> None:
        total = sum(parameter.numel() for parameter in self.meta_model.parameters())
        self.tower_parameters = count_tower_parameters(self.meta_model)
        self.num_parameters = total - self.tower_parameters

    def loading(self) -> AbstractContextManager[None]:
        """Return the context for any call that loads a part of the target through transformers."""
        return loading("target.model", self.settings.model, self.settings.trust_remote_code)

    def check_quant_fallback(self, reason: UnknownLayout) -> bool:
        """Check that transformers can load a quantised checkpoint that our quantizer cannot.

        `reason` says why ours cannot. Returns whether the weights then stay quantised in memory,
        and raises an error if the checkpoint cannot run at all.
        """
        method = self.quant_config.get("quant_method")
        if method == "modelopt":  # Transformers has no quantizer for it.
            raise InputError(str(reason), cause=LoadFault.UNSUPPORTED_QUANTISATION)
        # "auto" asks for the weights as they are stored.
        may_dequantise = self.settings.precision != "auto"
        stays_quantised = check_runnable(self.quant_config, may_dequantise)
        needs_hub_kernels = stays_quantised and method in FORMATS_ON_HUB_KERNELS
        if needs_hub_kernels and not self.settings.trust_remote_code:
            raise InputError(
                f"{reason}, so transformers would run {method} with kernels from the Hub; "
                "target.trust_remote_code allows that",
                cause=LoadFault.NEEDS_TRUST,
            )
        return stays_quantised

    def _choose_quantizer(self) -> None:
        """Leave a quantised checkpoint to transformers if our quantizer cannot read its format."""
        if not self.quant_config:
            return
        try:
            check_quant_config(self.quant_config)
        except UnknownLayout as reason:
            self.quant_fallback_reason = str(reason)
            self.quantised = self.check_quant_fallback(reason)

    def _check_index(self) -> None:
        """Refuse an index of safetensors shards on which `from_pretrained` would fail."""
        index = read_index(self.settings.model, self.settings.revision)
        if index and not isinstance(index.get("metadata"), dict):
            raise InputError(
                f'transformers needs "metadata": {{}} in its {INDEX_FILE}',
                cause=LoadFault.BAD_INDEX,
            )

    def _check_streams_are_averaged(self) -> None:
        """Refuse a target on a server if its LM head takes a learnt mix of its residual streams.

        A server sends only their mean, from which the target's logits cannot be computed.
        """
        streams = self.config_value("hc_mult", "hc_count", default=1)
        mixes_streams = any(
            parameter.shape[-1] == streams * self.hidden_size
            for child in self.meta_model.get_decoder().children()
            if not isinstance(child, torch.nn.ModuleList)
            for parameter in child.parameters()
        )
        if streams > 1 and mixes_streams:
            raise InputError(
                f"a server sends the mean of a {self.config.model_type} target's residual streams, "
                "which does not give its logits. Load the target here; generate.server can still "
                "write its replies",
                setting="target.server",
                cause=LoadFault.UNSUPPORTED_ARCHITECTURE,
            )

    def _make_meta_model(self) -> Any:
        """Build the target on the meta device, where it has shapes and no weights."""
        try:
            with torch.device("meta"):
                return self.auto_class.from_config(
                    self.config, trust_remote_code=self.settings.trust_remote_code
                )
        except KeyError as error:
            raise InputError(
                f"in its config.json, transformers does not know {error}",
                cause=LoadFault.BAD_CONFIG,
            ) from error
        except (TypeError, AttributeError, AssertionError) as error:
            raise InputError(
                f"transformers cannot build a model from its config.json: {error}",
                cause=LoadFault.BAD_CONFIG,
            ) from error

    def _must_run_own_code(self, config_json: dict[str, Any]) -> bool:
        """Return whether to run the config and model classes that come with the model.

        As in vLLM, an architecture that transformers has runs on transformers' classes, whatever
        its `auto_map` offers. Trust may have been given for the tokenizer alone.
        """
        trusted = self.settings.trust_remote_code
        is_unknown_type = config_json.get("model_type") not in transformers.CONFIG_MAPPING
        if "auto_map" in config_json and is_unknown_type and not trusted:
            raise InputError(_NEEDS_TRUST, cause=LoadFault.NEEDS_TRUST)
        auto_map = config_json.get("auto_map") or {}
        has_remote_model = any(auto_class in auto_map for auto_class in _AUTO_CLASSES)
        return trusted and (is_unknown_type or (has_remote_model and not _is_built_in(config_json)))

    def _find_auto_class(self) -> Any:
        """Return the `AutoModelFor...` class that loads the target, or refuse its architecture."""
        if self.config.is_encoder_decoder:
            raise InputError(
                "it is an encoder-decoder model, and DFlash drafts for decoders",
                cause=LoadFault.UNSUPPORTED_ARCHITECTURE,
            )
        auto_map = getattr(self.config, "auto_map", None) or {}
        remote_classes = [name for name in _AUTO_CLASSES if name in auto_map]
        if remote_classes and self.settings.trust_remote_code:
            return getattr(transformers, remote_classes[0])
        if type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM
        if type(self.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
        if remote_classes:
            raise InputError(_NEEDS_TRUST, cause=LoadFault.NEEDS_TRUST)
        raise InputError(
            f"a {self.config.model_type} model does not generate text",
            cause=LoadFault.UNSUPPORTED_ARCHITECTURE,
        )

    def _find_end_ids(self) -> tuple[int, ...]:
        """Return the EOS tokens of the generation config and of the tokenizer, each once."""
        configured = self.generation.eos_token_id
        configured_ids = configured if isinstance(configured, list) else [configured]
        candidates = [*configured_ids, self.tokenizer.eos_token_id]
        return tuple(dict.fromkeys(token for token in candidates if token is not None))

    @property
    def active_parameters(self) -> int:
        """Count the parameters that one token uses. Of an MoE's experts, only its top k count."""
        top_k = self.config_value("num_experts_per_tok", "top_k_experts", "moe_topk", default=0)
        if not top_k:
            return self.num_parameters
        inactive = 0.0
        for module in self.meta_model.modules():
            if is_experts(module):
                for stacked in module.parameters(recurse=False):
                    num_experts = len(stacked)
                    inactive += stacked.numel() * (1 - top_k / num_experts)
        return int(self.num_parameters - inactive)

    def loaded_bytes(self, dtype: torch.dtype) -> int:
        """Return the memory that the weights take: as stored if quantised, or else in `dtype`."""
        has_towers = self.images is not None or bool(self.settings.server)
        parameters = self.num_parameters + has_towers * self.tower_parameters
        return int(self._stored_bytes or parameters * dtype.itemsize)

    def config_value(self, *names: str, default: Any = None) -> Any:
        """Return the first of these keys that the language model's config sets, or `default`."""
        for name in names:
            stored_name = self.text_config.attribute_map.get(name, name)
            value = self._text_values.get(stored_name)
            if value is not None:
                return value
        return default

    @property
    def non_attention_layer_types(self) -> set[str]:
        """Return the config's layer types other than full and sliding attention."""
        return set(self.layer_types) - _ATTENTION_TYPES

    @property
    def embedding_parameters(self) -> int:
        """Count the parameters of the embedding and the LM head together."""
        matrices = 1 if self.config_value("tie_word_embeddings") else 2
        return int(matrices * self.vocab_size * self.hidden_size)

    @property
    def attention_layers(self) -> int:
        """Count the layers that have softmax attention, and so a KV cache."""
        types_without_attention = self.non_attention_layer_types - {"hybrid"}
        return self.num_layers - sum(kind in types_without_attention for kind in self.layer_types)

    @property
    def recurrent_layers(self) -> int:
        """Count the layers that have linear attention, and so a recurrent state."""
        return sum(kind in _RECURRENT_TYPES for kind in self.layer_types)

    @property
    def unpackable_layer_types(self) -> set[str]:
        """Return the config's layer types in which we could not keep packed samples apart.

        That is any type, such as LFM2's "conv", other than full, sliding or linear attention and
        feed-forward layers.
        """
        return self.non_attention_layer_types - _RECURRENT_TYPES - _FEED_FORWARD_TYPES

    @property
    def logit_multiplier(self) -> float:
        """Return the factor by which some families, such as Granite, scale the LM head's output."""
        multiplier = self.config_value("output_multiplier", "logit_scale", default=1)
        divisor = self.config_value("logits_scaling", default=1)
        return float(multiplier / divisor)

    @property
    def logit_softcap(self) -> float | None:
        """Return the bound of the tanh cap on the logits, which Gemma has, or else None."""
        return self.config_value("final_logit_softcapping") or None


def _is_built_in(config_json: dict[str, Any]) -> bool:
    """Return whether a config.json's architecture is transformers' class for its `model_type`."""
    class_names = (
        str(names.get(config_json["model_type"]))
        for names in (MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    )
    # Transformers spells Kimi-K2.5's class with an underscore, and its makers do not.
    stored_names = [str(name).replace("_", "") for name in config_json.get("architectures") or ()]
    return any(name.replace("_", "") in stored_names for name in class_names)


def decoder_layers(decoder: torch.nn.Module, depth: int) -> torch.nn.ModuleList:
    """Return the decoder's list of `depth` layers, whatever its family calls that attribute."""
    for child in decoder.children():
        if isinstance(child, torch.nn.ModuleList) and len(child) == depth:
            return child
    raise InputError(
        f"found no stack of {depth} layers to tap in {type(decoder).__name__}",
        setting="target.model",
        cause=LoadFault.UNSUPPORTED_ARCHITECTURE,
    )
