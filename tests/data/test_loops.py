"""Loops are found, and text that is merely repetitive is left alone. A byte stands for a token."""

import json
import random

import pytest

from asyncdflash.data.chat.loops import LOOP_CHECK_TOKENS, is_stuck, loop_start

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


def test_a_loop_that_counts_runs_on_and_is_then_cut():
    steps = [f"{number}. Tap on the button again.\n" for number in range(10, 99)]
    reply = tokens(OPENING + "".join(steps))
    assert stopped_at(reply) is None
    assert len(OPENING + steps[0]) <= loop_start(reply) <= len(OPENING + steps[0] + steps[1])


def test_a_loop_without_a_period_is_cut():
    draw = random.Random(0)
    sentences = [draw.sample(range(1000), length) for length in (61, 67, 73)]
    reply = draw.sample(range(1000, 2000), 1000)
    for _ in range(15):
        reply += draw.choice(sentences)
    assert 1000 < loop_start(reply) < 1400


def passage(length):
    return "".join(random.Random(0).choices("abcdefghij ", k=length))


REPETITIVE = {
    "a table": "".join(f"| {a} | {b} | {a * b} |\n" for a in range(20) for b in range(20)),
    "records": json.dumps([{"id": n, "x": n**3 % 997} for n in range(200)]),
    "code": "".join(f"f({n}) == {n**5 % 9973}\n" for n in range(300)),
    "a passage that is quoted": OPENING + passage(450) * 2,
    "a matrix of zeros, and more": "[0, 0, 0, 0, 0, 0, 0, 0],\n" * 12 + passage(300),
}


@pytest.mark.parametrize("text", REPETITIVE.values(), ids=REPETITIVE)
def test_repetitive_text_is_no_loop_even_if_a_limit_cuts_it(text):
    assert (stopped_at(tokens(text)), loop_start(tokens(text))) == (None, None)


@pytest.mark.parametrize("length", [0, 1, 64, 65, 128])
def test_a_short_reply_is_no_loop(length):
    assert (is_stuck([5] * length), loop_start([5] * length)) == (False, None)
