"""A live run whose target changes: `update_target`, `target.watch`, and restarts."""

import math
import os
import shutil
from contextlib import asynccontextmanager
from itertools import islice

import anyio
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import asyncdflash
from asyncdflash import Coordinator, Exported, Notice, Planned, Sample, Stepped, TargetUpdated
from asyncdflash.eval.evaluator import Evaluator
from asyncdflash.run.causes import RunFault
from asyncdflash.runtime.ring import Buffer
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.storage.verdicts import Trial, Verdicts
from asyncdflash.target.updates import (
    UpdateFault,
    check_folder,
    check_tensors,
    copy_into,
    read_folder,
)
from asyncdflash.target.watch import find_checkpoints
from asyncdflash.train.checkpoint.opening import latest_checkpoint
from asyncdflash.train.replay_buffer import ReplayBuffer
from tests import tiny
from tests.families import save_variant
from tests.quantised import save_quantised
from tests.refusals import failed, refused
from tests.simulated_gpus import races, simulate, trace

pytestmark = pytest.mark.anyio


def fine_tune(folder, new_folder, seed=1, **saving):
    """Save a copy of a model in which every weight differs."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data = parameter.data + 0.05 * torch.randn(parameter.shape, generator=generator)
    shutil.copytree(folder, new_folder, ignore=shutil.ignore_patterns("*.safetensors"))
    model.save_pretrained(new_folder, **saving)
    return new_folder


@pytest.fixture(scope="module")
def tuned(target_folder, tmp_path_factory):
    return fine_tune(target_folder, tmp_path_factory.mktemp("tuned") / "v1", max_shard_size="300kB")


@pytest.fixture
def live(make_settings, tmp_path, monkeypatch):
    monkeypatch.setattr("asyncdflash.run.target_updates._WATCH_SECONDS", 0.02)

    def live(name="run", every=1000, held_out=0, drafter=(), **target):
        return make_settings(
            output=tmp_path / name,
            target=target,
            drafter=dict(drafter),
            # Without `tuned`, a drafter's first weights do not depend on the target.
            train={"steps": None, "lr": 0.01, "tuned": False, "distill": True},
            eval={"every": every},
            live={"held_out": held_out, "max_reuse": 1},
        )

    return live


@pytest.fixture
def hidden_states(monkeypatch):
    """Those of each row, as the drafter gets them."""
    rows = []
    fill = Buffer.fill

    def recording_fill(buffer, values, *rest):
        rows.append(values.clone())
        fill(buffer, values, *rest)

    monkeypatch.setattr(Buffer, "fill", recording_fill)
    return rows


def sample(seed):
    """One that fills a row of 96, of which a step has two."""
    tokens = tiny.random_sample(96, prompt=5, seed=seed)
    return Sample.from_tokens(tokens.ids.tolist(), tokens.mask.astype(int).tolist())


@asynccontextmanager
async def service(settings):
    """A run, a function that has it take one step and returns the loss, and its stream."""
    sender, receiver = anyio.create_memory_object_stream(math.inf)
    with sender, receiver, anyio.fail_after(300):
        async with Coordinator(settings, samples=receiver) as run:

            async def step(seed):
                sender.send_nowait(sample(2 * seed))
                sender.send_nowait(sample(2 * seed + 1))
                return (await tiny.next_of(Stepped, run)).loss

            yield run, step, sender


def states_by_transformers(folder, seed):
    """The last layer's hidden states of a step's two samples, in either order."""
    model = transformers.AutoModel.from_pretrained(folder)
    ids = torch.tensor([sample(2 * seed + row).tokens[0][0] for row in range(2)])
    with torch.no_grad():
        return model(ids).last_hidden_state


def is_step_of(folder, seed, rows):
    """Whether the last step's rows end with the final hidden states of the model in `folder`."""
    expected = states_by_transformers(folder, seed)
    final = torch.stack(rows[-2:])[..., -expected.shape[-1] :]
    return any(torch.allclose(order, expected, atol=1e-4) for order in (final, final.flip(0)))


