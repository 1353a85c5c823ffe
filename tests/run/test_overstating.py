"""A result claims no more than was shown: of a chain, of half a block, or of changed data."""

import json
import re
import shutil

import anyio
import pytest
import torch
from safetensors.torch import load_file, save_file

import asyncdflash
from asyncdflash import Busy, Evaluated, Exported, Settings
from asyncdflash.cli import flags, main
from asyncdflash.drafter.loader import read_config, read_weights
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.run.causes import RunFault
from asyncdflash.train.checkpoint.opening import latest_checkpoint
from tests import tiny
from tests.processes import command
from tests.refusals import refused
from tests.train.test_live import chat, stream

pytestmark = pytest.mark.anyio
CPU = {"target": {"devices": "cpu"}, "drafter": {"devices": "cpu"}}
SOME_PROGRESS = {"steps": 8, "lr": 0.01}


def save_counting_target(folder):
    """A target that counts through the words w0 to w15, which a drafter learns step by step."""
    tiny.save_target(folder)
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
            weight.mul_(0.01)
    first, count = len(tiny.SPECIAL), 16
    places = (torch.arange(tiny.SHAPE["vocab_size"]) - first) % count
    weights["model.embed_tokens.weight"] += 4 * torch.eye(tiny.SHAPE["hidden_size"])[places]
    weights["lm_head.weight"][first : first + count, :count] = torch.eye(count).roll(1, 0)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def original_chain(prompts_file, tmp_path_factory):
    """A folder with the good run `a`, and `b`, which continued it and is far worse."""
    folder = tmp_path_factory.mktemp("chain")
    first = tiny.settings(
        save_counting_target(tmp_path_factory.mktemp("counting")),
        prompts_file,
        "a",
        drafter={"layers": 1},
        generate={"temperature": 0},
        train={"steps": 30, "lr": 0.01},
        eval={"limit": 4},
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        anyio.run(tiny.run, first)
        second = Settings(continue_from="a", output="b", train={"steps": 2, "lr": 1}, **CPU)
        anyio.run(tiny.run, second)
    return folder


@pytest.fixture
def chain(original_chain, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(original_chain, tmp_path / "chain"))
    return tmp_path / "chain"


def weights_of(folder):
    return load_file(f"{folder}/model.safetensors")


async def test_a_result_says_that_it_leaves_out_loops(chain):
    recipe = {"recipe": "a/settings.toml", "drafter": {"model": "a/drafter"}}
    settings = Settings(**recipe, eval={"path": "a/held-out.jsonl", "max_new_tokens": 160})
    result = await asyncdflash.evaluate(settings)
    assert "loops in 4 of 4 replies" in result.method
    assert max(prompt.reply_tokens for prompt in result.by_prompt) < 32


@pytest.mark.parametrize("through", ["continue_from", "drafter.model"])
async def test_beating_the_origin_is_not_enough(chain, through, prompts_file):
    best = weights_of("a/drafter")
    shutil.rmtree("a")
    settings = Settings(continue_from="b", output="c", train=SOME_PROGRESS, **CPU)
    if through == "drafter.model":
        settings.data.path = [str(prompts_file)]
        settings.continue_from = None
        settings.drafter.model = "b/drafter"
    events = await tiny.run(settings)
    (result,) = tiny.of(Evaluated, events)
    differences = {other.role: other.difference for other in result.comparisons}
    assert differences["origin"] > 0 > differences["ancestor"]
    torch.testing.assert_close(weights_of(result.serve_instead), best)
    events += await tiny.run(settings)
    offers = [*tiny.of(Exported, events), await asyncdflash.export(settings)]
    assert [offer.improved for offer in offers] == [False] * 3

    shutil.rmtree("b")
    fourth = Settings(continue_from="c", output="d", train={"steps": 1}, **CPU)
    (result,) = tiny.of(Evaluated, await tiny.run(fourth))
    assert [other.role for other in result.comparisons] == ["origin", "ancestor"]
    torch.testing.assert_close(weights_of(result.serve_instead), best)


async def test_an_earlier_releases_chain_is_followed_through_its_folders(chain):
    await tiny.run(Settings(continue_from="b", output="c", train={"steps": 1}, **CPU), stop_at=1)
    for run in "bc":  # Those releases kept only the origin.
        (chain / run / "checkpoints/origin.json").unlink()
    shutil.rmtree("c/checkpoints/ancestor-1")
    events = await tiny.run(Settings(continue_from="c", output="d", train={"steps": 1}, **CPU))
    (result,) = tiny.of(Evaluated, events)
    torch.testing.assert_close(weights_of(result.serve_instead), weights_of("a/drafter"))


async def test_a_live_continuation_offers_nothing_that_its_chain_beats(chain):
    samples = live_samples(chain)
    measured = {"path": "a/held-out.jsonl", "every": 4}
    settings = Settings(continue_from="b", output="c", train=SOME_PROGRESS, eval=measured, **CPU)
    events = await tiny.run(settings, samples=stream(samples))
    differences = {x.role: x.difference for x in tiny.of(Evaluated, events)[-1].comparisons}
    assert differences["origin"] > 0 > differences["ancestor"]
    assert {offer.improved for offer in tiny.of(Exported, events)} == {False}


@pytest.mark.parametrize("begun", ["training", "generating"])
async def test_a_continued_run_outlives_its_origins_folder(chain, begun):
    settings = Settings(continue_from="a", output="c", train={"steps": 6}, **CPU)
    await tiny.run(settings, stop_at=1)
    if begun == "generating":
        for checkpoint in chain.glob("c/checkpoints/step-*"):
            shutil.rmtree(checkpoint)
    shutil.rmtree("a")
    events = await tiny.run(Settings(continue_from="a", output="c", train={"steps": 6}, **CPU))
    assert tiny.of(asyncdflash.Planned, events)[0].samples == 36
    (result,) = tiny.of(Evaluated, events)
    assert (result.step, [x.role for x in result.comparisons]) == (6, ["origin"])


async def test_a_drafter_that_could_not_be_compared_has_not_been_beaten(chain):
    settings = Settings(continue_from="a", output="c", train={"steps": 6, "lr": 1}, **CPU)
    await tiny.run(settings, stop_at=1)
    (chain / "c/checkpoints/origin/model.safetensors").write_bytes(b"torn")
    events = await tiny.run(settings)
    assert "could not be compared" in tiny.of(Evaluated, events)[0].next_step
    offers = tiny.of(Exported, events)
    offers.append(await asyncdflash.export(settings))
    assert [offer.improved for offer in offers] == [False, False]


def live_samples(chain):
    lines = (chain / "a/replies.jsonl").read_text().splitlines()
    return [asyncdflash.Sample.from_tokens(**json.loads(x)["samples"][0]) for x in lines]


async def test_a_live_run_does_not_beat_an_origin_that_it_cannot_read(chain):
    async def traffic():
        (chain / "c/checkpoints/origin/model.safetensors").write_bytes(b"torn")
        for sample in live_samples(chain):
            yield sample

    measured = {"path": "a/held-out.jsonl", "every": 2}
    ruinous = {"steps": 4, "lr": 1}
    settings = Settings(continue_from="a", output="c", train=ruinous, eval=measured, **CPU)
    events = await tiny.run(settings, samples=traffic())
    assert {offer.improved for offer in tiny.of(Exported, events)} == {False}
    assert not (chain / "c/drafters/best").exists()


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("fate, recorded", [("moved", 4.5), ("torn", 4.5), ("moved", 0.5)])
async def test_a_lost_best_export_counts_by_its_record(make_settings, live, fate, recorded):
    """A block of 4 gains from 1 to 4 tokens, so the record alone decides."""
    changes = {"steps": 8, "curriculum": 0}
    settings = make_settings(drafter={"layers": 1}, train=changes, live={"held_out": 0})
    settings.eval.path = [str(tiny.save_prompts(settings.output.with_name("eval.jsonl"), 2))]
    await tiny.run(settings, stop_at=1, samples=stream(map(chat, range(30))) if live else None)
    best = settings.output / "drafters/step-1"
    best.parent.mkdir()
    best.with_name("best").write_text("step-1\n")
    if fate == "torn":
        shutil.copytree((await asyncdflash.export(settings)).drafter, best)
        (best / "model.safetensors").write_bytes(b"torn")
    with (settings.output / "metrics.jsonl").open("a") as file:
        print(
            json.dumps({"event": "evaluated", "step": 1, "acceptance_length": recorded}), file=file
        )
    events = await tiny.run(settings, samples=stream(map(chat, range(30))) if live else None)
    offers = [*tiny.of(Exported, events), await asyncdflash.export(settings)]
    assert [offer.improved for offer in offers] == [recorded < 1] * 2


async def test_a_torn_ancestor_is_refused_before_training(chain):
    (chain / "b/checkpoints/origin/model.safetensors").write_bytes(b"torn")
    settings = Settings(continue_from="b", output="c", train={"steps": 1}, **CPU)
    with refused(cause=RunFault.UNREADABLE_ANCESTOR, naming=["b/checkpoints/origin"]):
        await tiny.run(settings)
    shutil.rmtree("b/checkpoints/origin")
    (result,) = tiny.of(Evaluated, await tiny.run(settings))
    assert result.serve_instead == "c/checkpoints/ancestor-1"


def test_the_card_says_which_drafter_was_not_beaten(chain):
    assert "**It did not beat `a`**" in (chain / "b/drafter/README.md").read_text()
    winner = (chain / "a/drafter/README.md").read_text()
    assert "did not beat" not in winner
    assert "unfinished" not in winner


async def test_a_torn_drafter_to_compare_is_found_before_training(chain, make_settings):
    (chain / "a/drafter/model.safetensors").write_bytes(b"torn")
    settings = make_settings(eval={"compare": ["a/drafter"]})
    with refused("eval.compare", naming=["a/drafter"]):
        await tiny.run(settings)
    assert not (settings.output / "replies.jsonl").exists()


@pytest.mark.parametrize("variant", ["dflash2", "lilicorr", "dspark"])
async def test_half_a_block_is_exported_as_half_a_block(make_settings, variant):
    shape = {"layers": 1, "block_size": 8, "variant": variant}
    settings = make_settings(drafter=shape, train={"steps": 1000, "curriculum": 0.7})
    await tiny.run(settings, stop_at=1)
    exported = await asyncdflash.export(settings)
    config = read_config(str(exported.drafter))
    assert (exported.improved, config.block_size) == (False, 4)
    card = (exported.drafter / "README.md").read_text()
    assert "**Its training is unfinished.**" in card
    assert "a block of 4 slots" in card
    served = re.findall(r'"num_speculative_tokens": (\d+)', card)
    assert 3 <= max(map(int, served)) < config.num_verified_tokens
    settings.drafter.model = str(exported.drafter)
    assert (await asyncdflash.evaluate(settings)).block_size == config.num_verified_tokens
    if variant == "lilicorr":  # Its slots are as in training, where the whole tensors are used.
        master = dict(latest_checkpoint(settings.output, pytest.fail).tensors("master/"))
        trained = make_drafter(config).assign_weights(master).lilicorr
        served = make_drafter(config).assign_weights(read_weights(str(exported.drafter))).lilicorr
        assert trained.relative_slot_bias.unique().numel() > 1
        torch.testing.assert_close(served._attention_bias(3), trained._attention_bias(3))


async def test_a_finished_run_on_changed_data_is_refused(make_settings, tmp_path):
    data = tiny.save_prompts(tmp_path / "data.jsonl", 10)
    settings = make_settings(data={"path": [str(data)]}, drafter={"layers": 1}, train={"steps": 1})
    await tiny.run(settings)
    tiny.save_prompts(data, 10)  # Only its time has changed.
    assert tiny.of(Evaluated, await tiny.run(settings))
    tiny.save_prompts(data, 20)
    with refused("data.path", RunFault.DATA_CHANGED, naming=["continue_from"]):
        await tiny.run(settings)


def test_check_fails_when_nothing_can_be_trained(make_settings, tmp_path, capsys):
    data = tmp_path / "same.jsonl"
    data.write_text('{"prompt": "w1 w2 w3"}\n' * 5)
    assert main(["check", *command(make_settings())[3:]]) == 0
    assert main(["check", *command(make_settings(data={"path": [str(data)]}))[3:]]) == 2
    assert "asyncdflash: nothing to train on" in capsys.readouterr().err


async def test_check_says_when_the_job_does_not_fit(target_folder, prompts_file, tmp_path):
    target = shutil.copytree(target_folder, tmp_path / "target")
    settings = Settings(target={"model": target.as_posix()}, data={"path": prompts_file})
    settings.plan.gpu = "h100"
    assert (await asyncdflash.check(settings)).problems == ()
    tiny.edit_config(target, intermediate_size=2**31)
    (problem,) = (await asyncdflash.check(settings)).problems
    assert problem.startswith("the job does not fit")


def test_a_bare_flag_is_true_also_where_the_default_is_neither():
    given = flags.parse(["run", "--target", "m", "--train.distill"])
    del given["command"]
    assert Settings(**given).train.distill is True


async def test_busy_is_reported_once_after_a_long_idle(make_settings, monkeypatch):
    class Clock:
        """An hour passes after the loop's first look at it."""

        looks = 0

        def monotonic(self):
            self.looks += 1
            return 0 if self.looks == 1 else 3600

    monkeypatch.setattr("asyncdflash.train.trainer.time", Clock())
    settings = make_settings(drafter={"layers": 1}, train={"steps": 5}, live={"held_out": 0})
    events = await tiny.run(settings, samples=stream(map(chat, range(30))))
    assert [event.step for event in tiny.of(Busy, events)] == [1, 5]
