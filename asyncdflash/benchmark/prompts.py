"""The prompts that `bench` sends: token ids or, since ids cannot carry images, a chat."""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from asyncdflash.benchmark.causes import BenchCause
from asyncdflash.config.settings import Settings
from asyncdflash.data.chat.prompt import EvalPrompt, by_conversation
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.images.library import Images
from asyncdflash.errors import InputError
from asyncdflash.remote.chat_requests import chat_fields
from asyncdflash.target.image_ids import has_images


class ChatPrompt(NamedTuple):
    """A prompt with images: the fields of its request, and its number of tokens."""

    fields: dict[str, Any]
    length: int

    def salted_fields(self, cache_salt: str) -> dict[str, Any]:
        """Return the fields, with each image under a `uuid` that is new for each salt.

        vLLM keeps an image's pixels and embeddings under that, whatever the prefix cache's salt.
        """

        def salted(part: dict[str, Any]) -> dict[str, Any]:
            if "image_url" not in part:
                return part
            # Python computes a text's hash only once.
            return part | {"uuid": f"{cache_salt}-{hash(part['image_url']['url']):x}"}

        messages = [
            turn | {"content": [*map(salted, turn["content"])]}
            if isinstance(turn["content"], list)
            else turn
            for turn in self.fields["messages"]
        ]
        return self.fields | {"messages": messages}


Prompt = list[int] | ChatPrompt


def conversations_to_send(
    settings: Settings, prompts: Sequence[EvalPrompt], images: Images | None
) -> list[Sequence[Prompt]]:
    """Return the turns of each conversation. Raises InputError if images cannot be sent."""

    @cache
    def image_url(key: str) -> str:
        assert images
        return images.data_url(key)

    def to_send(prompt: EvalPrompt) -> Prompt:
        if not has_images(prompt.ids):
            return prompt.ids
        _check_can_send_images(settings, prompt)
        line = json.loads(prompt.line)
        sample = Sample(
            tools=line.get("tools", ()),
            template_args=line.get("chat_template_kwargs", {}),
            prefilled=line.get("continue_final_message", False),
        )
        fields = chat_fields(sample, line["messages"], settings.data.template_args, image_url)
        return ChatPrompt(fields, len(prompt.ids))

    return [[*map(to_send, turns)] for turns in by_conversation(prompts)]


def _check_can_send_images(settings: Settings, prompt: EvalPrompt) -> None:
    if not prompt.line:
        raise InputError(
            f"{prompt.source} has images beside token ids, which no server takes; give its prompts "
            "as messages",
            setting="eval.path",
            cause=BenchCause.IMAGES_WITHOUT_CHAT,
        )
    bench = settings.bench
    if bench.launch == "llama.cpp" and "--mmproj" not in str(bench.launch_args):
        raise InputError(
            "the prompts have images, for which llama-server needs --mmproj and the GGUF of the "
            "target's vision tower",
            setting="bench.launch_args",
            cause=BenchCause.NO_VISION_TOWER,
        )
