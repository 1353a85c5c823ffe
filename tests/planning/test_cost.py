"""What `check` estimates, against real runs here and times measured on an H100 and an H200."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf

import asyncdflash
from asyncdflash import Generated, Notice, Planned, Settings
from asyncdflash.cli import main
from asyncdflash.config.settings import TargetSettings
from asyncdflash.planning.gpus import GpuFault, find_gpu
from asyncdflash.planning.sizes import kv_cache_bytes, recurrent_state_bytes
from asyncdflash.target.spec import TargetSpec
from tests import families, tiny
from tests.data.kit import write
from tests.refusals import refused

pytestmark = pytest.mark.anyio
RECIPES = Path(__file__).parents[2] / "settings"
FIVE_TAPS = {"drafter__taps": [1, 9, 17, 25, 33]}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Qwen3-8B's dimensions without weights, and samples that fill a row each."""
    folder = tiny.save_target(tmp_path_factory.mktemp("large"))
    (folder / "model.safetensors").unlink()
    shape = {"hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 36}
    shape |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    tiny.qwen3(vocab_size=151_936, **shape).save_pretrained(folder)
    line = json.dumps({"input_ids": [9] * 3072, "loss_mask": [0] * 8 + [1] * 3064})
    (folder / "samples.jsonl").write_text(f"{line}\n" * 4)
    return folder


@pytest.fixture
def estimate(large, prompts_file, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)

    async def run(recipe="qwen3-8b.toml", on_event=None, **given):
        given = {name.replace("__", "."): value for name, value in given.items()}
        places = {"target.model": str(large), "data.path": [str(large / "samples.jsonl")]}
        places |= {"output": tmp_path / "run", "eval.path": [str(prompts_file)]}
        settings = Settings(recipe=RECIPES / recipe, **places | given)
        return (await asyncdflash.check(settings, on_event=on_event)).cost

    return run


@pytest.mark.parametrize(
    "gpu, given, step, memory",
    [
        ("H200", {"generate__temperature": 0.7}, 0.943, 43.0),
        ("H100", FIVE_TAPS | {"train__batch_tokens": 24_576}, 1.638, 42.9),
        (
            "H100",
            FIVE_TAPS | {"drafter__variant": "dflash", "train__optimizer": "adamw"},
            0.734,
            41.7,
        ),
    ],
)
async def test_a_laptop_gives_what_a_gpu_measured(estimate, gpu, given, step, memory):
    in_bf16 = {"target__precision": "bf16", "drafter__precision": "bf16"}
    given = {"train__batch_tokens": 12_288} | in_bf16 | given
    cost = await estimate(plan__gpu=gpu, train__steps=10_000, **given)
    assert (cost.gpu, cost.precision, cost.steps) == (gpu.lower(), "bf16", 10_000)
    assert cost.seconds["train"] == pytest.approx(10_000 * step, rel=0.1)
    assert cost.memory == {"cuda:0": pytest.approx(memory, rel=0.05)}


@pytest.mark.parametrize(
    "given, precision",
    [
        ({"plan__gpu": "h100"}, "fp8"),
        ({"plan__gpu": "a100"}, "bf16"),
        # The target's FP8 copy would leave too little of it free.
        ({"plan__gpu": "l40s"}, "bf16 and fp8"),
        ({"plan__gpu": "l40s:2"}, "fp8"),
        ({"plan__gpu": "h100", "runtime__graphs": "eager"}, "bf16"),
        ({"plan__gpu": "h100", "drafter__precision": "bf16"}, "fp8 and bf16"),
    ],
)
async def test_fp8_is_the_default_where_it_is_faster_and_fits(estimate, given, precision):
    assert (await estimate(**given)).precision == precision


async def test_long_samples_get_the_memory_that_the_targets_fp8_copy_would_take(
    estimate, large, tmp_path
):
    config = json.loads((large / "config.json").read_text()) | {"max_position_embeddings": 2**18}
    target = shutil.copytree(large, tmp_path / "long")
    (target / "config.json").write_text(json.dumps(config))
    sample = {"input_ids": [9] * 150_000, "loss_mask": [0] * 149_900 + [1] * 100}
    data = {"data__path": [str(write(tmp_path / "long.jsonl", [sample]))], "data__max_length": None}
    cost = await estimate(plan__gpu="h100", target__model=str(target), **data)
    assert cost.precision == "bf16 and fp8" and cost.memory["cuda:0"] < cost.capacity


async def test_a_narrow_target_stays_in_bf16(make_settings):
    auto = {"precision": "auto"}
    settings = make_settings(target=auto, drafter=auto, plan={"gpu": "h100"})
    assert (await asyncdflash.check(settings)).cost.precision == "bf16"


async def test_a_laptop_plans_the_recipe_for_eight_gpus_and_says_so(estimate):
    events = []
    cost = await estimate("qwen3-8b-8-gpus.toml", events.append, train__steps=10_000)
    assert any("need 8 GPUs" in x.message and "h100" in x.message for x in tiny.of(Notice, events))
    assert list(cost.memory) == [f"cuda:{index}" for index in range(8)]
    # The target's weights take 15.3 GiB, and their FP8 copy 7.6.
    assert 22.9 < cost.memory["cuda:0"] < 25.6 and 12 < cost.memory["cuda:7"] < 20
    one = await estimate(plan__gpu="h100", train__steps=10_000, train__batch_tokens=61_440)
    assert 6 < one.seconds["train"] / cost.seconds["train"] < 8.5
    assert "not been checked for several GPUs" in cost.basis[-1]


async def test_a_system_prompt_is_counted_once_before_any_reply_is_written(estimate, tmp_path):
    def text(length, seed):
        return " ".join(random.Random(seed).choices(tiny.WORDS, k=length))

    async def cost_with(system_prompt_of):
        records = [
            {
                "messages": [
                    {"role": "system", "content": system_prompt_of(number)},
                    {"role": "user", "content": text(12, number)},
                ]
            }
            for number in range(100)
        ]
        file = write(tmp_path / "chats.jsonl", records)
        return await estimate(plan__gpu="h200", data__path=[str(file)], plan__reply_tokens=20)

    shared = await cost_with(lambda _: text(900, 0))
    unshared = await cost_with(lambda number: text(900, number))
    assert shared.tokens == unshared.tokens == unshared.read_tokens
    assert shared.read_tokens < 0.2 * shared.tokens
    # 99 prefills of 896 tokens take 1.2 PFLOP, and an H200 does less than one a second.
    assert 1.2 < unshared.seconds["generate"] - shared.seconds["generate"] < 3


async def test_a_moe_costs_more_than_its_active_weights_and_less_than_all(estimate, tmp_path):
    shape = {"hidden_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 32}
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    configs = [
        hf.Qwen3Config(**shape, num_key_value_heads=4, intermediate_size=8 * 768),
        hf.Qwen3MoeConfig(**shape, **experts, head_dim=128, intermediate_size=8 * 768),
        hf.Qwen3Config(**shape, num_key_value_heads=4, intermediate_size=128 * 768),
    ]
    times = []
    for number, config in enumerate(configs):
        config.save_pretrained(folder := tiny.save_target(tmp_path / str(number)))
        target = {"target__model": str(folder), "target__precision": "bf16"}
        cost = await estimate(plan__gpu="h100", train__steps=1000, **target)
        times.append(cost.seconds["train"])
    assert 1.02 * times[0] < times[1] < times[2] / 2


async def test_a_target_without_attention_has_an_estimate(estimate, tmp_path):
    config = hf.MambaConfig(vocab_size=96, hidden_size=64, num_hidden_layers=4)
    config.save_pretrained(folder := tiny.save_target(tmp_path / "mamba"))
    cost = await estimate(plan__gpu="h100", target__model=str(folder), data__self_prompts=10)
    assert 0 < cost.seconds["generate"] < 1000


@pytest.mark.parametrize("family", ["qwen3.5", "nemotron-h", "bamba", "falcon-h1", "zamba2"])
def test_a_hybrids_state_and_keys_are_as_large_as_in_transformers_cache(family, tmp_path):
    model = hf.AutoModelForCausalLM.from_pretrained(families.save_family(family, tmp_path))
    layers = model(torch.tensor([[5, 6]]), use_cache=True).past_key_values.layers
    states = [x for layer in layers for x in getattr(layer, "recurrent_states", {}).values()]
    keys = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
    spec = TargetSpec(TargetSettings(model=str(tmp_path)))
    assert recurrent_state_bytes(spec) == sum(x.nbytes for x in states if x is not None) > 0
    assert 2 * kv_cache_bytes(spec, torch.float32) == sum(x.nbytes for x in keys if x is not None)


async def test_a_split_target_is_shared_out(estimate):
    machine = {"plan__gpu": "l40s:3", "target__precision": "bf16"}
    whole = await estimate(**machine, target__devices="cuda:0", drafter__devices="cuda:2")
    split = await estimate(**machine, target__split=2)
    # Half of the layers' 12.9 GiB go to the second device.
    assert whole.memory["cuda:0"] - split.memory["cuda:0"] == pytest.approx(6.5, abs=0.15)
    assert split.memory["cuda:2"] == whole.memory["cuda:2"]


async def test_a_split_target_is_planned_without_gpus(make_settings, monkeypatch):
    monkeypatch.setattr("asyncdflash.planning.server_placement.visible_devices", lambda: ["cpu"])
    on_cpu = make_settings(target={"split": 2, "devices": ["cpu", "cpu"]})
    assert (await asyncdflash.check(on_cpu)).cost.memory.keys() == {"cpu"}
    unnamed = make_settings(target={"split": 2, "devices": None}, drafter={"devices": None})
    cost = (await asyncdflash.check(unnamed)).cost
    assert (cost.gpu, [*cost.memory]) == ("h100", ["cuda:0", "cuda:1"])


@pytest.mark.parametrize(
    "given, setting, cause, naming",
    [
        *(
            ({"plan__gpu": name}, "plan.gpu", GpuFault.UNKNOWN, [name, "l40s"])
            for name in ("h900", "8 x h100", "h100 x8", "h100:0")
        ),
        (
            {"plan__gpu": "a100", "drafter__precision": "fp8"},
            "drafter.precision",
            GpuFault.NO_FP8,
            ["a100", "fp8"],
        ),
        (
            {"plan__gpu": "h100:2", "drafter__devices": "cuda:2"},
            "plan.gpu",
            GpuFault.TOO_FEW,
            ["cuda:2", " 2", "h100:3"],
        ),
    ],
)
async def test_a_plan_that_cannot_be_is_refused(make_settings, given, setting, cause, naming):
    settings = make_settings()
    for name, value in given.items():
        section, key = name.split("__")
        setattr(getattr(settings, section), key, value)
    with refused(setting, cause, naming):
        await asyncdflash.check(settings)


def test_gpus_are_known_by_their_drivers_names():
    names = {
        "NVIDIA H100 80GB HBM3": "h100",
        "NVIDIA H100 PCIe": "h100-pcie",
        "NVIDIA A100-SXM4-40GB": "a100-40gb",
        "NVIDIA A100-SXM4-80GB": "a100",
        "rtx4090": "4090",
        "NVIDIA L40S": "l40s",
    }
    assert {name: find_gpu(name).name for name in names} == names
    assert find_gpu("NVIDIA L40") is None


async def test_tokens_and_steps_are_a_real_runs_once_its_replies_are_there(make_settings):
    settings = make_settings(train={"steps": None, "epochs": 1})
    guess = (await asyncdflash.check(settings)).cost
    assert "a guess" in guess.basis[0] and 0 < guess.reply_tokens < guess.tokens
    assert (guess.gpu, guess.precision, guess.seconds) == (None, "fp32", {})
    events = await tiny.run(settings)
    (generated,), (planned,) = tiny.of(Generated, events), tiny.of(Planned, events)
    cost = (await asyncdflash.check(settings)).cost
    assert "replies.jsonl" in cost.basis[0]
    assert (cost.reply_tokens, cost.steps) == (generated.tokens, planned.steps)


async def test_a_reply_length_that_is_given_is_taken(make_settings):
    settings = make_settings()
    settings.plan.reply_tokens = 20
    checked = await asyncdflash.check(settings)
    assert checked.cost.reply_tokens == 20 * checked.census.to_regenerate


def test_the_summary_says_what_does_not_fit(large, prompts_file, capsys):
    flags = ["--target", str(large), "--data", str(prompts_file), "--plan.gpu", "4090"]
    assert main(["check", "--recipe", str(RECIPES / "qwen3-8b.toml"), *flags]) == 2
    shown, error = capsys.readouterr()
    assert "the job does not fit: cuda:0 needs" in error
    for words in ("1 x 4090, in bf16", "cuda:0 (does not fit)", "GPU hours", "checkpoints"):
        assert words in shown


@pytest.mark.anyio
async def test_a_cpu_has_no_times_but_the_stages_proportions(make_settings):
    short, long = [
        (await asyncdflash.check(make_settings(train={"steps": steps}))).cost
        for steps in (10, 10_000)
    ]
    assert (long.seconds, list(long.proportions)) == ({}, ["generate", "train", "evaluate"])
    assert sum(long.proportions.values()) == pytest.approx(1)
    assert short.proportions["train"] < 0.5 < long.proportions["train"]


async def test_a_small_chat_model_is_guessed_to_write_shorter_replies(
    estimate, target_folder, prompts_file
):
    given = {"data__path": [str(prompts_file)], "eval__path": [], "data__max_length": 4096}
    large = await estimate(**given)
    small = await estimate(**given, target__model=str(target_folder))
    assert 0 < small.reply_tokens < large.reply_tokens
