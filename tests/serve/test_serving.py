import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

import asyncdflash
from asyncdflash.drafter.defaults import resolve_drafter_config
from asyncdflash.planning.serving import (
    model_card_commands,
    read_serving_setup,
    serving_commands,
)
from asyncdflash.serve.commands import speculative_command_lines
from asyncdflash.serve.runtimes import MIN_VERSIONS, RUNTIMES
from asyncdflash.serve.support import ServingSetup
from asyncdflash.target.spec import TargetSpec
from tests import families, tiny


def commands_by_runtime(target, drafter, block_size, served=None):
    served = served or ServingSetup()
    commands = {}
    for runtime in served.usable_runtimes():
        lines = speculative_command_lines(runtime, target, drafter, block_size, served)
        commands[runtime] = "\n".join(map(shlex.join, lines))
    return commands


def value_of(flag: str, command: str) -> str:
    words = shlex.split(command)
    return words[words.index(flag) + 1]


def test_each_runtime_counts_the_block_in_its_own_way():
    commands = commands_by_runtime("org/target", "drafter", 16)
    assert commands.keys() == MIN_VERSIONS.keys()
    config = json.loads(value_of("--speculative-config", commands["vLLM"]))
    assert config == {"method": "dflash", "model": "drafter", "num_speculative_tokens": 15}
    assert value_of("--speculative-num-draft-tokens", commands["SGLang"]) == "16"
    assert value_of("--spec-draft-n-max", commands["llama.cpp"]) == "15"


def test_dspark_has_its_own_method_and_lilicorr_its_own_versions():
    dspark = ServingSetup(
        drafter_config={"architectures": ["Qwen3DSparkModel"], "sample_from_anchor": True}
    )
    vllm, sglang, llama = commands_by_runtime("org/target", "drafter", 8, dspark).values()
    config = json.loads(value_of("--speculative-config", vllm))
    assert config == {"method": "dspark", "model": "drafter", "num_speculative_tokens": 7}
    assert (
        "DSPARK --speculative-draft-model-path drafter --speculative-dspark-block-size 7" in sglang
    )
    assert "--spec-type draft-dspark --spec-draft-n-max 7" in llama
    assert dspark.min_version("vLLM") == "0.36"
    lilicorr = ServingSetup(drafter_config={"architectures": ["LiLiCorrDraftModel"]})
    assert commands_by_runtime("t", "d", 8, lilicorr) == commands_by_runtime("t", "d", 8)
    assert [*map(lilicorr.min_version, MIN_VERSIONS)] == ["0.36", "0.5.22", "b12651"]


def test_awkward_paths_survive_the_shell(tmp_path):
    target, drafter = tmp_path / "my $model", 'it\'s a "run"; ok/é'
    target.mkdir()
    commands = commands_by_runtime(str(target), drafter, 8)
    assert json.loads(value_of("--speculative-config", commands["vLLM"]))["model"] == drafter
    assert value_of("--model-path", commands["SGLang"]) == str(target)
    assert value_of("--speculative-draft-model-path", commands["SGLang"]) == drafter
    assert value_of("--target-model-dir", commands["llama.cpp"]) == str(target)


def test_a_hub_target_is_downloaded_for_the_converter():
    command = commands_by_runtime("org/target", "drafter", 8)["llama.cpp"]
    assert value_of("download", command) == "org/target"
    assert value_of("--target-model-dir", command) == value_of("--local-dir", command)


