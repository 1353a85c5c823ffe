"""Telling the target from other models by the names that servers give."""

import pytest

from asyncdflash.remote.model_list import ListedModel, WantedModel
from asyncdflash.remote.served_model import WrongModel, find_served_model
from asyncdflash.target.model_names import names_same_model
from tests.refusals import refused

TARGET = "Qwen/Qwen3-8B"


def served(entries, model=None, adapter=None):
    listed = [ListedModel.from_json(entry) for entry in entries]
    return find_served_model(listed, WantedModel(TARGET, adapter, served_name=model))


@pytest.mark.parametrize(
    "name",
    [
        "/models/qwen3-8b/",
        "Qwen/Qwen3-8B-FP8",
        "Qwen3-8B-Q4_K_M.gguf",
        "Qwen/Qwen3-8B-GGUF:Q8_0",
        "qwen3:8b",
        "/cache/models--Qwen--Qwen3-8B/snapshots/0123abcd",
    ],
)
def test_a_model_has_many_names(name):
    assert names_same_model(name, TARGET)


@pytest.mark.parametrize("name", ["Qwen/Qwen3-8B-Base", "Qwen/Qwen3-0.8B", "Qwen3.8B", "8B", ""])
def test_a_similar_name_is_another_model(name):
    assert not names_same_model(name, TARGET)


def test_the_target_is_found_under_the_servers_names_for_it():
    model = served([{"id": "chat", "root": TARGET}, {"id": "default", "root": TARGET}])
    assert model.name == "chat"
    model.check_answer("default")
    with refused("generate.server", WrongModel.ANSWERS_AS_OTHER, ["Qwen/Qwen3-4B"]):
        model.check_answer("Qwen/Qwen3-4B")


def test_another_model_under_the_targets_name_is_refused_unless_the_user_names_it():
    entries = [{"id": TARGET, "root": "Qwen/Qwen3-4B"}]
    with refused("generate.server", WrongModel.OTHER_WEIGHTS_LOADED, ["Qwen/Qwen3-4B"]):
        served(entries)
    assert served(entries, model=TARGET).name == TARGET
    assert served([{"id": TARGET, "root": "/mnt/model"}]).name == TARGET


@pytest.mark.parametrize(("owner", "name"), [("vllm", "sql"), ("sglang", f"{TARGET}:sql")])
def test_with_an_adapter_the_adapter_is_asked_for_and_never_the_base_model(owner, name):
    base = {"id": TARGET, "root": TARGET}
    adapter = {"id": "sql", "root": "org/sql-lora", "parent": TARGET, "owned_by": owner}
    assert served([base, adapter], adapter="org/sql-lora").name == name
    with refused(cause=WrongModel.NOT_LISTED, naming=["generate.model"]):
        served([base], adapter="org/sql-lora")
    with refused("generate.model", WrongModel.ADAPTER_NAME_UNKNOWN):
        served([], adapter="org/sql-lora")


def test_an_adapter_is_found_at_a_gateway_and_never_on_another_base_or_by_a_generic_name():
    base = {"id": TARGET, "root": TARGET}
    assert served([{"id": "org/sql-lora"}], adapter="org/sql-lora").name == "org/sql-lora"
    for entries in (
        [{"id": "other"}, {"id": "sql", "root": "org/sql-lora", "parent": "other"}],
        [base, {"id": "adapter", "root": "org/another", "parent": TARGET}],
        [base | {"owned_by": "llamacpp"}],
    ):
        with refused(cause=WrongModel.NOT_LISTED):
            served(entries, adapter="org/sql-lora")
