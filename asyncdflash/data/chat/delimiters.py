"""What a model writes around its reasoning and its answer, found by probing its template."""

import re
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any, NamedTuple

from asyncdflash.data.chat.template import (
    ANSWER_MARKER,
    PROBE_ANSWER,
    PROBE_QUESTION,
    QUESTION_MARKER,
    REASONING_MARKER,
    Template,
)
from asyncdflash.data.formats.messages import Message
from asyncdflash.data.formats.sample import Sample

_PROBE_FUNCTION = "a_function"
_PROBE_CALL = PROBE_ANSWER | {
    "content": "",
    "tool_calls": [
        {
            "id": "a1b2c3d4e",
            "type": "function",
            "function": {"name": _PROBE_FUNCTION, "arguments": {}},
        }
    ],
}


class Spacing(NamedTuple):
    """The white space beside the tags of the reasoning. None means that it is not known."""

    after_opener: str | None = None
    before_closer: str | None = None
    after_closer: str | None = None


@dataclass(frozen=True)
class Delimiters:
    """The fixed texts of an assistant's turn in one chat template.

    A turn is `header`, then `lead` or the reasoning, then the answer, then `tail`.
    """

    # Everything between the user's last word and the reply, less `prefill`.
    header: str
    # What precedes the answer in a turn without reasoning, such as an empty <think></think>.
    lead: str
    # What follows the answer and closes the turn, such as <|im_end|>.
    tail: str
    # Everything between an answer's last word and the next question's first.
    next_turn: str
    shows_tool_calls: bool
    # What the serving prompt has after the header, to open or to close the reasoning.
    prefill: str = ""
    # The tags around the reasoning, such as <think> and </think>. Empty if the model has none.
    opener: str = ""
    closer: str = ""
    # White space before the opener.
    indent: str = ""
    spacing: Spacing = Spacing()  # noqa: RUF009

    def prompt_opens_reasoning(self, prompt: str) -> bool:
        """Return whether the prompt ends with the opener, so that the reply starts as reasoning."""
        return bool(self.opener) and prompt.rstrip().endswith(self.opener)

    def prompt_closes_reasoning(self, prompt: str) -> bool:
        """Return whether the prompt has closed the reasoning, as when thinking is turned off."""
        return bool(self.closer) and prompt.rstrip().endswith(self.closer)

    def split_reply(self, prompt: str, reply: str) -> tuple[str | None, str | None]:
        """Split a raw reply into its reasoning and its answer. A missing part is None."""
        starts_in_reasoning = self.prompt_opens_reasoning(prompt)
        if (
            self.opener
            and reply.lstrip().startswith(self.opener)
            and not self.prompt_closes_reasoning(prompt)
        ):
            reply = reply.lstrip().removeprefix(self.opener)
            if starts_in_reasoning:  # The server has put back what the prompt ended with.
                reply = reply.removeprefix(trailing_space(prompt))
        elif not starts_in_reasoning:
            return None, reply.removeprefix(self.lead if self.lead.strip() else "")
        reasoning, closer, answer = reply.partition(self.closer)
        return reasoning, answer if closer else None


def find_delimiters(template: Template, template_args: dict[str, Any]) -> Delimiters:
    """Find a template's delimiters, by rendering conversations with markers for their texts."""
    sample = Sample(template_args=template_args)
    prompt = template.prompt(sample, [PROBE_QUESTION]).partition(QUESTION_MARKER)[2]
    answered = _after_question(template, sample, PROBE_ANSWER)
    before_answer, _, tail = answered.partition(ANSWER_MARKER)
    asked_again = _after_question(template, sample, PROBE_ANSWER, PROBE_QUESTION)
    tool_call = _after_question(template, sample, _PROBE_CALL)
    delimiters = Delimiters(
        header=prompt,
        lead=before_answer[len(prompt) :] if before_answer.startswith(prompt) else "",
        tail=tail,
        next_turn=asked_again.partition(ANSWER_MARKER)[2].partition(QUESTION_MARKER)[0],
        shows_tool_calls=_PROBE_FUNCTION in tool_call,
    )

    before_reasoning, after_reasoning = _around_reasoning(template, sample, tool_call)
    if after_reasoning.strip():
        delimiters = _with_shown_tags(delimiters, before_answer, before_reasoning, after_reasoning)
    else:
        delimiters = _with_inferred_tags(delimiters, before_answer, str(template.text))

    # The prompt is the header up to the first tag of the reasoning, and the prefill from there.
    tags = [tag for tag in (delimiters.opener, delimiters.closer) if tag and tag in prompt]
    header_end = min((prompt.find(tag) for tag in tags), default=len(prompt))
    return replace(
        delimiters,
        header=prompt[:header_end],
        prefill=prompt[header_end:],
        lead="" if delimiters.prompt_opens_reasoning(prompt) else delimiters.lead,
    )


def leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]


def common_prefix_length(*texts: str) -> int:
    """Return the length of the texts' common prefix, shortened so as not to end inside a <tag>."""
    return len(re.sub(r"<[^<>\s]*\Z", "", commonprefix(texts)))  # noqa: RUF071


