import os
import tomllib
import traceback
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import settings as property_settings
from hypothesis import strategies as st

from asyncdflash.config.causes import BadSettings
from asyncdflash.config.names import fields_by_dotted_name
from asyncdflash.config.settings import Settings, TargetSettings
from tests.refusals import refused

ROOT = Path(__file__).parents[2]
TARGET = {"model": "org/tiny"}
KEY = "sk-very-secret"


@pytest.fixture
def recipe(tmp_path):
    def write(text: str | bytes) -> Path:
        path = tmp_path / "recipe.toml"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return path

    return write


def test_an_argument_beats_a_variable_which_beats_the_recipe(monkeypatch, recipe):
    monkeypatch.setenv("ASYNCDFLASH_TRAIN__SEED", "2")
    monkeypatch.setenv("ASYNCDFLASH_TRAIN__ANCHORS", "2")
    file = recipe("[train]\nseed = 1\nanchors = 1\nbatch_tokens = 1")
    train = Settings(recipe=file, target=TARGET, train={"seed": 3}).train
    assert (train.seed, train.anchors, train.batch_tokens, train.loss) == (3, 2, 1, "dpace")


def test_a_section_given_as_an_object_hides_no_variable(monkeypatch):
    monkeypatch.setenv("ASYNCDFLASH_TARGET__PRECISION", "bf16")
    assert Settings(target=TargetSettings(model="m")).target.precision == "bf16"


def test_the_highest_source_that_gives_a_length_wins(monkeypatch, recipe):
    def length(**values):
        train = Settings(recipe=recipe("train.steps = 7"), target=TARGET, **values).train
        return train.steps, train.epochs

    assert length() == (7, None)
    monkeypatch.setenv("ASYNCDFLASH_TRAIN__EPOCHS", "1.5")
    assert length() == (None, 1.5)
    assert length(train={"steps": 9}) == (9, None)
    with refused("train.steps", BadSettings.CONFLICT, naming=["train.epochs"]):
        length(train={"steps": 9, "epochs": 1})


def test_variables_hold_comma_separated_lists_and_plain_text(monkeypatch):
    monkeypatch.setenv("ASYNCDFLASH_DATA__PATH", "part[12].jsonl, 42,~/x")
    monkeypatch.setenv("ASYNCDFLASH_DRAFTER__TAPS", "3")
    monkeypatch.setenv("ASYNCDFLASH_TARGET__REVISION", "123")
    monkeypatch.setenv("ASYNCDFLASH_TRAIN__LR", "")
    settings = Settings(target=TARGET)
    assert settings.data.path == ["part[12].jsonl", "42", str(Path.home() / "x")]
    assert (settings.drafter.taps, settings.target.revision) == ([3], "123")
    assert settings.train.lr is None


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("enable_thinking=false", {"enable_thinking": False}),
        ('a = [1, 2], b="x,y",c=null', {"a": [1, 2], "b": "x,y", "c": None}),
        ("effort=low,date=26 July", {"effort": "low", "date": "26 July"}),
        ('{"enable_thinking": false}', {"enable_thinking": False}),
    ],
)
def test_template_arguments_are_read_as_json(text, arguments):
    assert Settings(target=TARGET, data={"template_args": text}).data.template_args == arguments


