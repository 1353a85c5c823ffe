"""Logs that repeat a conversation at every turn, against each of their records tokenised alone."""

import json
import random
import threading
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken

from asyncdflash.data.chat.prompt import by_conversation
from asyncdflash.data.chat.text_encoder import TextEncoder
from asyncdflash.data.formats.causes import FormatCause
from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.io.limits import MAX_MESSAGES
from asyncdflash.data.split.prompts import held_out_text
from asyncdflash.data.store import merging
from asyncdflash.data.store.checking import RecordChecker
from asyncdflash.data.store.preparation import prepare
from asyncdflash.data.store.prepared import DataFault, Index
from asyncdflash.data.store.progress import run_to_end
from asyncdflash.data.store.records_file import StoredRecords, read_samples
from asyncdflash.data.store.tokens import SampleStore, StoreWriter, memory_map
from asyncdflash.data.store.tree import Tokens
from tests.data import kit
from tests.data.traffic import agent_log, as_pairs, log_of, logged, sides, system
from tests.refusals import refused


def prepared(folder, *files, template=kit.CHATML, holds_out=False, data=None, **sections):
    folder.mkdir(exist_ok=True)
    paths = [kit.write(folder / f"{number}.jsonl", file) for number, file in enumerate(files)]
    if not holds_out:
        sections["eval"] = {"path": [kit.write(folder / "other.jsonl", ["Something else?"])]}
    return kit.load(kit.configure(folder, *paths, data=data, **sections), template, context=10**5)


def turns(samples):
    """Count each (prompt, reply) that these samples train."""
    return Counter(
        (sequence.ids[:start].tobytes(), sequence.ids[start:end].tobytes())
        for sample in samples
        for sequence in sample.sequences()
        for start, end in sequence.replies
    )


def each_alone(chat, records):
    samples = [Sample.from_completion(x["request"], x["response"]) for x in records]
    return [sequence for sample in samples for sequence in chat.tokens(sample)]


def prefixes(sequences):
    """Count the nodes of a plain trie."""
    root, count = {}, 0
    for sequence in sequences:
        node = root
        for token in sequence.ids.tolist():
            count += token not in node
            node = node.setdefault(token, {})
    return count


@pytest.mark.parametrize("template", ["chatml", "qwen3", "llama3"])
def test_a_log_in_any_order_and_any_files_trains_what_each_record_was_served(template, tmp_path):
    options = {"thinks": template == "qwen3", "calls": template != "llama3"}
    template = kit.CHATML if template == "chatml" else kit.stock(template)
    records = [x for task in range(3) for x in agent_log(task, 7, **options)]
    records += [logged(records[3]["request"]["messages"], "Done, at the second try."), records[9]]
    corpus = prepared(tmp_path / "a", records, template=template)
    store, census, alone = corpus.samples(None), corpus.census, each_alone(corpus.chat, records)
    assert turns(store) == turns(alone)
    assert census.record_tokens == sum(len(x.ids) for x in alone) > 2.5 * census.tokens
    assert census.unique_tokens == prefixes(alone)
    assert census.trained_tokens == sum(x.mask.sum() for x in alone)
    assert store.depths.max() == max(len(x.ids) for x in alone)
    assert (tmp_path / "a/run/data/ready/tokens.bin").stat().st_size < 4.1 * census.tokens

    random.Random(0).shuffle(records)
    other = prepared(tmp_path / "b", records[:9], records[9:], template=template).samples(None)
    assert sorted(x.ids.tobytes() for x in other) == sorted(x.ids.tobytes() for x in store)


def test_each_conversation_is_one_sample_with_its_small_branches_first(tmp_path):
    records = [x for task in range(3) for x in agent_log(task, 6, thinks=True)]
    corpus = prepared(tmp_path, records, template=kit.stock("qwen3"))
    assert corpus.census.samples == 3
    for task, sample in enumerate(corpus.samples(None)):
        assert len(sample.ids) == prefixes(each_alone(corpus.chat, records[6 * task :][:6]))
        assert sample.branches[:, 1].tolist() == sorted(sample.branches[:, 1].tolist()) != []