def _after_question(template: Template, sample: Sample, *later_turns: Message) -> str:
    """Render a question and `later_turns`, and return what follows the question's words."""
    return template.probe([PROBE_QUESTION, *later_turns], sample).partition(QUESTION_MARKER)[2]


def _around_reasoning(template: Template, sample: Sample, tool_call: str) -> tuple[str, str]:
    """Return what a template puts before a reply's reasoning, and between it and the answer.

    The second is empty if the template never shows reasoning. `tool_call` is how the template
    renders a tool call that has no reasoning.
    """

    def split_at_reasoning(reply: Message) -> tuple[str, str, str]:
        reply = reply | {"reasoning_content": REASONING_MARKER}
        return _after_question(template, sample, reply).partition(REASONING_MARKER)

    before, is_shown, rest = split_at_reasoning(PROBE_ANSWER)
    if is_shown:
        return before, rest.partition(ANSWER_MARKER)[0]

    # Some templates keep only the reasoning that leads to a tool call.
    before, is_shown, rest = split_at_reasoning(_PROBE_CALL)
    between = rest.removesuffix(tool_call[common_prefix_length(before, tool_call) :])
    if is_shown and not between.strip():
        # Kimi's template has empty tags in a call without reasoning, which hid the closer above.
        before, _, rest = split_at_reasoning(_PROBE_CALL | {"content": ANSWER_MARKER})
        between = rest.partition(ANSWER_MARKER)[0] if ANSWER_MARKER in rest else ""
    return before, between


def _with_shown_tags(
    delimiters: Delimiters, before_answer: str, before_reasoning: str, after_reasoning: str
) -> Delimiters:
    """Add the reasoning's tags and spacing, from the text that a template renders around it.

    `before_answer` is what precedes the answer in a turn that has no reasoning. The other two
    texts are the result of `_around_reasoning`.
    """
    prompt = delimiters.header
    closer = after_reasoning.strip()
    opener = closer.replace("/", "", 1)
    if not before_reasoning.rstrip().endswith(opener):
        # The tags are no pair, so the opener is whatever only a turn with reasoning has.
        opener_start = common_prefix_length(before_reasoning, before_answer, prompt)
        opener = before_reasoning[opener_start:].strip()
    indent = ""
    if before_reasoning.startswith(prompt):
        indent = leading_space(before_reasoning[len(prompt) :])
    spacing = Spacing(
        after_opener=trailing_space(before_reasoning),
        before_closer=leading_space(after_reasoning),
        after_closer=trailing_space(after_reasoning),
    )
    return replace(delimiters, opener=opener, closer=closer, indent=indent, spacing=spacing)


def _with_inferred_tags(delimiters: Delimiters, before_answer: str, jinja: str) -> Delimiters:
    """Add the reasoning's tags for a template that never shows reasoning, if it hints at them.

    `before_answer` is what the template renders between a question and its answer.
    """
    prompt = delimiters.header
    closer = _infer_closer(prompt, before_answer, jinja)
    if not closer:
        return delimiters
    if "/" in closer:
        opener = closer.replace("/", "", 1)
        if prompt.endswith(f"{opener}\n"):
            # Assume the usual <think>\n...\n</think>\n\n.
            spacing = Spacing("\n", "\n", "\n\n")
        elif before_answer.rstrip().endswith(closer):
            spacing = Spacing(after_closer=trailing_space(before_answer))
        else:
            spacing = Spacing()
        return replace(delimiters, opener=opener, closer=closer, spacing=spacing)
    # To turn thinking off, a template writes both tags with at most a line break between them.
    if both_tags := re.search(rf"""['"](<[^'"\s\\]+)(\\n|\n|){re.escape(closer)}['"]""", jinja):
        opener, line_break = both_tags.groups()
        spacing = Spacing(after_opener="\n" if line_break else "", after_closer="")
        return replace(delimiters, opener=opener, closer=closer, spacing=spacing)
    return delimiters


def _infer_closer(prompt: str, before_answer: str, jinja: str) -> str | None:
    """Find the tag that closes the reasoning, in a template that drops reasoning from its turns.

    `prompt` and `before_answer` are what it renders after a question: as the generation prompt, and
    up to a past turn's answer. `jinja` is its source.
    """
    # The generation prompt may open the reasoning, with a tag that past turns do not have.
    last_tag = re.search(r"<(\w+)>\s*$", prompt)
    if last_tag and f"<{last_tag[1]}>" not in before_answer:
        return f"</{last_tag[1]}>"
    # The source may cut the reasoning off past turns, as in content.split('</think>').
    if split_call := re.search(r"""split\(\s*['"](<[^'"\s]+>)['"]""", jinja):
        return split_call[1]
    # Past turns may have an empty pair of tags in the place of the reasoning.
    if empty_pair := re.search(r"<(\w+)>\s*(</\1>)\s*$", before_answer):
        return empty_pair[2]
    return None
