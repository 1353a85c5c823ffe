"""A run that begins with another's drafter: what it keeps, what it holds out, and its verdict."""

import json
import shutil
from pathlib import Path

import anyio
import pytest
import torch
from safetensors.torch import load_file

import asyncdflash
from asyncdflash import Evaluated, Exported, Generated, Notice, Settings
from asyncdflash.config.causes import BadSettings
from asyncdflash.data.store.earlier_runs import drafter_history
from asyncdflash.drafter.compatibility import Mismatch
from asyncdflash.run.causes import OutputFault, RunFault
from asyncdflash.train.checkpoint.opening import latest_checkpoint
from tests import tiny
from tests.refusals import refused

pytestmark = pytest.mark.anyio
CPU = {"target": {"devices": "cpu"}, "drafter": {"devices": "cpu"}}


@pytest.fixture(scope="module")
def first(target_folder, prompts_file, tmp_path_factory):
    """A finished run's settings."""
    settings = tiny.settings(
        target_folder,
        prompts_file,
        tmp_path_factory.mktemp("first") / "run",
        drafter={"layers": 1},
        generate={"temperature": 0},
        train={"steps": 30, "lr": 0.01},
        eval={"limit": 4},
    )
    anyio.run(tiny.run, settings)
    return settings


@pytest.fixture
def continuing(first, tmp_path):
    def make(**changes):
        given = {"continue_from": first.output, "output": tmp_path / "next", "train": {"steps": 1}}
        return Settings(**given | changes | {k: x | changes.get(k, {}) for k, x in CPU.items()})

    return make


def questions(file):
    return {json.loads(line)["messages"][0]["content"] for line in file.read_text().splitlines()}


def told(events):
    return "\n".join(notice.message for notice in tiny.of(Notice, events))


def masters(run):
    return dict(latest_checkpoint(run, pytest.fail).tensors("master/"))


async def test_it_starts_from_the_master_weights_and_a_tie_is_no_improvement(first, continuing):
    settings = continuing(train={"steps": 1, "lr": 1e-12})
    events = await tiny.run(settings)
    torch.testing.assert_close(masters(settings.output), masters(first.output), atol=1e-9, rtol=0)
    assert tiny.of(Generated, events)[0].written == 0
    assert latest_checkpoint(settings.output, pytest.fail).plan.seed != first.train.seed
    assert tiny.of(Evaluated, events)[0].comparisons[0].difference == 0
    assert not tiny.of(Exported, events)[0].improved
    assert told(events) == ""


async def test_a_worse_drafter_is_not_improved_however_it_is_asked_for(first, continuing):
    before = (first.output / "drafter/model.safetensors").read_bytes()
    events = await tiny.run(settings := continuing(train={"steps": 2, "lr": 1}))
    (result,) = tiny.of(Evaluated, events)
    assert f"worse than its origin, {first.output}" in result.verdict
    assert (Path(result.next_step.split()[1]) / "model.safetensors").read_bytes() == before
    events += await tiny.run(settings)
    origin = str(settings.output / "checkpoints" / "origin")
    for each in tiny.of(Evaluated, events):
        assert each.serve_instead == origin
        assert [origin in command for command in each.serving.values()] == [True] * 3
    assert f" {origin} with vLLM" in (settings.output / "report.html").read_text()
    offers = tiny.of(Exported, events)
    offers.append(await asyncdflash.export(settings))
    assert [offer.improved for offer in offers] == [False] * 3
    assert (first.output / "drafter/model.safetensors").read_bytes() == before


async def test_a_better_drafter_is_improved(make_settings, tmp_path):
    greedy = {"generate": {"temperature": 0}, "drafter": {"layers": 1}, "eval": {"limit": 4}}
    await tiny.run(start := make_settings(**greedy, train={"steps": 1}))
    longer = Settings(continue_from=start.output, train={"steps": 30, "lr": 0.01}, **CPU)
    events = await tiny.run(longer)
    assert "better than its origin" in tiny.of(Evaluated, events)[0].verdict
    assert [offer.improved for offer in tiny.of(Exported, events)] == [True]