@pytest.mark.parametrize("form", ["folder", "tensors"])
async def test_after_an_update_states_and_losses_equal_those_of_a_run_that_loaded_the_weights(
    live, tuned, hidden_states, form
):
    async with service(live("loaded", model=str(tuned))) as (run, step, _):
        expected_losses = [await step(seed) for seed in range(3)]
    expected_states = hidden_states[-6:]

    model = transformers.AutoModelForCausalLM.from_pretrained(tuned)
    weights = tuned if form == "folder" else model.named_parameters()
    async with service(live(devices=["cpu", "cpu"])) as (run, step, _):
        await tiny.next_of(Planned, run)
        updated = await run.update_target(weights)
        for parameter in model.parameters():
            parameter.data.zero_()  # The run has its own copy.
        assert [await step(seed) for seed in range(3)] == expected_losses
    assert (updated.step, updated.version) == (0, 1)
    for states in hidden_states[-6:]:
        assert any(torch.equal(states, expected) for expected in expected_states)
    assert is_step_of(tuned, 2, hidden_states)


async def test_the_optimizer_is_kept_and_bad_weights_change_nothing(
    live, target_folder, tuned, tmp_path
):
    async with service(live("undisturbed")) as (run, step, _):
        expected = [await step(seed) for seed in range(4)]

    def damaged(name, damage):
        folder = shutil.copytree(tuned, tmp_path / name)
        damage(folder, sorted(folder.glob("*.safetensors"))[-1])
        return folder

    def edit_shard(change):
        def damage(folder, shard):
            tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
            name = max(tensors)
            save_file(change(tensors, name), shard, {"format": "pt"})

        return damage

    good = load_file(target_folder / "model.safetensors")
    zeros = {name: torch.zeros_like(tensor) for name, tensor in good.items()}
    norm = "model.norm.weight"
    bad_weights = [
        (tmp_path / "absent", UpdateFault.INCOMPLETE),
        (damaged("cut", lambda _, shard: os.truncate(shard, 999)), UpdateFault.INCOMPLETE),
        (damaged("lost", lambda _, shard: shard.unlink()), UpdateFault.INCOMPLETE),
        (
            damaged("eps", lambda x, _: tiny.edit_config(x, rms_norm_eps=0.1)),
            UpdateFault.OTHER_CONFIG,
        ),
        (
            damaged("type", lambda x, _: tiny.edit_config(x, model_type="llama")),
            UpdateFault.OTHER_CONFIG,
        ),
        (damaged("text", lambda x, _: tiny.edit_config(x, head_dim="")), UpdateFault.OTHER_CONFIG),
        (damaged("short", edit_shard(lambda x, k: x | {k: x[k][:3]})), UpdateFault.OTHER_TENSORS),
        (
            damaged("few", edit_shard(lambda x, k: {"other": x.pop(k)} | x)),
            UpdateFault.OTHER_TENSORS,
        ),
        (damaged("nan", edit_shard(lambda x, k: x | {k: x[k] / 0})), UpdateFault.NOT_FINITE),
        ({name: zeros[name] for name in zeros if name != norm}, UpdateFault.INCOMPLETE),
        (zeros | {"module.extra": zeros[norm]}, UpdateFault.OTHER_TENSORS),
        (zeros | {norm: zeros[norm][:1]}, UpdateFault.OTHER_TENSORS),
        (zeros | {norm: zeros[norm].long()}, UpdateFault.OTHER_TENSORS),
        (zeros | {norm: zeros[norm].numpy()}, UpdateFault.OTHER_TENSORS),
        (zeros | {norm: zeros[norm] / 0}, UpdateFault.NOT_FINITE),
    ]
    async with service(live()) as (run, step, _):
        losses = [await step(0)]
        await run.update_target(tuned)
        assert (await run.update_target(good)).version == 2
        for weights, cause in bad_weights:
            with refused(cause=cause):
                await run.update_target(weights)
        losses += [await step(seed) for seed in range(1, 4)]
    assert losses == expected
    with failed(RunFault.HAS_ENDED):
        await run.update_target(tuned)


