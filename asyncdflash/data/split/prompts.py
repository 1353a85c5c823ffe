"""The prompt that a held-out record gives to evaluation, and the text of held-out.jsonl."""

import json
from collections.abc import Sequence
from typing import Any

from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.chat.prompt import EvalPrompt, first_prompt, messages_before_first_reply
from asyncdflash.data.formats.messages import is_trained_reply
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.split.questions import trained_from
from asyncdflash.data.split.stock import KeyedRecord


def held_out_prompt(
    chat: ChatEncoder, sample: Sample, record: KeyedRecord, source: str
) -> EvalPrompt:
    """Make the prompt that evaluation takes from a sample, whose questions are in `record`.

    It ends with the first answered question after any shared opening, such as a greeting. `source`
    names the file or dataset.
    """
    sample = trained_from(sample, record.questions[record.measured])
    line = _conversation_line(sample) if sample.messages else ""
    return EvalPrompt(first_prompt(chat, sample), source, record.measured_keys(), line)


def held_out_text(prompts: Sequence[EvalPrompt]) -> str:
    """Return the text of held-out.jsonl. A prompt that is no conversation is given as tokens."""
    lines = []
    for prompt in prompts:
        as_tokens = {"input_ids": prompt.ids, "loss_mask": [0] * len(prompt.ids)}
        lines.append(prompt.line or json.dumps(as_tokens))
    return "".join(f"{line}\n" for line in lines)


def _conversation_line(sample: Sample) -> str:
    """Return a conversation up to its first trained reply, as JSON that `eval.path` can read."""
    # The weight 0 makes an earlier reply context, so that the prompt goes on past it.
    messages = [
        message | {"weight": 0} if is_trained_reply(message) else message
        for message in messages_before_first_reply(sample)
    ]
    fields: dict[str, Any] = {
        "messages": messages,
        "tools": sample.tools,
        "chat_template_kwargs": sample.template_args,
        "continue_final_message": sample.prefilled,
    }
    fields = {key: value for key, value in fields.items() if value}
    return json.dumps(fields, ensure_ascii=False, default=str) if fields else ""
