"""A prompt as the fields of a request to /v1/chat/completions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from asyncdflash.data.formats.image_marks import with_image_urls
from asyncdflash.data.formats.messages import Message, with_text_arguments
from asyncdflash.data.formats.sample import Sample


def chat_fields(
    sample: Sample,
    history: Sequence[Message],
    template_args: Mapping[str, Any],
    image_url: Callable[[str], str],
) -> dict[str, Any]:
    """Return the fields that ask for the sample's reply after `history`, without empty ones.

    `template_args` are the run's arguments for the chat template, which a sample's own override.
    `image_url` gives the data URL of the image with a key.
    """
    template_args = {**template_args, **sample.template_args}
    messages = []
    for turn in history:
        # `weight` only marks which turns are trained on.
        message = {key: value for key, value in turn.items() if key != "weight"}
        messages.append(with_text_arguments(message))
    fields = {
        "messages": with_image_urls(messages, image_url),
        "tools": list(sample.tools),
        "tool_choice": "none" if sample.tools else None,  # A tool call then stays text.
        "chat_template_kwargs": template_args,
        "reasoning_effort": template_args.get("reasoning_effort"),
    }
    fields = {name: value for name, value in fields.items() if value}
    if sample.prefilled:
        fields |= {"continue_final_message": True, "add_generation_prompt": False}
    return fields
