"""Training on a stream of samples."""

import asyncio
import json
import math
from contextlib import asynccontextmanager, nullcontext

import anyio
import pytest
import torch
from safetensors.torch import load_file, save_file

import asyncdflash
from asyncdflash import (
    Checkpointed,
    Coordinator,
    Evaluated,
    Exported,
    Notice,
    Received,
    Sample,
    Stepped,
)
from asyncdflash.data.split.history import in_share
from asyncdflash.data.split.questions import opening_key
from asyncdflash.train.checkpoint.opening import latest_checkpoint
from asyncdflash.train.plan import make_plan
from tests import tiny
from tests.refusals import refused

pytestmark = pytest.mark.anyio
SECRET = "w11 w22 w33 w44"


@pytest.fixture
def quick_reports(monkeypatch):
    monkeypatch.setattr("asyncdflash.train.live._REPORT_SECONDS", 0.5)


@pytest.fixture
def live(make_settings):
    def live(every=1000, **live):
        train = {"steps": None, "lr": 0.01}
        return make_settings(train=train, eval={"every": every}, live={"held_out": 0.2, **live})

    return live


def chat(number, words=20):
    question = {"role": "user", "content": f"{SECRET} w{number % 90} w{number // 90}"}
    return Sample.from_messages([question, {"role": "assistant", "content": "w5 " * words}])


async def stream(samples):
    for sample in samples:
        yield sample


@asynccontextmanager
async def service(settings):
    """A run, and a function that gives it samples."""
    sender, receiver = anyio.create_memory_object_stream(math.inf)
    with sender, receiver, anyio.fail_after(120):
        async with Coordinator(settings, samples=receiver) as run:
            yield run, lambda samples: [sender.send_nowait(sample) for sample in samples]


async def test_a_stream_that_ends_finishes_the_run_with_each_sample_used_to_its_cap(live):
    settings = live(max_reuse=3, held_out=0, record=True)
    events = await tiny.run(settings, samples=stream(map(chat, range(30))))
    recorded = (settings.output / "samples.jsonl").read_text().splitlines()
    tokens = sum(len(json.loads(line)["input_ids"]) for line in recorded)
    assert len(recorded) == 30
    assert sum(step.tokens for step in tiny.of(Stepped, events)) == 3 * tokens
    (exported,) = tiny.of(Exported, events)
    assert exported.improved
    assert exported.drafter == settings.output / f"drafters/step-{len(tiny.losses(events))}"


async def test_a_run_with_no_end_exports_its_average_and_a_later_run_begins_there(
    live, make_settings, tmp_path
):
    settings = live(held_out=0)
    (exported,) = tiny.of(Exported, await tiny.run(settings, samples=stream(map(chat, range(30)))))
    checkpoint = latest_checkpoint(settings.output, pytest.fail)
    average, last = (dict(checkpoint.tensors(kind)) for kind in ("average/", "master/"))
    torch.testing.assert_close(load_file(exported.drafter / "model.safetensors"), average)
    assert not torch.allclose(average["fc.weight"], last["fc.weight"])

    train = {"steps": 1, "lr": 1e-12}
    later = make_settings(output=tmp_path / "later", train=train)
    later.continue_from = settings.output
    await tiny.run(later)
    checkpoint = latest_checkpoint(later.output, pytest.fail)
    torch.testing.assert_close(dict(checkpoint.tensors("master/")), average)
    assert not dict(checkpoint.tensors("average/"))


@pytest.mark.parametrize("origin, share_of_peak", [(None, 0.25), ("an/origin", 1)])
def test_a_run_with_no_end_settles_at_a_warm_starts_learning_rate(origin, share_of_peak):
    settings = asyncdflash.Settings(target={"model": "a/target"}, drafter={"model": origin})
    plan = make_plan(settings, hidden_size=512, row_length=1024, anchors=16)
    assert plan.lr_at(100_000) == share_of_peak * plan.lr == 1.25e-3


async def test_a_fast_stream_waits_for_a_small_buffer_and_held_out_ones_never_train(live):
    events = await tiny.run(live(buffer=8, max_reuse=1), samples=stream(map(chat, range(100))))
    received = tiny.of(Received, events)[-1]
    assert received.samples == 100
    assert 10 < received.held_out < 30
    assert received.buffered <= 8
    trained = sum(step.tokens for step in tiny.of(Stepped, events))
    assert trained == 30 * (100 - received.held_out)


