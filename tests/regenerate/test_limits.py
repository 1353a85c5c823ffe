"""The default limits follow the replies."""

import re

import numpy as np
import pytest

from asyncdflash.events import Notice
from tests.data.kit import configure, load, talk, write
from tests.regenerate.test_replies import Scribe, prompts, run

pytestmark = pytest.mark.anyio
CONTEXT = 40_000


class Thinker(Scribe):
    """Its reply to question i has `lengths[i]` tokens, or else 9. A negative length is a loop's."""

    def __init__(self, lengths, **options):
        super().__init__(**options)
        self.lengths, self.limits = lengths, []

    def step(self):
        if len(self.limits) == self.fail_at:
            raise MemoryError
        request = self.waiting.pop(0)
        number = re.findall(r"Question (\d+)", self.tokenizer.decode(request.prompt))[-1]
        length = self.lengths.get(int(number), 9)
        words = np.random.default_rng(request.seed).integers(30, 60, length if length > 0 else 7)
        self.limits.append(request.max_tokens)
        assert request.append_tokens(
            [*np.resize(words, abs(length) - 1).tolist(), *request.end_ids]
        )
        return [request]


def job(folder, records, **sections):
    held = {"path": [str(write(folder / "held.jsonl", ["Another?"]))]}
    return configure(folder, records, eval=held, **sections)


async def written(settings, thinker):
    """The report, the replies' lengths and the notices."""
    report, store, events = await run(settings, thinker, context=CONTEXT)
    notices = [event.message for event in events if isinstance(event, Notice)]
    assert report.cut == round(store.cut_share(CONTEXT) * report.conversations)
    return report, [int(sample.mask.sum()) for sample in store], notices


async def test_a_few_long_replies_are_cut_and_any_number_of_loops_keep_one_round(tmp_path):
    thinker = Thinker({0: 5000, 1: 5000} | dict.fromkeys(range(2, 12), -5000))
    report, lengths, notices = await written(job(tmp_path, prompts(tmp_path, 40)), thinker)
    assert (report.cut, lengths, notices) == (12, [2048] * 2 + [16] * 10 + [9] * 28, [])
    assert report.loops == 10
    # A loop is stopped at the first check after it has repeated 512 tokens.
    assert report.tokens == 2 * 2048 + 10 * 576 + 28 * 9
    assert thinker.limits == [2048] * 40


async def test_long_tables_stay_whole_and_raise_no_limit(tmp_path):
    class Tabulator(Thinker):
        def step(self):
            request = self.waiting.pop(0)
            rows = [[30 + n // 10, 30 + n % 10, *range(30, 60), *range(30, 60)] for n in range(99)]
            assert request.append_tokens(np.ravel(rows).tolist())
            return [request]

    report, lengths, notices = await written(job(tmp_path, prompts(tmp_path, 4)), Tabulator({}))
    assert (report.cut, lengths, notices) == (4, [2048] * 4, [])


async def test_many_are_written_whole_and_a_kill_changes_nothing(tmp_path):
    wanted = dict.fromkeys(range(0, 200, 8), 4000) | {1: 20_000}
    (tmp_path / "killed").mkdir()
    whole, killed = (job(x, prompts(tmp_path, 200)) for x in (tmp_path, tmp_path / "killed"))
    report, lengths, (notice,) = await written(whole, thinker := Thinker(wanted))
    assert (report.written, report.cut) == (200, 1) and "may now have 16,384" in notice
    assert 16_300 < lengths.pop(1) < 16_384 and sorted(lengths) == [9] * 174 + [4000] * 25
    short = thinker.limits.count(2048)
    assert short < 200  # It does not wait for the end to find out.
    assert report.replies.read_text().count("\n") == 200
    for fail_at in (30, short + 10):
        with pytest.raises(MemoryError):
            await written(killed, Thinker(wanted, fail_at=fail_at))
    stores = [(await run(x, Thinker(wanted), context=CONTEXT))[1] for x in (whole, killed)]
    assert stores[0].digest == stores[1].digest


async def test_a_reply_that_seemed_to_loop_is_the_same_before_and_after_the_limits_rise(tmp_path):
    """Which replies were begun before the rise depends on when a run was killed."""

    class Stammerer(Thinker):
        def step(self):
            request = self.waiting[0]
            if re.search(r"Question (1|199)\D", self.tokenizer.decode(request.prompt)):
                words = np.random.default_rng(0).integers(30, 60, 1800).tolist()
                request.append_tokens([*words, *[30] * 400, *request.end_ids])
                return [self.waiting.pop(0)]
            return super().step()

    writer = Stammerer(dict.fromkeys(range(0, 200, 8), 4000))
    report, lengths, _ = await written(job(tmp_path, prompts(tmp_path, 200)), writer)
    assert (lengths[1], lengths[199], report.written, report.loops) == (2201, 2201, 200, 0)


@pytest.mark.parametrize("reply", [100, 4000])
async def test_a_limit_that_is_set_holds(tmp_path, reply):
    settings = job(tmp_path, prompts(tmp_path, 3), generate={"max_new_tokens": reply})
    report, lengths, notices = await written(settings, Thinker({0: 5000}))
    assert (report.cut, lengths, notices) == (1, [reply, 9, 9], [])


@pytest.mark.parametrize(("others", "cut", "first"), [(3, 0, [9, 2 * 9]), (60, 2, [9])])
async def test_a_sample_has_room_for_long_prompts_but_not_outliers(tmp_path, others, cut, first):
    long = "a b " * 2000 + "Question 0?"
    records = [long, {"messages": talk("Question 1?", "Old", long)}]
    records += [f"Question {2 + i}?" for i in range(others)]
    settings = job(tmp_path, write(tmp_path / "a.jsonl", records), generate={"max_new_tokens": 20})
    report, lengths, notices = await written(settings, Thinker({}))
    assert (report.cut, lengths, notices) == (cut, first + [9] * others, [])


def test_a_resumed_run_keeps_the_longest_sample_that_it_began_with(tmp_path):
    settings = job(tmp_path, prompts(tmp_path))
    assert load(settings).chat.max_length == 3072
    assert load(settings, frozen=True, context=CONTEXT).chat.max_length == 3072
    assert load(settings, context=CONTEXT).chat.max_length == CONTEXT
    assert load(settings, context=8192).chat.max_length == 8192
