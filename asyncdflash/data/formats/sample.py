"""A sample as a service or a file gives it, before any template or tokenizer."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

from asyncdflash.data.formats import requests
from asyncdflash.data.formats.causes import FormatCause, ImageCause, malformed_as
from asyncdflash.data.formats.content import to_builtin
from asyncdflash.data.formats.image_files import ImageFile, ImageReader
from asyncdflash.data.formats.image_records import RecordImages
from asyncdflash.data.formats.media import refuse_media
from asyncdflash.data.formats.messages import Message, read_messages
from asyncdflash.data.formats.placeholders import (
    refuse_error_reply,
    refuse_redacted,
    refuse_redacted_prompt,
)
from asyncdflash.data.formats.responses import ParsedReply, read_reply
from asyncdflash.data.formats.tools import describes_tools, read_tools
from asyncdflash.errors import UnusableRecord

AnySample = TypeVar("AnySample", bound="Sample")

_NO_PROMPT_DETAILS = "the user's turn is missing or empty"


@dataclass(frozen=True, kw_only=True)
class Sample:
    """A conversation, a text or ready tokens to train on.

    Make one with a `from_` method. These raise an `InputError` that says why if they cannot.

    Attributes:
        messages: The turns of a conversation, in the form of OpenAI's chat completions.
        tools: The schemas of the tools that the conversation offers.
        template_args: Further arguments of the chat template, such as `enable_thinking`.
        first_reply: The index of the first message that may be trained. Assistant turns before it
            are only context.
        finished: False if the last reply was cut off, and so has no end token.
        text: Raw text outside any chat template: prompts alternating with the continuations to
            train on.
        tokens: (token ids, loss mask) pairs. If given, they are used instead of messages or text.
        forks: If not empty, for each pair in `tokens` the number of first tokens that it takes over
            from the sequence before it, as context, and does not repeat.
        served: Whether the replies are taken to be the target's own, as those of a log are.
        prefilled: Whether the reply continues the assistant's turn before it.
        prompt_ids: The prompt's token ids, if the server logged them.
        reply_ids: The reply's token ids, if the server logged them.
        reply_length: The reply's number of tokens if the server logged it, and otherwise 0.
        images: The files of the images that the messages or the tokens have.
    """

    messages: Sequence[Message] = ()
    tools: Sequence[Any] = ()
    template_args: Mapping[str, Any] = field(default_factory=dict)
    first_reply: int = 0
    finished: bool = True
    text: Sequence[str] = ()
    tokens: Sequence[Sequence[Sequence[int]]] = ()
    forks: Sequence[int] = ()
    served: bool = False
    prefilled: bool = False
    prompt_ids: Sequence[int] = ()
    reply_ids: Sequence[int] = ()
    reply_length: int = 0
    images: Sequence[ImageFile] = ()

    @classmethod
    def from_messages(
        cls,
        messages: Iterable[Any],
        tools: Any = None,
        template_args: Mapping[str, Any] | None = None,
        *,
        roles: Mapping[str, str] | None = None,
    ) -> Self:
        """Make a sample of a conversation in OpenAI's, Anthropic's or ShareGPT's form.

        Every assistant turn is trained, unless it has `weight: 0`. `roles` maps further speakers'
        names to roles, as `data.roles` does. An image is a data URL, bytes or a PIL image.
        """
        with malformed_as(FormatCause.MALFORMED_MESSAGES):
            fields = {"messages": list(to_builtin(messages))}
            return read_with_images(
                lambda fields: cls.of_marked_turns(fields["messages"], tools, template_args, roles),
                fields,
                ImageReader(),
            )

    @classmethod
    def of_marked_turns(
        cls,
        messages: Iterable[Any],
        tools: Any,
        template_args: Mapping[str, Any] | None,
        roles: Mapping[str, str] | None,
    ) -> Self:
        """Do as `from_messages`, for a conversation in which any image is a mark already."""
        with malformed_as(FormatCause.MALFORMED_MESSAGES):
            turns = read_messages(messages, roles)
            if not any(turn["role"] == "user" and turn["content"].strip() for turn in turns):
                raise UnusableRecord(FormatCause.NO_PROMPT, _NO_PROMPT_DETAILS)
            # A greeting before the first question answers nothing, and many templates refuse it.
            first_user_turn = [turn["role"] for turn in turns].index("user")
            system_turns = [turn for turn in turns[:first_user_turn] if turn["role"] == "system"]
            turns = system_turns + turns[first_user_turn:]
            schemas = read_tools(tools)
            if schemas and system_turns and describes_tools(system_turns[0]["content"], schemas):
                schemas = []  # The template would list them a second time.
            args = dict(to_builtin(template_args) or {})
            return cls(messages=turns, tools=schemas, template_args=args)

    @classmethod
    def from_completion(
        cls,
        request: Any,
        response: Any,
        *,
        choice: int = 0,
        roles: Mapping[str, str] | None = None,
    ) -> Self:
        """Make a sample of a request to a server, and its response or the response's chunks.

        The API may be OpenAI's completions, chat completions or Responses, or Anthropic's Messages.
        Only the reply with the index `choice` is trained: the assistant's turns before it were
        the replies of earlier requests.
        """
        reply = read_reply(response, choice)
        refuse_redacted(reply.message["content"])
        with malformed_as(FormatCause.MALFORMED_REQUEST):
            return read_with_images(
                lambda body: cls._from_exchange(body, reply, choice, roles),
                requests.request_body(request),
                ImageReader(),
            )

    @classmethod
    def from_tokens(
        cls, input_ids: Iterable[int], loss_mask: Iterable[int], images: Iterable[Any] = ()
    ) -> Self:
        """Make a sample of ready tokens; `loss_mask[i]` is 1 where token i is part of a reply.

        `images` are those whose tokens `input_ids` has, in order: data URLs, bytes or PIL images.
        """
        with malformed_as(FormatCause.MALFORMED_TOKENS):
            ids = [operator.index(token) for token in to_builtin(input_ids)]
            flags = list(to_builtin(loss_mask))
            if any(flag not in (0, 1) for flag in flags):
                raise UnusableRecord(FormatCause.MALFORMED_TOKENS)
            mask = [int(flag) for flag in flags]
        if len(ids) != len(mask):
            raise UnusableRecord(FormatCause.MASK_LENGTH)
        return cls(tokens=[(ids, mask)], served=True, images=tuple(map(ImageReader().read, images)))

    @classmethod
    def _from_exchange(
        cls, body: dict[str, Any], reply: ParsedReply, choice: int, roles: Mapping[str, str] | None
    ) -> Self:
        """Make a sample of a request's `body`, in which any image is a mark, and of its reply."""
        refuse_media(body)
        served = cls(
            served=True,
            finished=reply.finished and not _may_be_cut_silently(body, reply),
            prompt_ids=reply.prompt_ids,
            reply_ids=reply.ids,
            reply_length=reply.num_tokens,
        )
        turns = requests.request_turns(body)
        if turns is None and not (reply.is_raw or body.get("raw")):
            # The server has put the bare prompt in its chat template, as Ollama does.
            turns = requests.request_turns(body | {"input": body.get("prompt")})
        if turns is None:
            return served._with_plain_completion(body, reply, choice)
        return served._with_chat_completion(body, turns, reply, roles)

    def _with_plain_completion(
        self, request: Mapping[str, Any], reply: ParsedReply, choice: int
    ) -> Self:
        """Return a copy that holds a request's raw prompt, text or ids, and its continuation."""
        prompt = requests.completion_prompt(request, choice)
        continuation = reply.message["content"]
        if not isinstance(prompt, str):
            prompt_ids = [operator.index(token) for token in prompt]
            return replace(self, text=("", continuation), prompt_ids=prompt_ids)
        refuse_redacted(prompt)
        if request.get("echo"):
            continuation = continuation.removeprefix(prompt)
        return replace(self, text=(prompt, continuation))

    def _with_chat_completion(
        self,
        request: Mapping[str, Any],
        request_turns: list[Any],
        reply: ParsedReply,
        roles: Mapping[str, str] | None,
    ) -> Self:
        """Return a copy that holds a chat request's turns as context, and the reply to train."""
        context = read_messages(request_turns, roles)
        answer = reply.message
        refuse_redacted_prompt([*context, answer])
        # A gateway may wrap its error in a response.
        refuse_error_reply(answer["content"], prompt=context[-1]["content"])
        # A request may have no user turn. But if it has only blank ones, the log removed the text.
        questions = [turn["content"].strip() for turn in context if turn["role"] == "user"]
        if questions and not any(questions):
            raise UnusableRecord(FormatCause.NO_PROMPT, _NO_PROMPT_DETAILS)

        continues_by_default = reply.continues_last_turn or _is_marked_as_prefix(request_turns[-1])
        continues = bool(request.get("continue_final_message", continues_by_default))
        prefilled = continues and context[-1]["role"] == "assistant"
        if prefilled and (continues_by_default or request.get("echo")):
            # Such a server may send the prefilled start back with the reply.
            answer = answer | {"content": answer["content"].removeprefix(context[-1]["content"])}

        omits_generation_prompt = request.get("add_generation_prompt") is False and not prefilled
        if omits_generation_prompt or request.get("chat_template"):
            raise UnusableRecord(FormatCause.TEMPLATE_OVERRIDDEN)
        return replace(
            self,
            messages=[*context, answer],
            tools=read_tools(requests.request_tools(request)),
            template_args=requests.request_template_args(request),
            first_reply=len(context),
            prefilled=prefilled,
        )