async def test_bad_samples_are_counted_and_no_text_is_kept(live):
    asked = Sample.from_messages([{"role": "user", "content": SECRET}])
    bad = [None, SECRET, asked, Sample.from_tokens([1, 2, 999], [0, 1, 1])]
    settings = live()
    events = await tiny.run(settings, samples=stream([*bad, *map(chat, range(20))]))
    assert sorted(tiny.of(Received, events)[-1].skipped.values()) == [1, 1, 2]
    assert len(tiny.of(Notice, events)) == 3
    assert "w22" not in repr(events)
    files = [path for path in settings.output.rglob("*") if path.is_file()]
    kept = {".lock", ".working-directory", "settings.toml", "metrics.jsonl"}
    kept |= {"report.json", "report.html"}
    assert {path.name for path in files if path.parent == settings.output} == kept
    assert not any(SECRET.encode() in path.read_bytes() for path in files)


async def test_past_the_cap_it_idles_and_still_saves_and_stops(live):
    async with service(settings := live(max_reuse=1, held_out=0)) as (run, send):
        send(map(chat, range(7)))  # One step's worth.
        assert (await tiny.next_of(Stepped, run)).step == 1
        await run.checkpoint()
        await run.checkpoint()
        assert (await tiny.next_of(Checkpointed, run)).step == 1
        with anyio.move_on_after(0.3):
            pytest.fail(f"an idle run sent {await anext(run)}")
        send(map(chat, range(6)))
        assert (await tiny.next_of(Stepped, run)).step == 2
    assert latest_checkpoint(settings.output, pytest.fail).step == 2

    async with service(settings) as (run, send):
        send(map(chat, range(7)))
        assert (await tiny.next_of(Stepped, run)).step == 3
    with refused("output", naming=[settings.output, "stream"]):
        await tiny.run(settings)


async def test_each_offer_is_measured_against_the_best_and_never_changes(
    make_settings, prompts_file, monkeypatch
):
    rivals, verdicts = [], iter([0, 9, 9, 9, 9])

    async def acceptance_of(evaluator, name, prompts):
        rivals.append(name)
        return next(verdicts)

    monkeypatch.setattr("asyncdflash.eval.evaluator.Evaluator.acceptance_length", acceptance_of)
    offers, contents = [], {}
    settings = make_settings(
        train={"steps": None},
        eval={"every": 2, "path": [str(prompts_file)]},
        live={"max_reuse": 1, "buffer": 1, "held_out": 0},  # So a sample is a step.
    )
    for _ in range(2):  # With a restart.
        async with service(settings) as (run, send):
            for _ in range(3):
                send([chat(0), chat(1)])
                offers.append(offer := await tiny.next_of(Exported, run))
                contents[offer.drafter] = (offer.drafter / "model.safetensors").read_bytes()
    assert [offer.improved for offer in offers] == [True, True, False, False, False, False]
    assert rivals == [str(offers[0].drafter), *[str(offers[1].drafter)] * 4]
    kept = set(settings.output.glob("drafters/step-*"))
    assert kept == {offers[1].drafter, *(offer.drafter for offer in offers[-3:])}
    assert all((folder / "model.safetensors").read_bytes() == contents[folder] for folder in kept)


async def test_acceptance_rises_on_the_targets_own_traffic(make_settings, tmp_path):
    # Without attention a token follows from the last alone, which carries over to new prompts.
    folder = tiny.save_target(tmp_path / "target")
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: x * ("o_proj" not in name) for name, x in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    target = {"model": str(folder)}
    generated = await asyncdflash.generate(
        make_settings(target=target, output=tmp_path / "replies")
    )
    lines = map(json.loads, generated.replies.read_text().splitlines())
    served = [Sample.from_tokens(**line["samples"][0]) for line in lines]
    settings = make_settings(
        target=target,
        train={"steps": None, "lr": 0.01},
        eval={"every": 2, "limit": 4, "path": [tiny.save_prompts(tmp_path / "eval.jsonl", 4)]},
        live={"max_reuse": 15, "held_out": 0},
    )
    events = await tiny.run(settings, samples=stream(served))
    first, *_, last = tiny.of(Evaluated, events)
    assert last.acceptance_length > first.acceptance_length + 0.5
    assert (first.local_speedup, first.identical) == (None, None)
    assert last.local_speedup > 0 and last.identical == 1
    report = json.loads((settings.output / "report.json").read_text())
    assert report["acceptance_length"] == last.acceptance_length


