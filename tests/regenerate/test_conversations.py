"""A conversation that was logged again at every turn is regenerated once."""

import json
import random

import pytest

from asyncdflash.engine.engine import Engine
from asyncdflash.events import Evaluated, Generated
from tests import tiny
from tests.data.kit import CHATML, configure, load, stock, talk, write
from tests.data.test_conversations import each_alone, turns
from tests.data.test_state import as_first_released
from tests.data.traffic import agent_log, system
from tests.regenerate.test_replies import Scribe, run

pytestmark = pytest.mark.anyio
CONTEXT = 10**5


def job(folder, records, **data):
    held = {"path": [write(folder / "held.jsonl", ["Another?"])]}
    return configure(folder, write(folder / "log.jsonl", records), data=data, eval=held)


@pytest.mark.parametrize("form", ["requests", "log"])
async def test_each_request_of_an_agent_gets_one_reply_after_its_own_prompt(form, tmp_path):
    log = [*agent_log(0, 40)]
    log.append(log[7])  # A retry.
    records = random.Random(0).sample(log, len(log))
    if form == "requests":
        records = [record["request"] for record in records]
    settings = job(tmp_path, records, replies="regenerate")
    report, store, _ = await run(settings, scribe := Scribe(), context=CONTEXT)
    chat = load(settings, context=CONTEXT).chat
    wanted = sorted(prompt for prompt, _ in turns(each_alone(chat, log)).elements())
    assert sorted(prompt for prompt, _ in turns(store).elements()) == wanted
    assert (len(scribe.calls), report.conversations, len(store)) == (41, 1, 1)
    (line,) = map(json.loads, report.replies.read_text().splitlines())
    assert sum(len(x["input_ids"]) for x in line["samples"]) < 1.2 * store.depths[0]

    (tmp_path / "next").mkdir()
    as_data = load(job(tmp_path / "next", [line]), context=CONTEXT)
    assert turns(as_data.samples(None)) == turns(store)


@pytest.mark.parametrize("template", ["chatml", "qwen3"])
async def test_a_chats_requests_are_regenerated_as_its_last_one_alone(template, tmp_path):
    form = "{}" if template == "chatml" else "<think>\nHm.\n</think>\n\n{}"
    template = CHATML if template == "chatml" else stock(template)
    requests = [record["request"] for record in agent_log(0, 40, calls=False)]
    results = []
    for name, records in (("all", requests), ("last", requests[-1:])):
        (tmp_path / name).mkdir()
        scribe = Scribe(template, form)
        _, store, _ = await run(
            job(tmp_path / name, records), scribe, template=template, context=CONTEXT
        )
        results.append((len(scribe.calls), len(store), store.digest))
    assert results[0] == results[1] == (40, 1, results[0][2])


async def test_requests_that_end_with_a_passing_note_do_not_repeat_their_history(tmp_path):
    requests = [record["request"]["messages"] for record in agent_log(0, 30, calls=False)]
    records = [{"messages": [*messages, *talk("Be brief.")]} for messages in requests]
    await run(job(tmp_path, records), scribe := Scribe(), context=CONTEXT)
    assert len(scribe.calls) == 30 + 29


async def test_each_turn_follows_the_one_before_while_that_keeps_its_cache(tmp_path, monkeypatch):
    seen, add = [], Scribe.add

    def spy(scribe, requests):
        seen.extend(
            (x, x.keeps_cache, x.follows, x.follows and x.follows.keeps_cache) for x in requests
        )
        add(scribe, requests)

    monkeypatch.setattr(Scribe, "add", spy)
    await run(job(tmp_path, [{"turns": ["One?", "Two?", "Three?"]}]), Scribe())
    (first, *_), (second, *_), _ = seen
    assert [facts for _, *facts in seen] == [
        [True, None, None],
        [True, first, True],
        [False, second, True],
    ]
    assert not first.keeps_cache


async def test_a_run_of_an_earlier_format_resumes_on_sequences_of_their_own(tmp_path):
    template = stock("qwen3")
    settings = job(tmp_path, [[*agent_log(0, 5, calls=False)][-1]["request"]])
    scribe = Scribe(template, "<think>\nHm.\n</think>\n\n{}")
    report, store, _ = await run(settings, scribe, template=template, context=CONTEXT)
    manifest = settings.output / "data/ready/manifest.json"
    as_first_released(manifest.parent)
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"context": CONTEXT}))
    earlier = load(settings, template, frozen=True, context=CONTEXT)
    sequences = earlier.samples(report.replies)
    assert (len(store), len(sequences), earlier.chat.max_length) == (1, 5, 16_384)
    assert turns(sequences) == turns(store)