def test_the_output_follows_the_target(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Settings(target=TARGET).output == Path("runs/tiny")
    assert Settings(target={"model": "models/mine/"}).output == Path("runs/mine")
    assert Settings(target={"model": "."}).output == Path("runs", tmp_path.name)
    assert Settings(target=TARGET, output=None).output == Path("runs/tiny")
    assert Settings(target=TARGET, output="runs").output == Path("runs")


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("output", "", "not be empty"),
        ("target.model", "", "not be empty"),
        ("target.devices", "cuda:0,gpu", "cpu, cuda or cuda:N; got 'gpu'"),
        ("drafter.devices", [], "at least 1 item"),
        ("drafter.block_size", 1, "or equal to 2"),
        ("drafter.taps", "4,2", "ascend"),
        ("drafter.taps", "2,2", "ascend"),
        ("drafter.taps", "-1", "or equal to 0"),
        ("drafter.sliding_window", 8, "0, or at least drafter.block_size (16)"),
        ("data.max_skipped", 5, "or equal to 1"),
        ("data.template_args", "thinking", "name=value"),
        ("data.template_args", "a=" + "[" * 40 + "]" * 40, "nested more than 32"),
        ("data.roles", "agent", "name=role"),
        ("data.roles", "agent=robot", "'assistant'"),
        ("train.lr", 1e39, "learning rate"),
        ("output", "runs/a\nb", "control character"),
        ("data.template_args", "thinking=False", "true, false or null"),
        ("generate.server", "localhost:8000", "base URL"),
        ("train.lr", "nan", "finite"),
        ("train.epochs", float("inf"), "finite"),
        ("train.steps", "2,400", "integer"),
        ("train.batch_tokens", 100, "at least data.max_length (128)"),
        ("runtime.graphs", "on", "'trees'"),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value, complaint):
    with refused(name, naming=[complaint]):
        Settings(**{"target.model": "m", "data.max_length": 128, name: value})


@pytest.mark.parametrize(
    ("name", "value", "other_name", "other_value"),
    [
        ("target.adapter", "lora", "target.server", "http://localhost:8000"),
        ("target.devices", "cpu", "target.server", "http://localhost:8000"),
        ("target.split", 2, "target.server", "http://localhost:8000"),
        ("train.weight_decay", 0.1, "train.optimizer", "adamw"),
    ],
)
def test_a_conflict_names_both_settings(name, value, other_name, other_value):
    with refused(name, BadSettings.CONFLICT, naming=[other_name]):
        Settings(**{"target.model": "m", name: value, other_name: other_value})


def test_a_complaint_says_where_the_value_came_from(monkeypatch, recipe):
    with refused("eval.limit", BadSettings.INVALID_VALUE, naming=["recipe.toml"]):
        Settings(recipe=recipe("eval.limit = -1"), target=TARGET)
    monkeypatch.setenv("ASYNCDFLASH_EVAL__LIMIT", "few")
    with refused("eval.limit", BadSettings.INVALID_VALUE, naming=["ASYNCDFLASH_EVAL__LIMIT"]):
        Settings(target=TARGET)


def test_the_target_has_no_default():
    with refused("target.model", BadSettings.MISSING):
        Settings()


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("[train]\nbatch_token = 1", "train.batch_tokens"),
        ("[train]\nbatch-tokens = 1", "train.batch_tokens"),
        ("[trian]\nsteps = 1", "train.steps"),
        ("[train]\nblock_size = 8", "drafter.block_size"),
        ("[eval]\noutput = 'x'", "output"),
        ("target = 'm'", "target.model"),
    ],
)
def test_a_misspelt_name_suggests_the_right_one(recipe, text, meant):
    with refused(cause=BadSettings.UNKNOWN_NAME, naming=["recipe.toml", f" {meant}?"]):
        Settings(recipe=recipe(text), target=TARGET)
    with refused(cause=BadSettings.UNKNOWN_NAME, naming=[f" {meant}?"]):
        Settings(**tomllib.loads(text))


@pytest.mark.parametrize("wrong", ["TRAIN_STEPS", "TRAIN__STPES", "TRIAN__STEPS", "STEPS"])
def test_a_misspelt_variable_suggests_the_right_one(monkeypatch, wrong):
    monkeypatch.setenv(f"ASYNCDFLASH_{wrong}", "1")
    with refused(cause=BadSettings.UNKNOWN_NAME, naming=[" ASYNCDFLASH_TRAIN__STEPS?"]):
        Settings(target=TARGET)


def test_the_variables_of_a_kubernetes_service_are_ignored(monkeypatch):
    expected = Settings(target=TARGET)
    for name in ("SERVICE_HOST", "SERVICE_PORT_HTTP", "PORT", "PORT_80_TCP_ADDR", "TRAIN_PORT"):
        monkeypatch.setenv(f"ASYNCDFLASH_{name}", "1")
    assert Settings(target=TARGET) == expected


