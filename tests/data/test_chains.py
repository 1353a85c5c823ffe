"""What a run takes over from earlier ones: their held-out prompts, and their records."""

import json
import os
import shutil
from pathlib import Path

import pytest

from asyncdflash.config.settings import Settings
from asyncdflash.data.store.earlier_runs import run_history
from asyncdflash.data.store.prepared import DataFault
from tests.data import kit
from tests.data.traffic import logged, marks, sides, timestamped
from tests.refusals import refused

EVERY = set(range(40))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def log(name, numbers):
    Path(name).parent.mkdir(exist_ok=True)
    return str(kit.write(Path(name), [logged(timestamped(n)) for n in numbers]))


def run(output, *paths, frozen=False, data=None, **sections):
    data = {"path": paths, **(data or {})}
    settings = Settings(target={"model": "tiny"}, output=output, data=data, **sections)
    corpus = kit.load(settings, frozen=frozen)
    (settings.output / "settings.toml").write_text(settings.to_toml())
    return corpus


@pytest.mark.parametrize("warm", ["continue_from", "drafter.model"])
def test_the_prompts_of_every_earlier_run_stay_untrained(warm):
    def after(name):
        if warm == "continue_from":
            return {"continue_from": name}
        return {"drafter": {"model": f"{name}/drafter"}}

    first, _ = sides(run("a", log("a.jsonl", range(30))))
    chosen = log("eval.jsonl", [38, 39])
    run("b", log("b.jsonl", range(40, 80)), eval={"path": chosen, "limit": 1}, **after("a"))
    shutil.rmtree("a")
    other = kit.write(Path("other.jsonl"), ["Something else?"])
    third = run("c", log("c.jsonl", range(80, 120)), eval={"path": [other]}, **after("b"))
    assert sides(third)[1] == EVERY - first - {38, 39}
    fourth = run("d", log("d.jsonl", range(120, 160)), eval={"path": [], "limit": 9}, **after("c"))
    assert sides(fourth) == (first | {38, 39}, EVERY - first - {38, 39})
    assert fourth.history.count_trained(fourth.held_out()) == 0


def all_of(corpus):
    return set.union(*sides(corpus))


@pytest.mark.parametrize(
    "paths, added", [(["log.jsonl"], {35}), (["./log.jsonl"], {35}), ([], set())]
)
def test_records_deleted_from_a_file_are_left_out(paths, added):
    run("a", log("log.jsonl", range(20)), log("other.jsonl", range(20, 30)))
    run("b", continue_from="a")
    log("log.jsonl", [*range(10, 20), 35])
    corpus = run("c", *paths, continue_from="b")
    assert all_of(corpus) == set(range(10, 30)) | added
    assert "10 records of b are no longer in log.jsonl, and are left out" in corpus.notices


def test_a_deletion_before_training_begins_is_seen():
    run("a", log("log.jsonl", range(30)))
    run("b", continue_from="a")
    log("log.jsonl", range(20))
    assert all_of(run("b", continue_from="a")) == set(range(20))


@pytest.mark.parametrize("paths, kept", [(["logs"], 20), (["logs/*.jsonl"], 20), ([], 30)])
def test_a_file_that_is_gone_is_left_out_only_if_its_folder_is_named(paths, kept):
    log("logs/1.jsonl", range(20))
    gone = log("logs/2.jsonl", range(20, 30))
    run("a", "logs")
    Path(gone).unlink()
    assert all_of(run("b", *paths, continue_from="a")) == set(range(kept))


def test_a_file_is_found_from_another_directory_and_in_a_copied_project(monkeypatch):
    run("a", log("log.jsonl", range(20)))
    shutil.copytree(".", "../copy")
    monkeypatch.chdir("..")
    log("copy/log.jsonl", range(15))
    more = log("log.jsonl", range(20, 30))  # Of the same name, and another file.
    assert all_of(run("b", more, continue_from="project/a")) == set(range(30))
    assert all_of(run("c", more, continue_from="copy/a")) == set(range(30)) - set(range(15, 20))


@pytest.mark.parametrize("limit", [None, 20])
def test_data_has_changed_only_if_it_gives_other_records(limit, monkeypatch):
    # The files are treated as large ones, whose contents are not summed.
    monkeypatch.setattr("asyncdflash.data.io.fingerprints.MAX_CHECKSUM_BYTES", 0)

    def changed():
        return run("a", "log.jsonl", frozen=True, data={"limit": limit}).data_changed

    run("a", log("log.jsonl", range(10, 30)), data={"limit": limit})
    os.utime("log.jsonl", (0, 0))
    assert not changed()
    log("log.jsonl", range(10, 35))
    assert changed() == (limit is None)
    log("log.jsonl", range(11, 31))
    assert changed()
    log("log.jsonl", range(10, 29))
    assert changed()
    Path("log.jsonl").unlink()
    assert not changed()


