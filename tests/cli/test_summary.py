import io
from dataclasses import replace

from rich.console import Console

from asyncdflash.cli import summary
from tests.cli.examples import CHECKED, EVALUATED


def shown(result) -> str:
    screen = io.StringIO()
    Console(file=screen, width=60, soft_wrap=True, force_terminal=False).print(result)
    return screen.getvalue()


def test_check_marks_the_trained_text_without_colour():
    text = shown(summary.checked(CHECKED))
    assert "Say [bold]hi[/red] :smile:\n⟦\\x1b[2Jprivate words⟧" in text
    assert "7: no reply\n    at a.jsonl:4, a.jsonl:9, ..." in text
    assert "read: a.jsonl (12,000)\n  passed over: [b]\\x1b.zip (not of a known format)" in text
    assert "Ignored keys\n  'id', 'rejected'" in text
    assert "target weights  15.26" in text


def test_the_summary_says_plainly_which_way_the_speed_went():
    slower = shown(summary.evaluated(EVALUATED))
    assert "1.75 tokens per verification" in slower
    assert "0.74x that of plain decoding on cpu: a slow-down" in slower
    assert "no serving figure" in slower
    faster = shown(summary.evaluated(replace(EVALUATED, local_speedup=2.5, identical=None)))
    assert "a speed-up" in faster
    assert "identical" not in faster


def test_commands_stay_whole_on_a_narrow_screen():
    text = shown(summary.evaluated(EVALUATED))
    for command in EVALUATED.serving.values():
        assert all(line in text for line in command.splitlines())


def test_a_speed_that_means_nothing_and_a_useless_drafter_are_called_so():
    def said(**changes):
        return shown(summary.evaluated(replace(EVALUATED, **changes)))

    assert "0.80x to 1.90x: too wide" in said(local_speedup_range=(0.8, 1.9))
    assert "too wide" not in said(local_speedup_range=(1.7, 1.9))
    assert "none: plain decoding is faster" in said(best_block_size=1)