def test_a_recipe_saved_on_windows_reads_the_same(recipe):
    text = "[target]\nmodel = 'é'\n\n[train]\nsteps = 5\n"
    expected = Settings(recipe=recipe(text))
    assert Settings(recipe=recipe(text.replace("\n", "\r\n").encode("utf-8-sig"))) == expected


def test_an_unreadable_recipe_names_the_cause(recipe, tmp_path):
    with refused(cause=BadSettings.RECIPE_NOT_FOUND, naming=[tmp_path / "absent.toml"]):
        Settings(recipe=tmp_path / "absent.toml")
    with refused(cause=BadSettings.RECIPE_NOT_UTF8):
        Settings(recipe=recipe("output = 'x'".encode("utf-16")))
    with refused(cause=BadSettings.RECIPE_NOT_TOML, naming=["line 2"]):
        Settings(recipe=recipe("[train]\nloss = decay"))


@pytest.mark.parametrize(
    "generate",
    [
        {"api_key": KEY + "\n"},
        {"api_key": [KEY]},
        {"apikey": KEY},
        {"api_key": KEY, "concurrency": 0},
        {"server": f"http://me:{KEY}@localhost/v1"},
    ],
)
def test_no_error_shows_the_key(generate):
    with refused(naming=["generate."]) as caught:
        Settings(target=TARGET, generate=generate)
    assert KEY not in "".join(traceback.format_exception(caught.value))


def test_the_written_recipe_lacks_only_the_key_and_the_devices(recipe):
    shared = {"target": TARGET, "train.epochs": 2, "data.chat_template": "t.jinja"}
    private = {"generate.api_key": KEY, "target.devices": "cpu", "drafter.devices": "cpu"}
    settings = Settings(**shared, **private)
    assert settings.generate.api_key.get_secret_value() == KEY
    assert KEY not in settings.to_toml() + repr(settings)
    assert Settings(recipe=recipe(settings.to_toml())) == Settings(**shared)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=4,
)


@property_settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from(["a", "enable_thinking", "b2", "a-b", "a=b,c"]), JSON))
def test_any_template_arguments_survive_the_written_recipe(arguments):
    settings = Settings(target=TARGET, data={"template_args": arguments})
    assert Settings(**tomllib.loads(settings.to_toml())) == settings


@pytest.mark.parametrize("file", sorted(ROOT.glob("settings/*.toml")), ids=os.path.basename)
def test_the_shipped_recipes_are_valid(file):
    stored = tomllib.loads(file.read_text())
    assert Settings(recipe=file, target=TARGET).train.model_fields_set == stored["train"].keys()


def test_every_setting_is_described_and_documented():
    manual = (ROOT / "docs/settings.md").read_text()
    for name, field in fields_by_dotted_name(Settings).items():
        assert field.description, name
        assert f"| `{name}` |" in manual, name


@pytest.mark.parametrize(
    "value",
    ["[" * 5000 + "]" * 5000, "{a=" * 100 + "1" + "}" * 100, "{" + "a." * 3000 + "a=1}"],
    ids=["lists", "tables", "dots"],
)
def test_a_deeply_nested_recipe_is_refused(tmp_path, value):
    (recipe := tmp_path / "deep.toml").write_text(f"[data]\ntemplate_args = {value}")
    with refused(cause=BadSettings.NESTED_TOO_DEEPLY, naming=["deep.toml", 32]):
        Settings(recipe=recipe, target=TARGET)


def test_a_key_in_the_servers_url_is_refused_and_not_quoted():
    with refused("generate.server", naming=["generate.api_key"]) as caught:
        Settings(target=TARGET, generate={"server": "http://localhost:8000/v1?key=s3cret"})
    assert "s3cret" not in str(caught.value)


def test_roles_survive_a_recipe(tmp_path):
    settings = Settings(target=TARGET, data={"roles": "gpt-4.1=assistant, Client=user"})
    (recipe := tmp_path / "again.toml").write_text(settings.to_toml())
    assert Settings(recipe=recipe).data.roles == {"gpt-4.1": "assistant", "Client": "user"}
