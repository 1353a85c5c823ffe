"""Templates that show reasoning in unusual ways, and targets that have no template."""

import pytest

from asyncdflash.data.chat.causes import ChatCause
from asyncdflash.data.chat.dialogue import Dialogue, dialogue_shape
from asyncdflash.data.formats.sample import Sample
from tests.data.kit import chat, runs, talk
from tests.refusals import refused


def template(reply, prefill=""):
    """ChatML, with this Jinja for an assistant's turn `m`."""
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role != 'assistant' %}{{ m.content }}{% else %}" + reply + "{% endif %}"
        "<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + prefill + "{% endif %}"
    )


CALLS = "{{ m.tool_calls | tojson if m.tool_calls }}"
# As Kimi's: only a turn that calls a tool keeps its reasoning, and others get empty tags.
ONLY_IN_CALLS = "<think>{{ m.reasoning_content if m.tool_calls }}</think>{{ m.content }}" + CALLS
# As Ministral's: reasoning is a typed part of the content.
AS_PART = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'thinking' %}[THINK]{{ part.thinking }}[/THINK]"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}" + CALLS
)
BY_NEW_NAME = "{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}{{ m.content }}"
ALWAYS_BLANK = "<think></think>{{ m.content }}"

# The template, what the model writes, and how that turn then appears in a later prompt.
CASES = {
    "only in calls": (template(ONLY_IN_CALLS), "<think>Hm.</think>Yes.", "<think></think>Yes."),
    "opened": (template(ONLY_IN_CALLS, "<think>"), "Hm.</think>Yes.", "<think></think>Yes."),
    "as a part": (template(AS_PART), "[THINK]Hm.[/THINK]Yes.", "[THINK]Hm.[/THINK]Yes."),
    "new name": (template(BY_NEW_NAME), "<think>Hm.</think>Yes.", "<think>Hm.</think>Yes."),
    "blanked": (template(ALWAYS_BLANK), "<think>Hm.</think>Yes.", "<think></think>Yes."),
}


def logged(message, **response):
    choice = {"message": {"role": "assistant", **message}, "finish_reason": "stop"}
    return Sample.from_completion({"messages": talk("Is it?")}, {"choices": [choice], **response})


@pytest.mark.parametrize("case", CASES)
def test_logged_reasoning_is_trained_as_it_was_written(case):
    source, written, _ = CASES[case]
    encoder = chat(source)
    # Only the count can tell the spacing where the template never shows it.
    count = len(encoder.tokenizer.encode(f"{written}<|im_end|>")) if case == "blanked" else 0
    sample = logged({"reasoning": "Hm.", "content": "Yes."}, usage={"completion_tokens": count})
    [tokens] = encoder.tokens(sample)
    assert runs(encoder, tokens).endswith(f"«{written}<|im_end|>»")


@pytest.mark.parametrize("case", CASES)
def test_a_regenerated_turn_has_its_tags_once_in_the_next_prompt(case):
    source, written, in_history = CASES[case]
    encoder = chat(source)
    dialogue = Dialogue(encoder, Sample.from_messages(talk("Is it?", "Old.", "Sure?")))
    dialogue.answer(encoder.tokenizer.encode(f"{written}<|im_end|>"))
    assert f"assistant\n{in_history}<|im_end|><|im_start|>user" in encoder.decode(dialogue.prompt)


@pytest.mark.parametrize("case", ["only in calls", "opened", "as a part"])
def test_reasoning_before_a_call_is_trained(case):
    source, written, _ = CASES[case]
    encoder = chat(source)
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    [tokens] = encoder.tokens(logged({"reasoning": "Hm.", "content": "", "tool_calls": [call]}))
    trained = encoder.decode(tokens.ids[tokens.mask].tolist())
    assert trained.startswith(written.removesuffix("Yes.") + '[{"id": "c"')


@pytest.mark.parametrize(
    "sample",
    [
        Sample.from_messages([{"role": "system", "content": "Be brief."}, *talk("Hi.", "Hello.")]),
        Sample.from_messages(talk("Hi.", "Hello.", "More?")),
        Sample.from_messages(talk("Hi.", "Hello."), tools=[{"function": {"name": "look"}}]),
        logged({"content": "Yes."}),
    ],
)
def test_a_chat_needs_a_template(sample):
    with refused(cause=ChatCause.NO_TEMPLATE, naming=["data.chat_template"]):
        chat(None).tokens(sample)


def test_a_prompt_needs_no_template_but_a_chat_to_regenerate_does():
    encoder = chat(None)
    assert encoder.decode(Dialogue(encoder, Sample.from_messages(talk("So: "))).prompt) == "So: "
    with refused(cause=ChatCause.NO_TEMPLATE, naming=["data.chat_template"]):
        dialogue_shape(encoder, Sample.from_messages(talk("Hi.", "Hello.", "More?")))
