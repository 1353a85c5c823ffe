"""Whole runs on a GPU: graph modes, overlap, layouts and families."""

import json
import threading

import anyio
import pytest
import torch
from transformers import GenerationConfig

from asyncdflash import Coordinator, Evaluated, Notice, Planned, Stepped, doctor
from asyncdflash.drafter.variants import VARIANTS
from asyncdflash.engine.engine import Engine
from asyncdflash.engine.request import Request
from asyncdflash.engine.sampling_params import SamplingParams
from asyncdflash.runtime.devices import has_fp8
from asyncdflash.runtime.executor import start_executor
from asyncdflash.runtime.streams import SideStream, StreamEvent
from asyncdflash.train.pipeline import Pipeline
from asyncdflash.train.trainer import Trainer
from tests import tiny
from tests.decoding import finish, make_engine, smallest_cache
from tests.families import save_variant
from tests.processes import torchrun

pytestmark = [pytest.mark.gpu, pytest.mark.anyio]
GPU = {"devices": ["cuda:0"], "precision": "bf16"}
# Each of 30 steps has two rows: a graph for the target and one, or two trees, for the drafter.
REPLAYS = {"off": 0, "manual": 30 * (2 * 2 + 1), "trees": 30 * 2 * 3}


@pytest.fixture
def train(make_settings, tokens_file, tmp_path):
    async def train(name, graphs, target=GPU, drafter=GPU, steps=30, **more):
        settings = make_settings(
            output=tmp_path / name,
            target=target,
            drafter=drafter,
            data={"path": [str(tokens_file)], "max_length": 256},
            # At three times this rate, rounding alone moves a curve by more than 2%.
            train={"steps": steps, "batch_tokens": 512, "anchors": 64, "lr": 0.005} | more,
            runtime={"graphs": graphs},
        )
        return await tiny.run(settings)

    return train


@pytest.fixture
def after_warm_up(monkeypatch):
    """Functions to call once a run has warmed up, before its first step."""
    calls, warm_up = [], Pipeline.warm_up

    async def spy(self, precompiled):
        await warm_up(self, precompiled)
        for call in calls:
            call()

    monkeypatch.setattr(Pipeline, "warm_up", spy)
    return calls


@pytest.fixture
def counted(after_warm_up, monkeypatch):
    """Compilations, captures and replays so far, as the last run's steps began and ended."""
    graphs, warm, trained, run = {"capture_begin": 0, "replay": 0}, {}, {}, Trainer.run
    for method in graphs:

        def count(*args, method=method, real=getattr(torch.cuda.CUDAGraph, method), **kwargs):  # noqa: B008
            graphs[method] += 1
            return real(*args, **kwargs)

        monkeypatch.setattr(torch.cuda.CUDAGraph, method, count)

    def counts():
        return {**graphs, "compiled": torch._dynamo.utils.counters["frames"]["total"]}

    async def spy(trainer):
        await run(trainer)
        trained.update(counts())

    monkeypatch.setattr(Trainer, "run", spy)
    after_warm_up.append(lambda: warm.update(counts()))
    return warm, trained


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("mode", REPLAYS)
async def test_a_mode_gives_eagers_curve_and_compiles_only_in_warm_up(
    mode, variant, train, counted
):
    drafter, (warm, trained) = GPU | {"variant": variant}, counted
    eager = tiny.losses(await train("eager", "eager", drafter=drafter))
    events = await train(mode, mode, drafter=drafter)
    assert tiny.of(Planned, events)[0].graphs == mode
    assert eager[-1] < 0.7 * eager[0]
    assert tiny.losses(events) == pytest.approx(eager, rel=0.02)
    assert warm["compiled"] > 0
    assert trained == {**warm, "replay": warm["replay"] + REPLAYS[mode]}


@pytest.mark.parametrize("mode", ["manual", "trees"])
async def test_our_kernels_and_the_drawn_gradient_give_eagers_curve(
    mode, train, tmp_path, monkeypatch
):
    wide = tiny.save_target(tmp_path / "wide", tiny.qwen3(hidden_size=128, head_dim=64))
    target = GPU | {"model": str(wide)}
    eager = tiny.losses(await train("eager", "eager", target))
    monkeypatch.setattr("asyncdflash.train.loss.EXACT_VOCABULARY", 0)
    assert eager[-1] < 0.7 * eager[0]
    assert tiny.losses(await train(mode, mode, target)) == pytest.approx(eager, abs=0.03 * eager[0])


