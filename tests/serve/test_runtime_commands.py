"""What each runtime needs in order to run the models as they were trained."""

import json
import shlex

import peft
import pytest

from asyncdflash.drafter.variants import parse_config
from asyncdflash.remote.model_list import ListedModel
from asyncdflash.serve.commands import baseline_command_lines, speculative_command_lines
from asyncdflash.serve.llama_cpp import target_conversion_commands
from asyncdflash.serve.runtimes import LLAMA_CPP, RUNTIMES, SGLANG, VLLM
from asyncdflash.serve.support import ServingSetup
from tests import tiny

RING_OFF = "SGLANG_ENABLE_DFLASH_DRAFT_KV_RING=0"
LAYERS = tiny.SHAPE | {"num_hidden_layers": 2, "block_size": 4}


def server(runtime, **served):
    return speculative_command_lines(
        runtime, "org/target", "org/drafter", 8, ServingSetup(**served)
    )[-1]


def after(flag, words):
    return words[words.index(flag) + 1]


@pytest.mark.parametrize(
    "drafter, ring_is_off",
    [
        ({"layer_types": ["sliding_attention"] * 2}, True),
        ({"transformer_layer_config": {"layer_types": ["sliding_attention"]}}, True),
        ({"layer_types": ["sliding_attention", "full_attention"]}, False),
        ({}, False),
    ],
)
def test_sglang_shows_a_sliding_drafter_the_cached_prefix(drafter, ring_is_off):
    start = ["env", RING_OFF, "sglang", "serve"] if ring_is_off else ["sglang", "serve"]
    assert server(SGLANG, drafter_config=drafter)[: len(start)] == start


def test_sglang_gets_both_of_its_variables():
    drafter = {"architectures": ["LiLiCorrDraftModel"], "layer_types": ["sliding_attention"]}
    words = server(SGLANG, drafter_config=drafter, samples_drafts=True)
    assert words[:4] == ["env", RING_OFF, "SGLANG_ENABLE_LILICORR_SAMPLING=1", "sglang"]


def test_the_servers_run_as_many_requests_as_the_load_has():
    assert after("--max-running-requests", server(SGLANG)) == "64"
    assert after("--max-running-requests", server(SGLANG, concurrency=200)) == "200"
    assert "--parallel" not in server(LLAMA_CPP, concurrency=2)
    assert after("--parallel", server(LLAMA_CPP, concurrency=8)) == "8"


@pytest.mark.parametrize("runtime", [VLLM, SGLANG])
def test_no_drafter_is_run_in_float16(runtime):
    for dtype in ("float16", "float32"):
        assert after("--dtype", server(runtime, dtype=dtype)) == "bfloat16"
    assert "--dtype" not in server(runtime, dtype="bfloat16", drafter_config={"dtype": "bfloat16"})


@pytest.mark.parametrize("target_dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("drafter", [{}, {"dtype": "float32"}, {"torch_dtype": "float16"}])
def test_sglang_runs_both_models_in_one_dtype(target_dtype, drafter):
    words = server(SGLANG, dtype=target_dtype, drafter_config=drafter)
    assert words.count("--dtype") == 1 and after("--dtype", words) == "bfloat16"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options, able",
    [
        ({}, RUNTIMES),
        ({"init_lora_weights": "gaussian"}, RUNTIMES),
        ({"target_modules": "all-linear"}, RUNTIMES),
        ({"use_dora": True}, ()),
        ({"modules_to_save": ["lm_head"]}, ()),
        ({"trainable_token_indices": [3]}, ()),
        ({"bias": "all"}, ()),
        ({"lora_bias": True}, ()),
        ({"init_lora_weights": "pissa_niter_4"}, ()),
        ({"init_lora_weights": "olora"}, ()),
        ({"use_rslora": True}, (VLLM,)),
        ({"alpha_pattern": {"q_proj": 64}}, (VLLM,)),
        ({"rank_pattern": {"q_proj": 4}}, (VLLM, LLAMA_CPP)),
        ({"target_modules": ".*q_proj"}, (VLLM, LLAMA_CPP)),
    ],
)
def test_an_adapter_is_promised_only_where_it_runs_as_in_peft(options, able, tmp_path):
    peft.LoraConfig(**{"target_modules": ["q_proj"]} | options).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    served = ServingSetup(adapter=str(tmp_path), adapter_config=config)
    assert tuple(served.usable_runtimes()) == able
    for runtime in RUNTIMES:
        answer = served.describe_support(runtime)
        if runtime in able:
            assert answer.startswith("yes")
        else:
            assert answer.startswith("no") and next(iter(options)) in answer and "merge" in answer


