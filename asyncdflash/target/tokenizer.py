"""A target's tokenizer, with the chat template that a server would use."""

from typing import Any

import transformers
from transformers.integrations.mistral import convert_tekken_tokenizer

from asyncdflash.config.settings import TargetSettings
from asyncdflash.errors import InputError
from asyncdflash.target.hub import find_file, has_file, read_json
from asyncdflash.target.loading import LoadFault

_TEKKEN_FILE = "tekken.json"
_PROCESSOR_TEMPLATE_FILE = "chat_template.json"


def load_tokenizer(target: TargetSettings, config: Any) -> Any:
    """Load the target's tokenizer, in a form that reads the control tokens in a rendered template.

    mistral-common's own backend does not, and transformers prefers it where it is installed.
    """
    name = target.model
    revision = target.revision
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
