import json
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import pytest

from asyncdflash.data.store.journal import JournalFault
from asyncdflash.events import Notice, Progress
from asyncdflash.regenerate.local import EngineWriter, LocalWriters
from asyncdflash.regenerate.replies import regenerate
from asyncdflash.remote.generate_server import connect_generate_server
from asyncdflash.runtime.executor import ExecutorStack, start_executor
from asyncdflash.runtime.watchdog import Watchdog
from asyncdflash.storage.migrations.replies import FORMAT
from asyncdflash.target.generation import GenerationDefaults
from asyncdflash.target.identity import IdentityPart
from tests.data.kit import CHATML, configure, load, runs, stock, talk, target, write
from tests.refusals import refused

pytestmark = pytest.mark.anyio

GREEDY = GenerationDefaults()


class Scribe:
    """An engine with two requests in flight, whose replies follow from their seeds."""

    num_running = 2

    def __init__(self, template=CHATML, form="{}", fail_at=None):
        self.tokenizer = target(template)[0]
        self.form, self.fail_at, self.calls, self.waiting = form, fail_at, [], []

    @property
    def idle(self):
        return not self.waiting

    def add(self, requests):
        self.waiting += requests

    def step(self):
        if len(self.calls) == self.fail_at:
            raise MemoryError
        batch, self.waiting = self.waiting[:2], self.waiting[2:]
        for request in batch:
            self.calls.append((self.tokenizer.decode(request.prompt), self.temperature))
            assert request.append_tokens(self.words(request.seed))
        return batch

    def words(self, seed):
        return self.tokenizer.encode(self.form.format(f"Word {seed % 10**6}") + "<|im_end|>")


async def run(settings, *scribes, template=CHATML, context=0, generation=GREEDY):
    """The report, the store and the events. Without scribes, loading the target is an error."""

    @asynccontextmanager
    async def open_writers(sequences, length, temperature, mean_length):
        assert scribes
        async with ExecutorStack(Watchdog()) as stack:
            executors = await stack.start("target", ["cpu"] * len(scribes))
            for scribe in scribes:
                scribe.temperature = temperature
            yield list(map(EngineWriter, executors, scribes))

    corpus = load(settings, template, context=context)
    events = []
    writers = LocalWriters(SimpleNamespace(spec=SimpleNamespace(generation=generation)), "eager")
    writers.open = open_writers
    async with start_executor("data") as data:
        connect = partial(connect_generate_server, settings, data, events.append)
        report = await regenerate(
            settings,
            corpus,
            data,
            writers,
            events.append,
            connect_server=connect if settings.generate.server else None,
        )
    return report, corpus.samples(report.replies), events


def prompts(folder, count=20):
    return write(folder / "prompts.jsonl", [f"Question {i}?" for i in range(count)])


async def alone(folder, record, scribe, template=CHATML, **sections):
    """The samples that one record becomes, as text."""
    held = {"path": [str(prompts(folder))]}
    settings = configure(folder, write(folder / "a.jsonl", [record]), eval=held, **sections)
    _, store, _ = await run(settings, scribe, template=template)
    return [runs(load(settings, template).chat, sample) for sample in store]


async def test_the_result_is_the_same_on_any_number_of_writers(tmp_path):
    path = prompts(tmp_path, 200)
    report, one, events = await run(configure(tmp_path / "1", path), Scribe())
    _, two, _ = await run(configure(tmp_path / "2", path), *(pair := [Scribe(), Scribe()]))
    assert all(scribe.calls for scribe in pair)
    _, reseeded, _ = await run(configure(tmp_path / "3", path, train={"seed": 1}), Scribe())
    assert one.digest == two.digest != reseeded.digest
    assert (report.conversations, report.written, len(one)) == (180, 180, 180)
    assert report.tokens == sum(sample.mask.sum() for sample in one)
    counts = {"done": 180, "total": 180, "tokens": report.tokens}
    assert events[-1] == Progress(stage="generate", unit="replies", **counts)
    assert [event.done for event in events] == sorted(event.done for event in events)


