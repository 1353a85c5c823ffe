"""A run's held-out.jsonl, read back as eval.path."""

import pytest

from asyncdflash.data.split import held_out_text
from tests.data import kit

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {}}}]
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}


def logged(text):
    call = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    messages = [*kit.talk(text), call, {"role": "tool", "tool_call_id": "1", "content": "seen"}]
    reply = {"message": {"role": "assistant", "content": "Done."}, "finish_reason": "stop"}
    return {"request": {"messages": messages, "tools": TOOLS}, "response": {"choices": [reply]}}


SHAPES = {
    "prompt": lambda text: {"prompt": f"{text} \u2028 \u00e9\n", "system": "Be brief."},
    "chat": lambda text: {"messages": kit.talk(text, "One.", "And?", "Two.")},
    "arguments": lambda text: {"messages": kit.talk(text), "chat_template_kwargs": {"hint": "So"}},
    "prefilled": lambda text: {"messages": kit.talk(text, "Well"), "continue_final_message": True},
    "log": logged,
    "text": lambda text: {"text": f"{text} and a good deal more, which goes on for a while"},
    "tokens": lambda text: {"input_ids": [*text.encode(), 7, 8, 9], "loss_mask": [0] * 6 + [1] * 3},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_it_gives_the_same_prompts_and_keeps_them_from_training(shape, tmp_path):
    data = kit.write(tmp_path / "data.jsonl", [SHAPES[shape](f"Ask {n}") for n in range(10, 40)])
    first = kit.load(kit.configure(tmp_path / "first", data))
    (saved := tmp_path / "held-out.jsonl").write_text(held_out_text(first.held_out()))
    second = kit.load(kit.configure(tmp_path / "second", data, eval={"path": [saved]}))
    assert len(first.held_out()) == 3
    assert [x.ids for x in second.held_out()] == [x.ids for x in first.held_out()]
    assert second.census.samples + second.census.to_regenerate == 27
