"""The target's chat template, rendered as a server renders it."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from asyncdflash.config.settings import DataSettings
from asyncdflash.data.chat.causes import ChatCause
from asyncdflash.data.formats.messages import Message, with_text_arguments
from asyncdflash.data.formats.sample import Sample
from asyncdflash.errors import InputError, UnusableRecord

# Stand-ins for a conversation's parts, which show where a template puts them.
QUESTION, CONTENT, THOUGHT = "\ue000question\ue000", "\ue000content\ue000", "\ue000thought\ue000"
ASKED = {"role": "user", "content": QUESTION}
ANSWERED = {"role": "assistant", "content": CONTENT}


# For a base model: the prompt is continued as it stands.
_PLAIN = (
    "{% for m in messages %}{{ m.content }}"
    "{{ {'system': '\\n\\n', 'assistant': eos_token}.get(m.role, '') }}{% endfor %}"
)


class Template:
    """`text` is its Jinja source, or several by name. A base model's `exists` is false."""

    def __init__(self, settings: DataSettings, tokenizer: Any, has_start: bool) -> None:
        self._tokenizer, self._args = tokenizer, settings.template_args
        self.exists = bool(settings.chat_template or tokenizer.chat_template)
        # vLLM prefers the template of a multimodal model's processor, unless there are tools.
        self._of_processor = getattr(tokenizer, "processor_chat_template", None)
        self._own = None if self.exists else "{{ bos_token }}" * has_start + _PLAIN
        try:
            if file := settings.chat_template:
                self._own = file.read_text(encoding="utf-8-sig")
            # Some vision-language templates show content only if it comes as a list of parts.
            self._wants_parts = False
            self._wants_thinking_part = False
            self._wants_parts = QUESTION not in self.render(Sample(), [ASKED])
            if QUESTION not in self.render(Sample(), [ASKED]):
                raise InputError("the template leaves the user's turn out")
            self._wants_thinking_part = self._shows_reasoning_only_as_part()
        except (OSError, ValueError) as error:
            raise InputError(f"data.chat_template or data.template_args: {error}") from error
        self.text = self._own or tokenizer.chat_template

    def prompt(self, sample: Sample, history: Sequence[Message]) -> str:
        """The serving prompt after `history`."""
        if not (sample.prefilled and len(history) == sample.first_reply):
            return self.render(sample, history, add_generation_prompt=True)
        return self.render(sample, history, continue_final_message=True)

    def render(self, sample: Sample, messages: Sequence[Message], **mode: bool) -> str:
        """`messages` with the sample's tools and arguments, and with all their instructions."""
        if not self.exists and not _is_plain_prompt(sample, messages):
            raise UnusableRecord(ChatCause.NO_TEMPLATE)
        text = self._render(sample, messages, mode)
        if not any(message["role"] == "system" for message in messages[1:]):
            return text
        orders = [x["content"].strip() for x in messages if x["role"] == "system"]
        leading = [*takewhile(lambda message: message["role"] == "system", messages)]
        if len(leading) > 1 and not all(order in text for order in orders):
            merged = leading[0] | {"content": "\n\n".join(x["content"] for x in leading)}
            text = self._render(sample, [merged, *messages[len(leading) :]], mode)
        if not all(order in text for order in orders):
            raise UnusableRecord(ChatCause.SYSTEM_PROMPT_DROPPED)
        return text

    def _shows_reasoning_only_as_part(self) -> bool:
        """Whether reasoning must come as a part of the content, as in Ministral's template."""

        def rendered(as_part: bool) -> str:
            self._wants_thinking_part = as_part
            with suppress(InputError):
                return self.render(Sample(), [ASKED, ANSWERED | {"reasoning_content": THOUGHT}])
            return ""

        if THOUGHT in rendered(as_part=False):
            return False
        turn = rendered(as_part=True).partition(QUESTION)[2]
        # A template that knows no parts may print the whole list as JSON.
        return THOUGHT in turn and CONTENT in turn and '"type"' not in turn

    def _turn(self, message: Message) -> Message:
        """A message in the form that this template reads."""
        turn = {key: value for key, value in message.items() if value is not None}
        text_part = {"type": "text", "text": turn["content"]}
        if self._wants_thinking_part and turn.get("reasoning_content"):
            thinking_part = {"type": "thinking", "thinking": turn.pop("reasoning_content")}
            turn["content"] = [thinking_part, text_part] if turn["content"] else [thinking_part]
        elif self._wants_parts:
            turn["content"] = [text_part]
        if "reasoning_content" in turn:  # Templates know it by any of these names.
            turn["thinking"] = turn["reasoning"] = turn["reasoning_content"]
        return turn

    def _render(self, sample: Sample, messages: Sequence[Message], mode: dict[str, bool]) -> str:
        turns = [self._turn(message) for message in messages]
        template = self._own or (None if sample.tools else self._of_processor)

        def render(turns: list[Message]) -> Any:
            # Our own arguments are all named, so that a logged request cannot replace one.
            return self._tokenizer.apply_chat_template(
                turns,
                tools=list(sample.tools) or None,
                chat_template=template,
                tokenize=False,
                **{"add_generation_prompt": False, "continue_final_message": False, **mode},
                **{**self._args, **sample.template_args},
            )

        try:
            try:
                text: str = render(turns)
            except TypeError:  # DeepSeek's templates take a call's arguments only as text.
                text = render(list(map(with_text_arguments, turns)))
        except Exception as error:  # A template is a program, and can fail in any way.
            said = str(error).partition("\n")[0][:160]
            raise UnusableRecord(ChatCause.TEMPLATE_REFUSES, said) from error
        return text


def _is_plain_prompt(sample: Sample, messages: Sequence[Message]) -> bool:
    """Whether this is one prompt and at most its reply, which a base model can simply continue.

    A server's log of a chat is not: that server had a template. This target's own replies.jsonl
    is, and has the tokens to show it.
    """
    if sample.served:
        return bool(sample.tokens)
    roles = [message["role"] for message in sample.messages or messages]
    return roles in (["user"], ["user", "assistant"]) and not sample.tools