@pytest.mark.parametrize("variant", ["lilicorr", "dspark"])
@pytest.mark.parametrize("mode", ["manual", "trees"])
async def test_a_variants_distilled_loss_gives_eagers_curve(mode, variant, train):
    given = {"drafter": GPU | {"variant": variant}, "distill": True}
    eager = tiny.losses(await train("eager", "eager", **given))
    assert tiny.losses(await train(mode, mode, **given)) == pytest.approx(eager, rel=0.02)


@pytest.mark.parametrize(
    "mode, variant, precision",
    [
        ("manual", "dflash2", "bf16"),
        ("trees", "dflash2", "bf16"),
        ("manual", "dflash2", "fp8"),
        ("manual", "lilicorr", "bf16"),
        ("manual", "lilicorr", "fp8"),
        ("manual", "dspark", "bf16"),
        ("manual", "dspark", "fp8"),
    ],
)
async def test_the_default_recipe_for_a_target_that_samples(
    mode, variant, precision, train, counted, tmp_path
):
    """Distillation and the curriculum, with heads that our attention kernels take."""
    wide = tiny.save_target(tmp_path / "wide", tiny.qwen3(hidden_size=128, head_dim=64))
    generation = GenerationConfig.from_pretrained(wide)
    generation.update(do_sample=True, temperature=0.7, top_k=6, top_p=0.9)
    if variant == "lilicorr":  # Penalties take another path through the labels.
        generation.update(repetition_penalty=1.1, frequency_penalty=0.2)
    generation.save_pretrained(wide)
    target, (warm, trained) = GPU | {"model": str(wide)}, counted
    drafter = GPU | {"block_size": 16, "variant": variant, "precision": precision}
    eager = tiny.losses(await train("eager", "eager", target, drafter))
    events = await train(mode, mode, target, drafter)
    assert tiny.of(Planned, events)[0].distills
    assert [step.halved for step in tiny.of(Stepped, events)] == [True] * 24 + [False] * 6
    assert tiny.losses(events) == pytest.approx(eager, rel=0.03)
    assert trained == {**warm, "replay": warm["replay"] + REPLAYS[mode]}


async def test_target_and_drafter_kernels_overlap_on_two_streams(
    make_settings, tmp_path, after_warm_up, monkeypatch
):
    wide = tiny.qwen3(hidden_size=512, intermediate_size=2048, num_hidden_layers=16)
    folder = tiny.save_target(tmp_path / "wide", wide)
    settings = make_settings(
        target={**GPU, "model": str(folder)},
        drafter=GPU,
        data={"path": [str(tiny.save_tokens(tmp_path / "t.jsonl", 200, 400))], "max_length": 2048},
        train={"steps": 10, "batch_tokens": 8192},
        eval={"limit": 1, "max_new_tokens": 3},
    )
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    after_warm_up.append(profiler.start)
    run = Trainer.run

    async def traced(trainer):
        await run(trainer)
        profiler.stop()

    monkeypatch.setattr(Trainer, "run", traced)
    await tiny.run(settings)
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))

    streams = {}
    for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]:
        if event.get("cat") == "kernel":
            streams.setdefault(event["args"]["stream"], []).append(event)
    target, drafter = (
        torch.tensor([[k["ts"], k["ts"] + k["dur"]] for k in kernels], dtype=torch.float64)
        for kernels in sorted(
            streams.values(), key=lambda ks: any("backward" in k["name"] for k in ks)
        )
    )
    begun = torch.maximum(target[:, None, 0], drafter[None, :, 0])
    together = (torch.minimum(target[:, None, 1], drafter[None, :, 1]) - begun).clamp(min=0)
    print(f"{int((together > 0).sum())} pairs of kernels overlap, for {together.sum():.0f} us")
    assert len(streams) == 2
    assert (together > 0).sum() > 100


@pytest.mark.parametrize(
    "target, drafter",
    [
        ({"devices": "cuda:0,cuda:0"}, {"devices": "cuda:0,cuda:0"}),
        ({"devices": "cpu"}, {}),
        ({"devices": "cuda:0,cpu", "split": 2}, {"devices": "cuda:0,cpu"}),
    ],
    ids=["2+2", "target on the CPU", "both roles on both"],
)
async def test_a_layout_gives_the_curve_of_one_and_one(train, target, drafter):
    fp32 = {**GPU, "precision": "fp32"}
    plain = await train("plain", "auto", fp32, fp32, steps=20)
    other = await train("other", "auto", fp32 | target, fp32 | drafter, steps=20)
    assert tiny.losses(other) == pytest.approx(tiny.losses(plain), abs=1e-3)