async def test_a_file_torn_anywhere_is_completed_to_the_same_bytes(tmp_path):
    settings = configure(tmp_path, prompts(tmp_path))
    report, _, _ = await run(settings, Scribe())
    whole = report.replies.read_bytes()
    for size in [0, 5, whole.index(b"\n") + 1, len(whole) // 2, len(whole) - 2, len(whole) - 1]:
        report.replies.write_bytes(whole[:size])
        again, _, _ = await run(settings, scribe := Scribe())
        assert report.replies.read_bytes() == whole
        assert again.written == 18 - whole[: size + 1].count(b"\n")  # A newline may be lost.
        assert len(scribe.calls) == again.written
    assert (await run(settings))[0].written == 0


async def test_a_writers_error_arrives_as_itself_and_loses_only_what_is_in_flight(tmp_path):
    settings = configure(tmp_path, prompts(tmp_path))
    with pytest.raises(MemoryError):
        await run(settings, Scribe(fail_at=8))
    assert (await run(settings, Scribe()))[0].written == 10


async def test_more_data_reuses_the_replies_that_exist(tmp_path):
    path = prompts(tmp_path, 40)
    first, _, _ = await run(configure(tmp_path, path, data={"limit": 20}), Scribe())
    before = first.replies.read_bytes()
    second, store, _ = await run(configure(tmp_path, path), Scribe())
    assert second.replies.read_bytes().startswith(before)
    assert len(store) == 36
    assert second.written <= 36 - 18 + 4  # A few of the first may now be held out.


async def test_each_copy_of_a_prompt_gets_its_own_reply(tmp_path):
    path = write(tmp_path / "a.jsonl", ["Again?"] * 5 + ["Held out?"])
    _, store, _ = await run(configure(tmp_path, path), Scribe())
    assert len({sample.ids.tobytes() for sample in store}) == 5


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"target": {"model": "other"}}, "target.model"),
        ({"generate": {"temperature": 0.5}}, "generate.temperature"),
        ({"generate": {"max_new_tokens": 9}}, "generate.max_new_tokens"),
        ({"data": {"template_args": {"hint": "So:"}}}, "data.template_args"),
    ],
)
async def test_replies_of_other_settings_are_neither_used_nor_lost(tmp_path, change, name):
    path = prompts(tmp_path)
    report, _, _ = await run(configure(tmp_path, path), Scribe())
    before = report.replies.read_bytes()
    cause = IdentityPart(name) if name == "target.model" else JournalFault.SETTING_CHANGED
    with refused(cause=cause, naming=[name, report.replies]):
        await run(configure(tmp_path, path, **change), Scribe())
    assert report.replies.read_bytes() == before


async def test_another_seed_reuses_the_replies_and_says_so(tmp_path):
    path = prompts(tmp_path)
    await run(configure(tmp_path, path), Scribe())
    _, _, events = await run(configure(tmp_path, path, train={"seed": 1}))
    assert any(isinstance(event, Notice) and "train.seed" in event.message for event in events)


@pytest.mark.parametrize("content", ['{"prompt": "Mine"}', '{"prompt": "Mine"}\n'])
async def test_a_foreign_file_of_that_name_is_left_alone(tmp_path, content):
    settings = configure(tmp_path, prompts(tmp_path))
    settings.output.mkdir()
    (file := settings.output / "replies.jsonl").write_text(content)
    with refused(cause=JournalFault.FOREIGN_LINE, naming=["replies.jsonl:1"]):
        await run(settings, Scribe())
    assert file.read_text() == content


async def test_the_file_is_data_and_keeps_ids_as_generated(tmp_path):
    class Speller(Scribe):
        def words(self, seed):
            return self.tokenizer.convert_tokens_to_ids([*"the", "<|im_end|>"])

    report, store, _ = await run(configure(tmp_path, prompts(tmp_path)), Speller())
    _, again, _ = await run(configure(tmp_path / "again", report.replies))
    assert len(target()[0].encode("the")) < 3 == store[0].mask.sum() - 1
    assert len(again) == 17
    assert {s.ids.tobytes() for s in again} < {s.ids.tobytes() for s in store}
    other = load(configure(tmp_path / "other", report.replies), stock("llama3"))
    assert (other.census.samples, other.census.to_regenerate) == (0, 17)