async def test_a_run_on_requests_reuses_the_cache_and_measures_later_turns(
    make_settings, tmp_path, monkeypatch
):
    records = []
    for task in range(20):
        texts = [" ".join(random.Random(9 * task + n).choices(tiny.WORDS, k=12)) for n in range(7)]
        records += [{"messages": talk(*texts[:count])} for count in (1, 3, 5, 7)]
    prefilled, plan = [], Engine._plan_prefill_passes

    def spy(engine, spans):
        prefilled.extend(span for span in spans.values() if type(engine) is Engine)
        return plan(engine, spans)

    monkeypatch.setattr(Engine, "_plan_prefill_passes", spy)
    data = {"path": [write(tmp_path / "log.jsonl", records)], "max_length": 200}
    settings = make_settings(data=data, train={"steps": 1, "batch_tokens": 200})
    events = await tiny.run(settings)
    assert tiny.of(Generated, events)[0].conversations == 18
    assert sum(span.start > 0 for span in prefilled) == 18 * 3
    (result,) = tiny.of(Evaluated, events)
    assert (result.conversations, [x.turn for x in result.by_prompt]) == (2, [1, 2, 3, 4] * 2)
    assert list(result.acceptance_by_turn) == ["1", "2-3", "4-7"]
    assert "8 prompts of 2 conversations" in result.report.read_text()


def changing_log(change):
    """Ten requests, each with its time in the system prompt, or with only the latest turns."""
    log = [*agent_log(0, 10, calls="calls" in change)]
    for turn, record in enumerate(log):
        first, *messages = record["request"]["messages"]
        if change == "window":
            messages = messages[-7:]
        else:
            first = first | {"content": f"It is 10:00:{turn:02}. {first['content']}"}
        record["request"]["messages"] = [first, *messages]
    return log


@pytest.mark.parametrize("change", ["time", "time and calls", "window"])
async def test_a_history_that_changes_with_each_request_is_not_repeated(change, tmp_path):
    log = changing_log(change)
    settings = job(tmp_path, [record["request"] for record in log])
    _, store, _ = await run(settings, scribe := Scribe(), context=CONTEXT)
    assert len(scribe.calls) == turns(store).total() == 10
    # A window's first four requests extend one another, and so follow the new replies.
    alone = log[4:] if change == "window" else log
    served = turns(each_alone(load(settings, context=CONTEXT).chat, alone))
    assert {prompt for prompt, _ in served} <= {prompt for prompt, _ in turns(store)}


@pytest.mark.parametrize("change", ["time", "window"])
async def test_turns_whose_own_requests_are_not_in_the_log_are_regenerated_too(change, tmp_path):
    records = [record["request"] for record in changing_log(change)[1::2]]
    await run(job(tmp_path, records), scribe := Scribe(), context=CONTEXT)
    assert len(scribe.calls) == 10


@pytest.mark.parametrize(
    ("chats", "reply_count"),
    [
        (2 * [talk("Q1?", *3 * ["Done.", "Go on."])], 2 * 4),
        ([talk("Q1?", "Done.", "Why?"), [*system("Be a pirate."), *talk("Q1?")]], 2 + 1),
    ],
    ids=["a retry", "another system prompt"],
)
async def test_a_request_does_not_stand_for_another_turn_in_its_words(chats, reply_count, tmp_path):
    records = [{"messages": messages} for messages in chats]
    await run(job(tmp_path, records), scribe := Scribe(), context=CONTEXT)
    assert len(scribe.calls) == reply_count


async def test_a_conversation_has_room_for_replies_far_longer_than_its_own(tmp_path):
    records = [{"messages": talk(*(f"{n}?" for n in range(59)))}]
    scribe = Scribe(form="{} " + " ".join(map(str, range(220))))
    report, store, _ = await run(job(tmp_path, records), scribe, context=CONTEXT)
    assert (report.cut, turns(store).total()) == (0, 30) and store.depths[0] > 20_000