async def test_the_streams_error_arrives_as_itself(live):
    async def broken():
        yield chat(0)
        raise ConnectionResetError

    with pytest.raises(ConnectionResetError):
        await tiny.run(live(), samples=broken())


async def test_a_stream_without_a_usable_sample_is_refused(live):
    with refused("samples", naming=["ended"]):
        await tiny.run(live(), samples=stream([None]))


async def test_the_last_drafter_of_a_burst_is_offered_in_the_silence_after_it(live):
    settings = live(every=1, max_reuse=1, buffer=1, held_out=0.5)
    settings.eval.max_new_tokens = 60  # So that steps pass while a drafter is measured.
    async with service(settings) as (run, send):
        send(samples := list(map(chat, range(30))))
        steps = sum(not in_share(opening_key(sample), 0.5) for sample in samples)
        while (await tiny.next_of(Exported, run)).step < steps:
            pass
    assert len(tiny.logged_losses(settings.output)) == steps


async def test_an_offer_that_cannot_be_measured_is_explained(live):
    events = await tiny.run(live(every=2, held_out=0), samples=stream(map(chat, range(30))))
    assert "is not offered: live.held_out" in tiny.of(Notice, events)[0].message


async def test_the_prompts_of_eval_path_are_not_trained_on(live, tmp_path):
    first, loose, past_limit = (chat(number).messages[0]["content"] for number in (3, 4, 5))
    lines = [first, loose.upper().replace(" ", "  "), past_limit]
    (file := tmp_path / "eval.txt").write_text("\n".join(lines))
    settings = live(held_out=0, record=True, max_reuse=1)
    settings.eval.path, settings.eval.limit = [file], 2
    await tiny.run(settings, samples=stream(map(chat, range(10))))
    assert len((settings.output / "samples.jsonl").read_text().splitlines()) == 7


async def test_a_warm_start_goes_on_when_its_first_drafter_has_moved(live, make_settings, tmp_path):
    await tiny.run(make_settings(output=tmp_path / "first"))
    settings = live(max_reuse=1)
    settings.drafter.model = str(tmp_path / "first/drafter")
    await tiny.run(settings, stop_at=1, samples=stream(map(chat, range(60))))
    (tmp_path / "first").rename(tmp_path / "moved")
    events = await tiny.run(settings, samples=stream(map(chat, range(30))))
    (origin,) = tiny.of(Evaluated, events)[-1].comparisons
    assert (origin.role, origin.drafter) == ("origin", settings.drafter.model)
    assert tiny.of(Exported, events)[-1].improved == (origin.difference > 0)


@pytest.mark.parametrize(
    "changes, named",
    [
        ({"train": {"steps": None, "minutes": 1}}, "train.minutes"),
        ({"data": {"max_length": None}}, "train.batch_tokens"),
    ],
)
async def test_a_setting_that_a_stream_cannot_follow_is_refused(changes, named, make_settings):
    with refused(named):
        await tiny.run(make_settings(**changes), samples=stream([]))


@pytest.mark.parametrize("cancelled", [True, False])
async def test_a_stream_that_is_cancelled_or_breaks_loses_no_step(live, cancelled):
    settings, awaited = live(held_out=0), asyncio.get_running_loop().create_future()

    async def traffic():
        for number in range(8):
            yield chat(number)
        await awaited

    events = []
    with nullcontext() if cancelled else pytest.raises(ConnectionResetError):
        async with Coordinator(settings, samples=traffic()) as run:
            async for event in run:
                events.append(event)
                if isinstance(event, Stepped) and event.step == 2:
                    awaited.cancel() if cancelled else awaited.set_exception(ConnectionResetError())
    assert latest_checkpoint(settings.output, pytest.fail).step == tiny.of(Stepped, events)[-1].step
    assert cancelled == any("was cancelled" in x.message for x in tiny.of(Notice, events))


async def test_all_of_a_burst_is_reported_in_the_pause_after_it(live, quick_reports):
    async with service(live()) as (run, send):
        send(map(chat, range(50)))
        while (received := await tiny.next_of(Received, run)).samples < 50:
            pass
    assert received.samples == 50
