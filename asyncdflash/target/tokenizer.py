"""A target's tokenizer, with the chat template that a server would use."""

from typing import Any

import transformers
from transformers.integrations.mistral import convert_tekken_tokenizer

from asyncdflash.config.settings import TargetSettings
from asyncdflash.errors import InputError
from asyncdflash.target.hub import find_file, has_file, read_json
from asyncdflash.target.loading import LoadFault

_CONFIG_FILE = "tokenizer_config.json"
_TEKKEN_FILE = "tekken.json"
_PROCESSOR_TEMPLATE_FILE = "chat_template.json"


def load_tokenizer(target: TargetSettings, config: Any) -> Any:
    """Load the target's tokenizer, in a form that reads the control tokens in a rendered template.

    mistral-common's own backend does not, and transformers prefers it where it is installed.
    """
    name = target.model
    revision = target.revision
    if not target.trust_remote_code and _needs_own_code(name, revision, config):
        raise InputError(
            "its tokenizer is code of its own; target.trust_remote_code allows that",
            cause=LoadFault.NEEDS_TRUST,
        )
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
        name,
        config=config,
        revision=revision,
        trust_remote_code=target.trust_remote_code,
        mistral_format=False,
    )
    is_multimodal = config.get_text_config() is not config
    if is_multimodal or not tokenizer.chat_template:
        # vLLM prefers a processor's template, except for requests with tools, so both are kept.
        processor_template = _read_processor_template(name, revision)
        tokenizer.chat_template = tokenizer.chat_template or processor_template
        tokenizer.processor_chat_template = processor_template
    is_complete = tokenizer.chat_template and tokenizer.eos_token
    if not is_complete and has_file(name, _TEKKEN_FILE, revision, trust_cache=True):
        # This adds the start and end tokens and, with mistral-common, that library's template.
        tekken_path = str(find_file(name, _TEKKEN_FILE, revision))
        tokenizer = convert_tekken_tokenizer(tekken_path, tokenizer.chat_template)
        tokenizer.add_bos_token = True
    return tokenizer


def _needs_own_code(name: str, revision: str | None, config: Any) -> bool:
    """Return whether only the code that comes with the model can tokenise as it does.

    Without that code, transformers would read a vocabulary such as Kimi's with a generic pattern,
    and split text otherwise than a server.
    """
    if not has_file(name, _CONFIG_FILE, revision, trust_cache=True):
        return False
    tokenizer_config = read_json(name, _CONFIG_FILE, revision)
    auto_map = tokenizer_config.get("auto_map") or {}
    names_own_class = isinstance(auto_map, list) or "AutoTokenizer" in auto_map
    if not names_own_class or hasattr(transformers, str(tokenizer_config.get("tokenizer_class"))):
        return False
    is_known_family = type(config) in transformers.TOKENIZER_MAPPING
    return not (is_known_family and has_file(name, "tokenizer.json", revision, trust_cache=True))


def _read_processor_template(name: str, revision: str | None) -> str | None:
    """Return the chat template that a multimodal model keeps in chat_template.json, if any."""
    if not has_file(name, _PROCESSOR_TEMPLATE_FILE, revision, trust_cache=True):
        return None
    template = read_json(name, _PROCESSOR_TEMPLATE_FILE, revision).get("chat_template")
    if not isinstance(template, str):
        raise InputError(
            f'its {_PROCESSOR_TEMPLATE_FILE} has no text under "chat_template"',
            cause=LoadFault.BAD_CONFIG,
        )
    return template
