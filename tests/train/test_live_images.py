"""Where a live run's images are kept, and for how long."""

from types import SimpleNamespace

import pytest

from asyncdflash import Sample
from asyncdflash.data.chat.encoder import ChatEncoder
from asyncdflash.data.formats.causes import ImageCause
from asyncdflash.data.formats.image_files import file_in_memory
from asyncdflash.runtime.executor import start_executor
from asyncdflash.target.image_ids import image_spans
from asyncdflash.target.image_keys import image_key
from asyncdflash.train.control import Control
from asyncdflash.train.live import LiveLoader
from asyncdflash.train.replay_buffer import ReplayBuffer
from tests import tiny
from tests.data.image_kit import configure, image_target, load, vocabulary_for
from tests.images import asking, png

pytestmark = pytest.mark.anyio
ANSWER = {"role": "assistant", "content": "Noise."}


async def consume(settings, data, contents):
    _, tokenizer = image_target()
    chat = ChatEncoder(settings, tokenizer, vocabulary_for(settings, tokenizer))
    loader = LiveLoader(settings, chat, data, lambda event: None, resumed=False)

    async def samples():
        for content in contents:
            yield Sample.from_messages([asking("What is it?", content), ANSWER])

    await loader.consume_stream(samples(), Control())
    return loader


async def test_images_stay_in_memory_while_they_are_needed_and_reach_no_disk(tmp_path):
    contents = [png(seed) for seed in range(100, 140)]
    live = {"held_out": 0.2, "max_reuse": 1}
    settings = configure(tmp_path, live=live, eval={"limit": 2})

    def in_memory():
        return {key for key in map(image_key, contents) if file_in_memory(key)}

    async with start_executor("data") as data:
        loader = await consume(settings, data, [*contents, contents[0][:-200]])
        received = loader.received()
        assert received.skipped == {ImageCause.DAMAGED: 1} and received.held_out > 2
        assert len(in_memory()) == received.buffered + 2

        loader._plan = SimpleNamespace(rows_per_step=1, row_length=256, packs=False, seed=0)
        for step in range(received.buffered):
            await loader.rows(step, anchors=4)
    held_out = {span.key for prompt in loader.held_out() for span in image_spans(prompt.ids)}
    # Those of the last steps may still be on their way to the target.
    assert held_out < in_memory() and len(in_memory()) == 2 + 16
    assert not (tmp_path / "data/images").exists()


async def test_what_is_recorded_is_data_for_a_run_on_files(tmp_path):
    contents = [png(seed) for seed in range(3)]
    settings = configure(tmp_path / "live", live={"held_out": 0, "record": True})
    async with start_executor("data") as data:
        await consume(settings, data, contents)
    corpus = load(configure(tmp_path / "files", tmp_path / "live/samples.jsonl"))
    samples = corpus.kept_samples()
    sequences = [*(samples[number] for number in range(len(samples))), *corpus.held_out()]
    keys = [span.key for sequence in sequences for span in image_spans(sequence.ids)]
    assert sorted(keys) == sorted(map(image_key, contents))


def test_large_images_take_more_of_the_buffer():
    buffer = ReplayBuffer(capacity=8, max_reuse=1)
    for seed in range(5):
        buffer.add(tiny.random_sample(9, 3, seed), image_bytes=2 << 20)
    assert len(buffer) == 2
