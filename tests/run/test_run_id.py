"""A copied drafter is matched to its run, whose records say what it was trained on."""

import shutil

import anyio
import pytest

import asyncdflash
from asyncdflash import Settings
from asyncdflash.data.store.earlier_runs import drafter_history, run_history
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.storage.run_id import EXPORT_RECORD, is_export_of
from tests import tiny


@pytest.fixture(scope="module")
def finished(target_folder, prompts_file, tmp_path_factory):
    output = tmp_path_factory.mktemp("finished")
    anyio.run(tiny.run, tiny.settings(target_folder, prompts_file, output, train={"steps": 2}))
    return output


@pytest.fixture
def run(finished, tmp_path):
    return RunDir(shutil.copytree(finished, tmp_path / "run"))


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run.drafter, tmp_path / "copy")


def test_a_copy_is_known_after_the_run_has_exported_other_weights(run, copy):
    (run.drafter / "model.safetensors").write_bytes(b"a later export")
    assert is_export_of(copy, run)


def test_a_copy_is_not_taken_for_another_runs(run, copy):
    run.run_id.write_text("another")
    assert not is_export_of(copy, run)


@pytest.mark.parametrize("lost", ["the run's id", "the copy's record"])
def test_without_an_id_the_weights_decide(run, copy, lost):
    (run.run_id if lost == "the run's id" else copy / EXPORT_RECORD).unlink()
    assert is_export_of(copy, run)
    (copy / "model.safetensors").write_bytes(b"other weights")
    assert not is_export_of(copy, run)


def test_a_users_copy_among_the_checkpoints_has_the_runs_history(run):
    kept = shutil.copytree(run.drafter, run.checkpoints / "best")
    history = drafter_history(str(kept), Settings.of_run(run.root))
    assert len(history.trained) > 0
    assert list(history.trained) == list(run_history(run.root).trained)


def test_export_restores_a_lost_record(run):
    record = (run.drafter / EXPORT_RECORD).read_text()
    (run.drafter / EXPORT_RECORD).unlink()
    anyio.run(asyncdflash.export, Settings.of_run(run.root))
    assert (run.drafter / EXPORT_RECORD).read_text() == record
