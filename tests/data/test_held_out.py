"""A run's held-out.jsonl, read back as eval.path; and what eval takes of the data."""

from collections import Counter
from pathlib import Path

import pytest

from asyncdflash.data.split.history import History
from asyncdflash.data.split.prompts import held_out_text
from asyncdflash.data.store.earlier_runs import run_history
from asyncdflash.data.store.evaluation import eval_prompts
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
def test_the_file_gives_the_same_prompts_and_keeps_them_from_training(shape, tmp_path):
    data = kit.write(tmp_path / "data.jsonl", [SHAPES[shape](f"Ask {n}") for n in range(10, 40)])
    first = kit.load(kit.configure(tmp_path / "first", data))
    (saved := tmp_path / "held-out.jsonl").write_text(held_out_text(first.held_out()))
    second = kit.load(kit.configure(tmp_path / "second", data, eval={"path": [saved]}))
    assert len(first.held_out()) == (6 if shape == "chat" else 3)
    assert [x.ids for x in second.held_out()] == [x.ids for x in first.held_out()]
    assert second.census.samples + second.census.to_regenerate == 27


def files(folder, **counts):
    return [
        kit.write(folder / f"{name}.jsonl", [{"prompt": f"{name} {n}"} for n in range(count)])
        for name, count in counts.items()
    ]


def measured(settings, history):
    notices = []
    prompts = eval_prompts(settings, *kit.target(), history, notices.append)
    return prompts, Counter(Path(x.source).stem for x in prompts), notices


def test_eval_spreads_its_limit_over_what_a_drafter_was_not_trained_on(tmp_path):
    old, *new = files(tmp_path, old=100, large=200, small=2)
    run = kit.configure(tmp_path, old, eval={"limit": 3})
    held, history = kit.load(run).held_out(), run_history(run.output)
    assert measured(run, history)[0] == held
    settings = kit.configure(tmp_path, old, *new, eval={"limit": 10})
    prompts, counts, notices = measured(settings, history)
    assert (counts, notices) == ({"old": 3, "large": 5, "small": 2}, [])
    assert history.count_trained(prompts) == 0


def test_without_a_record_eval_keeps_to_the_split_but_for_a_file_that_it_misses(tmp_path):
    settings = kit.configure(tmp_path, *files(tmp_path, large=200, small=2), eval={"limit": 4})
    held = kit.load(settings).held_out()
    prompts, counts, (notice,) = measured(settings, History(unknown=("theirs",)))
    assert counts == {"large": 3, "small": 1}
    assert prompts[:3] == held[:3]
    assert "1 of the 4 prompts are not among those" in notice