@pytest.mark.parametrize("template", ["chatml", "qwen3"])
def test_a_kept_reply_that_later_records_repeat_is_trained_once(template, tmp_path, monkeypatch):
    options = {"template": kit.CHATML if template == "chatml" else kit.stock(template)}
    options["data"] = {"replies": "keep"}
    records = as_pairs(agent_log(0, 12, calls=False))
    whole = prepared(tmp_path / "last", records[-1:], **options).samples(None)
    assert len(turns(whole)) == 12

    calls, turn = [], kit.ChatEncoder.turn
    monkeypatch.setattr(kit.ChatEncoder, "turn", lambda *x: calls.append(1) or turn(*x))
    monkeypatch.setattr("asyncdflash.data.store.intake._THREADS", 1)
    for order in (1, -1):
        store = prepared(tmp_path / str(order), records[::order], **options).samples(None)
        assert (turns(store), len(store)) == (turns(whole), 1)
    assert len(calls) <= 2 * 2 * 12


@settings(max_examples=80, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(*[st.lists(st.integers(0, 1), min_size=n, max_size=n + 5) for n in (0, 2)]),
        max_size=14,
    )
)
def test_any_sequences_are_joined_without_loss(tmp_path_factory, pairs):
    sequences = [
        Tokens(np.array(prompt + reply, np.int32), np.arange(len(prompt + reply)) >= len(prompt))
        for prompt, reply in pairs
    ]
    folder = tmp_path_factory.getbasetemp()
    with (
        pytest.MonkeyPatch.context() as patch,
        (folder / "pool").open("w+b") as pool_file,
        (folder / "trees").open("w+b") as file,
    ):
        for name, value in (("_MIN_FORK", 1), ("_TOKENS_PER_ROUND", 9)):
            patch.setattr(merging, name, value)
        patch.setattr(merging, "_MIN_TOKENS_PER_SEQUENCE", 2)
        pool, writer = merging.SequencePool(pool_file), StoreWriter(file)
        for number, sequence in enumerate(sequences):
            pool.add_tree(sequence, number, lacks_end=False)
        merged = run_to_end(pool.merge(writer, np.zeros(len(sequences), int)))
        index = writer.take_index()
        store = SampleStore([(memory_map(file), index)])
        assert turns(store[number] for number in range(len(store))) == turns(sequences)
        assert merged.unique_tokens == prefixes(sequences)


@pytest.mark.parametrize("order", [1, -1])
def test_records_are_stored_without_what_they_repeat_and_read_back_whole(order, tmp_path):
    records, chat = [*agent_log(0, 40)][::order], kit.chat()
    for record in records:
        request = record["request"]
        sample = Sample.from_completion(request, record["response"])
        record["response"]["prompt_token_ids"] = chat.encode(
            chat.template.prompt(sample, sample.messages[:-1])
        )[0]
    prepared(tmp_path, records)
    ready = tmp_path / "run/data/ready"
    assert (ready / "records.jsonl").stat().st_size < (tmp_path / "0.jsonl").stat().st_size / 8
    wanted = [Sample.from_completion(x["request"], x["response"]) for x in records]
    wanted = [Sample(**json.loads(json.dumps(vars(sample)))) for sample in wanted]
    stored = StoredRecords(ready, Index.load(ready).ends)
    for found in (read_samples(ready), (stored[number] for number in range(40))):
        assert [(x.messages, x.tools, x.prompt_ids) for x in found] == [
            (x.messages, x.tools, x.prompt_ids) for x in wanted
        ]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["<|im_end|>", "</s>", "<|im_", " ", "\n", "the ", "é", "<"])))
def test_cached_parts_give_the_tokenizers_own_ids(parts):
    tokenizer, vocabulary = kit.target()
    text = "".join(parts) * 2 + "x" * 1024
    encoder = TextEncoder(tokenizer, vocabulary.end_ids)
    for (ids,) in (encoder.encode([text]), encoder.encode([text])):
        assert ids.tolist() == tokenizer.encode(text)


def test_a_text_is_not_cut_at_a_token_that_takes_the_space_before_it():
    tokenizer, _ = kit.target.__wrapped__()
    tokenizer.add_tokens([AddedToken("<stop>", lstrip=True, normalized=False)])
    text = "a  <stop>" * 200
    encoder = TextEncoder(tokenizer, [len(tokenizer) - 1])
    assert encoder.encode([text])[0].tolist() == tokenizer.encode(text)


