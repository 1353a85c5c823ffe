"""A live run's split, which sees each sample once."""

import pytest

from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.split.history import History, in_share
from asyncdflash.data.split.live import StreamSplit
from asyncdflash.data.split.questions import opening_key
from asyncdflash.data.store.earlier_runs import run_history
from asyncdflash.storage.run_dir import RunDir
from tests.data import kit
from tests.data.traffic import KINDS, agent_log, log_of, marks, timestamped


def sample_of(record):
    if "request" in record:
        return Sample.from_completion(**record)
    if "input_ids" in record:
        return Sample.from_tokens(**record)
    return Sample.from_messages(record["messages"])


def feed(folder, records, share, history=None):
    """The prompts that are held out, and the samples that are trained."""
    settings, chat = kit.configure(folder, live={"held_out": share}), kit.chat()
    RunDir(settings.output).live_data.mkdir(parents=True, exist_ok=True)
    split = StreamSplit(settings, chat, history or History(), History())
    kept = filter(None, [split.to_train(sample_of(record)) for record in records])
    return [*split.prompts.values()], [x for sample in kept for x in chat.tokens(sample)]


@pytest.mark.parametrize("share", [0.05, 0.3, 0.7])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if "text" not in kind])
def test_some_is_held_out_some_is_trained_and_nothing_is_both(kind, share, tmp_path):
    prompts, tokens = feed(tmp_path, KINDS[kind](), share)
    held, trained = marks(x.ids for x in prompts), marks(x.ids for x in tokens)
    assert held and not held & trained
    assert len(trained) >= 0.6 * (1 - share) * 40
    assert run_history(tmp_path / "run").count_trained(prompts) == 0


@pytest.mark.parametrize("kind", ["timestamps", "documents in the system prompt"])
def test_a_prompt_is_held_out_where_chance_gives_none(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("asyncdflash.data.split.live.in_share", lambda key, share: False)
    prompts, tokens = feed(tmp_path, KINDS[kind]()[:40], 0.05)
    assert marks(x.ids for x in prompts) == {20}
    assert marks(x.ids for x in tokens) == set(range(40)) - {20}


def test_a_greeting_that_was_held_out_stays_untrained_without_taking_the_stream(tmp_path):
    records = KINDS["a greeting"]()
    greeting = History(held_out=(opening_key(sample_of(records[0])),))
    _, tokens = feed(tmp_path, records, 0, greeting)
    assert marks(x.ids for x in tokens) == set(range(1, 40))
    assert all(kit.runs(kit.chat(), x).count("«") == 1 for x in tokens)


def test_after_a_restart_each_question_keeps_its_side_whatever_the_share(tmp_path):
    records = KINDS["timestamps"]()
    prompts, tokens = feed(tmp_path, records[:40], 0.3)
    held, trained = marks(x.ids for x in prompts), marks(x.ids for x in tokens)
    with (RunDir(tmp_path / "run").live_data / "trained.bin").open("ab") as file:
        file.write(b"torn")
    for share in (0, 0.9):
        prompts, tokens = feed(tmp_path, records[40:], share, run_history(tmp_path / "run"))
        assert (marks(x.ids for x in prompts), marks(x.ids for x in tokens)) == (held, trained)


def test_what_a_live_run_without_a_record_held_out_stays_untrained(tmp_path):
    settings = kit.configure(tmp_path / "old", live={"held_out": 0.5})
    settings.output.mkdir(parents=True)
    (settings.output / "settings.toml").write_text(settings.to_toml())
    records = [{"messages": [*timestamped(n), *kit.talk("", "Done.")[1:]]} for n in range(40)]
    then = {n for n, x in enumerate(records) if in_share(opening_key(sample_of(x)), 0.5)}
    _, tokens = feed(tmp_path, records, 0, run_history(settings.output))
    assert marks(x.ids for x in tokens) == set(range(40)) - then != set(range(40))


@pytest.mark.parametrize("calls", [False, True])
def test_held_out_turns_are_from_all_depths(calls, tmp_path):
    records = [x for task in range(40) for x in agent_log(task, 4, calls=calls)]
    prompts, _ = feed(tmp_path, records, 0.7)
    assert {x.turn for x in prompts} == {1, 2, 3, 4}
    assert run_history(tmp_path / "run").count_trained(prompts) == 0


def test_no_later_turn_is_measured_that_nearly_fills_the_limit(tmp_path):
    records = [x for n in range(40) for x in log_of(f"Q{n}?", f"{n} {'ab ' * 600}")]
    prompts, _ = feed(tmp_path, records, 0.7)
    assert {x.turn for x in prompts} == {1}
