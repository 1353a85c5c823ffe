"""A reply's text as the model wrote it after its prompt, from the message that a server made.

A template formats past turns: it may drop their reasoning, trim them, or close what was left
open. So it is only asked where the parts go, and the parts themselves stay as they were logged.
A layout is a reply's text with placeholders for its reasoning and its answer.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from asyncdflash.data.chat.causes import LOG_IDS_OR_REGENERATE, ChatCause
from asyncdflash.data.chat.delimiters import (
    Delimiters,
    Spacing,
    common_prefix_length,
    leading_space,
    trailing_space,
)
from asyncdflash.data.chat.template import ANSWER_MARKER, PROBE_ANSWER, REASONING_MARKER
from asyncdflash.data.formats.messages import Message
from asyncdflash.errors import UnusableRecord

# How models space their reasoning: after its opener, before its closer, and after its closer.
_COMMON_SPACINGS = [("\n", "\n", "\n\n"), ("", "\n", "\n\n"), ("", "", ""), ("\n", "\n", "")]
_PLACEHOLDER = re.compile(rf"(\s*)({REASONING_MARKER}|{ANSWER_MARKER})(\s*)")
# A reply that opens with this many characters of `Delimiters.lead` is not given that text again.
_LEAD_PREFIX_CHARACTERS = 3


class ReplyTexts(NamedTuple):
    """The texts that the model may have written, the likeliest first.

    `doubt` is the error to raise for a logged reply, unless its token count confirms a text.
    """

    candidates: list[str]
    doubt: UnusableRecord | None = None


class _ReplyParts(NamedTuple):
    """A reply's reasoning and its answer. None stands for a part that the model never began."""

    reasoning: str | None
    answer: str | None
    # Whether both come from one raw text, and so still have their own white space.
    from_raw_text: bool
    doubt: UnusableRecord | None = None


def rebuild_reply(
    delimiters: Delimiters,
    prompt: str,
    message: Message,
    *,
    finished: bool,
    served: bool,
    render_with: Callable[[Message], str],
) -> ReplyTexts:
    """Return the texts that the model may have written after `prompt` to produce `message`.

    Args:
        finished: Whether the reply came to its end, and so has the template's tail.
        served: Whether it is from a server's log. Nothing of such a reply is left out or made up:
            where that would be needed, the record is refused or the result has a `doubt`.
        render_with: Renders the whole conversation with another message as its last turn.
    """
    parts = _split_parts(delimiters, prompt, message, finished, served)
    tail = delimiters.tail if finished else ""
    answer_layout = ANSWER_MARKER + tail
    if message.get("tool_calls"):
        layout, follows_prompt = _tool_call_layout(prompt, message, parts, render_with)
        if layout is None:
            if served:
                raise UnusableRecord(ChatCause.TOOL_CALLS_DROPPED, LOG_IDS_OR_REGENERATE)
            return ReplyTexts([""])
        if follows_prompt:
            return ReplyTexts([_fill(layout, parts)], parts.doubt)
        answer_layout = layout

    if parts.reasoning is not None:
        return _texts_with_reasoning(delimiters, prompt, parts, answer_layout, tail)
    if parts.from_raw_text and _has_own_lead(delimiters, message["content"], finished):
        return ReplyTexts([_fill(answer_layout, parts._replace(answer=message["content"]))])
    leads = [delimiters.lead]
    if delimiters.closer and delimiters.closer in delimiters.lead:
        # A template may put empty reasoning before every answer, whether or not the model does.
        leads.append("")
    return ReplyTexts([_fill(lead + answer_layout, parts) for lead in leads])


def _split_parts(
    delimiters: Delimiters, prompt: str, message: Message, finished: bool, served: bool
) -> _ReplyParts:
    """Find a message's reasoning and answer, whether or not the server has parsed them apart.

    If the message is from a server's log (`served`), parts that the template cannot hold are
    refused. Otherwise they are dropped. `finished` is False if a length limit stopped the reply.
    """
    reasoning = message.get("reasoning_content")
    content = message["content"]
    has_calls = bool(message.get("tool_calls"))
    if reasoning and delimiters.closer and delimiters.closer in content:
        # Some servers give the reasoning apart, and leave it in the content too.
        reasoning_in_content = delimiters.split_reply(prompt, content)[0] or ""
        if reasoning_in_content.strip() == reasoning.strip():
            reasoning = None

    if reasoning is None:
        reasoning, answer = delimiters.split_reply(prompt, content)
        has_opener = content.lstrip().startswith(delimiters.opener)
        if answer is None and not has_opener and (finished or has_calls):
            # The prompt opened reasoning, and a whole reply never closes it.
            advice = (
                "if thinking was off, say so in data.template_args; if it was not logged, "
                f"{LOG_IDS_OR_REGENERATE}"
            )
            doubt = UnusableRecord(ChatCause.REASONING_MISSING, advice)
            return _ReplyParts("", content, from_raw_text=False, doubt=doubt)
        return _ReplyParts(reasoning, answer, from_raw_text=True)

    if not delimiters.closer or delimiters.prompt_closes_reasoning(prompt):
        if served and reasoning.strip():
            advice = f"give data.template_args as the server had them, {LOG_IDS_OR_REGENERATE}"
            raise UnusableRecord(ChatCause.REASONING_HAS_NO_PLACE, advice)
        return _ReplyParts(None, content, from_raw_text=False)

    if not (content or has_calls):
        if served and finished:
            raise UnusableRecord(ChatCause.ONLY_REASONING, LOG_IDS_OR_REGENERATE)
        return _ReplyParts(reasoning, "" if finished else None, from_raw_text=False)
    return _ReplyParts(reasoning, content, from_raw_text=False)