async def test_held_out_prompts_stay_so_through_a_chain_and_repeats_count_once(
    first, continuing, tmp_path
):
    grown = tiny.save_prompts(tmp_path / "grown.jsonl", 80)
    second = continuing(data={"path": grown}, eval={"limit": 6})
    events = await tiny.run(second)
    assert "40 records of data.path are among those of" in told(events)
    third = continuing(continue_from=second.output, output=tmp_path / "third")
    await tiny.run(third, stop_at=1)
    held = [questions(x.output / "held-out.jsonl") for x in (first, second, third)]
    assert held[0] < held[1] == held[2]
    trained = set().union(*(questions(x.output / "replies.jsonl") for x in (first, second, third)))
    assert (len(trained), trained & held[2]) == (74, set())

    shutil.rmtree(second.output)  # It needs the earlier one no longer.
    again = continuing(continue_from=second.output, output=third.output)
    assert tiny.of(Evaluated, await tiny.run(again))[0].comparisons


async def test_a_new_fine_tune_writes_its_own_replies_to_the_same_prompts(
    first, continuing, tmp_path
):
    tuned = tiny.save_target(tmp_path / "tuned", tiny.qwen3(initializer_range=0.11))
    events = await tiny.run(settings := continuing(target={"model": tuned}))
    assert "the replies are written anew" in told(events)
    assert tiny.of(Generated, events)[0].written == 36
    ours, theirs = (questions(x.output / "held-out.jsonl") for x in (settings, first))
    assert ours == theirs
    assert tiny.of(Evaluated, events)[0].trained_on == 0


@pytest.mark.parametrize("copied", [False, True])
async def test_a_run_on_the_first_ones_replies_warns_of_the_leak(
    copied, first, make_settings, tmp_path
):
    drafter = first.output / "drafter"
    drafter = shutil.copytree(drafter, tmp_path / "copy") if copied else drafter
    changes = {"data": {"path": [first.output / "replies.jsonl"]}, "train": {"steps": 1}}
    settings = make_settings(drafter={"model": drafter, "layers": None}, **changes)
    events = await tiny.run(settings)
    (result,) = tiny.of(Evaluated, events)
    assert result.trained_on == result.prompts == 2
    assert "2 of the 2 prompts to measure on were trained on" in told(events)
    assert "too high" in result.verdict
    for name in ("report.html", "drafter/README.md"):
        assert "trained on" in (settings.output / name).read_text()


async def test_a_warm_start_holds_out_only_what_its_drafter_has_not_seen(
    first, make_settings, tmp_path
):
    data = {"path": [tiny.save_prompts(tmp_path / "grown.jsonl", 80)]}
    drafter = {"model": first.output / "drafter", "layers": None}
    settings = make_settings(drafter=drafter, data=data, eval={"limit": 8}, train={"steps": 1})
    events = await tiny.run(settings)
    held = questions(settings.output / "held-out.jsonl")
    assert held > questions(first.output / "held-out.jsonl")
    assert not held & questions(first.output / "replies.jsonl")
    assert told(events) == ""


async def test_the_copy_of_an_origin_has_the_origins_record(first, continuing):
    await tiny.run(settings := continuing(), stop_at=1)
    copy, own = (
        drafter_history(str(folder), first)
        for folder in (settings.output / "checkpoints" / "origin", first.output / "drafter")
    )
    assert (copy.unknown, copy.held_out) == ((), own.held_out)
    assert set(copy.trained) == set(own.trained) != set()


async def test_a_resumed_run_with_few_prompts_to_hold_out_has_no_notice(make_settings):
    await tiny.run(settings := make_settings(eval={"limit": 32}), stop_at=1)
    (result,) = tiny.of(Evaluated, await tiny.run(settings))
    assert result.prompts < 32
    assert result.notices == ()


async def test_a_drafter_with_no_record_is_warned_of_also_after_a_resume(
    first, make_settings, tmp_path
):
    drafter = {"model": shutil.copytree(first.output / "drafter", tmp_path / "x"), "layers": None}
    await tiny.run(settings := make_settings(drafter=drafter), stop_at=1)
    (notice,) = tiny.of(Evaluated, await tiny.run(settings))[0].notices
    assert notice.startswith(f"there is no record of what {drafter['model']} was trained on")


async def test_check_counts_the_replies_that_will_be_reused(continuing):
    checked = await asyncdflash.check(continuing(plan={"gpu": "h100"}))
    assert "generate" not in checked.cost.seconds


