"""The check after the target has written its prompts goes on from the first one."""

import shutil

import pytest

from asyncdflash.data.store.checking import RecordChecker
from asyncdflash.data.store.corpus import Corpus
from asyncdflash.data.store.journal import prompt_journal
from asyncdflash.data.store.preparation import prepare
from asyncdflash.data.store.reading import FirstReading
from tests.data.kit import configure, contents, load, talk, target, write

LONG = "A long question. " * 70
PROMPTS = ["Question 3", "continue", "", LONG, *(f"Own question {n}" for n in range(20))]


def records():
    """Prompts, kept replies, shared turns, stock turns, a long line and an unusable record."""

    def logged(*texts):
        reply = {"message": talk("", texts[-1])[1], "finish_reason": "stop"}
        return {"request": {"messages": talk(*texts[:-1])}, "response": {"choices": [reply]}}

    return [
        *({"prompt": f"Question {n}"} for n in range(30)),
        *(logged(f"Topic {n}", f"On {n}") for n in range(12)),
        *(logged(f"Topic {n}", f"On {n}", "continue", f"More on {n}") for n in range(12)),
        {"prompt": LONG},
        {"messages": []},
    ]


@pytest.mark.parametrize(
    ("given", "grows", "has_eval"),
    [(56, False, False), (56, False, True), (56, True, False), (0, False, False)],
)
def test_only_the_prompts_are_checked_and_the_files_equal_those_of_one_reading(
    tmp_path, monkeypatch, given, grows, has_eval
):
    paths = [write(tmp_path / "data.jsonl", records())] if given else []
    held_out = [str(write(tmp_path / "eval.jsonl", [{"prompt": "Own question 1"}]))] * has_eval
    data = {"self_prompts": len(PROMPTS), "max_length": 2000}
    settings = configure(tmp_path, *paths, data=data, eval={"path": held_out})
    folder, first_reading = settings.output / "data", FirstReading()
    list(prepare(settings, *target(), folder, first_reading=first_reading))
    corpus = Corpus(settings, *target(), folder, first_reading)
    prompt_journal(settings, corpus.chat).append(enumerate({"prompt": x} for x in PROMPTS))
    if grows:
        write(paths[0], [*records(), {"prompt": "A late question"}])

    checked, check = [], RecordChecker.check
    monkeypatch.setattr(RecordChecker, "check", lambda *args: checked.append(1) or check(*args))
    list(corpus.refresh())
    assert len(checked) == len(PROMPTS) - 1 + grows * (given + 1)

    continued = contents(folder / "ready")
    shutil.rmtree(folder)
    census = load(settings).census
    assert contents(folder / "ready") == continued
    assert (bool(census.samples), bool(census.skipped)) == (bool(given), bool(given))
