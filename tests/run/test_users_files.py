"""No command destroys a file that it did not write, and a write that fails says so."""

import errno
import json
import os
import resource
import shutil
import stat
from pathlib import Path

import anyio
import pytest
import torch
from safetensors.torch import load_file

import asyncdflash
from asyncdflash import Checkpointed, Notice, Settings
from asyncdflash.config.causes import BadSettings
from asyncdflash.run.causes import OutputFault
from asyncdflash.run.drafter_folder import DrafterFolder
from asyncdflash.storage.files import StorageFault
from asyncdflash.storage.merge import merge
from asyncdflash.storage.own_files import OwnFiles
from asyncdflash.train.checkpoint.opening import CheckpointFault
from tests import tiny
from tests.refusals import failed, refused
from tests.train.test_live import chat, stream

pytestmark = pytest.mark.anyio
CPU = {"target": {"devices": "cpu"}, "drafter": {"devices": "cpu"}}
SMALL = {"drafter": {"layers": 1}, "train": {"steps": 3, "checkpoint_minutes": 0}}


@pytest.fixture(scope="module")
def original(target_folder, prompts_file, tmp_path_factory):
    """The folder of a finished run, written under the umask 027."""
    output = tmp_path_factory.mktemp("finished") / "run"
    umask = os.umask(0o027)
    try:
        anyio.run(tiny.run, tiny.settings(target_folder, prompts_file, output, **SMALL))
    finally:
        os.umask(umask)
    return output


@pytest.fixture
def finished(original, make_settings):
    """The settings of a copy of that run."""
    settings = make_settings(**SMALL)
    shutil.copytree(original, settings.output)
    return settings


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def told(events):
    return "\n".join(notice.message for notice in tiny.of(Notice, events))


def lose_last_checkpoint(run):
    (run / "checkpoints/step-00000003/state-0.safetensors").write_bytes(b"torn")


def add_users_files(drafter):
    added = {"LICENSE": b"MIT", "drafter.gguf": b"GGUF", ".git/HEAD": b"ref: refs/heads/main"}
    for name, content in added.items():
        (drafter / name).parent.mkdir(exist_ok=True)
        (drafter / name).write_bytes(content)
    card = (drafter / "README.md").read_text().replace("---\n", "---\nlicense: mit\n", 1)
    (drafter / "README.md").write_text(f"{card}\n## Contact\n\nWrite to us.\n")
    return added


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "checkpoints/origin.json",
        "held-out.jsonl",
        "settings.toml",
        "metrics.jsonl",
        "report.json",
        "report.html",
        "data/ready/records.jsonl",
        "checkpoints/origin/model.safetensors",
    ],
)
async def test_a_run_refuses_a_folder_with_the_users_own(make_settings, name, live):
    settings = make_settings()
    (settings.output / name).parent.mkdir(parents=True)
    (settings.output / name).write_text("mine")
    with refused("output", OutputFault.HAS_FOREIGN_FILES, naming=[Path(name).parts[0]]):
        await tiny.run(settings, samples=stream([]) if live else None)
    assert contents(settings.output) == {name: b"mine"}


async def test_a_live_run_refuses_the_users_own_folder_of_that_name(make_settings):
    settings = make_settings()
    (settings.output / "data/live").mkdir(parents=True)
    (settings.output / "data/live/monday.jsonl").write_text("mine")
    with refused("output", OutputFault.HAS_FOREIGN_FILES, naming=["data/live"]):
        await tiny.run(settings, samples=stream([]))
    assert contents(settings.output / "data") == {"live/monday.jsonl": b"mine"}


async def test_generate_does_not_make_the_users_files_a_runs(make_settings):
    settings = make_settings(data={"limit": 6})
    (settings.output / "data").mkdir(parents=True)
    mine = {"settings.toml": b"[train]\nsteps = 3 # mine\n", "data/notes.txt": b"mine"}
    for name, content in mine.items():
        (settings.output / name).write_bytes(content)
    await asyncdflash.generate(settings)
    with refused("output", OutputFault.HAS_FOREIGN_FILES, naming=["its settings.toml;"]):
        await tiny.run(settings)
    assert mine.items() <= contents(settings.output).items()


async def test_eval_replaces_only_its_own_report(original, make_settings):
    settings = make_settings(drafter={"layers": 1, "model": str(original / "drafter")})
    settings.output.mkdir()
    (settings.output / "report.json").write_text('{"sales": 3}')
    with refused("output", OutputFault.HAS_FOREIGN_FILES, naming=["report.json"]):
        await asyncdflash.evaluate(settings)
    assert contents(settings.output) == {"report.json": b'{"sales": 3}'}
    (settings.output / "report.json").unlink()
    await asyncdflash.evaluate(settings)
    (settings.output / "report.html").write_text("annotated")
    await asyncdflash.evaluate(settings)
    assert contents(settings.output / "set-aside") == {"1/report.html": b"annotated"}