async def test_the_moving_average_outlasts_an_update_and_a_restart(live, tuned):
    # The average differs from the last weights only after the fourth step.
    undisturbed = live("undisturbed", model=str(tuned))
    async with service(undisturbed) as (_, step, _):
        for seed in range(8):
            await step(seed)

    settings = live()
    async with service(settings) as (run, step, _):
        await run.update_target(tuned)
        for seed in range(6):
            await step(seed)
    async with service(settings) as (run, step, _):
        await step(6)
        await run.update_target(tuned)
        await step(7)

    expected = latest_checkpoint(undisturbed.output, pytest.fail)
    exported = await asyncdflash.export(settings)
    weights = load_file(exported.drafter / "model.safetensors")
    torch.testing.assert_close(weights, dict(expected.tensors("average/")), rtol=0, atol=0)
    assert not torch.allclose(weights["fc.weight"], dict(expected.tensors())["master/fc.weight"])


async def test_in_full_flow_each_step_has_one_target(live, target_folder, tuned, hidden_states):
    async with service(live()) as (run, _, sender):
        for _ in range(200):
            sender.send_nowait(sample(0))
        await tiny.next_of(Stepped, run)
        updated = await run.update_target(tuned)
        while (await tiny.next_of(Stepped, run)).step < updated.step + 2:
            pass
    old = 2 * updated.step
    assert 0 < old < 190
    assert all(torch.equal(states, hidden_states[0]) for states in hidden_states[:old])
    assert not any(torch.equal(states, hidden_states[0]) for states in hidden_states[old:])


async def test_on_several_simulated_gpus_an_update_reaches_every_copy_and_no_streams_race(
    live, tuned, monkeypatch
):
    async def losses(name, target_devices, drafter_devices, split=1):
        drafter = {"devices": drafter_devices, "layers": 1, "taps": [1, 3], "variant": "dflash"}
        settings = live(name, drafter=drafter, devices=target_devices, split=split)
        settings.runtime.graphs = "eager"
        settings.train.optimizer = "adamw"
        async with service(settings) as (run, step, _):
            before = await step(0)
            await run.update_target(tuned)
            return [before, await step(1)]

    expected = await losses("cpu", ["cpu"], ["cpu"])
    simulate(monkeypatch)
    gpus = [f"cuda:{index}" for index in range(5)]
    assert await losses("gpus", gpus[:4], gpus[2::2], split=2) == pytest.approx(expected, abs=1e-4)
    assert list(islice(races(trace), 5)) == []


async def test_watching_takes_the_newest_whole_checkpoint_and_so_does_a_restart(
    live, target_folder, tuned, tmp_path, hidden_states
):
    watched = tmp_path / "checkpoints"
    settings = live(watch=watched)
    async with service(settings) as (run, step, _):
        await step(0)
        first = shutil.copytree(tuned, tmp_path / "first")
        shard = sorted(first.glob("*.safetensors"))[0]
        whole = shard.read_bytes()
        shard.write_bytes(whole[:-1])
        watched.mkdir()
        first.rename(watched / "step_9")
        assert "step_9" in (await tiny.next_of(Notice, run)).message
        await step(1)
        assert is_step_of(target_folder, 1, hidden_states)
        (watched / "step_9" / shard.name).write_bytes(whole)
        assert (await tiny.next_of(TargetUpdated, run)).folder == watched / "step_9"
        await step(2)
        assert is_step_of(tuned, 2, hidden_states)

    fine_tune(target_folder, watched / "step_10", seed=2)
    newest = fine_tune(target_folder, watched / "global_step_11/actor/huggingface", seed=3)
    fine_tune(target_folder, watched / "tmp-checkpoint-12", seed=4)
    async with service(settings) as (run, step, _):
        updated = await tiny.next_of(TargetUpdated, run)
        await step(3)
    assert (updated.step, updated.version, updated.folder) == (3, 2, newest)
    assert is_step_of(newest, 3, hidden_states)


def test_where_checkpoints_are_marked_as_whole_no_other_is_taken(tuned, tmp_path):
    for name in ("step_1", "step_2", "run/drafters/step-1"):
        shutil.copytree(tuned, tmp_path / name)
    assert len(find_checkpoints(tmp_path, leaving_out=tmp_path / "run")) == 2
    (tmp_path / "step_1/STABLE").touch()
    assert [x.folder.name for x in find_checkpoints(tmp_path, tmp_path / "run")] == ["step_1"]


