"""A run on images, and the later commands on its folder, once the user's own files are gone."""

import base64
import shutil

import pytest

import asyncdflash
from asyncdflash import Evaluated, Settings
from tests import tiny
from tests.data import kit
from tests.images import data_url, png
from tests.mock_server import serving
from tests.vision_models import save_vision_target

pytestmark = pytest.mark.anyio
IMAGES = [png(seed, 24, 16) for seed in range(20)]


async def test_a_run_resumes_and_is_measured_on_its_own_copies_and_shows_none(tmp_path):
    target = save_vision_target(tmp_path / "target", "smolvlm")
    (folder := tmp_path / "set").mkdir()
    for number, content in enumerate(IMAGES):
        (folder / f"{number}.png").write_bytes(content)
    records = [{"question": "<image>\nWhat?", "image": f"{n}.png"} for n in range(len(IMAGES))]
    run = tmp_path / "run"
    settings = tiny.settings(
        target,
        kit.write(folder / "a.jsonl", records),
        run,
        data={"image_folder": folder},
        train={"steps": 3},
        generate={"max_new_tokens": 6},
        eval={"max_new_tokens": 11},
        report={"examples": True},
    )
    await tiny.run(settings, stop_at=1)
    shutil.rmtree(folder)
    result = tiny.of(Evaluated, await tiny.run(settings))[-1]
    assert len(tiny.logged_losses(run)) == 3

    own = {"drafter.model": str(run / "drafter"), "eval.path": [str(run / "held-out.jsonl")]}
    again = await asyncdflash.evaluate(Settings(recipe=run / "settings.toml", **own))
    assert (again.acceptance_length, again.trained_on) == (result.acceptance_length, 0)

    with serving("vllm") as mock:
        own = {"output": run, "bench.server": mock.url, "bench.concurrency": 1, "bench.seconds": 0}
        await asyncdflash.bench(Settings(recipe=run / "settings.toml", **own))
    sent = {body["messages"][0]["content"][0]["image_url"]["url"] for body in mock.bodies}
    assert len(sent) == 2 and sent < set(map(data_url, IMAGES))

    assert str(folder) not in (run / "drafter/README.md").read_text()
    traces = [form[-90:-30] for image in IMAGES for form in (image, base64.b64encode(image))]
    for file in run.rglob("*"):
        if file.is_file() and file.parent != run / "data/images":
            content = file.read_bytes()
            assert not any(trace in content for trace in traces), file