async def test_a_run_keeps_the_report_that_eval_left_in_its_folder(original, make_settings):
    measured = make_settings(**SMALL)
    measured.drafter.model = str(original / "drafter")
    await asyncdflash.evaluate(measured)
    reports = {
        name: (measured.output / name).read_bytes() for name in ("report.html", "report.json")
    }
    await tiny.run(make_settings(**SMALL))
    assert contents(measured.output / "set-aside/1") == reports


async def test_a_dump_replaces_only_a_dump(make_settings, tmp_path):
    file = tmp_path / "recipe.toml"
    file.write_text("[train]\n")
    with refused(cause=OutputFault.HAS_FOREIGN_FILES, naming=["--dump"]):
        await asyncdflash.check(make_settings(), dump=file)
    assert file.read_text() == "[train]\n"
    for limit in (8, 5):
        await asyncdflash.check(make_settings(data={"limit": limit}), dump=tmp_path / "dump.jsonl")
    assert len((tmp_path / "dump.jsonl").read_text().splitlines()) == 5


async def test_export_and_a_rerun_leave_the_users_additions_and_edits(finished):
    run = finished.output
    add_users_files(run / "drafter")
    tiny.edit_config(run / "drafter", my_key=1)
    (run / "settings.toml").write_text(f"{finished.to_toml()}# Tried on Monday.\n")
    with (run / "held-out.jsonl").open("a") as file:
        file.write('{"prompt": "w1 w2"}\n')
    before = contents(run)
    await asyncdflash.export(finished)
    await tiny.run(finished)
    assert contents(run) == before

    finished.eval.max_new_tokens = 7
    await tiny.run(finished)
    after = contents(run)
    card = after.pop("drafter/README.md").decode()
    assert "up to 7 tokens" in card
    assert card.startswith("---\nlicense: mit\n")
    assert card.endswith("## Contact\n\nWrite to us.\n")
    kept = [name for name in after if name.startswith(("drafter/", "held-out"))]
    assert len(kept) == 7
    assert all(after[name] == before[name] for name in kept)
    assert after["set-aside/1/settings.toml"] == before["settings.toml"]


async def test_a_later_export_keeps_the_users_files_and_updates_their_card(make_settings):
    settings = make_settings(drafter={"layers": 1}, train={"steps": 8})
    drafter = settings.output / "drafter"
    await tiny.run(settings, stop_at=1)
    assert (await asyncdflash.export(settings)).step < 8
    added = add_users_files(drafter)
    early = (drafter / "model.safetensors").read_bytes()
    events = await tiny.run(settings)
    after = contents(drafter)
    assert added.items() <= after.items()
    assert after["model.safetensors"] != early
    for text in (b"license: mit", b"Write to us.", b"| Steps | 8,", b"Tokens per verification"):
        assert text in after["README.md"]
    assert b"not been measured" not in after["README.md"]
    assert "drafter.gguf may be of old ones" in told(events)
    assert not (settings.output / "set-aside").exists()


@pytest.mark.parametrize(
    ("edited", "new", "merged", "collided"),
    [
        ("a b c x", "a B c", "a B c x", False),
        ("a c", "A b c", "A c", False),
        ("a x b c", "a B1 B2 c", "a x B1 B2 c", False),
        ("a mine c", "a B C", "a mine C", True),
        ("mine", "a new b c", "mine", True),
        ("a B c", "a B c", "a B c", False),
    ],
)
def test_merging_keeps_every_line_of_the_users(edited, new, merged, collided):
    def lines(words, end="\n"):
        return "".join(word + end for word in words.split()).encode()

    assert merge(lines("a b c"), lines(edited, "\r\n"), lines(new)) == (lines(merged), collided)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
def test_a_card_saved_on_windows_loses_nothing(tmp_path, encoding):
    drafter = DrafterFolder(OwnFiles(tmp_path), tmp_path / "drafter")
    drafter.folder.mkdir()
    drafter.update_card("# Title\n\nSteps: 1\n\nEnd\n")
    edited = "# Title\r\n\r\nSteps: 1\r\n\r\nEnd\r\n© Us".encode(encoding)
    (drafter.folder / "README.md").write_bytes(edited)
    drafter.update_card("# Title\n\nSteps: 2\n\nEnd\n")
    if encoding == "utf-16":
        assert contents(tmp_path / "set-aside") == {"1/drafter/README.md": edited}
    else:
        merged = (drafter.folder / "README.md").read_text(encoding)
        assert merged == "# Title\n\nSteps: 2\n\nEnd\n© Us\n"