def _tool_call_layout(
    prompt: str, message: Message, parts: _ReplyParts, render_with: Callable[[Message], str]
) -> tuple[str | None, bool]:
    """Render a reply that calls tools, with placeholders for its reasoning and its answer.

    `render_with` renders the whole conversation with the given message as its last turn.

    Returns:
        That text, or None if the template leaves out a call or the answer; and whether the text
        follows `prompt` directly. If it does not, it starts at the answer and has no reasoning.
    """
    has_reasoning = parts.reasoning is not None
    has_answer = bool((parts.answer or "").strip())
    turn: Message = message | {
        "content": ANSWER_MARKER if has_answer else "",
        "reasoning_content": REASONING_MARKER if has_reasoning else None,
    }
    rendered = render_with(turn)
    keeps_reasoning = not has_reasoning or REASONING_MARKER in rendered
    follows_prompt = rendered.startswith(prompt) and keeps_reasoning
    if follows_prompt:
        layout = rendered[len(prompt) :]
    else:
        rendered = render_with(turn | {"reasoning_content": None})
        layout = rendered[common_prefix_length(rendered, render_with(PROBE_ANSWER)) :]
    function_names = [str(call["function"]["name"]) for call in message["tool_calls"]]
    shows_all = all(text in layout for text in [turn["content"], *function_names])
    return layout if shows_all else None, follows_prompt


def _texts_with_reasoning(
    delimiters: Delimiters, prompt: str, parts: _ReplyParts, answer_layout: str, tail: str
) -> ReplyTexts:
    """Write out a reply that has reasoning, once for each way in which its tags may be spaced.

    `answer_layout` is the text after the reasoning, with a placeholder for the answer. `tail`
    closes the turn, and is "" if the reply was cut off.
    """
    texts = []
    for after_opener, before_closer, after_closer in _possible_spacings(delimiters.spacing, parts):
        if delimiters.prompt_opens_reasoning(prompt):
            start = after_opener.removeprefix(trailing_space(prompt))
        else:
            start = delimiters.indent + delimiters.opener + after_opener
        if parts.answer is None:  # The reply stopped within its reasoning.
            end = tail
        else:
            end = before_closer + delimiters.closer + after_closer + answer_layout
        text = _fill(start + REASONING_MARKER + end, parts)
        if text not in texts:
            texts.append(text)
    doubt = parts.doubt
    if doubt is None and len(texts) > 1:
        doubt = UnusableRecord(ChatCause.REASONING_SPACING, LOG_IDS_OR_REGENERATE)
    return ReplyTexts(texts, doubt)


def _has_own_lead(delimiters: Delimiters, reply: str, finished: bool) -> bool:
    """Return whether a raw reply starts with the text that a template puts before an answer.

    A similar text counts too, such as the header of another of gpt-oss's channels.
    """
    lead = delimiters.lead.strip()
    reply = reply.strip()
    if not (lead and reply) or (delimiters.closer and delimiters.closer in lead):
        return False
    is_cut_within_lead = not finished and lead.startswith(reply)
    return reply.startswith(lead[:_LEAD_PREFIX_CHARACTERS]) or is_cut_within_lead


def _possible_spacings(known: Spacing, parts: _ReplyParts) -> list[tuple[str, ...]]:
    """List the white space that may surround the reasoning's tags, the likeliest first.

    Each item has the fields of a `Spacing`. What is not `known` comes from `_COMMON_SPACINGS`.
    """
    is_unstripped = trailing_space(parts.reasoning or "") and leading_space(parts.answer or "")
    if parts.from_raw_text or is_unstripped:
        # The parts still have their own white space, so none needs to be guessed.
        return [tuple(space or "" for space in known)]

    def conflicts(common: tuple[str, ...]) -> int:
        return sum(shown not in (None, usual) for shown, usual in zip(known, common, strict=True))

    def filled_from(common: tuple[str, ...]) -> tuple[str, ...]:
        pairs = zip(known, common, strict=True)
        return tuple(usual if shown is None else shown for shown, usual in pairs)

    return [filled_from(common) for common in sorted(_COMMON_SPACINGS, key=conflicts)]


def _fill(layout: str, parts: _ReplyParts) -> str:
    """Put the reply's reasoning and answer in the place of their markers in the text `layout`.

    The layout's white space beside a placeholder is kept only where a server has stripped the
    part's own.
    """
    texts = {REASONING_MARKER: parts.reasoning or "", ANSWER_MARKER: parts.answer or ""}
    has_raw_reasoning = parts.from_raw_text and REASONING_MARKER in layout

    def substitute(match: re.Match[str]) -> str:
        space_before, marker, space_after = match.groups()
        text = texts[marker]
        if has_raw_reasoning:
            if marker == REASONING_MARKER:
                return text
            space_before = ""
        if not text.strip():
            return text or space_before + space_after
        if _replaces_space(leading_space(text), space_before):
            space_before = ""
        if _replaces_space(trailing_space(text), space_after):
            space_after = ""
        return space_before + text + space_after

    return _PLACEHOLDER.sub(substitute, layout)


def _replaces_space(logged_space: str, template_space: str) -> bool:
    """Return whether the white space in a log stands in the place of the template's.

    An indent does not stand for a line break.
    """
    return bool(logged_space) and ("\n" in logged_space or "\n" not in template_space)
