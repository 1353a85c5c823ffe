"""Held-out prompts and the record of what was trained, through live runs and runs on files."""

import json
import shutil
from dataclasses import replace

import pytest

import asyncdflash
from asyncdflash import Evaluated, Received, Sample, Settings
from tests import tiny
from tests.train.test_live import stream

pytestmark = pytest.mark.anyio
CPU = {"target": {"devices": "cpu"}, "drafter": {"devices": "cpu"}}


def served(question):
    """With a few-shot opening, and a reply long enough to train on."""
    texts = ["w1 w1", "w2", question, "w5 " * 20]
    turns = [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]
    turns[1]["weight"] = 0
    return Sample.from_messages(turns)


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def trained_live(run):
    """The questions in samples.jsonl: the words between the example and the next end token."""
    names = tiny.SPECIAL + tiny.WORDS
    texts = (" ".join(names[i] for i in x["input_ids"]) for x in lines(run / "samples.jsonl"))
    return {text.split("<user> ")[-1].split(" <end>")[0] for text in texts}


async def test_a_chain_of_files_then_a_stream_then_files(make_settings, prompts_file, tmp_path):
    await tiny.run(first := make_settings(train={"steps": 1}), stop_at=1)
    held = {x["messages"][0]["content"] for x in lines(first.output / "held-out.jsonl")}
    old = {x["prompt"] for x in lines(prompts_file)}
    new = {f"w7 w8 w{number}" for number in range(20)}
    samples = [served(question) for question in sorted(old | new)]

    options = {"held_out": 0.3, "record": True, "max_reuse": 1}
    live = Settings(
        continue_from=first.output,
        output=tmp_path / "live",
        live=options,
        train={"steps": 99},
        **CPU,
    )
    unfinished = [replace(sample, finished=False) for sample in samples]
    events = await tiny.run(live, samples=stream(unfinished))
    trained = trained_live(live.output)
    assert trained & old == old - held
    assert set() < trained & new < new
    assert tiny.of(Received, events)[-1].cut == len(trained)
    assert tiny.of(Evaluated, events)[-1].trained_on == 0

    shutil.rmtree(first.output)
    live.live.held_out = 0
    await tiny.run(live, samples=stream(samples))
    assert trained_live(live.output) == trained

    (file := tmp_path / "all.txt").write_text("\n".join(sorted(old | new)))
    last = Settings(continue_from=live.output, output=tmp_path / "last", data={"path": file}, **CPU)
    generated = await asyncdflash.generate(last)
    assert {x["messages"][0]["content"] for x in lines(generated.replies)} == trained

    last.continue_from, last.drafter.model = None, str(live.output / "drafter")
    last.eval.path, last.eval.limit = [str(file)], 8
    measured = await asyncdflash.evaluate(last)
    assert measured.trained_on == len(trained.intersection(sorted(old | new)[:8])) > 0
