"""What a run's folder holds is never used in silence once it is stale, foreign or damaged."""

import json
import os
import shutil

import pytest

from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.store.checking import conversation_id
from asyncdflash.data.store.journal import JournalFault
from asyncdflash.data.store.prepared import DataFault
from asyncdflash.target.identity import IdentityPart
from tests.data.kit import configure, contents, load, talk, write
from tests.data.test_corpus import chats, logged
from tests.refusals import refused
from tests.regenerate.test_replies import Scribe, prompts, run

pytestmark = pytest.mark.anyio

FILES = ["index.npz", "records.jsonl", "tokens.bin", "manifest.json"]


def mixed(count):
    return [x for i in range(count) for x in (logged(f"Ask {i}?", "Told."), f"Question {i}?")]


def model(folder, weights=b"1", **config):
    folder.mkdir(exist_ok=True)
    (folder / "model.safetensors").write_bytes(weights * 100)
    (folder / "config.json").write_text(json.dumps({"rope_theta": 1, **config}))
    return {"model": str(folder)}


def as_first_released(ready):
    """Leave the manifest only what format 1 had."""
    manifest = json.loads((ready / "manifest.json").read_text())
    first = {
        "recipe": json.dumps([1, manifest["eval_path"], manifest["eval_limit"]]),
        "files": json.dumps([0, *manifest["data_stamps"]]),
        "census": dict(list(manifest["census"].items())[:8]),
        "held_out": [prompt[:2] for prompt in manifest["held_out"]],
        "awaits_prompts": False,
    }
    (ready / "manifest.json").write_text(json.dumps(first))


def rewrite(file, change):
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    change(lines)
    file.write_text("".join(json.dumps(x, separators=(",", ":")) + "\n" for x in lines))


@pytest.mark.parametrize("old", [False, True])
def test_a_resumed_run_is_told_that_its_data_has_changed(tmp_path, old):
    settings = configure(tmp_path, path := write(tmp_path / "a.jsonl", chats(20)))
    load(settings)
    if old:
        as_first_released(settings.output / "data" / "ready")
    else:
        os.utime(path, (0, 0))
    assert load(settings, frozen=True).notices == []
    path.write_text(path.read_text().replace("Answer 7", "Answer 8"))
    os.utime(path, (1, 1))
    [notice] = load(settings, frozen=True).notices
    assert "has changed" in notice and "another output" in notice
    assert load(settings).notices == []


