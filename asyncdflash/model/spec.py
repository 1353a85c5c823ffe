"""What is known of a target without its weights: its configuration and its tokenizer."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from transformers.utils import cached_file
from transformers.utils.logging import set_tqdm_hook

from asyncdflash.errors import InputError
from asyncdflash.settings import TargetSettings

_loading = threading.Lock()


@contextmanager
def loading(setting: str, name: str) -> Iterator[None]:
    """Around a call that loads through transformers: alone, silent, and failing by `setting`.

    Alone, because `from_pretrained` changes the default dtype while it runs.
    """
    with _loading:
        hook = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **{**kwargs, "disable": True}))
        try:
            yield
        except (OSError, ValueError, ImportError, HfHubHTTPError, HFValidationError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"{setting}: cannot load {name}: {cause}") from error
        finally:
            set_tqdm_hook(hook)


def find_file(name: str, file: str, revision: str | None = None) -> Path:
    """A file of a folder or of a Hub model."""
    folder = Path(name)
    if not folder.is_dir() and (folder.exists() or name.startswith((".", "/", "~"))):
        raise OSError("there is no such folder")
    try:
        found = cached_file(name, file, revision=revision)
    except OSError as error:
        if folder.is_dir():
            raise
        raise OSError(f"it is no folder, and the Hub gave no {file} for it") from error
    if found is None:
        raise OSError(f"it has no {file}")
    return Path(found)


class TargetSpec:
    """Its tokenizer belongs to the data executor."""

    def __init__(self, settings: TargetSettings) -> None:
        self.settings = settings
        name = settings.model
        self.source = {
            "revision": settings.revision,
            "trust_remote_code": settings.trust_remote_code,
        }
        with loading("target.model", name):
            stored = json.loads(find_file(name, "config.json", settings.revision).read_bytes())
            known = stored.get("model_type") in transformers.CONFIG_MAPPING
            if "auto_map" in stored and not known and not settings.trust_remote_code:
                raise ValueError("it runs code of its own; target.trust_remote_code allows that")
            self.config: Any = transformers.AutoConfig.from_pretrained(name, **self.source)
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, **self.source)
            self.generation: Any = transformers.GenerationConfig.from_model_config(self.config)
            with suppress(OSError):
                self.generation = transformers.GenerationConfig.from_pretrained(
                    name, revision=settings.revision
                )
            self.loader = self._find_loader()
            with torch.device("meta"):
                outline = self.loader.from_config(
                    self.config, trust_remote_code=settings.trust_remote_code
                )
        self.text: Any = self.config.get_text_config()
        self._values: dict[str, Any] = self.text.to_dict()
        self.parameters = sum(parameter.numel() for parameter in outline.parameters())
        self.vocab_size: int = len(outline.get_input_embeddings().weight)
        self.depth = len(layers_of(outline.get_decoder(), self.text.num_hidden_layers))
        ends = self.generation.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id]
        self.end_ids = tuple(dict.fromkeys(end for end in ends if end is not None))

    def _find_loader(self) -> Any:
        kind = type(self.config)
        if self.config.is_encoder_decoder:
            raise ValueError("it is an encoder-decoder model, and DFlash drafts for decoders")
        if kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(self.config, "auto_map"):
            return transformers.AutoModelForCausalLM
        if kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
        raise ValueError(f"a {self.config.model_type} model does not generate text")

    def value(self, *names: str, default: Any = None) -> Any:
        """The first of these that the text configuration sets."""
        for name in names:
            value = self._values.get(self.text.attribute_map.get(name, name))
            if value is not None:
                return value
        return default

    @property
    def other_layers(self) -> set[str]:
        """The kinds of layer that are neither full nor sliding attention, such as recurrent ones."""
        return set(self.value("layer_types", default=())) - {"full_attention", "sliding_attention"}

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
        f"target.model: found no stack of {depth} layers to tap in {type(decoder).__name__}"
    )
