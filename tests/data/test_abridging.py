"""A long conversation's turns, tokenised without its middle, against each one rendered whole."""

import random

import pytest

from asyncdflash.data.chat import abridging
from asyncdflash.data.chat.template import Template
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.store.tree import TreeBuilder
from tests.data import kit
from tests.data.traffic import system

TURN = "<|im_start|>{{ m.role }}\n%s{{ m.content }}<|im_end|>\n"
PROMPT = "{%% if add_generation_prompt %%}<|im_start|>assistant\n%s{%% endif %%}"
# In each of these, a late turn depends on the middle of the conversation.
ODD_TEMPLATES = {
    "numbers its turns": "{% for m in messages %}"
    + TURN % "{% if m.role == 'user' %}[{{ loop.index }}]{% endif %}"
    + "{% endfor %}"
    + PROMPT % "",
    "marks one turn": "{% for m in messages %}"
    + TURN % "{% if loop.index == 40 %}!{% endif %}"
    + "{% endfor %}"
    + PROMPT % "",
    "has a switch": "{% set s = namespace(on=false) %}{% for m in messages %}"
    + "{% if m.content in ('Q5?', 'Q10?') %}{% set s.on = not s.on %}{% endif %}"
    + TURN % ""
    + "{% endfor %}"
    + PROMPT % "{% if s.on %}Briefly: {% endif %}",
}


def conversation(question_count, call_counts=(0,)):
    """Each question is answered after some tool calls, and most replies have reasoning."""
    generator = random.Random(0)
    messages = system("Be helpful.")
    for number in range(question_count):
        messages += kit.talk(f"Q{number}?")
        for step in range(generator.choice(call_counts)):
            function = {"name": "look", "arguments": {"page": step}}
            call = {"id": f"{step:09}", "type": "function", "function": function}
            messages += [
                {"role": "assistant", "content": "", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": call["id"], "content": f"Page {step}."},
            ]
        messages.append({"role": "assistant", "content": f"A{number}."})
    for message in messages:
        if message["role"] == "assistant" and generator.random() < 0.7:
            message["reasoning_content"] = "Let me see."
    return Sample(messages=messages)


def tree_and_whole_turns(template, sample, max_length=10**6):
    chat = kit.chat(template, max_length=max_length)
    builder = TreeBuilder(max_length)
    for index, message in enumerate(sample.messages):
        if message["role"] == "assistant":
            turn = chat.turn(sample, sample.messages[: index + 1], finished=True)
            builder.add(builder.branch_of_turn(*turn))
            if len(turn.prompt) > max_length:
                break
    trees = chat.tree_and_cut(sample)[0], builder.build()
    return [(x.ids.tolist(), x.mask.tolist(), x.branches.tolist()) for x in trees]


@pytest.mark.parametrize("max_length", [10**6, 700])
@pytest.mark.parametrize("template", ["qwen3", "llama3_1", "gptoss", "glm4moe", *ODD_TEMPLATES])
def test_each_turn_has_the_tokens_that_the_whole_conversation_gives(
    template, max_length, monkeypatch
):
    monkeypatch.setattr(abridging, "_MIN_OMITTED_MESSAGES", 2)
    if template in ODD_TEMPLATES:
        template, sample = ODD_TEMPLATES[template], conversation(24)
    else:
        template, sample = kit.stock(template), conversation(10, call_counts=(0, 1, 5))
    ours, whole = tree_and_whole_turns(template, sample, max_length)
    assert ours == whole


@pytest.mark.parametrize(
    "make",
    [conversation, lambda n: conversation(1, [n]), lambda n: conversation(n // 4, [3])],
    ids=["a chat", "an agent", "a chat with calls"],
)
def test_the_messages_that_are_rendered_grow_in_step_with_the_turns(make, monkeypatch):
    rendered, render = [], Template.render

    def spy(template, sample, messages, **mode):
        rendered.append(len(messages))
        return render(template, sample, messages, **mode)

    monkeypatch.setattr(Template, "render", spy)
    counts = []
    for turn_count in (60, 180):
        rendered.clear()
        kit.chat(kit.stock("qwen3"), max_length=10**6).tree_and_cut(make(turn_count))
        counts.append(sum(rendered))
    assert counts[1] < 3.3 * counts[0]