@pytest.mark.parametrize("name", FILES)
async def test_a_damaged_file_is_rebuilt_as_it_was(tmp_path, name):
    settings = configure(tmp_path, path := write(tmp_path / "a.jsonl", mixed(15)))
    report, store, _ = await run(settings, Scribe())
    digest, held = store.digest, [prompt.ids for prompt in load(settings).held_out()]
    ready = settings.output / "data" / "ready"
    if name != "manifest.json":  # Only the manifest says how much of a growing log was read.
        write(path, mixed(40))
    os.truncate(ready / name, (ready / name).stat().st_size // 2)
    corpus = load(settings, frozen=True)
    assert corpus.samples(report.replies).digest == digest
    assert [prompt.ids for prompt in corpus.held_out()] == held
    assert name in corpus.notices[0] and "was rebuilt" in corpus.notices[0]
    assert not any("was rebuilt" in notice for notice in load(settings, frozen=True).notices)


def test_a_lost_manifest_is_refused_once_the_log_has_grown(tmp_path):
    settings = configure(tmp_path, path := write(tmp_path / "a.jsonl", mixed(15)))
    load(settings)
    ready = settings.output / "data" / "ready"
    (ready / "manifest.json").write_text("{")
    before = contents(ready)
    write(path, mixed(40))
    with refused(cause=DataFault.SOURCES_CHANGED, naming=[ready]):
        load(settings, frozen=True)
    assert contents(ready) == before


@pytest.mark.parametrize("name", FILES)
def test_a_missing_file_is_rebuilt_before_training_too(tmp_path, name):
    settings = configure(tmp_path, write(tmp_path / "a.jsonl", mixed(15)))
    census = load(settings).census
    (settings.output / "data" / "ready" / name).unlink()
    assert load(settings).census == census


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("change", ["edited", "gone"])
def test_what_cannot_be_rebuilt_is_refused_and_left(tmp_path, name, change):
    settings = configure(tmp_path, path := write(tmp_path / "a.jsonl", mixed(15)))
    load(settings)
    ready = settings.output / "data" / "ready"
    (ready / name).write_text("{")
    before = contents(ready)
    if change == "edited":
        path.write_text(path.read_text().replace("Ask 3", "Ask 4"))
    else:
        path.unlink()
    with refused(cause=DataFault.SOURCES_CHANGED, naming=[ready, "another output"]):
        load(settings, frozen=True)
    assert contents(ready) == before
    assert load(configure(tmp_path, write(path, mixed(15))), frozen=True).census.records == 30


def test_a_rebuild_keeps_the_split_that_the_run_began_with(tmp_path):
    path = write(tmp_path / "a.jsonl", mixed(15))
    held = load(settings := configure(tmp_path, path, eval={"limit": 1})).held_out()
    (settings.output / "data" / "ready" / "index.npz").unlink()
    assert load(configure(tmp_path, path, eval={"limit": 3}), frozen=True).held_out() == held


@pytest.mark.parametrize("name", FILES[:3])
def test_damaged_data_of_format_1_is_refused(tmp_path, name):
    settings = configure(tmp_path, write(tmp_path / "a.jsonl", mixed(15)))
    load(settings)
    as_first_released(ready := settings.output / "data" / "ready")
    os.truncate(ready / name, (ready / name).stat().st_size // 2)
    with refused(cause=DataFault.OLDER_SPLIT, naming=[ready]):
        load(settings, frozen=True)


async def test_a_reply_without_its_mask_is_written_again(tmp_path):
    settings = configure(tmp_path, prompts(tmp_path))
    report, store, _ = await run(settings, Scribe())
    rewrite(report.replies, lambda lines: lines[2]["samples"][0].pop("loss_mask"))
    with refused(cause=JournalFault.DAMAGED_REPLY, naming=["replies.jsonl:3"]):
        load(settings, frozen=True).samples(report.replies)
    again, mended, _ = await run(settings, Scribe())
    assert (again.written, mended.digest) == (1, store.digest)


async def test_a_target_is_known_by_its_folder_and_its_configuration(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model(tmp_path / "model")
    path = prompts(tmp_path)
    report, _, _ = await run(configure(tmp_path, path, target={"model": "./model/"}), Scribe())
    model(tmp_path / "model", transformers_version="9")
    _, _, events = await run(configure(tmp_path, path, target={"model": "model"}))
    assert not any(hasattr(event, "message") for event in events)
    changed = configure(tmp_path, path, target=model(tmp_path / "model", rope_theta=2))
    with refused(cause=IdentityPart.CONFIG):
        await run(changed)
    key = "the target's config.json"  # The first replies did not have it.
    rewrite(report.replies, lambda lines: [line["made_with"].pop(key) for line in lines])
    assert (await run(changed))[0].written == 0


async def test_another_models_replies_are_regenerated_or_kept_with_a_notice(tmp_path):
    settings = configure(tmp_path, prompts(tmp_path), target=model(tmp_path / "a"))
    replies = (await run(settings, Scribe()))[0].replies

    def given_to(target, **data):
        corpus = load(configure(tmp_path / "next", replies, target=target, data=data))
        return corpus.census.samples, corpus.census.to_regenerate, " ".join(corpus.notices)

    copy = shutil.copytree(tmp_path / "a", tmp_path / "copy")
    assert given_to({"model": str(copy)}) == (17, 0, "")
    other = model(tmp_path / "b", weights=b"2")
    *counts, notice = given_to(other)
    assert counts == [0, 17] and f"another model, {tmp_path / 'a'}, and are regenerated" in notice
    *counts, notice = given_to(other, replies="keep")
    assert counts == [17, 0] and "are kept" in notice


def test_a_prompt_keeps_the_id_under_which_its_reply_was_first_stored():
    call = {"function": {"name": "f", "arguments": '{"x": 1}'}}
    turns = [{"role": "system", "content": "Be brief."}, *talk("Go.", "")]
    turns[-1]["tool_calls"] = [call]
    turns += [{"role": "tool", "content": "3"}, *talk("", "Old.", "More?")[1:]]
    samples = [Sample.from_messages(turns, [{"name": "f"}], {"a": 1}), Sample(text=("", "Once"))]
    assert [f"{conversation_id(sample):016x}" for sample in samples] == [
        "07529d1214772636",
        "3cbcefab5f742edd",
    ]