@pytest.mark.parametrize("form", ["log", "requests", "whole"])
def test_turns_of_all_depths_are_held_out_and_their_file_gives_the_same(form, tmp_path):
    logs = [[*agent_log(task, 16)] for task in range(30)]
    records = {
        "log": [x for log in logs for x in log],
        "requests": [x["request"] for log in logs for x in log],
        "whole": [log[-1]["request"] for log in logs],
    }[form]
    corpus = prepared(tmp_path / "a", records, holds_out=True, eval={"limit": 3})
    prompts, chat = corpus.held_out(), corpus.chat
    served = {
        tuple(sequence.ids[~sequence.mask].tolist()): (task, turn)
        for task, log in enumerate(logs)
        for turn, sequence in enumerate(each_alone(chat, log), 1)
    }
    places = [[served[tuple(x.ids)] for x in drawn] for drawn in by_conversation(prompts)]
    assert [len({task for task, _ in drawn}) for drawn in places] == [1, 1, 1]
    assert [turn for drawn in places for _, turn in drawn] == [x.turn for x in prompts]
    assert [[(turn - 1) // 4 for _, turn in drawn] for drawn in places] == [[0, 1, 2, 3]] * 3
    assert (corpus.census.held_out, corpus.census.samples + corpus.census.to_regenerate) == (3, 27)

    (saved := tmp_path / "held-out.jsonl").write_text(held_out_text(prompts))
    again = prepared(tmp_path / "b", records, holds_out=True, eval={"path": [saved], "limit": 3})
    assert [x._replace(source="") for x in again.held_out()] == [
        x._replace(source="") for x in prompts
    ]
    assert again.history.count_trained(prompts) == 0


def test_each_prompt_of_eval_path_is_measured_though_it_repeats_a_question(tmp_path):
    asked = [kit.talk("Q1?"), kit.talk("Q1?"), [*system("Be brief."), *kit.talk("Q1?")]]
    held = {"path": [kit.write(tmp_path / "eval.jsonl", asked)]}
    assert prepared(tmp_path, ["Q2?"], holds_out=True, eval=held).census.held_out == 3


def test_no_turn_is_measured_after_a_reply_that_nobody_wrote(tmp_path):
    records = [{"turns": [f"Q{n}?", "And then?"]} for n in range(20)]
    assert [x.turn for x in prepared(tmp_path, records, holds_out=True).held_out()] == [1, 1]


def test_a_conversation_past_the_limit_on_messages_is_skipped(tmp_path):
    records = [{"messages": kit.talk(*["Go on."] * count)} for count in (3, MAX_MESSAGES + 1)]
    (skipped,) = prepared(tmp_path, records, data={"max_skipped": 0.5}).census.skipped
    assert (skipped.reason, skipped.count) == (FormatCause.TOO_MANY_MESSAGES, 1)


def test_checking_can_be_stopped_while_one_record_takes_long(tmp_path, monkeypatch):
    may_end, check = threading.Event(), RecordChecker.check
    monkeypatch.setattr(RecordChecker, "check", lambda *x: may_end.wait(60) and check(*x))
    settings = kit.configure(tmp_path, kit.write(tmp_path / "a.jsonl", ["Hi?"]))
    work = prepare(settings, *kit.target(), tmp_path / "data")
    try:
        assert next(work) == 0
        work.close()
    finally:
        may_end.set()
    assert not any((tmp_path / "data").iterdir())


def test_a_long_record_is_shown_by_its_first_turns(tmp_path):
    records = as_pairs(agent_log(0, 9, calls=False))[-1:]
    example = prepared(tmp_path, records, data={"replies": "keep"}).example()
    assert [text for text, is_trained in example if is_trained] == [
        f"Step {turn} of 0.<|im_end|>" for turn in range(3)
    ]
    assert "further turns" in example[-1][0]


def served_by(model, numbers, answered_by=None):
    for record in (x for number in numbers for x in log_of(f"Q{number}?")):
        record["request"]["model"] = model
        record["response"]["model"] = answered_by
        yield record


@pytest.mark.parametrize(
    ("names", "data", "kept", "regenerated"),
    [
        (["alias"], {}, 3, 0),
        (["org/Tiny-FP8", "gpt"], {}, 3, 4),
        (["alias", "gpt"], {}, 0, 7),
        (["alias", "gpt"], {"served_model": "alias"}, 3, 0),
        (["alias", "gpt"], {"replies": "keep"}, 7, 0),
    ],
)
def test_another_models_replies_are_kept_only_on_demand(names, data, kept, regenerated, tmp_path):
    files = [[*served_by(name, range(3 * n, 3 + 4 * n))] for n, name in enumerate(names)]
    corpus = prepared(tmp_path, *files, data=data)
    assert (corpus.census.samples, corpus.census.to_regenerate) == (kept, regenerated)
    assert dict(corpus.census.models) == dict(zip(names, (3, 4), strict=False))
    assert any("gpt (4)" in notice for notice in corpus.notices) == (len(names) > 1)


def test_the_model_that_answered_counts_and_an_unknown_name_is_refused(tmp_path):
    records = [*served_by("tiny", range(3), "tiny"), *served_by("tiny", range(3, 7), "fallback")]
    for name, counts in ((None, (3, 4)), ("tiny", (3, 4)), ("fallback", (4, 0))):
        census = prepared(tmp_path, records, data={"served_model": name}).census
        assert (census.samples, census.to_regenerate) == counts
    with refused("data.served_model", DataFault.UNKNOWN_MODEL, ["fallback (4)", "tiny (3)"]):
        prepared(tmp_path, records, data={"served_model": "tinny"})


def unanswered(records):
    return [{"request": record["request"]} for record in records]


def unrebuildable(records):
    for record in records:
        record["response"]["usage"] = {"completion_tokens": 900}
        yield record


@pytest.mark.parametrize(
    ("records", "data", "counts"),
    [
        ([*unanswered(served_by("tiny", range(5))), *served_by("gpt", range(5, 9))], {}, (0, 9)),
        ([*served_by("tiny", range(5), "gpt")], {"served_model": "tiny"}, (0, 5)),
        ([*served_by(None, range(5)), *served_by("gpt", range(5, 9))], {}, (0, 9)),
        ([*served_by("tiny", range(5)), *unrebuildable(served_by("o3", range(5, 9)))], {}, (5, 4)),
        ([*served_by("org/tiny", range(5), "tiny")], {}, (5, 0)),
        (
            [*served_by("prod", range(5), "ft"), *served_by("prod", [5], "gpt")],
            {"served_model": "ft"},
            (5, 0),
        ),
    ],
)
def test_any_sign_of_a_second_model_counts(records, data, counts, tmp_path):
    census = prepared(tmp_path, records, data=data).census
    assert (census.samples, census.to_regenerate, census.skipped) == (*counts, ())


@pytest.mark.parametrize(("name", "is_told"), [("gpt", True), ("org/tiny", False)])
def test_a_sole_name_is_told_unless_it_spells_the_target(name, is_told, tmp_path):
    notices = prepared(tmp_path, [*served_by(name, range(3))]).notices
    assert [name in notice for notice in notices] == [True] * is_told


def test_eval_path_keeps_all_its_questions_from_training_whatever_its_model(tmp_path):
    asked = {"messages": kit.talk("Q1?", "Yes.", "Q2?"), "model": "vicuna"}
    held = {"path": [kit.write(tmp_path / "eval.jsonl", [asked])]}
    records, data = [*served_by("prod", range(4))], {"served_model": "prod"}
    corpus = prepared(tmp_path, records, holds_out=True, data=data, eval=held)
    assert sides(corpus) == ({1, 2}, {0, 3})


@pytest.mark.parametrize("template", ["chatml", "qwen3"])
def test_a_conversation_that_is_there_twice_is_trained_twice(template, tmp_path):
    template = kit.CHATML if template == "chatml" else kit.stock(template)
    records = as_pairs(agent_log(0, 3, calls=False))[-1:]
    once, twice = (
        turns(
            prepared(tmp_path, n * records, template=template, data={"replies": "keep"}).samples(
                None
            )
        )
        for n in (1, 2)
    )
    assert twice == once + once