async def test_a_restart_reloads_a_folder_and_waits_for_tensors(
    live, target_folder, tuned, tmp_path, hidden_states
):
    own_folder = shutil.copytree(target_folder, tmp_path / "model")
    settings = live(model=str(own_folder))
    async with service(settings) as (run, step, _):
        await step(0)
        second = fine_tune(target_folder, tmp_path / "second", seed=2)
        (second / "model.safetensors").replace(own_folder / "model.safetensors")
        assert str(own_folder) in (await tiny.next_of(Notice, run)).message
        await run.update_target(own_folder)
    async with service(settings) as (run, step, _):
        await step(1)
        assert is_step_of(own_folder, 1, hidden_states)
        await run.update_target(tuned)
    async with service(settings) as (run, step, _):
        restored = await tiny.next_of(TargetUpdated, run)
        assert (restored.step, restored.version, restored.folder) == (2, 2, tuned)
        await step(2)
        assert is_step_of(tuned, 2, hidden_states)
        await run.update_target(load_file(target_folder / "model.safetensors"))
    async with service(settings) as (run, _, sender):
        sender.send_nowait(sample(6))
        sender.send_nowait(sample(7))
        await tiny.next_of(Planned, run)
        await anyio.sleep(0.2)
        assert (await run.update_target(tuned)).step == 3
        await tiny.next_of(Stepped, run)
        assert is_step_of(tuned, 3, hidden_states)


async def test_no_comparison_spans_an_update(live, tuned, monkeypatch):
    """The first measurement hangs, so the update must cut it off. The second is waited for."""
    log = []
    may_finish = anyio.Event()
    evaluate = Evaluator.evaluate

    async def slow_evaluate(*arguments):
        log.append("measuring")
        await may_finish.wait()
        return await evaluate(*arguments)

    async def update():
        await run.update_target(tuned)
        log.append("updated")

    async def until_measuring(count):
        while log.count("measuring") < count:  # noqa: ASYNC110
            await anyio.sleep(0.01)

    monkeypatch.setattr(Evaluator, "evaluate", slow_evaluate)
    settings = live(every=1)
    settings.eval.path = settings.data.path
    async with service(settings) as (run, step, _), anyio.create_task_group() as tasks:
        await step(0)
        await until_measuring(1)
        await update()
        await until_measuring(2)
        tasks.start_soon(update)
        await anyio.sleep(0.1)
        assert log.count("updated") == 1
        may_finish.set()
        assert (await tiny.next_of(Exported, run)).step == 1
        assert (await tiny.next_of(TargetUpdated, run)).version == 2


def test_older_samples_give_way_to_newer_ones():
    buffer = ReplayBuffer(capacity=8, max_reuse=9)
    for _ in range(4):
        buffer.add(tiny.random_sample(10, prompt=1, seed=0))
    buffer.mark_stale()
    lengths = []
    for _ in range(4):
        buffer.add(tiny.random_sample(11, prompt=1, seed=0))
        (row,) = buffer.draw(1, 99, packs=True, rng=np.random.default_rng(0))
        lengths.append([len(sample.ids) for sample in row])
    assert lengths == [[11] * new + [10] * (4 - new) for new in range(1, 5)]


@pytest.mark.parametrize("variant", ["qwen3-moe", "gemma2", "qwen3+lora", "quantised"])
def test_a_folder_whose_tensors_are_stacked_tied_wrapped_or_repacked(variant, tmp_path):
    if variant == "quantised":
        stored, _ = save_quantised("qwen3", "compressed:W4A16", tmp_path)
        folder, adapter = stored, None
        new_folder = shutil.copytree(stored, tmp_path / "new")
        tensors = load_file(stored / "model.safetensors")
        flipped = {name: x.flip(0) if x.dim() == 2 else x for name, x in tensors.items()}
        save_file(flipped, new_folder / "model.safetensors", {"format": "pt"})
    else:
        source = save_variant(variant, tmp_path)
        folder, adapter = source["model"], source.get("adapter")
        new_folder = fine_tune(folder, tmp_path / "new")
    ids = torch.arange(20)[None]
    expected = tiny.load_target(new_folder, adapter=adapter).model(ids).logits
    target = tiny.load_target(folder, adapter=adapter)
    assert not torch.equal(target.model(ids).logits, expected)
    check_folder(target.spec, new_folder)
    tensors = read_folder(target, new_folder)
    check_tensors(target, tensors)
    copy_into(target, tensors)
    assert torch.equal(target.model(ids).logits, expected)