async def test_weights_that_the_user_changed_are_set_aside(finished):
    weights = finished.output / "drafter/model.safetensors"
    ours = weights.read_bytes()
    weights.write_bytes(b"quantised by hand")
    events = []
    await asyncdflash.export(finished, on_event=events.append)
    place = finished.output / "set-aside/1/drafter/model.safetensors"
    assert (weights.read_bytes(), place.read_bytes()) == (ours, b"quantised by hand")
    assert str(place) in told(events)


@pytest.mark.parametrize("lost", [[], ["report.json"], [".written"], [".written", "report.json"]])
async def test_export_never_goes_back_to_an_older_step(finished, lost):
    """Earlier releases kept no .written."""
    lose_last_checkpoint(finished.output)
    for name in lost:
        (finished.output / name).rename(finished.output.with_name(name))
    before = contents(finished.output / "drafter")
    with refused("output", OutputFault.HAS_NEWER_DRAFTER, naming=["step 2"]):
        await asyncdflash.export(finished)
    assert contents(finished.output / "drafter") == before


async def test_retraining_a_lost_step_keeps_the_measured_weights(finished):
    lose_last_checkpoint(finished.output)
    measured = (finished.output / "drafter/model.safetensors").read_bytes()
    finished.target.precision = "bf16"  # The step then comes out otherwise.
    await tiny.run(finished)
    assert contents(finished.output / "set-aside")["1/drafter/model.safetensors"] == measured


async def test_another_machine_does_not_change_a_drafters_dtype(finished):
    finished.drafter.precision = "bf16"
    await tiny.run(finished)
    weights = finished.output / "drafter/model.safetensors"
    assert {x.dtype for x in load_file(weights).values()} == {torch.bfloat16}
    before = weights.read_bytes()
    finished.drafter.precision = "auto"  # On a CPU that is fp32.
    await tiny.run(finished)
    await asyncdflash.export(finished)
    assert weights.read_bytes() == before
    assert json.loads(weights.with_name("config.json").read_text())["dtype"] == "bfloat16"


async def test_a_live_run_prunes_no_export_that_the_user_has_added_to(make_settings):
    settings = make_settings(
        drafter={"layers": 1}, train={"steps": None}, eval={"every": 1000}, live={"held_out": 0}
    )
    offered = []
    for _ in range(6):
        events = await tiny.run(settings, samples=stream(map(chat, range(4))))
        offered.append(tiny.of(asyncdflash.Exported, events)[0].drafter)
        if len(offered) == 2:
            (offered[1] / "LICENSE").write_text("MIT")
    assert [folder.exists() for folder in offered] == [True, True, False, True, True, True]


def test_file_modes_follow_the_umask(original):
    files = [path for path in original.rglob("*") if path.is_file()]
    assert sum(path.suffix == ".safetensors" for path in files) == 4
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o640}


@pytest.mark.parametrize("place", [(), ("plan",), ("settings",), ("target",)])
async def test_a_checkpoint_with_a_later_versions_field_is_named_as_such(finished, place):
    file = finished.output / "checkpoints/step-00000003/checkpoint.json"
    stored = json.loads(file.read_text())
    (stored[place[0]] if place else stored)["novelty"] = 1
    file.write_text(json.dumps(stored))
    before = contents(finished.output)
    for command in (tiny.run, asyncdflash.export):
        with refused(cause=CheckpointFault.NEWER_RELEASE, naming=["novelty"]):
            await command(finished)
    assert contents(finished.output) == before


def test_saved_settings_of_a_later_version_are_named_as_such(finished):
    with (finished.output / "settings.toml").open("a") as file:
        file.write("novelty = 1\n")
    with refused(cause=BadSettings.FROM_NEWER_VERSION, naming=["novelty"]):
        Settings.of_run(finished.output)


@pytest.mark.parametrize("most_bytes", [0, 600, 6000, 60_000])
async def test_a_full_disk_is_a_clear_error_in_each_stage(make_settings, most_bytes):
    settings = make_settings(**SMALL)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, limits[1]))
    try:
        with failed(StorageFault.WRITE_FAILED, naming=[settings.output, "File too large"]):
            await tiny.run(settings)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert tiny.of(Checkpointed, await tiny.run(settings))[-1].step == 3


@pytest.mark.parametrize("name", ["drafter", "report.html", "report.json", "settings.toml"])
async def test_a_failed_write_names_its_file_and_a_rerun_finishes(finished, name, monkeypatch):
    run = finished.output
    shutil.rmtree(run / "drafter")
    (run / "settings.toml").unlink()
    replace = Path.replace

    def failing(draft, path):
        if path == run / name:
            raise OSError(errno.EIO, "Input/output error")
        return replace(draft, path)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", failing)
        with failed(StorageFault.WRITE_FAILED, naming=[f"{run / name}: Input/output error"]):
            await tiny.run(finished)
    assert tiny.of(asyncdflash.Evaluated, await tiny.run(finished))[0].step == 3
    assert not (run / "set-aside").exists()
