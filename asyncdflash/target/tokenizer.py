"""A target's tokenizer, with the chat template that a server would use."""

from typing import Any

import transformers
from transformers.integrations.mistral import convert_tekken_tokenizer

from asyncdflash.config.settings import TargetSettings
from asyncdflash.target.hub import find_file, has_file, read_json

_TEKKEN = "tekken.json"
_PROCESSOR_TEMPLATE = "chat_template.json"


def load_tokenizer(target: TargetSettings, config: Any) -> Any:
    """Load it in a form that reads control tokens from text, as a rendered template has them.

    mistral-common's own backend does not, and transformers prefers it where it is installed.
    """
    name, revision = target.model, target.revision
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
        name,
        config=config,
        revision=revision,
        trust_remote_code=target.trust_remote_code,
        mistral_format=False,
    )
    multimodal = config.get_text_config() is not config
    if multimodal or not tokenizer.chat_template:
        processor_template = _read_processor_template(name, revision)
        tokenizer.chat_template = tokenizer.chat_template or processor_template
        tokenizer.processor_chat_template = processor_template
    is_complete = tokenizer.chat_template and tokenizer.eos_token
    if not is_complete and has_file(name, _TEKKEN, revision, trust_cache=True):
        # This adds the start and end tokens and, with mistral-common, that library's template.
        tekken = str(find_file(name, _TEKKEN, revision))
        tokenizer = convert_tekken_tokenizer(tekken, tokenizer.chat_template)
        tokenizer.add_bos_token = True
    return tokenizer


def _read_processor_template(name: str, revision: str | None) -> str | None:
    if not has_file(name, _PROCESSOR_TEMPLATE, revision, trust_cache=True):
        return None
    template = read_json(name, _PROCESSOR_TEMPLATE, revision).get("chat_template")
    if not isinstance(template, str):
        raise ValueError(f'its {_PROCESSOR_TEMPLATE} has no text under "chat_template"')
    return template