async def test_every_turn_is_rewritten_in_order_and_sees_the_new_history(tmp_path):
    scribe = Scribe()
    [text] = await alone(tmp_path, {"messages": talk("One?", "Old.", "Two?")}, scribe)
    first = text.split("«")[1].split("»")[0]
    assert (text.count("«Word"), "Old." in text) == (2, False)
    assert first in scribe.calls[1][0]


async def test_reasoning_is_trained_and_then_dropped_as_the_template_does(tmp_path):
    scribe = Scribe(stock("qwen3"), "<think>\nHmm.\n</think>\n\n{}")
    first, second = await alone(tmp_path, {"turns": ["One?", "Two?"]}, scribe, stock("qwen3"))
    assert "«<think>\nHmm." in first
    assert (second.count("Hmm."), second.count("Word"), second.count("«")) == (1, 2, 1)


async def test_a_call_whose_result_is_on_record_is_kept(tmp_path):
    turns = [("human", "Go."), ("function_call", '{"name": "look"}'), ("observation", "Rain")]
    record = {"conversations": [{"from": who, "value": x} for who, x in [*turns, ("gpt", "Old.")]]}
    [text] = await alone(tmp_path, record, scribe := Scribe())
    assert len(scribe.calls) == 1
    assert text.index('"look"') < text.index("Rain") < text.index("«Word")


async def test_a_conversation_ends_where_it_outgrows_a_sample(tmp_path):
    record = {"turns": ["One?", "Two? " * 20]}
    [text] = await alone(tmp_path, record, Scribe(), data={"max_length": 60})
    assert (text.count("«"), "Two?" in text) == (1, False)


async def test_a_raw_text_is_continued_from_its_opening(tmp_path):
    [text] = await alone(tmp_path, {"text": "abcdABCD"}, Scribe(None), None)
    assert text.startswith("abcd«Word")


async def test_the_target_writes_its_own_prompts_once(tmp_path):
    settings = configure(tmp_path, data={"self_prompts": 20}, generate={"temperature": 0})
    assert load(settings).census.to_regenerate == 20
    report, store, _ = await run(settings, scribe := Scribe())
    assert scribe.calls[:20] == [("<|im_start|>user\n", 1.0)] * 20
    assert scribe.calls[-1][1] == 0
    lines = (settings.output / "prompts.jsonl").read_text().splitlines()
    written = {json.loads(line)["prompt"] for line in lines}
    held, used = (
        {target()[0].decode(ids).split("\n")[1].removesuffix("<|im_end|>") for ids in part}
        for part in ([x.ids for x in load(settings).held_out()], [sample.ids for sample in store])
    )
    assert (len(held), report.conversations, held | used) == (2, 18, written)
    assert (await run(settings))[1].digest == store.digest


@pytest.mark.parametrize("do_sample", [None, True])
async def test_format_1_replies_that_were_greedy_by_mistake_are_reused_with_a_notice(
    tmp_path, do_sample
):
    settings = configure(tmp_path, prompts(tmp_path))
    replies = (await run(settings, Scribe()))[0].replies
    replies.write_text(replies.read_text().replace(f'{{"version":{FORMAT},', '{"version":1,'))
    generation = GenerationDefaults(temperature=0.7, do_sample=do_sample)
    report, _, events = await run(settings, generation=generation)
    told = any(isinstance(event, Notice) and "greedy" in event.message for event in events)
    assert (report.written, told) == (0, not do_sample)


async def test_a_base_models_replies_can_be_given_as_data(tmp_path):
    settings = configure(tmp_path, prompts(tmp_path))
    report, _, _ = await run(settings, Scribe(None), template=None)
    corpus = load(configure(tmp_path / "next", report.replies), None)
    assert corpus.census.samples > 0 == corpus.census.to_regenerate
    assert corpus.held_out()


async def test_short_replies_still_fill_a_large_batch(tmp_path):
    class Sprinter(Scribe):
        """It finishes all that it has in one step."""

        num_running = 0
        largest_batch = 0

        def step(self):
            batch, self.waiting = self.waiting, []
            self.largest_batch = max(self.largest_batch, len(batch))
            for request in batch:
                request.append_tokens(self.words(request.seed))
            return batch

    await run(configure(tmp_path, prompts(tmp_path, 700)), sprinter := Sprinter())
    assert sprinter.largest_batch > 128
