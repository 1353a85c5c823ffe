"""The report and the model card are made to be handed on: what they count, and what they omit."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import anyio
import pytest
from huggingface_hub import ModelCard

import asyncdflash
from asyncdflash import Evaluated, Sample, Settings, Skipped
from asyncdflash.report.left_out import NO_REPLY_FROM_SERVER, LeftOut, read_left_out
from asyncdflash.report.model_card import model_card
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.target.identity import identity
from asyncdflash.train.checkpoint.opening import latest_checkpoint
from tests import tiny
from tests.cli.examples import EVALUATED, NOTHING_PAYS, PLAN

pytestmark = pytest.mark.anyio

# Words of the tiny vocabulary, so that they would survive a round trip through tokens.
SYSTEM_PROMPT = "w71 w72 w73"
QUESTION = "w81 w82 w83"
SECRET = "hunter2"
# Like some real templates, this one quotes the message that it refuses.
TEMPLATE = (
    "{% if 'refused' in messages[-1].content %}{{ raise_exception(messages[-1].content) }}"
    "{% endif %}" + tiny.TEMPLATE
)
UNUSABLE = [
    {"messages": [{"role": "user", "content": f"refused {SECRET}"}]},
    {"messages": [{"role": "user", "content": f"refused again {SECRET}"}]},
    {"messages": [{"role": SECRET, "content": "w1"}]},
    {"messages": [{"role": "user", "content": [{"type": SECRET}]}]},
    {"input": [{"type": SECRET}]},
    {SECRET: 1},
]
HANDED_ON = ("report.html", "report.json", "drafter/README.md")


def chat(number):
    question = f"{QUESTION} w{number}"
    return [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": question}]


def save_log(file, numbers):
    records = [*({"messages": chat(number)} for number in numbers), *UNUSABLE]
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def quoted(run):
    """The users' texts that the run's report or card holds."""
    handed_on = "".join((run / name).read_text() for name in HANDED_ON)
    return {text for text in (SYSTEM_PROMPT, QUESTION, SECRET) if text in handed_on}


@pytest.fixture(scope="module")
def resumed(target_folder, tmp_path_factory):
    """A run on a log with unusable records, stopped once and finished: its settings and result."""
    folder = tmp_path_factory.mktemp("logged")
    (folder / "template.jinja").write_text(TEMPLATE)
    settings = tiny.settings(
        target_folder,
        save_log(folder / "log.jsonl", range(24)),
        folder / "run",
        data={"chat_template": folder / "template.jinja", "max_skipped": 0.9},
        eval={"path": [save_log(folder / "eval.jsonl", [30, 31])]},
    )
    anyio.run(tiny.run, settings, 2)
    (result,) = tiny.of(Evaluated, anyio.run(tiny.run, settings))
    return settings, result


@pytest.fixture
def copy(resumed, tmp_path):
    """The settings of a copy of that run."""
    settings = resumed[0].model_copy(deep=True)
    settings.output = Path(shutil.copytree(settings.output, tmp_path / "run"))
    return settings


def card_of(settings, result=None):
    return model_card(settings, latest_checkpoint(settings.output, pytest.fail), result)


def test_skipped_records_and_cut_replies_reach_the_result_the_report_and_the_card(resumed):
    settings, result = resumed
    assert result.records == 30
    assert sum(each.count for each in result.skipped) == 6
    (refused,) = (each for each in result.skipped if "template" in each.cause)
    assert [Path(place).name for place in refused.places] == ["log.jsonl:25", "log.jsonl:26"]

    lines = (settings.output / "replies.jsonl").read_text().splitlines()
    last_tokens = [json.loads(line)["samples"][0]["input_ids"][-1] for line in lines]
    cut = sum(token != tiny.SHAPE["eos_token_id"] for token in last_tokens) / 24
    assert result.cut == cut > 0

    page, report, card = ((settings.output / name).read_text() for name in HANDED_ON)
    assert "<b>6</b> of 30 records were skipped" in page
    assert f"<td>{refused.cause}<td>2" in page
    assert f"<b>{cut:.1%}</b>" in page
    assert sum(each["count"] for each in json.loads(report)["skipped"]) == 6
    assert "| Skipped | 6 of 30 records: " in card
    assert f"2 x `{refused.cause}`" in card
    assert f"| Cut short | {cut:.1%} of the samples |" in card


async def test_users_text_is_quoted_only_while_report_examples_is_set(copy):
    assert quoted(copy.output) == set()

    copy.report.examples = True
    await tiny.run(copy)
    assert quoted(copy.output) == {SYSTEM_PROMPT, QUESTION, SECRET}
    assert SECRET not in (copy.output / "drafter/README.md").read_text()

    copy.report.examples = False
    await tiny.run(copy)
    assert quoted(copy.output) == set()


async def test_a_live_runs_counts_add_up_over_its_starts(make_settings):
    async def traffic(whole, too_long, unusable):
        for number in range(whole + too_long):
            reply = "w5 " * (20 if number < whole else 200)
            yield Sample.from_messages([*chat(number), {"role": "assistant", "content": reply}])
        for _ in range(unusable):
            yield Sample.from_messages(chat(0))

    settings = make_settings(train={"steps": None}, live={"held_out": 0, "max_reuse": 1})
    settings.eval.path = [str(tiny.save_prompts(settings.output.with_name("eval.jsonl"), 2))]
    await tiny.run(settings, samples=traffic(whole=8, too_long=1, unusable=2))
    events = await tiny.run(settings, samples=traffic(whole=9, too_long=2, unusable=1))

    result = tiny.of(Evaluated, events)[-1]
    assert (result.records, result.cut) == (23, 3 / 20)
    assert [each.count for each in result.skipped] == [3]
    assert "<b>3</b> of 23 records" in (settings.output / "report.html").read_text()
    assert "3 of 23 records" in (settings.output / "drafter/README.md").read_text()
    assert quoted(settings.output) == set()


def test_replies_that_a_server_failed_to_write_count_as_skipped(copy):
    before = read_left_out(RunDir(copy.output))
    with (copy.output / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"event": "generated", "failed": 4}) + "\n")
    failed = Skipped(cause=NO_REPLY_FROM_SERVER, reason=NO_REPLY_FROM_SERVER, count=4, places=())
    assert read_left_out(RunDir(copy.output)) == LeftOut(30, (*before.skipped, failed), before.cut)


async def test_a_card_exported_on_another_machine_holds_no_local_path(
    copy, target_folder, tmp_path_factory
):
    here = str(tmp_path_factory.getbasetemp())
    assert here not in (copy.output / "drafter/README.md").read_text()

    saved = copy.output / "settings.toml"
    saved.write_text(saved.read_text().replace(here, "/home/someone"))
    shutil.rmtree(copy.output / "drafter")
    await asyncdflash.export(Settings.of_run(copy.output))
    card = ModelCard.load(copy.output / "drafter/README.md")
    assert card.data.base_model is None
    assert f"drafter for `{target_folder.name}`" in card.text
    assert "6 of 30 records" in card.text
    assert "someone" not in card.content
    assert here not in card.content


def test_base_model_is_set_only_for_a_target_from_the_hub(copy, monkeypatch):
    monkeypatch.setattr("asyncdflash.report.model_card.model_card_commands", lambda *arguments: {})
    copy.target.model = "models/tuned"
    of_folder = latest_checkpoint(copy.output, pytest.fail)
    assert ModelCard(model_card(copy, of_folder)).data.base_model is None

    from_hub = replace(of_folder, target=identity(copy.target))
    assert ModelCard(model_card(copy, from_hub)).data.base_model == "models/tuned"


def test_a_deleted_origin_does_not_pass_for_a_hub_id(copy):
    copy.continue_from = Path("someone/first")
    card = card_of(copy, EVALUATED)
    assert "`first`" in card and "someone" not in card


def test_the_card_names_hub_datasets_and_no_folder_of_any_setting(copy):
    copy.data.path = ["hub:openai/gsm8k:main:train", "hub:/home/someone/set:default:train"]
    copy.target.adapter = "/home/someone/adapter"
    copy.drafter.model = "/home/someone/drafter"
    sources = dict.fromkeys([*copy.data.path, "/home/someone/a.csv"], EVALUATED.acceptance)
    card = ModelCard(card_of(copy, replace(EVALUATED, acceptance_by_source=sources)))
    assert card.data.datasets == ["openai/gsm8k"]
    assert all(f"`{name}`" in card.text for name in ("adapter", "drafter", "a.csv"))
    assert "someone" not in card.content


def test_the_card_leads_with_the_plan(resumed):
    settings, result = resumed
    planned = {"by_concurrency": PLAN, "acceptance_by_draft_tokens": (1.5, 1.7, 1.75)}
    card = card_of(settings, replace(result, **planned, by_concurrency_basis="On an H100."))
    in_order = ["From 128 clients on", "| 16 | 2 | 1.70 | 1.40x |", "On an H100.", "## Acceptance"]
    assert sorted(in_order, key=card.index) == in_order
    assert "Serve it with vLLM" in card

    card = card_of(settings, replace(result, by_concurrency=NOTHING_PAYS))
    assert "No speed-up is expected" in card
    assert "Try it with vLLM" in card
