"""The command line, against stand-ins for the public API."""

import gc
import json
import re
import signal
import subprocess
import sys
from pathlib import Path
from signal import SIGHUP, SIGINT, SIGTERM, SIGUSR1

import anyio
import pytest

import asyncdflash
from asyncdflash.cli import flags, main
from asyncdflash.config.names import fields_by_dotted_name
from asyncdflash.errors import InputError, RunError
from asyncdflash.events import Finding, Progress
from tests.cli.examples import CHECKED, EVALUATED, GENERATED, stepped

RUN = ["run", "--target", "org/tiny"]


class FakeRun:
    """A coordinator whose events come from `script`, an async generator function of the run."""

    def __init__(self, monkeypatch, script):
        self.script = script
        self.stops = 0
        monkeypatch.setattr(asyncdflash, "Coordinator", self.start)

    def start(self, settings):
        self.settings = settings
        return self

    def stop(self):
        self.stops += 1

    async def __aenter__(self):
        return self

    async def __aexit__(self, kind, error, trace):
        self.cancelled = kind is anyio.get_cancelled_exc_class()

    def __aiter__(self):
        return self.script(self)


async def finishing(run):
    yield stepped(100)
    yield EVALUATED


async def deliver(number):
    """Raise a signal, and let the command act on it."""
    signal.raise_signal(number)
    await anyio.sleep(0.01)
    await anyio.wait_all_tasks_blocked()


def logged(lines, field):
    return [json.loads(line)[field] for line in lines.splitlines()]


def answer(monkeypatch, function, result):
    """Replace a public function, and return the list that its calls go to."""
    calls = []

    async def fake(*arguments, on_event, **named):
        calls.append((*arguments, named))
        on_event(Progress(stage=function))
        return result

    monkeypatch.setattr(asyncdflash, function, fake)
    return calls


def test_a_run_logs_json_and_ends_with_the_summary(monkeypatch, capsys):
    FakeRun(monkeypatch, finishing)
    assert main(RUN) == 0
    out, err = capsys.readouterr()
    assert logged(err, "event") == ["progress", "stepped", "evaluated"]
    assert "vllm serve org/tiny" in out


@pytest.mark.parametrize(
    ("rank", "owns_process", "freezes"), [("0", True, 1), ("1", True, 0), ("0", False, 0)]
)
def test_garbage_is_collected_during_a_run(monkeypatch, request, rank, owns_process, freezes):
    async def working(run):
        if rank == "0":  # torchrun's other processes get no events.
            yield stepped(1)
        run.collects = gc.isenabled()

    request.addfinalizer(gc.enable)
    frozen = []
    monkeypatch.setattr(gc, "freeze", lambda: frozen.append(True))
    monkeypatch.setenv("RANK", rank)
    run = FakeRun(monkeypatch, working)
    assert main(RUN, owns_process) == 0
    assert (run.collects, len(frozen)) == (True, freezes)


def test_flags_beat_variables_and_the_recipe(monkeypatch, tmp_path):
    run = FakeRun(monkeypatch, finishing)
    (tmp_path / "r.toml").write_text("[train]\nsteps = 5\nanchors = 5\nbatch_tokens = 5")
    monkeypatch.setenv("ASYNCDFLASH_TRAIN__BATCH_TOKENS", "6")
    words = ["--train.batch-tokens=7", "--train.epochs", "2", "--target.trust-remote-code"]
    assert main([*RUN, *words, "--recipe", str(tmp_path / "r.toml")]) == 0
    train = run.settings.train
    assert (train.batch_tokens, train.anchors, train.steps, train.epochs) == (7, 5, None, 2)
    assert run.settings.target.trust_remote_code


def test_a_list_takes_commas_several_words_and_repeats(monkeypatch):
    run = FakeRun(monkeypatch, finishing)
    lists = "--data a b,c --data.path d --drafter.taps 1 3 --data.template-args x=false y=[1,2]"
    assert main([*RUN, *lists.split()]) == 0
    assert run.settings.data.path == ["a", "b", "c", "d"]
    assert run.settings.drafter.taps == [1, 3]
    assert run.settings.data.template_args == {"x": False, "y": [1, 2]}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "required: COMMAND"),
        (["train"], "invalid choice"),
        (["run"], "target.model: "),
        ([*RUN, "--train.batch_tokens", "8"], "did you mean --train.batch-tokens?"),
        ([*RUN, "--generate.apikey=sk-secret"], "did you mean --generate.api-key?"),
        ([*RUN, "--generate.api-key", "Bearer", "sk-secret"], "belongs to no flag"),
        ([*RUN, "--dump", "x"], "--dump is not a flag of asyncdflash run"),
        ([*RUN, "--train.lr"], "expected one argument"),
        ([*RUN, "--train.lr", "0"], "train.lr: should be greater than 0"),
        ([*RUN, "--recipe", "absent.toml"], "no recipe absent.toml"),
        (["doctor", "--devices", "gpu"], "--devices should be cpu, cuda or cuda:N"),
    ],
)
def test_bad_usage_gets_one_line_and_status_2(capsys, words, message):
    assert main(words) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert "sk-secret" not in line


@pytest.mark.parametrize(
    ("kind", "status", "traced"), [(InputError, 2, False), (RunError, 1, False), (OSError, 1, True)]
)
def test_only_an_unforeseen_error_has_a_traceback(monkeypatch, capsys, kind, status, traced):
    async def failing(run):
        yield stepped(1)
        error = kind("no \x1b[2J luck")
        error.add_note("on the drafter executor")
        raise error

    FakeRun(monkeypatch, failing)
    assert main(RUN) == status
    err = capsys.readouterr().err
    assert r"no \x1b[2J luck" in err
    assert ("Traceback" in err, "on the drafter executor" in err) == (traced, status == 1)