@pytest.mark.parametrize(
    "changes, setting, cause",
    [
        ({"continue_from": "absent"}, "continue_from", BadSettings.NOT_A_RUN),
        ({"drafter": {"model": "x"}}, None, RunFault.TWO_ORIGINS),
        ({"drafter": {"layers": 3}}, "drafter.layers", Mismatch.CONTRADICTING_SETTING),
    ],
)
async def test_what_cannot_be_continued_is_refused(continuing, changes, setting, cause):
    with refused(setting, cause):
        await tiny.run(continuing(**changes))


async def test_a_run_is_not_continued_in_its_own_folder(first, continuing):
    with refused("output", OutputFault.IS_THE_ORIGIN):
        await tiny.run(continuing(output=first.output))


async def test_export_needs_a_checkpoint_and_no_target(first, tmp_path):
    run = Path(shutil.copytree(first.output, tmp_path / "run"))
    saved = run / "settings.toml"
    saved.write_text(saved.read_text().replace(first.target.model, str(tmp_path / "gone")))
    shutil.rmtree(run / "drafter")
    events = []
    assert (await asyncdflash.export(Settings.of_run(run), on_event=events.append)).step == 30
    assert "the model card has no serving commands" in told(events)
    torch.testing.assert_close(load_file(run / "drafter/model.safetensors"), masters(run))
    shutil.rmtree(run / "checkpoints")
    with refused("output", RunFault.NO_CHECKPOINT):
        await asyncdflash.export(Settings.of_run(run))
    with refused(cause=BadSettings.NOT_A_RUN):
        Settings.of_run(tmp_path)


async def test_a_damaged_report_and_damaged_replies_are_named(first, tmp_path):
    run = Path(shutil.copytree(first.output, tmp_path / "run"))
    settings, events = first.model_copy(update={"output": run}), []
    (run / "report.json").write_text("{")
    await asyncdflash.export(settings, on_event=events.append)
    assert f"no acceptance: {run}/report.json is damaged" in told(events)
    assert f"measured again: {run}/report.json is damaged" in told(await tiny.run(settings))

    lines = (run / "replies.jsonl").read_text().splitlines(keepends=True)
    (run / "replies.jsonl").write_text("".join([*lines[:2], lines[2][:60] + "\n", *lines[3:]]))
    for written in (1, 0):
        events = []
        assert (await asyncdflash.generate(settings, on_event=events.append)).written == written
        assert told(events).count("replies.jsonl is damaged at line 3;") == written


async def test_eval_compares_drafters_on_prompts_of_every_file(first, prompts_file, tmp_path):
    held = (first.output / "held-out.jsonl").read_text().splitlines()
    files = {"a.jsonl": held[:3], "b.jsonl": held[3:], "c.txt": ["w1 w2", "w3 w4"]}
    for name, lines in files.items():
        (tmp_path / name).write_text("\n".join(lines))
    ours = first.output / "drafter"
    settings = Settings(
        target=first.target.model_dump(exclude_unset=True),
        drafter={"model": ours},
        eval={"path": [tmp_path / x for x in files], "limit": 4, "max_new_tokens": 12},
        output=tmp_path / "out",
    )
    whole = await asyncdflash.evaluate(settings)
    sources = [Path(row.source).name for row in whole.by_prompt]
    assert sources == ["a.jsonl", "b.jsonl", "c.txt", "a.jsonl"]
    assert {path.name for path in settings.output.glob("[!.]*")} == {"report.html", "report.json"}

    settings.eval.block_size, settings.eval.compare, settings.eval.limit = 2, [str(ours)], 2
    small = await asyncdflash.evaluate(settings)
    assert (small.block_size, len(small.acceptance_by_position), small.identical) == (2, 1, 1)
    assert '"num_speculative_tokens": 1' in next(iter(small.serving.values()))
    (same,) = small.comparisons
    assert (same.block_size, same.difference, same.low, same.high) == (2, 0, 0, 0)
    assert f"no prompt is from {tmp_path / 'c.txt'}: eval.limit is under" in small.notices[0]

    settings.eval.path = [str(prompts_file)]
    seen = await asyncdflash.evaluate(settings)
    assert seen.trained_on == seen.comparisons[0].trained_on > 0

    for name, value in (("block_size", 5), ("compare", [str(tmp_path / "absent")])):
        wrong = settings.model_copy(update={"eval": settings.eval.model_copy(update={name: value})})
        with refused(f"eval.{name}"):
            await asyncdflash.evaluate(wrong)
