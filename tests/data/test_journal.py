"""replies.jsonl as each release wrote it, and the target that it belongs to."""

import json

import numpy as np
import pytest

from asyncdflash.config.settings import Settings
from asyncdflash.data.formats.image_files import ImageReader
from asyncdflash.data.store.journal import Journal, JournalFault, provenance
from asyncdflash.data.store.replies_as_data import sample_of_line
from asyncdflash.target.identity import PARTS, IdentityPart, format_1_fingerprint
from tests.data.kit import chat
from tests.refusals import refused

END = 9
# Two turns each. The second conversation's first reply is cut, and the third's last.
IDS = [[1, 2, END, 3, 4, END], [1, 2, 5, 3, 4, END], [1, 2, END, 3, 4, 5]]
MASK = [0, 1, 1, 0, 1, 1]


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "target").mkdir()
    (folder / "pytorch_model.bin").write_bytes(b"weights")
    (folder / "generation_config.json").write_text('{"temperature": 0.7}')
    return folder


def made_with(model, **target):
    return provenance(Settings(target={"model": str(model), **target}), chat(), replies=True)


def old_lines(folder, records_cuts):
    then = {key: value for key, value in made_with(folder).items() if key not in PARTS}
    then |= {"target.model": str(folder), "target.revision": None, "target.adapter": None}
    then["the target's weights"] = format_1_fingerprint(
        Settings(target={"model": str(folder)}).target
    )
    if records_cuts:
        then["the target's config.json"] = None
    for number, ids in enumerate(IDS):
        line = {"version": 1, "id": f"{number:016x}"}
        line["samples"] = [{"input_ids": ids, "loss_mask": MASK}]
        if records_cuts and number:
            line["cut"] = "generate.max_new_tokens"
        yield line | {"made_with": then}


@pytest.mark.parametrize("records_cuts", [False, True])
def test_format_1_opens_takes_new_lines_and_has_its_cuts_counted(folder, tmp_path, records_cuts):
    path, now = tmp_path / "replies.jsonl", made_with(folder)
    lines = list(old_lines(folder, records_cuts))
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    Journal(path, now).append([(3, {"samples": lines[0]["samples"]})])
    journal, ids = Journal(path, now), np.arange(4)
    assert [line["version"] for line in journal.read(ids)] == [1, 1, 1, 4]
    assert (journal.count_cut(ids, [END]), journal.changed_settings) == (2, set())
    as_data = [sample_of_line(line, now, [END], ImageReader())[0] for line in lines]
    assert [sample.finished for sample in as_data] == [True, False, False]
    assert all(sample.served for sample in as_data)


@pytest.mark.parametrize(
    ("file", "part"),
    [
        ("pytorch_model.bin", IdentityPart.WEIGHTS),
        ("generation_config.json", IdentityPart.GENERATION_CONFIG),
        ("chat_template.json", IdentityPart.CHAT_TEMPLATE),
    ],
)
def test_replies_are_refused_once_a_file_of_the_target_changes(folder, tmp_path, file, part):
    path = tmp_path / "replies.jsonl"
    Journal(path, made_with(folder)).append([(0, {"prompt": "a"})])
    (folder / file).write_text('{"temperature": 1.0}')
    with refused(cause=part, naming=[path, part.label]):
        Journal(path, made_with(folder))


def test_replies_of_another_commit_are_refused(tmp_path):
    path = tmp_path / "replies.jsonl"
    Journal(path, made_with("org/m", revision="a" * 40)).append([(0, {"prompt": "a"})])
    with refused(cause=IdentityPart.COMMIT, naming=[path, "a" * 40]):
        Journal(path, made_with("org/m", revision="b" * 40))


def test_a_newer_format_is_not_called_damaged(folder, tmp_path):
    path = tmp_path / "replies.jsonl"
    path.write_text(json.dumps({"version": 5, "of": "another form"}) + "\n")
    with refused(cause=JournalFault.NEWER_FORMAT, naming=[f"{path}:1", "version 5"]):
        Journal(path, made_with(folder))


@pytest.mark.parametrize(("lost", "kept"), [(1, [0, 1, 2]), (2, [0, 2])])
def test_a_last_line_is_dropped_only_if_more_than_its_newline_is_lost(folder, tmp_path, lost, kept):
    path, now = tmp_path / "prompts.jsonl", made_with(folder)
    Journal(path, now).append([(0, {"prompt": "a"}), (1, {"prompt": "b"})])
    path.write_bytes(path.read_bytes()[:-lost])
    Journal(path, now).append([(2, {"prompt": "c"})])
    assert [int(json.loads(line)["id"]) for line in path.read_text().splitlines()] == kept