@pytest.mark.parametrize(
    ("signals", "status", "cancelled"),
    [
        ([SIGINT], 130, False),
        ([SIGTERM], 143, False),
        ([SIGUSR1, SIGTERM, SIGTERM], 143, False),
        ([SIGINT, SIGINT], 130, True),
        ([SIGTERM, SIGINT], 143, False),
        ([SIGTERM, SIGINT, SIGINT], 143, True),
    ],
)
def test_only_a_second_interrupt_cuts_the_save_short(monkeypatch, signals, status, cancelled):
    async def interrupted(run):
        yield stepped(1)
        for number in signals:
            await deliver(number)

    run = FakeRun(monkeypatch, interrupted)
    assert main(RUN) == status
    assert run.stops
    assert run.cancelled == cancelled
    assert signal.getsignal(SIGINT) is signal.default_int_handler


def test_a_hang_up_is_left_alone_under_nohup(monkeypatch):
    async def hung_up(run):
        await deliver(SIGHUP)
        yield EVALUATED

    run, before = FakeRun(monkeypatch, hung_up), signal.signal(SIGHUP, signal.SIG_IGN)
    try:
        assert (main(RUN), run.stops) == (0, 0)
    finally:
        signal.signal(SIGHUP, before)


def test_a_signal_cancels_another_command(monkeypatch, capsys):
    async def generate(settings, on_event):
        await deliver(SIGTERM)
        raise AssertionError("not cancelled")

    monkeypatch.setattr(asyncdflash, "generate", generate)
    assert main(["generate", "--target", "m"]) == 143
    out, err = capsys.readouterr()
    assert logged(err, "event") == ["progress", "notice"]
    assert out.endswith("To resume, run the same command again.\n")


@pytest.mark.parametrize(
    ("words", "function", "result", "named", "shown"),
    [
        ("check --dump d.jsonl", "check", CHECKED, {"dump": Path("d.jsonl")}, "Memory plan"),
        ("generate", "generate", GENERATED, {}, "r.jsonl holds the replies to 9"),
        ("eval", "evaluate", EVALUATED, {}, "acceptance length"),
    ],
)
def test_each_command_shows_its_result(monkeypatch, capsys, words, function, result, named, shown):
    calls = answer(monkeypatch, function, result)
    assert main([*words.split(), "--target", "m", "--generate.temperature", "0.5"]) == 0
    ((settings, passed),) = calls
    assert (settings.generate.temperature, passed) == (0.5, named)
    out, err = capsys.readouterr()
    assert shown in out
    assert logged(err, "stage") == ["start", function]


@pytest.mark.parametrize(("works", "status", "verdict"), [(True, 0, "works"), (False, 1, "FAILS")])
def test_doctor_needs_no_settings(monkeypatch, capsys, works, status, verdict):
    finding = Finding(device="cpu", trial="compile", works=works, detail="word " * 30 + "[/end]")
    calls = answer(monkeypatch, "doctor", [finding])
    assert main(["doctor"]) == main(["doctor", "--devices", "cpu,cuda:1"]) == status
    assert [devices for devices, _ in calls] == [None, ["cpu", "cuda:1"]]
    out = capsys.readouterr().out
    assert verdict in out
    assert "[/end]" in out


SETTINGS = list(fields_by_dotted_name(asyncdflash.Settings))
COMMANDS_WITH_SETTINGS = ["run", "check", "generate", "eval", "bench"]


def flag_of(setting):
    return f"--{setting.replace('_', '-')}"


@pytest.fixture
def printed_by(capsys, monkeypatch):
    """Run a command line that exits at once, such as --help, and return what it printed."""
    monkeypatch.setenv("COLUMNS", "80")

    def printed_by(words):
        with pytest.raises(SystemExit) as raised:
            main(words.split())
        assert raised.value.code == 0
        return capsys.readouterr().out

    return printed_by


def listed_flags(help_text):
    """Return the long flag of each entry in a help text, in order."""
    entries = re.findall(r"^  (-.*?)(?:  |$)", help_text, re.MULTILINE)
    return [re.findall(r"--[\w.-]+", entry)[-1] for entry in entries]


def test_the_version(printed_by):
    assert printed_by("--version") == f"asyncdflash {asyncdflash.__version__}\n"


@pytest.mark.parametrize(
    ("command", "first_flag"),
    [
        ("run", "--target.model"),
        ("check", "--plan.gpu"),
        ("generate", "--generate.max-new-tokens"),
        ("eval", "--drafter.model"),
        ("bench", "--bench.launch"),
    ],
)
def test_help_is_short_and_opens_with_the_commands_own_flags(printed_by, command, first_flag):
    text = printed_by(f"{command} --help")
    assert listed_flags(text)[0] == first_flag
    assert len(text.splitlines()) <= 60
    assert "--help all" in " ".join(text.split())
    assert printed_by(f"{command} -h") == text


@pytest.mark.parametrize("command", COMMANDS_WITH_SETTINGS)
def test_every_setting_is_a_flag_and_is_in_the_full_help(printed_by, command):
    assert set(listed_flags(printed_by(f"{command} --help all"))) > set(map(flag_of, SETTINGS))
    given = flags.parse([command, *(f"{flag_of(name)}=1" for name in SETTINGS)])
    assert given == {"command": command, **dict.fromkeys(SETTINGS, "1")}


def test_help_on_a_section_lists_only_its_settings(printed_by):
    expected = [flag_of(name) for name in SETTINGS if name.startswith("train.")]
    assert listed_flags(printed_by("run --help train")) == expected


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "asyncdflash", "run", "--help=all"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--drafter.block-size" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "asyncdflash.cli" in imported
    assert not imported & {"torch", "transformers", "numpy", "pyarrow"}
