"""What a model writes around its reasoning and its answer, found by probing its template."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from asyncdflash.data.chat.template import ANSWERED, ASKED, CONTENT, QUESTION, THOUGHT, Template
from asyncdflash.data.formats.messages import Message
from asyncdflash.data.formats.sample import Sample
from asyncdflash.errors import InputError

# The white space after the opener, before the closer and after it. None is not known.
Spacing = tuple[str | None, str | None, str | None]

_ON_LINES: Spacing = ("\n", "\n", "\n\n")
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "a_function", "arguments": {}}}


@dataclass(frozen=True)
class Delimiters:
    """A turn is `header`, then `lead` or the reasoning, the answer, and `tail`.

    The reasoning lies between `opener` and `closer`, which are empty if the model has none.
    `prefill` is what the serving prompt has after the header, to open or to close the reasoning.
    `indent` is white space before the opener. `next_turn` parts an answer from the next question.
    """

    header: str
    lead: str
    tail: str
    next_turn: str
    shows_calls: bool
    prefill: str = ""
    opener: str = ""
    closer: str = ""
    indent: str = ""
    spacing: Spacing = (None, None, None)

    def opens(self, prompt: str) -> bool:
        """Whether the model starts inside its reasoning."""
        return bool(self.opener) and prompt.rstrip().endswith(self.opener)

    def closes(self, prompt: str) -> bool:
        """Whether the prompt has ended the reasoning already, as when thinking is turned off."""
        return bool(self.closer) and prompt.rstrip().endswith(self.closer)

    def split(self, prompt: str, text: str) -> tuple[str | None, str | None]:
        """A raw reply's reasoning and its answer, each as written, or None if it has none."""
        opens = self.opens(prompt)
        if self.opener and text.lstrip().startswith(self.opener) and not self.closes(prompt):
            text = text.lstrip().removeprefix(self.opener)
            if opens:  # The server has put back what the prompt ended with.
                text = text.removeprefix(prompt[len(prompt.rstrip()) :])
        elif not opens:
            return None, text.removeprefix(self.lead if self.lead.strip() else "")
        thought, closed, answer = text.partition(self.closer)
        return thought, answer if closed else None


def find_delimiters(template: Template, arguments: dict[str, Any]) -> Delimiters:
    """Those of a template, given these arguments."""
    sample = Sample(template_args=arguments)

    def after_question(*replies: Message) -> str:
        with suppress(InputError):
            return template.render(sample, [ASKED, *replies]).partition(QUESTION)[2]
        return ""

    prompt = template.prompt(sample, [ASKED]).partition(QUESTION)[2]
    plain, _, tail = after_question(ANSWERED).partition(CONTENT)
    next_turn = after_question(ANSWERED, ASKED).partition(CONTENT)[2].partition(QUESTION)[0]
    lead = plain[len(prompt) :] if plain.startswith(prompt) else ""
    call = ANSWERED | {"content": "", "tool_calls": [_CALL]}
    bare = after_question(call)
    found = Delimiters(prompt, lead, tail, next_turn, shows_calls="a_function" in bare)

    thinking = {"reasoning_content": THOUGHT}
    before, shown, rest = after_question(ANSWERED | thinking).partition(THOUGHT)
    between = rest.partition(CONTENT)[0]
    if not shown:  # Some keep only the reasoning that leads to a call.
        before, shown, rest = after_question(call | thinking).partition(THOUGHT)
        between = rest.removesuffix(bare[shared(before, bare) :])
        if shown and not between.strip():  # Kimi's has empty tags in a call without reasoning.
            answering_call = call | thinking | {"content": CONTENT}
            before, _, rest = after_question(answering_call).partition(THOUGHT)
            between = rest.partition(CONTENT)[0] if CONTENT in rest else ""
    if shown and between.strip():
        found = _as_shown(found, plain, before, between)
    else:
        found = _as_dropped(found, plain, str(template.text))
    marks = [prompt.find(mark) for mark in (found.opener, found.closer) if mark and mark in prompt]
    lead = "" if found.opens(prompt) else lead
    header = prompt[: min(marks, default=None)]
    return replace(found, header=header, prefill=prompt[len(header) :], lead=lead)


def margins(text: str) -> tuple[str, str]:
    """The white space at a text's start, and at its end."""
    return text[: len(text) - len(text.lstrip())], text[len(text.rstrip()) :]


def shared(*texts: str) -> int:
    """The length of what these texts start with alike, short of a tag in which they differ."""
    return len(re.sub(r"<[^<>\s]*\Z", "", commonprefix(texts)))  # noqa: RUF071


def _as_shown(found: Delimiters, plain: str, before: str, between: str) -> Delimiters:
    """From a rendering that has `before` ahead of the reasoning, and `between` after it."""
    prompt, closer = found.header, between.strip()
    opener = closer.replace("/", "", 1)
    if not before.rstrip().endswith(opener):
        opener = before[shared(before, plain, prompt) :].strip()
    indent = margins(before[len(prompt) :])[0] if before.startswith(prompt) else ""
    spacing = (margins(before)[1], *margins(between))
    return replace(found, opener=opener, closer=closer, indent=indent, spacing=spacing)


def _as_dropped(found: Delimiters, plain: str, source: str) -> Delimiters:
    """A template that never shows reasoning still opens it in the prompt, or cuts it off a turn."""
    prompt = found.header
    if (tag := re.search(r"<(\w+)>\s*$", prompt)) and f"<{tag[1]}>" not in plain:
        closer = f"</{tag[1]}>"
    elif cut := re.search(r"""split\(\s*['"](<[^'"\s]+>)['"]""", source):
        closer = cut[1]
    elif empty := re.search(r"<(\w+)>\s*(</\1>)\s*$", plain):  # It blanks the reasoning.
        closer = empty[2]
    else:
        return found
    after = margins(plain)[1] if plain.rstrip().endswith(closer) else None
    if "/" in closer:
        opener = closer.replace("/", "", 1)
        spacing = _ON_LINES if prompt.endswith(f"{opener}\n") else (None, None, after)
        return replace(found, opener=opener, closer=closer, spacing=spacing)
    # To turn thinking off, a template writes both with nothing between them.
    if both := re.search(rf"""['"](<[^'"\s\\]+)(\\n|\n|){re.escape(closer)}['"]""", source):
        spacing = ("\n" * bool(both[2]), None, "")
        return replace(found, opener=both[1], closer=closer, spacing=spacing)
    return found
