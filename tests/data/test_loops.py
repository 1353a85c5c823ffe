"""Loops are found, and text that is merely repetitive is left alone. A byte stands for a token."""

import json
import random

import pytest

from asyncdflash.data.chat.loops import LOOP_CHECK_TOKENS, is_repetitive, is_stuck, loop_start

OPENING = "Here is what to do next, in order:\n"


def tokens(text):
    return list(text.encode())[:2048]


def stopped_at(reply):
    lengths = range(LOOP_CHECK_TOKENS, len(reply) + 1, LOOP_CHECK_TOKENS)
    return next((length for length in lengths if is_stuck(reply[:length])), None)


@pytest.mark.parametrize("period", [1, 7, 100, 300, 512])
def test_an_exact_loop_is_stopped_and_keeps_its_first_round(period):
    draw = random.Random(period)
    opening = draw.sample(range(1000, 2000), 50)
    reply = opening + draw.sample(range(period), period) * 2000
    length = stopped_at(reply[:2048])
    assert 0 <= length - (50 + period + max(512, 2 * period)) < LOOP_CHECK_TOKENS
    assert loop_start(reply[:length]) == 50 + period


def test_a_repetition_that_is_copied_from_the_prompt_runs_on():
    grid = tokens("0 0 0 0 0 0 0 0 0\n" * 40)
    assert is_stuck(grid, prompt=tokens(OPENING))
    assert not is_stuck(grid, prompt=tokens(OPENING) + grid + [-(2**40)])


def test_a_loop_that_counts_is_only_repetitive():
    reply = tokens("".join(f"{n}. Tap on the button again, and wait for it.\n" for n in range(99)))
    assert (stopped_at(reply), loop_start(reply), is_repetitive(reply)) == (None, None, True)
    assert not is_repetitive(tokens(passage(2048)))


def passage(length):
    return "".join(random.Random(0).choices("abcdefghij ", k=length))


REPETITIVE = {
    "a table": "".join(f"| {a} | {b} | {a * b} |\n" for a in range(20) for b in range(20)),
    "records": json.dumps([{"id": n, "x": n**3 % 997} for n in range(200)]),
    "code": "".join(f"f({n}) == {n**5 % 9973}\n" for n in range(300)),
    "records that hardly differ": json.dumps(
        [{"id": n, "role": "member", "active": True, "plan": "free"} for n in range(100, 200)]
    ),
    "a log": "".join(f"00:{n // 60:02}:{n % 60:02},sensor_a,OK,north\n" for n in range(200)),
    "drafts of one passage": "".join(f"Draft {n}: {passage(300)}" for n in range(9)),
    "a passage that is quoted": OPENING + passage(450) * 2,
    "a matrix of zeros, and more": "[0, 0, 0, 0, 0, 0, 0, 0],\n" * 12 + passage(300),
}


@pytest.mark.parametrize("text", REPETITIVE.values(), ids=REPETITIVE)
def test_repetitive_text_is_no_loop_even_if_a_limit_cuts_it(text):
    assert (stopped_at(tokens(text)), loop_start(tokens(text))) == (None, None)


@pytest.mark.parametrize("length", [0, 1, 64, 65, 128])
def test_a_short_reply_is_no_loop(length):
    assert (is_stuck([5] * length), loop_start([5] * length)) == (False, None)