@pytest.mark.parametrize(
    ("version", "cause"),
    [(99, DataFault.NEWER_FORMAT), *((n, DataFault.UNRELEASED_FORMAT) for n in (4, 5, 6))],
)
def test_prepared_data_of_an_unknown_format_is_refused_and_left(version, cause):
    run("a", log("log.jsonl", range(20)))
    manifest = Path("a/data/ready/manifest.json")
    manifest.write_text(unknown := json.dumps({"format": version}))
    with refused(cause=cause):
        run("a", "log.jsonl")
    assert manifest.read_text() == unknown


@pytest.fixture
def format_3():
    """Release 7195fb6 prepared run `a`, and `b` after it with eval.path. Returns a's questions.

    Q0 to Q19 are asked once in log.jsonl, and Q20 to Q29 twice, at different times.
    """
    shutil.copytree(Path(__file__).with_name("format-3"), ".", dirs_exist_ok=True)
    prompts = json.loads(Path("a/data/ready/manifest.json").read_text())["held_out"]
    return [marks([ids]).pop() for ids, *_ in prompts]


def test_format_3_resumes_on_its_own_split_and_counts_its_leak(format_3):
    stored = Path("a/data/ready/tokens.bin").read_bytes()
    corpus = run("a", "log.jsonl", frozen=True)
    leaked = {number for number in format_3 if number >= 20}
    assert 0 < len(leaked) < len(format_3)
    assert sides(corpus) == (set(format_3), set(range(30)) - set(format_3) | leaked)
    assert corpus.history.count_trained(corpus.held_out()) == len(leaked)
    assert Path("a/data/ready/tokens.bin").read_bytes() == stored
    assert not corpus.data_changed


@pytest.mark.parametrize(
    ("damaged", "cause"),
    [
        ("index.npz", DataFault.OLDER_SPLIT),
        ("tokens.bin", DataFault.OLDER_SPLIT),
        ("manifest.json", DataFault.SOURCES_CHANGED),
    ],
)
def test_damaged_data_of_format_3_is_refused_and_left(format_3, damaged, cause):
    ready = Path("a/data/ready")
    (ready / damaged).write_text("")
    before = kit.contents(ready)
    with refused(cause=cause, naming=[ready]):
        run("a", "log.jsonl", frozen=True)
    assert kit.contents(ready) == before


@pytest.mark.parametrize(
    ("cause", "reason"),
    [
        ("the chat template refuses it: a secret", "the chat template refuses it"),
        ("an unknown shape (columns: a, b)", "an unknown shape"),
        ("no room for a reply (96 tokens)", "no room for a reply (96 tokens)"),
    ],
)
def test_a_stored_cause_gets_a_reason_that_quotes_nothing(format_3, cause, reason):
    file = Path("a/data/ready/manifest.json")
    manifest = json.loads(file.read_text())
    manifest["census"]["skipped"] = [{"cause": cause, "count": 1, "places": ["log.jsonl:3"]}]
    manifest["census"]["passed_over"] = [["eval.jsonl:3", cause]]
    file.write_text(json.dumps(manifest))
    census = run("a", "log.jsonl", frozen=True).census
    assert [(skipped.cause, skipped.reason) for skipped in census.skipped] == [(cause, reason)]
    assert census.passed_over == (("eval.jsonl:3", reason),)


def test_a_chain_of_format_3_is_continued_with_its_prompts_held_out(format_3):
    shutil.rmtree("a")
    corpus = run("c", log("new.jsonl", range(80, 120)), continue_from="b", eval={"path": []})
    held, trained = sides(corpus)
    assert not trained & {*format_3, 39}
    assert held >= {number for number in format_3 if number < 20} | {39}
    assert run_history(Path("b")).count_trained(corpus.held_out()) == 0


def test_records_deleted_since_a_run_of_format_3_are_left_out(format_3):
    log("log.jsonl", range(10, 20))
    assert all_of(run("c", continue_from="a")) == set(range(10, 20))


def test_records_deleted_since_a_run_of_format_1_are_left_out():
    shutil.copytree(Path(__file__).parents[1] / "releases/ee957a5", ".", dirs_exist_ok=True)
    assert run("whole", continue_from="run").census.records == 12
    lines = Path("prompts.jsonl").read_text().splitlines(keepends=True)
    Path("prompts.jsonl").write_text("".join(lines[3:]))
    assert run("less", continue_from="run").census.records == 9