def test_a_relative_folder_is_given_in_full(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("models/target", "runs/drafter"):
        (tmp_path / name).mkdir(parents=True)
    commands = commands_by_runtime("models/target", "runs/drafter", 8)
    for command in commands.values():
        assert f" {tmp_path}/models/target " in command and f"{tmp_path}/runs/drafter" in command
    assert "hf download" not in commands["llama.cpp"]


def test_every_runtime_is_told_what_training_was(tmp_path):
    (adapter := tmp_path / "a=b").mkdir()
    arguments = {"enable_thinking": False}
    served = ServingSetup(
        revision="v2", trust_remote_code=True, adapter=str(adapter), adapter_rank=48
    )
    served = replace(
        served, chat_template="t.jinja", template_args=arguments, tensor_parallel_size=4
    )
    served = replace(served, image_args={"max_pixels": 9})
    vllm, sglang, llama = commands_by_runtime("org/target", "org/drafter", 8, served).values()
    assert json.loads(value_of("--mm-processor-kwargs", vllm)) == {"max_pixels": 9}
    assert json.loads(value_of("--mm-process-config", sglang)) == {"image": {"max_pixels": 9}}
    for command in (vllm, sglang):
        assert {"--trust-remote-code", "--enable-lora"} < set(shlex.split(command))
        assert value_of("--revision", command) == "v2"
        assert value_of("--tensor-parallel-size", command) == "4"
        assert value_of("--chat-template", command) == "t.jinja"
        assert json.loads(value_of("--default-chat-template-kwargs", command)) == arguments
    assert json.loads(value_of("--lora-modules", vllm)) == {"name": "adapter", "path": str(adapter)}
    assert value_of("--max-lora-rank", vllm) == "64"
    assert value_of("--lora-paths", sglang) == f"adapter={adapter}"
    assert llama.startswith("hf download org/target --revision v2 ")
    assert "hf download org/drafter --local-dir" in llama
    assert value_of("convert_lora_to_gguf.py", llama) == str(adapter)
    assert value_of("--lora", llama) == "adapter.gguf"
    assert value_of("--chat-template-file", llama) == "t.jinja"
    assert json.loads(value_of("--chat-template-kwargs", llama)) == arguments


@pytest.mark.parametrize(
    "family, drafter, able",
    [
        ("qwen3_5_text", {}, ["vLLM", "SGLang", "llama.cpp"]),
        ("qwen2", {}, ["vLLM"]),
        ("lfm2", {}, ["SGLang", "llama.cpp"]),
        ("gemma3_text", {}, []),
        ("gemma", {}, []),
        ("gpt_neox", {}, []),
        ("mistral3", {}, ["vLLM"]),
        ("kimi_k25", {}, ["vLLM", "SGLang"]),
        ("qwen3", {"model_type": "dflash", "target_num_hidden_layers": 6}, []),
        ("gpt_oss", {"attention_bias": True}, ["vLLM", "SGLang"]),
        ("llama", {"rope_parameters": {"rope_type": "llama3"}}, ["vLLM", "SGLang"]),
        ("qwen3", {"speculators_model_type": "dflash"}, ["vLLM"]),
        ("qwen3", {"speculators_model_type": "dspark"}, ["vLLM", "SGLang", "llama.cpp"]),
        (
            "qwen3",
            {"speculators_model_type": "dspark", "draft_vocab_size": 9},
            ["vLLM", "llama.cpp"],
        ),
        ("qwen3", {"dflash_config": {"projector_type": "dspark"}}, []),
        ("qwen3", {"sample_from_anchor": True}, ["vLLM"]),
        ("qwen3", {"lilicorr_num_layers": 2, "num_hidden_layers": 1}, ["vLLM", "SGLang"]),
        ("qwen3", {"dflash_config": {"use_swa": True}}, ["vLLM", "llama.cpp"]),
    ],
)
def test_a_runtime_that_cannot_serve_says_why_and_has_no_command(family, drafter, able):
    served = ServingSetup(model_type=family, drafter_config=drafter)
    assert list(commands_by_runtime("org/target", "org/drafter", 8, served)) == able
    for runtime in RUNTIMES:
        answer = served.describe_support(runtime)
        assert answer.startswith("yes, from " if runtime in able else "no: ")


def test_nothing_is_promised_of_an_unknown_family():
    served = ServingSetup(model_type="novel")
    assert all(served.describe_support(runtime).startswith("unknown") for runtime in RUNTIMES)
    assert served.command_title("vLLM") == "vLLM 0.36 or newer, if it can tap a novel target"


@pytest.mark.parametrize("model_type, can", [("qwen2", True), ("novel", True), ("gemma2", False)])
def test_whether_any_runtime_can_serve_a_drafter(make_settings, tmp_path, model_type, can):
    settings = make_settings()
    config = resolve_drafter_config(TargetSpec(settings.target), settings.drafter)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    settings.target.model = str(tmp_path)
    setup = read_serving_setup(settings, config.to_json())
    assert bool(setup.usable_runtimes()) == can


def test_the_commands_follow_from_the_settings(make_settings, tmp_path):
    target = families.save_variant("qwen3+lora", tmp_path) | {"split": 3, "devices": None}
    settings = make_settings(target=target, data={"template_args": {"x": 1}})
    drafter = resolve_drafter_config(TargetSpec(settings.target), settings.drafter).to_json()
    (tmp_path / "config.json").write_text(json.dumps(drafter))
    (title, vllm), *_ = serving_commands(settings, str(tmp_path), (), 4).items()
    assert title.endswith("asking for the model adapter")
    assert value_of("--lora-modules", vllm) == f"adapter={target['adapter']}"
    assert value_of("--tensor-parallel-size", vllm) == "4"  # Three cannot share four heads.
    assert value_of("--default-chat-template-kwargs", vllm) == '{"x": 1}'
    for command in model_card_commands(settings, drafter, (), 4).values():
        assert str(tmp_path) not in command and "ADAPTER" in command and "download" not in command


@pytest.mark.parametrize(
    "variant, drafting, drawing",
    [
        ("dflash", None, ""),
        ("dflash", "probabilistic", "vLLM 0.36"),
        ("dflash2", None, "vLLM 0.36, llama.cpp b12651"),
        ("dflash2", "greedy", ""),
    ],
)
def test_a_drafter_draws_where_its_slots_follow_each_other(
    make_settings, variant, drafting, drawing
):
    settings = make_settings(drafter={"variant": variant}, eval={"drafting": drafting})
    drafter = resolve_drafter_config(TargetSpec(settings.target), settings.drafter).to_json()
    switches = '"draft_sample_method": "probabilistic"', "--spec-draft-sampling probabilistic"
    commands = model_card_commands(settings, drafter, (), 4).items()
    titles = [title for title, command in commands if any(x in command for x in switches)]
    assert ", ".join(title.partition(" or newer")[0] for title in titles) == drawing


@pytest.mark.anyio
async def test_check_says_which_runtimes_tap_the_family(make_settings, tmp_path):
    model = str(families.save_family("qwen2", tmp_path / "qwen2"))
    assert (await asyncdflash.check(make_settings(target={"model": model}))).runtimes == {
        "vLLM": "yes, from 0.36",
        "SGLang": "no: it cannot tap a qwen2 target",
        "llama.cpp": "no: it cannot tap a qwen2 target",
    }


@pytest.mark.anyio
async def test_check_says_which_runtimes_would_mis_scale_the_adapter(make_settings, tmp_path):
    target = families.save_variant("qwen3+lora", tmp_path)
    file = Path(target["adapter"], "adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"use_rslora": True}))
    vllm, *others = (await asyncdflash.check(make_settings(target=target))).runtimes.values()
    assert vllm.startswith("yes")
    assert [answer.startswith("no: the adapter has use_rslora") for answer in others] == [True] * 2


def test_the_commands_know_the_targets_dtype_and_the_users_gguf(make_settings, tmp_path):
    target = tiny.save_target(tmp_path / "target")
    tiny.edit_config(target, dtype="float16")
    settings = make_settings(target={"model": str(target)})
    settings.serve.gguf = tmp_path / "mine.gguf"
    drafter = resolve_drafter_config(TargetSpec(settings.target), settings.drafter).to_json()
    (tmp_path / "config.json").write_text(json.dumps(drafter | {"dtype": "bfloat16"}))
    vllm, sglang, llama = serving_commands(settings, str(tmp_path), (), 4).values()
    assert value_of("--dtype", vllm) == value_of("--dtype", sglang) == "bfloat16"
    assert value_of("-m", llama) == str(tmp_path / "mine.gguf")
    assert "mine.gguf" not in str(model_card_commands(settings, drafter, (), 4))


@pytest.mark.parametrize("family", ["idefics3", "smolvlm"])
def test_smolvlm_gets_no_vllm_command(family):
    setup = ServingSetup(model_type=family)
    assert setup.usable_runtimes() == ["SGLang", "llama.cpp"]
