import json
import threading

import numpy as np
import pytest

from asyncdflash.data.chat.causes import ChatCause
from asyncdflash.data.formats.causes import FormatCause
from asyncdflash.data.io.causes import ReadCause
from asyncdflash.data.store.evaluation import eval_prompts
from asyncdflash.data.store.preparation import prepare
from asyncdflash.data.store.prepared import DataFault
from asyncdflash.errors import InputError
from tests.data.kit import CHATML, configure, load, talk, target, write
from tests.refusals import refused

KEEP = {"replies": "keep"}


def chats(count, start=0):
    return [{"messages": talk(f"Question {i}?", f"Answer {i}.")} for i in range(start, count)]


def logged(*texts):
    *asked, reply = talk(*texts)
    return {"request": {"messages": asked}, "response": {"choices": [{"message": reply}]}}


def texts(samples):
    return [target()[0].decode(getattr(sample, "ids", sample)) for sample in samples]


def trained(corpus):
    return texts(corpus.samples(None))


def questions(texts):
    return {text.split("\n")[1].split("?")[0].lower().strip() for text in texts}


def test_the_census_counts_what_the_store_holds(tmp_path):
    records = [*chats(40), {"messages": talk("Long?", "word " * 50)}]
    path = write(tmp_path / "a.jsonl", records)
    corpus = load(configure(tmp_path, path, data=KEEP | {"max_length": 60}))
    store, census = corpus.samples(None), corpus.census
    assert (census.records, census.samples, census.held_out, census.cut) == (41, 37, 4, 1)
    assert store.lengths.tolist() == [len(sample.ids) for sample in store]
    assert census.tokens == store.lengths.sum()
    assert census.trained_tokens == sum(sample.mask.sum() for sample in store)
    assert (store[0].ids.dtype, store[-1].mask.dtype) == (np.int32, bool)
    assert [run for run in corpus.example() if run[1]] == [("Answer 0.<|im_end|>", True)]


def test_unusable_records_are_counted_by_cause_with_their_places(tmp_path):
    failed = {"request": {"messages": talk("Hi")}, "response": {"error": "busy"}}
    foreign = {"input_ids": [1, 2, 10**6], "loss_mask": [0, 1, 1]}
    path = write(tmp_path / "a.jsonl", [*chats(6), failed, foreign, failed])
    path.write_text(path.read_text() + '{"request": {"mess')
    skipped = load(configure(tmp_path, path, data={"max_skipped": 0.4})).census.skipped
    assert [(s.reason, s.count, s.places) for s in skipped] == [
        (FormatCause.FAILED_REQUEST, 2, (f"{path}:7", f"{path}:9")),
        (ChatCause.UNKNOWN_TOKEN, 1, (f"{path}:8",)),
        (ReadCause.NOT_JSON, 1, (f"{path}:10",)),
    ]
    with refused("data.path", DataFault.TOO_MANY_UNUSABLE, ["4 of 10", "data.max_skipped"]):
        load(configure(tmp_path, path, data={"max_skipped": 0.39}))


def test_no_trainable_token_is_an_error_whatever_may_be_skipped(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"input_ids": [1, 2, 3], "loss_mask": [0, 0, 0]}])
    with refused("data.path", DataFault.TOO_MANY_UNUSABLE, [ChatCause.NO_REPLY]):
        load(configure(tmp_path, path, data={"max_skipped": 1}))


def test_no_data_names_both_settings(tmp_path):
    with refused(cause=DataFault.NO_DATA, naming=["data.path", "data.self_prompts"]):
        load(configure(tmp_path))


def test_held_out_conversations_never_reach_training_in_any_guise(tmp_path):
    again = [{"prompt": f" QUESTION {i}?", "completion": "Another."} for i in range(50)]
    log = [logged(f"Question {i}?", "Yes.", "Sure?", "Quite.") for i in range(50)]
    path = write(tmp_path / "a.jsonl", chats(50) + again + log)
    corpus = load(configure(tmp_path, path, data=KEEP))
    held, rest = questions(texts(x.ids for x in corpus.held_out())), questions(trained(corpus))
    assert (len(held), len(rest), held & rest) == (5, 45, set())
    assert all(
        text.endswith("?<|im_end|>\n<|im_start|>assistant\n")
        for text in texts(x.ids for x in corpus.held_out())
    )


def test_the_split_ignores_order_and_is_the_one_that_eval_makes(tmp_path):
    forward = configure(tmp_path, write(tmp_path / "a.jsonl", chats(90)), eval={"limit": 4})
    backward = configure(tmp_path, write(tmp_path / "b.jsonl", chats(90)[::-1]), eval={"limit": 4})
    assert len(load(forward).held_out()) == 4
    made = eval_prompts(backward, *target())
    assert [x.ids for x in load(forward).held_out()] == [x.ids for x in made]
    assert {x.source for x in made} == {str(tmp_path / "b.jsonl")}


