import json
import shutil

import anyio
import pytest

from tests import tiny


@pytest.fixture(scope="session")
def finished_run(target_folder, tmp_path_factory):
    """A finished run whose data is gone, and whose report says that 2.5 tokens were gained."""
    folder = tmp_path_factory.mktemp("bench")
    data = tiny.save_prompts(folder / "prompts.jsonl")
    anyio.run(tiny.run, tiny.settings(target_folder, data, folder / "run", train={"steps": 1}))
    data.unlink()
    file = folder / "run/report.json"
    report = json.loads(file.read_text())
    file.write_text(json.dumps(report | {"acceptance_by_draft_tokens": [1.75, 2.25, 2.5]}))
    return folder / "run"


@pytest.fixture
def run(finished_run, tmp_path):
    """A copy, since `bench` adds to its report."""
    return shutil.copytree(finished_run, tmp_path / "run")