def test_the_newest_version_that_anything_needs_is_asked_for():
    served = ServingSetup(
        model_type="gemma4", drafter_config={"architectures": ["LiLiCorrDraftModel"]}
    )
    assert served.min_version(SGLANG) == "1.0.1"


def test_specforges_dspark_is_served_as_a_dspark():
    heads = {"markov_rank": 8, "markov_head_type": "vanilla"}
    nested = heads | {"projector_type": "dspark", "mask_token_id": 5, "target_layer_ids": [1, 3]}
    drafter = LAYERS | {"architectures": ["DSparkDraftModel"], "dflash_config": nested}
    assert json.loads(after("--speculative-config", server(VLLM, drafter_config=drafter)))[
        "method"
    ] == ("dspark")
    assert after("--speculative-algorithm", server(SGLANG, drafter_config=drafter)) == "DSPARK"
    served = ServingSetup(drafter_config=drafter)
    assert all(served.describe_support(runtime).startswith("yes") for runtime in RUNTIMES)
    assert "markov_rank" in ServingSetup(drafter_config=drafter).command_title(VLLM)
    assert ServingSetup(drafter_config=drafter | heads).command_title(VLLM) == "vLLM 0.36 or newer"
    del nested["projector_type"]
    assert parse_config(drafter).architecture == "Qwen3DSparkModel"


def test_torchspecs_config_gives_the_targets_depth():
    own = {"architectures": ["DFlashDraftModel"], "mask_token_id": 5, "target_layer_ids": [1, 3]}
    depths = {"num_target_layers": 2, "target_num_hidden_layers": 6}
    assert parse_config(LAYERS | own | depths).target_layers == 6


def test_llama_cpp_keeps_the_users_target_and_quantises_the_drafter(tmp_path):
    served = ServingSetup(gguf=str(tmp_path / "my Q4_K_M.gguf"))
    download, conversion, last = speculative_command_lines(
        LLAMA_CPP, "org/target", str(tmp_path), 8, served
    )
    assert after("--exclude", download) == "*.safetensors"
    assert conversion[2] == str(tmp_path) and after("--outtype", conversion) == "q8_0"
    assert after("-m", last) == served.gguf
    assert after("-md", last) == after("--outfile", conversion)
    assert target_conversion_commands("org/target", served) == []


@pytest.mark.parametrize(
    "runtime, flag",
    [(VLLM, "--lora-modules"), (SGLANG, "--lora-paths"), (LLAMA_CPP, "convert_lora_to_gguf.py")],
)
def test_a_hub_adapter_is_served_at_the_revision_that_was_trained_for(runtime, flag):
    folders = set()
    for revision in ("v3", "refs/pr/4"):
        served = ServingSetup(adapter="org/tuned", adapter_revision=revision, revision="v2")
        commands = speculative_command_lines(runtime, "org/target", "org/drafter", 8, served)
        (download,) = (command for command in commands if "org/tuned" in command)
        (user,) = (command for command in commands if flag in command)
        folder = after("--local-dir", download)
        assert after("--revision", download) == revision
        assert after(flag, user).removeprefix("adapter=") == folder
        assert commands.index(download) < commands.index(user)
        assert ListedModel("adapter", root=folder).is_named_like("org/tuned")
        folders.add(folder)
    assert len(folders) == 2


def test_without_a_gguf_the_title_names_the_file_and_a_launcher_can_write_it():
    expected = after("-m", server(LLAMA_CPP))
    assert ServingSetup().command_title(LLAMA_CPP).endswith(expected)
    download, conversion = target_conversion_commands("org/target", ServingSetup())
    assert "--exclude" not in download and conversion[2] == after("--local-dir", download)
    assert after("--outfile", conversion) == expected
    assert after("--outtype", conversion) == "auto"


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_the_plain_server_differs_only_in_the_drafter(runtime):
    served = ServingSetup(
        adapter="org/adapter", revision="v2", template_args={"a": 1}, dtype="float16"
    )
    *plain_steps, plain = baseline_command_lines(runtime, "org/target", served)
    *steps, drafting = speculative_command_lines(runtime, "org/target", "org/drafter", 8, served)
    if runtime == VLLM:
        *plain, flag, graphs = plain
        drafting_graphs = drafting[drafting.index(flag) + 1]
        assert json.loads(graphs).items() < json.loads(drafting_graphs).items()
        assert json.loads(graphs)["cudagraph_mode"] == "FULL"
    assert drafting[: len(plain)] == plain and "drafter" not in shlex.join(plain)
    assert "adapter" in shlex.join(plain)
    assert all(step in steps for step in plain_steps)