def test_a_common_opening_is_not_held_out(tmp_path):
    greetings = [{"messages": talk("Hi", "Hello.", f"{i}?", "No.")} for i in range(30)]
    corpus = load(configure(tmp_path, write(tmp_path / "a.jsonl", greetings + chats(2)), data=KEEP))
    assert (corpus.census.held_out, corpus.census.samples) == (3, 29)
    assert not any(text.count("user") == 1 and "Hi" in text for text in texts(corpus.held_out()))


def test_one_conversation_can_be_checked_but_not_trained_on(tmp_path):
    corpus = load(configure(tmp_path, write(tmp_path / "a.jsonl", chats(1)), data=KEEP))
    assert len(corpus.held_out()) == 1
    with refused(cause=DataFault.ALL_HELD_OUT, naming=["eval.path"]):
        corpus.samples(None)


def test_an_unusable_line_of_eval_path_is_named(tmp_path):
    held = write(tmp_path / "e.jsonl", chats(30, 10))
    held.write_text(held.read_text().replace("\n", ",\n", 1))
    settings = configure(tmp_path, write(tmp_path / "a.jsonl", chats(10)), eval={"path": [held]})
    warnings = []
    eval_prompts(settings, *target(), warn=warnings.append)
    assert warnings == load(settings).notices
    assert f"{held}:1 (1 x {ReadCause.NOT_JSON})" in warnings[0]


def test_no_prompt_of_eval_path_reaches_training(tmp_path):
    held = {"path": [str(write(tmp_path / "e.jsonl", chats(10, 5)))], "limit": 2}
    settings = configure(tmp_path, write(tmp_path / "a.jsonl", chats(10)), data=KEEP, eval=held)
    corpus = load(settings)
    assert questions(texts(x.ids for x in corpus.held_out())) == {"question 5", "question 6"}
    assert questions(trained(corpus)) == {f"question {i}" for i in range(5)}
    assert eval_prompts(settings, *target()) == corpus.held_out()
    with refused(cause=DataFault.ALL_HELD_OUT, naming=["eval.path", "data.path"]):
        load(configure(tmp_path, tmp_path / "e.jsonl", eval=held))


def test_a_preparation_is_reused_until_something_changes(tmp_path):
    path = write(tmp_path / "a.jsonl", chats(20))
    settings = configure(tmp_path, path, data=KEEP)
    digest = load(settings).samples(None).digest
    assert not [*prepare(settings, *target(), settings.output / "data")]
    write(path, chats(30))
    assert load(settings, frozen=True).samples(None).digest == digest
    assert load(settings).census.records == 30
    assert "!<|im_start|>" in trained(load(settings, "!" + CHATML))[0]
    assert load(configure(tmp_path, path, data=KEEP | {"limit": 20})).samples(None).digest == digest


def test_a_frozen_preparation_outlives_its_files(tmp_path):
    settings = configure(tmp_path, path := write(tmp_path / "a.jsonl", chats(20)))
    census = load(settings).census
    path.unlink()
    assert load(settings, frozen=True).census == census


def test_an_interrupted_or_failed_preparation_leaves_the_last_one_and_no_thread(tmp_path):
    settings = configure(tmp_path, path := write(tmp_path / "a.jsonl", chats(20)))
    folder, census, threads = settings.output / "data", load(settings).census, threading.enumerate()
    write(path, chats(5000))
    work = prepare(settings, *target(), folder)
    assert next(work) < 5000
    work.close()
    path.write_text("broken")
    with pytest.raises(InputError):
        load(settings)
    assert set(threading.enumerate()) <= set(threads)
    assert [entry.name for entry in folder.iterdir()] == ["ready"]
    assert load(settings, frozen=True).census == census


def test_a_dump_never_overwrites_the_data(tmp_path):
    corpus = load(configure(tmp_path, path := write(tmp_path / "a.jsonl", chats(2))))
    with refused(naming=["--dump", path]):
        corpus.dump(path)
    assert [*map(json.loads, path.read_text().splitlines())] == chats(2)


def test_lengths_are_bounded_before_any_reply_is_written(tmp_path):
    held = {"path": [str(write(tmp_path / "e.jsonl", ["Held out?"]))]}

    def bounds(records, limit, **data):
        path = write(tmp_path / "a.jsonl", records)
        corpus = load(configure(tmp_path, path, data={"max_length": 100, **data}, eval=held))
        return corpus.length_bounds(limit)

    tokenizer = target()[0]
    asked = len(tokenizer.apply_chat_template(talk("Hi"), add_generation_prompt=True)["input_ids"])
    ready = {"input_ids": [7] * 50, "loss_mask": [0] * 40 + [1] * 10}
    assert bounds([ready], 9) == (50, 0.2)
    assert bounds([ready, "Hi"], 9) == (50, 19 / (59 + asked))
    assert bounds(["Hi"], 60) == (asked + 60, 60 / (asked + 60))
    assert bounds(["Hi"], 500) == (100, 1 - asked / 100)
    assert bounds([{"turns": ["Hi", "And?"]}], 9)[0] == 100
    assert bounds(["Hi"], 9, self_prompts=3)[0] == 100
