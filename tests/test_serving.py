import json
import shlex

from asyncdflash.serving import LEAST_VERSIONS, serving_commands


def value_of(flag: str, command: str) -> str:
    words = shlex.split(command)
    return words[words.index(flag) + 1]


def test_each_runtime_counts_the_block_in_its_own_way():
    commands = serving_commands("org/target", "drafter", 16)
    assert commands.keys() == LEAST_VERSIONS.keys()
    config = json.loads(value_of("--speculative-config", commands["vLLM"]))
    assert config == {"method": "dflash", "model": "drafter", "num_speculative_tokens": 15}
    assert value_of("--speculative-num-draft-tokens", commands["SGLang"]) == "16"
    assert value_of("--spec-draft-n-max", commands["llama.cpp"]) == "15"


def test_awkward_paths_survive_the_shell(tmp_path):
    target, drafter = tmp_path / "my $model", 'it\'s a "run"; ok/é'
    target.mkdir()
    commands = serving_commands(str(target), drafter, 8)
    assert json.loads(value_of("--speculative-config", commands["vLLM"]))["model"] == drafter
    assert value_of("--model-path", commands["SGLang"]) == str(target)
    assert value_of("--speculative-draft-model-path", commands["SGLang"]) == drafter
    assert value_of("--target-model-dir", commands["llama.cpp"]) == str(target)


def test_a_hub_target_is_downloaded_for_the_converter():
    command = serving_commands("org/target", "drafter", 8)["llama.cpp"]
    assert value_of("download", command) == "org/target"
    assert value_of("--target-model-dir", command) == value_of("--local-dir", command)
