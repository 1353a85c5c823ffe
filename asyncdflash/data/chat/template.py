"""The target's chat template, rendered as a server renders it."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

from asyncdflash.config.settings import DataSettings
from asyncdflash.data.chat.causes import ChatCause
from asyncdflash.data.formats.causes import ImageCause
from asyncdflash.data.formats.image_marks import has_marks, keys_in_messages, mark_of, split_parts
from asyncdflash.data.formats.messages import Message, with_text_arguments
from asyncdflash.data.formats.sample import Sample
from asyncdflash.errors import InputError, UnusableRecord

# Placeholders for the parts of a conversation. Rendering them shows where a template puts each.
QUESTION_MARKER = "\ue000question\ue000"
ANSWER_MARKER = "\ue000content\ue000"
REASONING_MARKER = "\ue000thought\ue000"
PROBE_QUESTION = {"role": "user", "content": QUESTION_MARKER}
PROBE_ANSWER = {"role": "assistant", "content": ANSWER_MARKER}

# A base model has no template, and continues the prompt as it stands.
_BASE_MODEL_TEMPLATE = (
    "{% for m in messages %}{{ m.content }}"
    "{{ {'system': '\\n\\n', 'assistant': eos_token}.get(m.role, '') }}{% endfor %}"
)
_MAX_QUOTED_CHARACTERS = 160


class Template:
    """The chat template of the target, or the one that `data.chat_template` names.

    What it renders has each image's mark in the place of the placeholder that it writes for one,
    which `image_placeholder` returns.

    Attributes:
        exists: False for a base model, which can take only one plain prompt.
        text: The Jinja source, or several sources by name.
    """

    def __init__(
        self,
        settings: DataSettings,
        tokenizer: Any,
        adds_bos: bool,
        image_placeholder: Callable[[], str],
    ) -> None:
        self.exists = bool(settings.chat_template or tokenizer.chat_template)
        self._tokenizer = tokenizer
        self._image_placeholder = image_placeholder
        self._default_args = settings.template_args
        self._processor_template = getattr(tokenizer, "processor_chat_template", None)
        # The Jinja source to use in the place of the tokenizer's own.
        self._replacement: str | None = None
        self._content_as_parts = False
        self._reasoning_as_part = False
        try:
            if settings.chat_template:
                self._replacement = settings.chat_template.read_text(encoding="utf-8-sig")
            elif not self.exists:
                bos = "{{ bos_token }}" if adds_bos else ""
                self._replacement = bos + _BASE_MODEL_TEMPLATE
            self._detect_message_form()
        except (OSError, ValueError) as error:
            raise InputError(f"data.chat_template or data.template_args: {error}") from error
        self.text = self._replacement or tokenizer.chat_template

    def prompt(self, sample: Sample, history: Sequence[Message]) -> str:
        """Render the prompt that a server gives the target after the messages `history`."""
        if sample.prefilled and len(history) == sample.first_reply:
            return self.render(sample, history, continue_final_message=True)
        return self.render(sample, history, add_generation_prompt=True)

    def render(self, sample: Sample, messages: Sequence[Message], **mode: bool) -> str:
        """Render `messages` with the sample's tools and template arguments.

        `mode` is transformers' `add_generation_prompt` or `continue_final_message`.

        Some templates show only the first system prompt. Several at the start are then merged into
        one, and a conversation that would still lose one is refused.
        """
        if not self.exists and not _is_plain_prompt(sample, messages):
            raise UnusableRecord(ChatCause.NO_TEMPLATE)
        text = self._apply(sample, messages, mode)
        if not any(message["role"] == "system" for message in messages[1:]):
            return text

        system_prompts = [m["content"].strip() for m in messages if m["role"] == "system"]
        leading = list(takewhile(lambda message: message["role"] == "system", messages))
        if len(leading) > 1 and not all(prompt in text for prompt in system_prompts):
            merged = leading[0] | {"content": "\n\n".join(m["content"] for m in leading)}
            text = self._apply(sample, [merged, *messages[len(leading) :]], mode)
        if not all(prompt in text for prompt in system_prompts):
            raise UnusableRecord(ChatCause.SYSTEM_PROMPT_DROPPED)
        return text

    def probe(self, messages: Sequence[Message], sample: Sample | None = None) -> str:
        """Render messages of placeholders, or return "" if the template refuses them."""
        try:
            return self.render(sample or Sample(), messages)
        except UnusableRecord:
            return ""

    def _detect_message_form(self) -> None:
        """Find out by trial whether the template wants content and reasoning as typed parts."""
        if QUESTION_MARKER not in self.render(Sample(), [PROBE_QUESTION]):
            # Some vision-language templates show content only if it comes as a list of parts.
            self._content_as_parts = True
            if QUESTION_MARKER not in self.render(Sample(), [PROBE_QUESTION]):
                raise InputError("the template leaves the user's turn out")

        with_reasoning = [PROBE_QUESTION, PROBE_ANSWER | {"reasoning_content": REASONING_MARKER}]
        if REASONING_MARKER not in self.probe(with_reasoning):
            # Ministral's template shows reasoning only if it comes as a part of the content.
            self._reasoning_as_part = True
            reply = self.probe(with_reasoning).partition(QUESTION_MARKER)[2]
            shows_both = REASONING_MARKER in reply and ANSWER_MARKER in reply
            # A template that knows no parts may print the whole list as JSON.
            self._reasoning_as_part = shows_both and '"type"' not in reply

    def _in_template_form(self, message: Message, among_images: bool) -> Message:
        """Copy a message into the form that this template reads.

        `among_images` says that its conversation has some. vLLM gives a template that takes images
        every content as parts, except a tool's result that is all text.
        """
        turn = {key: value for key, value in message.items() if value is not None}
        text_part = {"type": "text", "text": turn["content"]}
        if among_images and has_marks(turn["content"]):
            turn["content"] = split_parts(turn["content"], lambda key: {"type": "image"})
        elif self._reasoning_as_part and turn.get("reasoning_content"):
            thinking_part = {"type": "thinking", "thinking": turn.pop("reasoning_content")}
            turn["content"] = [thinking_part, text_part] if turn["content"] else [thinking_part]
        elif self._content_as_parts or (among_images and turn["role"] != "tool"):
            turn["content"] = [text_part]
        if "reasoning_content" in turn:  # Templates know reasoning by any of these three names.
            turn["thinking"] = turn["reasoning"] = turn["reasoning_content"]
        return turn

    def _apply(self, sample: Sample, messages: Sequence[Message], mode: dict[str, bool]) -> str:
        """Call transformers' `apply_chat_template`. Any failure makes the record unusable."""
        image_keys = keys_in_messages(messages)
        placeholder = self._image_placeholder() if image_keys else ""
        turns = [self._in_template_form(message, bool(image_keys)) for message in messages]
        # vLLM prefers the template of a multimodal model's processor, unless there are tools.
        template = self._replacement or (None if sample.tools else self._processor_template)

        def apply_chat_template(turns: list[Message]) -> Any:
            # Our own arguments are all named, so that a logged request cannot replace one.
            return self._tokenizer.apply_chat_template(
                turns,
                tools=list(sample.tools) or None,
                chat_template=template,
                tokenize=False,
                **{"add_generation_prompt": False, "continue_final_message": False, **mode},
                **{**self._default_args, **sample.template_args},
            )

        try:
            try:
                text: str = apply_chat_template(turns)
            except TypeError:  # DeepSeek's templates take a tool call's arguments only as text.
                text = apply_chat_template([with_text_arguments(turn) for turn in turns])
        except Exception as error:  # A template is a program, and can fail in any way.
            first_line = str(error).partition("\n")[0][:_MAX_QUOTED_CHARACTERS]
            raise UnusableRecord(ChatCause.TEMPLATE_REFUSES, first_line) from error
        return _with_marks(text, placeholder, image_keys) if image_keys else text


def _with_marks(text: str, placeholder: str, image_keys: list[str]) -> str:
    """Put the marks of these images, in order, in the places of a rendered text's placeholders."""
    first, *following = text.split(placeholder)
    if len(following) < len(image_keys):
        raise UnusableRecord(ImageCause.TEMPLATE_DROPS)
    if len(following) > len(image_keys):
        raise UnusableRecord(ImageCause.TOKEN_IN_TEXT)
    pairs = zip(image_keys, following, strict=True)
    return first + "".join(mark_of(key) + after for key, after in pairs)


def _is_plain_prompt(sample: Sample, messages: Sequence[Message]) -> bool:
    """Return whether this is one prompt and at most its reply, which a base model can continue.

    A server's log of a chat is not plain, because that server had a template. A line of this
    target's own replies.jsonl is, and has the tokens to show it.
    """
    if sample.served:
        return bool(sample.tokens)
    roles = [message["role"] for message in sample.messages or messages]
    return roles in (["user"], ["user", "assistant"]) and not sample.tools
