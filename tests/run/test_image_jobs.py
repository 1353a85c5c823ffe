"""Whole jobs whose data has images."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForImageTextToText

import asyncdflash
from asyncdflash import Evaluated, Notice, Sample, Stepped
from asyncdflash.planning.forward_time import ForwardTime
from asyncdflash.run.rehearsal import rehearse_images
from asyncdflash.serve.roofline import Roofline
from asyncdflash.target.vision.encoder import ImageEncoder, _stop_at_decoder
from asyncdflash.target.vision.probe import VisionFault
from tests import tiny
from tests.data.kit import write
from tests.images import FAMILIES, asking, png
from tests.refusals import refused
from tests.vision_models import save_vision_target, vision_spec

pytestmark = pytest.mark.anyio
BRIEF = {"train": {"steps": 2}, "eval": {"max_new_tokens": 6}, "generate": {"max_new_tokens": 6}}


@pytest.fixture(scope="module")
def vision_folder(tmp_path_factory):
    return save_vision_target(tmp_path_factory.mktemp("target"), "qwen3_vl")


@pytest.fixture
def encoded_keys(monkeypatch):
    """The images that a tower with weights or without has run on, but for trials."""
    keys, run = [], ImageEncoder._run

    def spy(encoder, key, pixels):
        keys.extend({key} - {encoder.trial_key})
        return run(encoder, key, pixels)

    monkeypatch.setattr(ImageEncoder, "_run", spy)
    return keys


def conversation(number):
    """Every fourth has no image."""
    pictures = [png(number, 24 + 8 * (number % 3), 24)] if number % 4 else []
    return [asking(f"Question {number}?", *pictures), {"role": "assistant", "content": "So it is."}]


async def test_a_run_regenerates_trains_and_evaluates_with_each_image_encoded_once(
    vision_folder, tmp_path, encoded_keys
):
    data = write(tmp_path / "data.jsonl", ({"messages": conversation(n)} for n in range(12)))
    changes = BRIEF | {"data": {"replies": "regenerate"}}
    settings = tiny.settings(vision_folder, data, tmp_path / "run", **changes)
    checked = await asyncdflash.check(settings)
    assert checked.census.images == 9
    assert "images" in checked.memory

    events = await tiny.run(settings)
    assert len(tiny.of(Stepped, events)) == 2
    assert tiny.of(Evaluated, events)[-1].identical == 1
    assert len(encoded_keys) == len(set(encoded_keys)) == 9


async def test_a_later_turns_image_may_be_cut_at_any_token(vision_folder, tmp_path):
    answer = {"role": "assistant", "content": "So it is."}
    # The second turn's image moves across the limit, a token at a time.
    chats = [
        [asking("?" * n), answer, asking("And?", png(n, 24, 16)), answer] for n in range(1, 25)
    ]
    data = write(tmp_path / "data.jsonl", chats)
    changes = {
        "data": {"replies": "keep", "max_length": 50},
        "train": {"steps": 2, "batch_tokens": 600},
        "eval": {"limit": 1, "max_new_tokens": 6},
    }
    events = await tiny.run(tiny.settings(vision_folder, data, tmp_path / "run", **changes))
    assert len(tiny.losses(events)) == 2 and all(map(math.isfinite, tiny.losses(events)))


async def test_a_live_run_trains_on_images(vision_folder, tmp_path, encoded_keys):
    async def stream():
        for number in range(12):
            yield Sample.from_messages(conversation(number))

    settings = tiny.settings(vision_folder, "", tmp_path / "run", **BRIEF, data={"path": []})
    events = await tiny.run(settings, samples=stream())
    assert len(tiny.of(Stepped, events)) == 2
    assert len(set(encoded_keys)) > 2


@pytest.mark.parametrize("family", FAMILIES)
def test_the_rehearsal_passes_an_image_through_each_family(family, tmp_path, monkeypatch):
    # Many of this target's tensors now count as large, as those of a real one do.
    monkeypatch.setattr("asyncdflash.target.weightless._MAX_COMPUTED_ELEMENTS", 2**11)
    rehearse_images(vision_spec(save_vision_target(tmp_path, family)), warn=pytest.fail)


async def test_a_target_whose_images_cannot_be_read_is_refused_on_files_and_not_live(
    vision_folder, tmp_path, monkeypatch
):
    def without_embeddings(decoder, args, kwargs):
        _stop_at_decoder(decoder, args, {})

    monkeypatch.setattr("asyncdflash.target.vision.encoder._stop_at_decoder", without_embeddings)
    data = write(tmp_path / "data.jsonl", ({"messages": conversation(n)} for n in range(6)))
    with refused(setting="data.images", cause=VisionFault.UNKNOWN_STRUCTURE):
        await asyncdflash.check(tiny.settings(vision_folder, data, tmp_path / "run"))

    async def stream():
        for number in range(1, 33):
            yield Sample.from_messages(conversation(number))

    settings = tiny.settings(vision_folder, "", tmp_path / "run", **BRIEF, data={"path": []})
    events = await tiny.run(settings, stop_at=1, samples=stream())
    assert tiny.of(Notice, events)
    assert tiny.of(Stepped, events)


def test_the_towers_time_is_near_that_of_its_counted_arithmetic(vision_folder):
    spec = vision_spec(vision_folder)
    images = spec.images
    pixels = images.inputs(images.add(png(0, 48, 40)))
    model = AutoModelForImageTextToText.from_pretrained(vision_folder, attn_implementation="eager")
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        (features,) = model.get_image_features(**pixels).pooler_output
    time = ForwardTime(Roofline(1, math.inf), spec.hidden_size, spec.vocab_size, "bf16")
    estimated = time.vision_tower(spec, len(features), len(features))
    counted = time.roofline.compute_seconds(counter.get_total_flops())
    assert estimated == pytest.approx(counted, rel=0.1)
