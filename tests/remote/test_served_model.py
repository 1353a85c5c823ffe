"""Telling the target from other models by the names that servers give, and loopback from not."""

import pytest

from asyncdflash.config.settings import Settings
from asyncdflash.errors import InputError
from asyncdflash.remote.http import is_loopback
from asyncdflash.remote.model_names import names_same_model
from asyncdflash.remote.served_model import find_served_model

TARGET = "Qwen/Qwen3-8B"


def served(cards, model=None, **target):
    settings = Settings(target={"model": TARGET, **target}, generate={"model": model})
    return find_served_model(settings, cards)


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
    with pytest.raises(InputError, match="answers as Qwen/Qwen3-4B"):
        model.check_answer("Qwen/Qwen3-4B")


def test_another_model_under_the_targets_name_is_refused_unless_the_user_names_it():
    cards = [{"id": TARGET, "root": "Qwen/Qwen3-4B"}]
    with pytest.raises(InputError, match="has loaded Qwen/Qwen3-4B under the name"):
        served(cards)
    assert served(cards, model=TARGET).name == TARGET
    assert served([{"id": TARGET, "root": "/mnt/model"}]).name == TARGET


@pytest.mark.parametrize(("owner", "name"), [("vllm", "sql"), ("sglang", f"{TARGET}:sql")])
def test_with_an_adapter_the_adapter_is_asked_for_and_never_the_base_model(owner, name):
    base = {"id": TARGET, "root": TARGET}
    adapter = {"id": "sql", "root": "org/sql-lora", "parent": TARGET, "owned_by": owner}
    assert served([base, adapter], adapter="org/sql-lora").name == name
    for cards in ([base], []):
        with pytest.raises(InputError, match=r"generate\.model"):
            served(cards, adapter="org/sql-lora")


@pytest.mark.parametrize(
    "host",
    ["LOCALHOST", "a.localhost", "127.0.0.2", "127.1", "0.0.0.0", "[::1]", "[::ffff:127.0.0.1]"],
)
def test_every_spelling_of_this_machine_is_loopback(host):
    assert is_loopback(f"http://{host}:8000/v1")


def test_another_address_is_not_loopback():
    assert not is_loopback("http://192.0.2.1/v1")