def read_with_images(
    read: Callable[[dict[str, Any]], AnySample], fields: dict[str, Any], reader: ImageReader
) -> AnySample:
    """Make a sample of a record's fields with `read`, which takes only text, and add its images.

    Images are looked for only once `read` has refused the record, so text pays nothing for them.
    `read` may remove the fields that it uses. Those of images are removed too.
    """
    untouched = dict(fields)
    try:
        return read(fields)
    except UnusableRecord:
        images = RecordImages(reader)
        marked = images.take_from(untouched)
        if marked is None:
            raise
    fields.clear()
    fields.update(marked)
    sample = read(fields)
    if sample.messages:
        files = tuple(dict.fromkeys([*sample.images, *images.in_turns, *images.in_columns]))
        return replace(sample, messages=images.place(sample.messages), images=files)
    if not sample.tokens:
        raise UnusableRecord(ImageCause.WITHOUT_CHAT)
    return replace(sample, images=tuple(images.in_columns))


def _may_be_cut_silently(request: Mapping[str, Any], reply: ParsedReply) -> bool:
    """Tell whether a stop string or the token limit may have ended a reply without saying so."""
    if reply.reports_stop_string:  # Such a server's finish reason can be trusted.
        return False
    token_limits = [request.get(key) for key in requests.TOKEN_LIMIT_KEYS]
    is_at_limit = reply.num_tokens != 0 and reply.num_tokens in token_limits
    return is_at_limit or bool(request.get("stop"))


def _is_marked_as_prefix(turn: Any) -> bool:
    """Tell whether a turn is marked to be continued, as Mistral, DeepSeek and Moonshot mark it."""
    fields = to_builtin(turn)
    return bool(fields.get("prefix") or fields.get("partial"))