def test_a_critic_is_refused_though_it_has_all_of_a_tied_targets_tensors(tmp_path):
    config = tiny.qwen3()
    config.tie_word_embeddings = True
    folder = tiny.save_target(tmp_path / "target", config)
    spec = tiny.load_target(folder).spec
    critic = tmp_path / "critic"
    transformers.AutoModelForTokenClassification.from_pretrained(folder).save_pretrained(critic)
    for architecture in ("Qwen3ForTokenClassification", "Qwen3ForCausalLM"):
        tiny.edit_config(critic, architectures=[architecture])
        with refused(cause=UpdateFault.OTHER_HEAD):
            check_folder(spec, critic)
    actor = shutil.copytree(folder, tmp_path / "actor")
    tiny.edit_config(actor, architectures=["CriticModel"])
    with refused(cause=UpdateFault.OTHER_HEAD):
        check_folder(spec, actor)
    tiny.edit_config(actor, architectures=["FSDPQwen3ForCausalLM"])
    check_folder(spec, actor)


async def test_pruning_spares_the_drafters_that_the_proxy_needs(live):
    settings = live(every=1)
    settings.eval.path = settings.data.path
    settings.eval.limit = 1
    settings.eval.max_new_tokens = 2
    run_dir = RunDir(settings.output)
    async with service(settings) as (run, step, _):
        await step(0)
        await tiny.next_of(Exported, run)
        folders = [run_dir.export(number) for number in range(1, 9)]
        trial = Trial(drafter=folders[2], displaced=folders[3], displaced_ticket="any")
        Verdicts(winner=folders[1], open_trial=trial).save(run_dir)
        for seed in range(1, 8):
            await step(seed)
            await tiny.next_of(Exported, run)
    gone = {folder for folder in folders if not folder.exists()}
    assert gone == {folders[0], folders[4]} - {run_dir.best_export()}


async def test_cards_and_reports_say_once_it_is_so_that_the_target_was_updated(live, tuned):
    settings = live(every=1)
    settings.eval.path = settings.data.path
    settings.eval.limit = 1
    async with service(settings) as (run, step, sender):
        await step(0)
        before = (await tiny.next_of(Exported, run)).drafter
        await run.update_target(tuned)
        await step(1)
        sender.close()
        async for _ in run:
            pass
    assert "for an updated" not in (before / "README.md").read_text()
    for name in ("drafter/README.md", "report.html"):
        assert "for an updated" in (settings.output / name).read_text()
    assert "newer weights" in (settings.output / "report.json").read_text()


async def test_only_a_live_run_has_a_changing_target(make_settings, tuned):
    async with Coordinator(make_settings()) as run:
        with refused(cause=RunFault.NOT_LIVE):
            await run.update_target(tuned)
    with refused("target.watch", RunFault.NOT_LIVE):
        await tiny.run(make_settings(target={"watch": tuned}))


async def test_check_works_during_a_live_run(live, make_settings):
    events = []
    expected = await asyncdflash.check(make_settings())
    async with service(live()) as (_, step, _):
        assert await asyncdflash.check(make_settings(), on_event=events.append) == expected
        assert math.isfinite(await step(0))
    assert events


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
async def test_an_update_reaches_cuda_graphs_and_fp8_copies_and_compiles_nothing(
    live, tuned, precision
):
    on_gpu = {"devices": ["cuda"], "precision": precision}
    async with service(live("loaded", drafter=on_gpu, model=str(tuned), **on_gpu)) as (
        run,
        step,
        _,
    ):
        expected = [await step(seed) for seed in range(2)]
    async with service(live(drafter=on_gpu, **on_gpu)) as (run, step, _):
        await tiny.next_of(Planned, run)
        compiled = dict(torch._dynamo.utils.counters["frames"])
        await run.update_target(tuned)
        losses = [await step(seed) for seed in range(2)]
        assert dict(torch._dynamo.utils.counters["frames"]) == compiled
    assert losses == pytest.approx(expected, rel=1e-3)
