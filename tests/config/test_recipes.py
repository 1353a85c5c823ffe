"""Finding a recipe by name, in a clone and in an installed wheel."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import asyncdflash
from asyncdflash import Settings
from asyncdflash.config.causes import BadSettings
from tests.refusals import refused

ROOT = Path(__file__).resolve().parents[2]
TARGET = {"model": "org/tiny"}


@pytest.fixture(autouse=True)
def outside_the_clone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text)


@pytest.mark.parametrize(
    "name", ["repair", "repair.toml", "settings/repair.toml", "./settings/repair.toml"]
)
def test_an_installed_recipe_is_found_from_any_directory(name):
    expected = Settings(recipe=ROOT / "settings/repair.toml", target=TARGET)
    assert Settings(recipe=name, target=TARGET) == expected


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("repair", "repair"),
        ("repair", "repair.toml"),
        ("repair.toml", "repair.toml"),
        ("settings/repair.toml", "settings/repair.toml"),
    ],
)
def test_the_users_own_file_wins(name, file):
    write(file, "data.limit = 7")
    assert Settings(recipe=name, target=TARGET).data.limit == 7


def test_a_broken_link_is_not_replaced_by_the_installed_recipe():
    Path("repair.toml").symlink_to("gone.toml")
    with refused(cause=BadSettings.RECIPE_UNREADABLE, naming=["repair.toml", "No such file"]):
        Settings(recipe="repair.toml", target=TARGET)


def test_a_runs_folder_hides_no_recipe():
    Path("quickstart").mkdir()
    assert Settings(recipe="quickstart").output == Path("runs/quickstart")


@pytest.mark.parametrize("name", ["repiar", "mine/repair.toml", "settings/absent.toml"])
def test_an_unknown_name_lists_the_installed_recipes(name):
    installed = [path.stem for path in ROOT.glob("settings/*.toml")]
    with refused(cause=BadSettings.RECIPE_NOT_FOUND, naming=[name, *installed]):
        Settings(recipe=name, target=TARGET)


def test_the_quick_start_finds_its_prompts_unless_the_user_has_that_file():
    assert Settings(recipe="quickstart").data.path == [str(ROOT / "settings/demo-prompts.txt")]
    write("settings/demo-prompts.txt", "Mine.")
    assert Settings(recipe="quickstart").data.path == ["settings/demo-prompts.txt"]


def test_a_wheel_has_the_version_the_recipes_and_the_prompts(tmp_path):
    sources = tmp_path / "sources"
    for folder in ("asyncdflash", "settings"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / folder, sources / folder, symlinks=True, ignore=ignore)
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, sources)
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=sources, check=True, capture_output=True)
    shutil.rmtree(sources)

    installed = tmp_path.resolve() / "installed"
    with zipfile.ZipFile(f"asyncdflash-{asyncdflash.__version__}-py3-none-any.whl") as wheel:
        wheel.extractall(installed)
    use = "import asyncdflash; print(asyncdflash.Settings(recipe='quickstart').model_dump_json())"
    environment = os.environ | {"PYTHONPATH": str(installed)}
    settings = json.loads(subprocess.check_output([sys.executable, "-c", use], env=environment))
    prompts = Path(settings["data"]["path"][0])
    assert prompts.is_relative_to(installed)
    assert prompts.read_bytes() == (ROOT / "settings/demo-prompts.txt").read_bytes()
    installed_files = {path.name for path in prompts.parent.iterdir()}
    assert installed_files == {path.name for path in ROOT.glob("settings/*")}
