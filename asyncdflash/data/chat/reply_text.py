"""A reply's text as the model wrote it after its prompt, from the message that a server made.

A template formats past turns: it may drop their reasoning, trim them, or close what was left
open. So it is only asked where the parts go, and the parts themselves stay as they were logged.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from asyncdflash.data.chat.causes import LOG_IDS_OR_REGENERATE, ChatCause
from asyncdflash.data.chat.delimiters import Delimiters, margins, shared
from asyncdflash.data.chat.template import ANSWERED, CONTENT, THOUGHT
from asyncdflash.data.formats.messages import Message
from asyncdflash.errors import UnusableRecord

_NO_REASONING = (
    "if thinking was off, say so in "
    f"data.template_args; if it was not logged, {LOG_IDS_OR_REGENERATE}"
)
# How models space their reasoning: after its opener, before its closer, and after that.
_SPACINGS = [("\n", "\n", "\n\n"), ("", "\n", "\n\n"), ("", "", ""), ("\n", "\n", "")]
_PLACES = re.compile(rf"(\s*)({THOUGHT}|{CONTENT})(\s*)")


class Written(NamedTuple):
    """What the model may have written, the likeliest first. `doubt` is why that one may not do."""

    texts: list[str]
    doubt: UnusableRecord | None = None


def as_written(
    marks: Delimiters,
    prompt: str,
    message: Message,
    finished: bool,
    served: bool,
    render: Callable[[Message], str],
) -> Written:
    """The text of `message` after `prompt`, with the template's tail if it is `finished`.

    `render` gives the conversation with another last turn. Of a `served` reply nothing is left
    out or made up: where that is needed, an InputError or the result's `doubt` says so.
    """
    thought, answer = message.get("reasoning_content"), message["content"]
    calls = message.get("tool_calls")
    if thought and marks.closer and marks.closer in answer:
        # Some servers give the reasoning apart, and leave it in the content too.
        within = marks.split(prompt, answer)[0] or ""
        thought = None if within.strip() == thought.strip() else thought
    inline, doubt = thought is None, None
    if thought is None:
        thought, answer = marks.split(prompt, answer)
        unopened = not message["content"].lstrip().startswith(marks.opener)
        if answer is None and unopened and (finished or calls):
            thought, answer, inline = "", message["content"], False
            doubt = UnusableRecord(ChatCause.REASONING_MISSING, _NO_REASONING)
    elif not marks.closer or marks.closes(prompt):
        _refuse(
            served and bool(thought.strip()),
            ChatCause.REASONING_HAS_NO_PLACE,
            f"give data.template_args as the server had them, {LOG_IDS_OR_REGENERATE}",
        )
        thought = None
    elif not (answer or calls):
        _refuse(served and finished, ChatCause.ONLY_REASONING)
        answer = "" if finished else None

    parts = {THOUGHT: thought or "", CONTENT: answer or ""}
    rest = CONTENT + marks.tail * finished
    if calls:
        turn = message | {"content": CONTENT if parts[CONTENT].strip() else ""}
        turn["reasoning_content"] = None if thought is None else THOUGHT
        whole = render(turn)
        continues = whole.startswith(prompt) and (thought is None or THOUGHT in whole)
        if not continues:
            whole = render(turn | {"reasoning_content": None})
        rest = whole[len(prompt) if continues else shared(whole, render(ANSWERED)) :]
        shown = [turn["content"], *(str(call["function"]["name"]) for call in calls)]
        if not all(part in rest for part in shown):
            _refuse(served, ChatCause.TOOL_CALLS_DROPPED)
            return Written([""])
        if continues:
            return Written([_fill(rest, parts, inline)], doubt)

    if thought is None and inline and _is_unparsed(marks, message["content"], finished):
        return Written([_fill(rest, {CONTENT: message["content"]}, False)])
    if thought is None:
        # A template may put empty reasoning before every answer, whether or not the model does.
        leads = [marks.lead, ""] if marks.closer and marks.closer in marks.lead else [marks.lead]
        return Written([_fill(lead + rest, parts, False) for lead in leads])
    texts = []
    for opened, closing, closed in _spacings(marks, parts, inline):
        start = marks.indent + marks.opener + opened
        if marks.opens(prompt):
            start = opened.removeprefix(margins(prompt)[1])
        end = marks.tail * finished if answer is None else closing + marks.closer + closed + rest
        texts.append(_fill(start + THOUGHT + end, parts, inline))
    texts = list(dict.fromkeys(texts))
    if doubt is None and len(texts) > 1:
        doubt = UnusableRecord(ChatCause.REASONING_SPACING, LOG_IDS_OR_REGENERATE)
    return Written(texts, doubt)


def _refuse(served: bool, cause: ChatCause, advice: str = LOG_IDS_OR_REGENERATE) -> None:
    if served:
        raise UnusableRecord(cause, advice)


def _is_unparsed(marks: Delimiters, text: str, finished: bool) -> bool:
    """Whether a reply still starts with its own lead, or one like it, such as another channel's."""
    lead, text = marks.lead.strip(), text.strip()
    if not (lead and text) or (marks.closer and marks.closer in lead):
        return False
    return text.startswith(lead[:3]) or (not finished and lead.startswith(text))


def _spacings(marks: Delimiters, parts: dict[str, str], inline: bool) -> list[tuple[str, ...]]:
    """The template's spacing or, where it shows none, each that fits what it does show."""
    known = marks.spacing
    if inline or (margins(parts[THOUGHT])[1] and margins(parts[CONTENT])[0]):
        known = (known[0] or "", known[1] or "", known[2] or "")  # This server strips nothing.

    def misfits(spacing: tuple[str, ...]) -> int:
        return sum(ours not in (None, theirs) for ours, theirs in zip(known, spacing, strict=True))

    return [
        tuple(theirs if ours is None else ours for ours, theirs in zip(known, each, strict=True))
        for each in sorted(_SPACINGS, key=misfits)
    ]


def _fill(form: str, parts: dict[str, str], inline: bool) -> str:
    """Put the parts in their places. The form's white space stands in for what a server strips."""

    def place(match: re.Match[str]) -> str:
        before, name, after = match.groups()
        text = parts[name]
        start, end = margins(text)
        unsplit = inline and THOUGHT in form
        if unsplit and name == THOUGHT:
            return text
        if not text.strip():
            return text or ("" if unsplit else before) + after
        before = "" if unsplit or _covers(start, before) else before
        return before + text + ("" if _covers(end, after) else after)

    return _PLACES.sub(place, form)


def _covers(own: str, usual: str) -> bool:
    """Whether a part's own white space is what the model wrote for the usual. An indent is not."""
    return bool(own) and ("\n" in own or "\n" not in usual)
