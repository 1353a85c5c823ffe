import io
from dataclasses import replace

import pytest
from rich.console import Console

from asyncdflash.cli import summary
from asyncdflash.cli.check_summary import render_check
from asyncdflash.events import BreakEven, Comparison
from tests.cli.examples import CHECKED, EVALUATED, NOTHING_PAYS, PLAN, plan


def shown(result) -> str:
    screen = io.StringIO()
    Console(file=screen, width=60, soft_wrap=True, force_terminal=False).print(result)
    return screen.getvalue()


def test_check_marks_the_trained_text_without_colour():
    text = shown(render_check(CHECKED))
    assert "Say [bold]hi[/red] :smile:\n⟦\\x1b[2Jprivate words⟧" in text
    assert "7: no reply\n    at a.jsonl:4, a.jsonl:9, ..." in text
    assert "read: a.jsonl (12,000)\n  passed over: [b]\\x1b.zip (not of a known format)" in text
    assert "Ignored keys\n  'id', 'rejected'" in text
    assert "target weights  15.26" in text


def test_check_shows_a_long_sample_by_the_ends_of_its_parts():
    example = ((f"First {'word ' * 9000}question?", False), (f"Well {'word ' * 9000}end.", True))
    text = shown(render_check(replace(CHECKED, example=example)))
    assert "First word" in text and "question?⟦Well" in text and "end.⟧" in text
    assert text.count("word") < 400


def rows_of(result):
    return [line.split() for line in shown(result).splitlines()]


def test_check_shows_the_break_even_by_load_and_draft_tokens():
    points = [(1, 3, 1.2), (1, 15, 1.35), (256, 3, 4.5), (256, 15, 9)]
    break_even = tuple(
        BreakEven(concurrency=clients, draft_tokens=tokens, acceptance_length=length)
        for clients, tokens, length in points
    )
    result = render_check(replace(CHECKED, break_even=break_even, break_even_basis="An H100."))
    assert rows_of(result)[-4:] == [
        ["Clients", "3", "draft", "tokens", "15", "draft", "tokens"],
        ["1", "1.20", "1.35"],
        ["256", "never", "pays", "9.00"],
        ["An", "H100."],
    ]
    assert "Break-even" not in shown(render_check(CHECKED))


def test_the_plan_leads_with_the_acceptance_at_each_rows_draft_tokens():
    result = summary.render_evaluation(
        replace(EVALUATED, by_concurrency=PLAN, by_concurrency_basis="H100")
    )
    rows = rows_of(result)
    assert ["1", "3", "1.75", "1.55x"] in rows
    assert ["16", "2", "1.70", "1.40x"] in rows
    assert ["64", "1", "1.50", "1.12x"] in rows
    assert ["128", "none", "-", "does", "not", "pay"] in rows
    text = shown(result)
    assert text.index("1.55x") < text.index("H100") < text.index("acceptance length")
    assert "Serve it with vLLM" in text
    assert f"{EVALUATED.local_speedup:.2f}" not in text


def test_the_plan_shown_is_that_of_the_drafter_that_the_commands_serve():
    origin = Comparison(
        drafter="a",
        folder="b/origin",
        role="origin",
        block_size=4,
        acceptance=EVALUATED.acceptance,
        difference=-1,
        low=None,
        high=None,
        acceptance_by_draft_tokens=(1.9, 2.5, 2.75),
        by_concurrency=plan((1, 2, 2.25)),
    )
    result = replace(
        EVALUATED, by_concurrency=NOTHING_PAYS, comparisons=(origin,), serve_instead="b/origin"
    )
    assert ["1", "2", "2.50", "2.25x"] in rows_of(summary.render_evaluation(result))
    assert "Serve b/origin with vLLM" in shown(summary.render_evaluation(result))


@pytest.mark.parametrize(
    "rows, concurrency, note, heading",
    [
        (NOTHING_PAYS, None, "not expected to pay. Use a command", "Try it"),
        (PLAN, 100, "not expected to pay at 100 clients", "Try it"),
        (PLAN, 1000, "not expected to pay at 1,000 clients", "Try it"),
        (PLAN, 50, "These commands are for 50 clients", "Serve it"),
        ((), None, "has not been estimated", "Serve it"),
    ],
)
def test_no_command_is_printed_as_if_it_paid(rows, concurrency, note, heading):
    result = replace(EVALUATED, by_concurrency=rows, serve_concurrency=concurrency)
    text = shown(summary.render_evaluation(result))
    assert text.index(note) < text.index(f"{heading} with vLLM")


@pytest.mark.parametrize(
    "rows, best, headings", [(NOTHING_PAYS, 2, ["Try", "Serve"]), (PLAN, 1, ["Serve", "Try"])]
)
def test_llama_cpps_command_goes_by_the_timing_on_a_cpu(rows, best, headings):
    serving = {"vLLM 0.36": "vllm serve", "llama.cpp b1": "llama-server"}
    changes = {"by_concurrency": rows, "best_block_size": best, "serving": serving}
    text = shown(summary.render_evaluation(replace(EVALUATED, device="CPU", **changes)))
    for heading, runtime in zip(headings, serving, strict=True):
        assert f"{heading} it with {runtime}" in text


@pytest.mark.parametrize(
    "rows, headings",
    [
        (plan((1, 3, 1.5), (64, 0, 1)), ["Serve", "Try", "Serve"]),
        (plan((1, 0, 1), (64, 1, 1.1)), ["Serve", "Serve", "Try"]),
    ],
)
def test_a_command_without_a_schedule_goes_by_its_own_load(rows, headings):
    serving = dict.fromkeys(["vLLM 0.36", "SGLang 1.0", "llama.cpp b1"], "serve")
    text = shown(
        summary.render_evaluation(replace(EVALUATED, by_concurrency=rows, serving=serving))
    )
    for heading, runtime in zip(headings, serving, strict=True):
        assert f"{heading} it with {runtime}" in text


def test_the_summary_counts_skipped_records_and_cut_samples():
    result = replace(EVALUATED, records=12_000, skipped=CHECKED.census.skipped, cut=0.125)
    text = shown(summary.render_evaluation(result))
    assert "7 of 12,000" in text
    assert "7: no reply\n    at a.jsonl:4" in text
    assert "12.5% of those trained on" in text


def test_commands_stay_whole_on_a_narrow_screen():
    text = shown(summary.render_evaluation(EVALUATED))
    for command in EVALUATED.serving.values():
        assert all(line in text for line in command.splitlines())


def test_one_prompt_is_counted_in_the_singular():
    def endings(**counts):
        rows = rows_of(summary.render_evaluation(replace(EVALUATED, **counts)))
        return [" ".join(row).partition("draft tokens, on ")[2] for row in rows]

    assert "1 prompt" in endings(prompts=1, conversations=1)
    assert "1,200 prompts of 1 conversation" in endings(prompts=1200, conversations=1)
