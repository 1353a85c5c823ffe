"""No question is on both sides of the split, and the split takes no more than its share."""

import random

import pytest

from asyncdflash.data.formats.sample import Sample
from asyncdflash.data.split.prompts import held_out_text
from asyncdflash.data.split.questions import questions_of
from asyncdflash.data.store.earlier_runs import run_history
from tests.data import kit
from tests.data.traffic import KINDS, log_of, logged, marks, sides, stamped, system, timestamped

KEEP = {"replies": "keep"}


def prepared(folder, records, **settings):
    folder.mkdir(exist_ok=True)
    data = kit.write(folder / "data.jsonl", records)
    return kit.load(kit.configure(folder, data, data=KEEP, **settings))


@pytest.fixture(scope="module", params=KINDS)
def traffic(request, tmp_path_factory):
    """The records of one kind of traffic, and their corpus."""
    records = KINDS[request.param]()
    return records, prepared(tmp_path_factory.mktemp("traffic"), records)


def test_a_tenth_is_held_out_whole_and_all_else_is_trained(traffic, tmp_path):
    records, corpus = traffic
    held, trained = sides(corpus)
    assert len(held) == corpus.census.held_out == 4
    assert trained == set(range(40)) - held
    assert corpus.history.count_trained(corpus.held_out()) == 0

    records = random.Random(0).sample(records, len(records))
    assert sides(prepared(tmp_path / "shuffled", records)) == (held, trained)

    (saved := tmp_path / "held-out.jsonl").write_text(held_out_text(corpus.held_out()))
    again = prepared(tmp_path / "again", records, eval={"path": [saved]})
    assert sides(again) == (held, trained)
    assert again.history.count_trained(again.held_out()) == 0


def test_a_prompt_that_was_trained_on_is_counted(traffic, tmp_path):
    records, corpus = traffic
    prompts = corpus.held_out()
    other = kit.write(tmp_path / "other.jsonl", ["Something else?"])
    prepared(tmp_path / "b", records, eval={"path": [other]})
    assert run_history(tmp_path / "b/run").count_trained(prompts) == len(prompts) >= 4


@pytest.mark.parametrize(
    "template", ["llama3", "qwen3", "gptoss", "gemma3", "mistral", "mistral_v2"]
)
def test_a_question_is_found_in_the_tokens_of_a_real_template(template):
    chat = kit.chat(kit.stock(template))

    def key(number):
        reply = {"role": "assistant", "content": "Done."}
        (tokens,) = chat.tokens(Sample.from_messages([*timestamped(number), reply]))
        (question,) = questions_of(Sample.from_tokens(tokens.ids, tokens.mask), chat)
        return question.text_key

    assert key(3) == key(43) != key(4)


def test_of_a_few_frequent_questions_one_is_held_out(tmp_path):
    records = [logged([*timestamped(n)[:1], *kit.talk(f"Q{n % 5}?")]) for n in range(60)]
    held, trained = sides(prepared(tmp_path, records))
    assert (len(held), trained) == (1, set(range(5)) - held)


@pytest.mark.parametrize(
    "form", ["Where is order {id}?", "What day was {time:%F}?", "What is {n}000 + 1234?", "{id}"]
)
def test_questions_about_different_ids_dates_or_numbers_are_different(form, tmp_path):
    census = prepared(tmp_path, [*map(logged, stamped(form, 40))]).census
    assert (census.held_out, census.samples) == (4, 36)


def test_eval_path_keeps_its_questions_from_training_at_any_time(tmp_path):
    held = kit.write(tmp_path / "eval.jsonl", ["[2027-05-01T09:00:00Z] Q3?"])
    corpus = prepared(tmp_path, KINDS["times in the user's turn"](), eval={"path": [held]})
    assert sides(corpus) == ({3}, set(range(40)) - {3})


def test_eval_path_keeps_its_questions_from_training_under_any_system_prompt(tmp_path):
    held = kit.write(tmp_path / "eval.jsonl", [f"q{n}?" for n in range(10)])
    corpus = prepared(tmp_path, KINDS["timestamps"](), eval={"path": [held], "limit": 2})
    assert sides(corpus) == ({0, 1}, set(range(10, 40)))


def test_a_stock_turn_in_eval_path_holds_out_only_its_own_conversation(tmp_path):
    held = kit.write(tmp_path / "eval.jsonl", [[*log_of("Q3?", "continue")][-1]])
    corpus = prepared(tmp_path, KINDS["stock follow-ups"](), eval={"path": [held]})
    assert sides(corpus) == ({3}, set(range(40)) - {3})
    assert corpus.history.count_trained(corpus.held_out()) == 0


def test_eval_path_is_measured_past_its_shared_opening(tmp_path):
    records = KINDS["trained examples"]()
    held = kit.write(tmp_path / "eval.jsonl", records[:4])
    assert sides(prepared(tmp_path, records, eval={"path": [held]})) == (
        {0, 1, 2, 3},
        set(range(4, 40)),
    )


def test_a_greeting_in_eval_path_is_not_trained_and_its_cost_is_told(tmp_path):
    held = kit.write(tmp_path / "eval.jsonl", ["Hi"])
    records = [*KINDS["a greeting"]()[:20], *log_of("Hi", "Q30?")]
    corpus = prepared(tmp_path, records, eval={"path": [held]})
    assert marks(x.ids for x in corpus.samples(None)) == {30}
    assert corpus.notices[0].startswith("20 conversations are not trained on")


def test_a_logged_greeting_is_trained_and_joins_no_conversations(tmp_path):
    records = [x for n in range(40) for x in log_of("Hi", f"Q{n}?", "Thanks", before=system("Be."))]
    corpus = prepared(tmp_path, records, eval={"limit": 4})
    held, trained = sides(corpus)
    assert (len(held), trained) == (4, set(range(40)) - held)
    assert sum(len(sample.replies) for sample in corpus.samples(None)) == 120 - 4 * 2


def test_replies_that_were_logged_cut_short_are_counted(tmp_path):
    records = [logged(kit.talk(f"Q{n}?")) for n in range(20)]
    for record in records[:5]:
        record["response"]["choices"][0]["finish_reason"] = "length"
    other = kit.write(tmp_path / "other.jsonl", ["Something else?"])
    assert prepared(tmp_path, records, eval={"path": [other]}).samples(None).cut_share(999) == 0.25