def test_a_sum_beside_the_backward_pass_waits_for_an_event_that_a_graph_records():
    device, own, side = (
        torch.device("cuda:0"),
        torch.cuda.Stream(),
        SideStream(torch.device("cuda")),
    )
    with torch.cuda.stream(own):
        value, event = torch.zeros((), device=device), StreamEvent(device, external=True)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=own):
            torch.cuda._sleep(10**8)
            value += 1
            event.record()
            torch.cuda._sleep(10**9)
            value += 1
        for replay in range(3):
            graph.replay()
            with side.using():
                event.wait(device)
                assert value.item() == 2 * replay + 1
            own.synchronize()


def test_one_process_under_torchrun_trains_through_nccl(make_settings):
    settings = make_settings(runtime={"graphs": "eager"}, drafter={"devices": "cuda:0,cuda:0"})
    with torchrun(settings, processes=1) as agent:
        log = agent.communicate(timeout=300)[1]
    assert agent.returncode == 0, log
    plain = make_settings(output=settings.output / "plain")
    expected = tiny.losses(anyio.run(tiny.run, plain))
    assert tiny.logged_losses(settings.output) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "family, devices, variant",
    [
        *((x, "cuda:0", "dflash2") for x in ("qwen3", "gemma2", "gpt-oss", "qwen3-next")),
        ("qwen3", "cuda:0,cpu", "dflash2"),
        *(("qwen3", "cuda:0", variant) for variant in ("lilicorr", "dspark")),
    ],
)
async def test_graphed_decoding_writes_what_the_cpu_does(
    family, devices, variant, tmp_path, monkeypatch
):
    smallest_cache(monkeypatch)
    folder = save_variant(family, tmp_path)["model"]

    def write(device):
        target = tiny.load_target(folder, device)
        prompts = [tiny.random_sample(1 + 7 * seed, 0, seed).ids.tolist() for seed in range(20)]
        found = []
        for drafter in (None, tiny.random_drafter(target, variant=variant)[0]):
            requests = [Request(x, 45 + len(x) % 17, (0,), seed=len(x)) for x in prompts]
            engine = make_engine(
                target, drafter, SamplingParams(1, repetition_penalty=1.2), length=200
            )
            found.append([(x.reply, x.tokens_per_step) for x in finish(engine, requests)])
            assert engine.scheduler.num_preemptions
        return found

    async with start_executor("target", "cuda:0") as executor:
        assert await executor.run(write, devices) == await executor.run(write, "cpu")


@pytest.mark.parametrize(
    "family", ["mistral", "qwen3-moe", "gemma4", "gpt-oss", "qwen3.5", "qwen3-vl+lora"]
)
async def test_a_family_runs_the_whole_job(family, make_settings, tmp_path):
    target = GPU | save_variant(family, tmp_path)
    events = await tiny.run(make_settings(target=target, drafter=GPU, train={"steps": 12}))
    losses = tiny.losses(events)
    assert min(losses[-3:]) < losses[0]
    assert tiny.of(Evaluated, events)


async def test_the_doctor_finds_that_every_mode_works():
    findings = await doctor(["cuda:0"])
    assert [finding for finding in findings if not finding.works] == []
    assert len(findings) == 6 + has_fp8(torch.device("cuda:0"))


async def test_a_drafters_gpu_writes_replies_too(make_settings, tmp_path, monkeypatch):
    threads, step = set(), Engine.step

    def spy(engine):
        threads.add(threading.current_thread().name.partition("_")[0])
        return step(engine)

    def settings(name, device):
        data = {"path": [str(tiny.save_prompts(tmp_path / "many.jsonl", 400))]}
        changes = {"generate": {"temperature": 1}, "drafter": {"devices": device}, "data": data}
        return make_settings(output=tmp_path / name, **changes)

    alone = tiny.losses(await tiny.run(settings("alone", "cpu")))
    monkeypatch.setattr(Engine, "step", spy)
    events = await tiny.run(settings("both", "cuda:0"))
    assert threads == {"target-0", "writer-0"}
    assert tiny.losses(events) == pytest.approx(alone, abs=1e-3)
    assert tiny.of(Notice, events) == []  # Such as one that compiling ahead has failed.


async def test_a_run_shares_its_gpu_and_measures_exports_beside_training(make_settings):
    taken = torch.empty(int(0.3 * torch.cuda.mem_get_info()[0]), dtype=torch.uint8, device="cuda")
    settings = make_settings(target=GPU, drafter=GPU, train={"steps": 10**6}, eval={"every": 20})
    async with Coordinator(settings) as run:
        assert (await tiny.next_of(Evaluated, run)).acceptance.passes
        assert (await tiny.next_of(Stepped, run)).applied
    del taken
