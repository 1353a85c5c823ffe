"""The steady state, against a simulated engine whose speed is known. Its clock is simulated too."""

import asyncio
from types import SimpleNamespace

import pytest

from asyncdflash.benchmark import load as module
from asyncdflash.benchmark.client import TimedReply

pytestmark = pytest.mark.anyio
SYSTEM = [1] * 48
PROMPTS = [[[*SYSTEM, *[number] * 16]] for number in range(2, 12)]


def iteration_seconds(batch):
    return 0.005 + 0.001 * batch


class Engine:
    """Continuous batching with a prefix cache of blocks of 16, after 100 s of compiling."""

    name = setting = "engine"
    candidate = None
    max_tokens = 60

    def __init__(self, tokens_per_iteration):
        self.gain = tokens_per_iteration
        self.now = 0.0
        self.running = []
        self.cache = set()
        self.requests = []

    async def counters(self):
        return None

    async def complete(self, ids, max_tokens, seed, salt):
        blocks = [(salt, *ids[:end]) for end in range(16, len(ids) + 1, 16)]
        cached = 16 * sum(block in self.cache for block in blocks)
        self.cache.update(blocks)
        self.requests.append(SimpleNamespace(prompt=ids[-1], sent=self.now, cached=cached))
        tokens = self.gain * -(-max_tokens // self.gain)
        sent, chunks, done = self.now, [], asyncio.Event()
        self.running.append((chunks, tokens // self.gain, done))
        await done.wait()
        return TimedReply(sent, self.now, chunks, tokens, len(ids), cached)

    async def run(self):
        await asyncio.sleep(0)
        self.now = 100.0
        while True:
            for _ in range(5):  # The clients take no time.
                await asyncio.sleep(0)
            self.now += iteration_seconds(len(self.running))
            for chunks, iterations, done in self.running:
                chunks.append(self.now)
                if len(chunks) == iterations:
                    done.set()
            self.running = [request for request in self.running if not request[2].is_set()]


@pytest.fixture
def measure(monkeypatch):
    async def measure(concurrency, seconds=0, tokens_per_iteration=1, conversations=PROMPTS):
        engine = Engine(tokens_per_iteration)
        clock = SimpleNamespace(perf_counter=lambda: engine.now, thread_time=lambda: engine.now / 4)
        monkeypatch.setattr(module, "time", clock)
        running = asyncio.create_task(engine.run())
        try:
            measured = await module.measure_load(engine, conversations, concurrency, seconds)
            return measured.load, engine
        finally:
            running.cancel()

    return measure


@pytest.mark.parametrize("concurrency", [1, 4, 16, 256])
@pytest.mark.parametrize("gain", [1, 3])
async def test_ramp_up_and_drain_are_left_out(concurrency, gain, measure):
    load, _ = await measure(concurrency, tokens_per_iteration=gain)
    iteration = iteration_seconds(concurrency)
    assert load.tokens_per_second == pytest.approx(gain * concurrency / iteration)
    assert load.time_to_first_token == pytest.approx(iteration)
    assert load.latency == pytest.approx(60 / gain * iteration)
    assert load.time_per_output_token == pytest.approx((60 / gain - 1) * iteration / 59)


@pytest.mark.parametrize("cpu_share, stall, busy", [(0.25, 0, 0.25), (0.01, 0.9, 0.9)])
async def test_a_client_is_busy_when_it_computes_or_waits_for_a_cpu(
    cpu_share, stall, busy, monkeypatch
):
    now = 0.0

    async def sleep(seconds):
        """The timer's lateness is the share `stall` of the time."""
        nonlocal now
        now += (seconds + module._TIMER_SLACK_SECONDS) / (1 - stall)
        await asyncio.sleep(0)

    async def complete(ids, *_):
        sent = now
        await asyncio.sleep(0)
        return TimedReply(sent, now, [now], 1, len(ids), None)

    clock = SimpleNamespace(perf_counter=lambda: now, thread_time=lambda: now * cpu_share)
    monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(module, "anyio", SimpleNamespace(sleep=sleep))
    engine = Engine(1)
    engine.complete = complete
    measured = await module.measure_load(engine, PROMPTS, 1, 5)
    assert measured.load.client_busy == pytest.approx(busy, abs=0.01)


async def test_the_window_is_long_enough_and_has_whole_passes(measure):
    load, engine = await measure(1, seconds=5)
    assert load.seconds == pytest.approx(20 * 60 * 0.006)  # One pass takes 3.6 s.
    assert sorted(x.prompt for x in engine.requests[1:]) == sorted(2 * [*range(2, 12)])
    load, _ = await measure(16)
    assert load.requests == 40


async def test_the_clients_do_not_prefill_in_step(measure):
    _, engine = await measure(4)
    later = [request.sent for request in engine.requests[4:]]
    assert len(set(later)) == len(later)


@pytest.mark.parametrize("concurrency", [1, 16])
async def test_the_system_prompt_hits_the_cache_and_no_whole_prompt_does(concurrency, measure):
    load, engine = await measure(concurrency, seconds=30)
    assert {request.cached for request in engine.requests} == {0, len(SYSTEM)}
    assert load.cached_share == pytest.approx(0.9 * 48 / 64, abs=0.01)


@pytest.mark.parametrize("concurrency", [1, 3])
async def test_a_conversations_turns_come_in_order_and_find_each_other_cached(measure, concurrency):
    conversations = [[[number] * 16 * turn for turn in (1, 2, 3, 4)] for number in range(2, 8)]
    load, engine = await measure(concurrency, seconds=10, conversations=conversations)
    for number in range(2, 8):
        cached = [request.cached for request in engine.requests if request.prompt == number]
        assert cached[cached.index(48) - 2 :][:3] == [16, 32, 48]
    assert load.cached_share == pytest.approx((1 + 2 + 3) / (1 + 2 + 3 + 4), abs=0.05)
