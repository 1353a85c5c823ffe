"""Images in prepared data, and in the files that a run hands on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from asyncdflash import Sample
from asyncdflash.data.formats.causes import ImageCause
from asyncdflash.data.formats.image_marks import mark_of
from asyncdflash.data.images.folder import ImageFault, ImageFolder
from asyncdflash.data.split.prompts import held_out_text
from asyncdflash.data.split.questions import questions_of
from asyncdflash.data.store import intake
from asyncdflash.data.store.evaluation import eval_prompts
from asyncdflash.data.store.journal import Journal, provenance
from asyncdflash.target.image_ids import image_spans
from asyncdflash.target.image_keys import image_key
from tests.data import kit
from tests.data.image_kit import configure, image_target, load, vocabulary_for
from tests.images import asking, picture, png
from tests.refusals import refused

Q = "What is on this page of the annual report, in as few words as will do?"
ANSWER = {"role": "assistant", "content": "Noise."}
KEEP = {"replies": "keep"}
KEYS = {image_key(png(seed)) for seed in range(20)}


@pytest.fixture(autouse=True)
def pages(tmp_path, monkeypatch):
    """Twenty records that differ only in their image."""
    monkeypatch.chdir(tmp_path)
    Path("set").mkdir()
    for seed in range(20):
        Path(f"set/{seed}.png").write_bytes(png(seed))
    records = [{"messages": [asking(Q, f"{seed}.png"), ANSWER]} for seed in range(20)]
    return kit.write(Path("set/a.jsonl"), records)


def keys_in(sequences):
    return [span.key for sequence in sequences for span in image_spans(sequence.ids)]


def trained(corpus):
    samples = corpus.kept_samples()
    return [samples[number] for number in range(len(samples))]


def test_records_that_differ_in_their_image_are_apart_and_each_image_is_stored_once(pages):
    again = {"messages": [asking(Q, png(0)), ANSWER, asking("And this?", png(1)), ANSWER]}
    kit.write(Path("set/b.jsonl"), [again])
    corpus = load(configure(Path("run"), "set", data=KEEP))
    census = corpus.census
    assert (census.image_records, census.images, census.largest_image_tokens) == (21, 20, 15)
    assert not census.passed_over
    assert {file.name for file in Path("run/data/images").iterdir()} == KEYS
    assert b"iVBOR" not in Path("run/data/ready/records.jsonl").read_bytes()

    assert census.held_out and census.held_out + census.samples == 20
    held = {image_spans(prompt.ids)[0].key for prompt in corpus.held_out()}
    assert sorted([*held, *(image_spans(s.ids)[0].key for s in trained(corpus))]) == sorted(KEYS)

    shutil.rmtree("set")
    assert corpus.chat.images.is_used and corpus.chat.images.largest_tokens == 15
    assert corpus.chat.images.picture(image_key(png(3))).tobytes() == picture(3).tobytes()


def test_a_question_after_another_image_is_another_question():
    def keys(seed):
        sample = Sample.from_messages([asking("", png(seed)), asking(Q), ANSWER, asking("Why?")])
        return {key for question in questions_of(sample, None) for key in question[:3]}

    assert keys(0) == keys(0) and keys(0).isdisjoint(keys(1))


def test_check_counts_the_tokens_without_a_copy(pages):
    corpus = load(configure(Path("run"), pages, data=KEEP), images=ImageFolder(None))
    assert not Path("run/data/images").exists()
    assert "<|vision_start|>[image " in corpus.example()[0][0]
    corpus.dump(Path("dump.jsonl"))
    first = json.loads(Path("dump.jsonl").read_text().splitlines()[0])
    assert first["input_ids"].count(corpus.chat.images.token_id) == 15


def test_the_files_of_a_run_can_be_its_successors_data(pages):
    settings = configure(Path("run"), pages)
    corpus = load(settings)
    journal = Journal(Path("run/replies.jsonl"), provenance(settings, corpus.chat, replies=True))
    for number, line_id in enumerate(corpus.pending_ids.tolist()):
        dialogue = corpus.dialogue(number)
        dialogue.answer([50, 51, 0])
        journal.append([(line_id, dialogue.record())])
    written = corpus.samples(journal.path)
    written = [written[number] for number in range(len(written))]
    assert len(set(keys_in(written))) == len(written) == 18
    Path("run/held-out.jsonl").write_text(held_out_text(corpus.held_out()))
    corpus.dump(Path("run/dump.jsonl"))
    shutil.rmtree("set")

    held_out = {"path": ["run/held-out.jsonl"]}
    successor = load(configure(Path("next"), journal.path, eval=held_out))
    assert [p.ids for p in successor.held_out()] == [p.ids for p in corpus.held_out()]
    assert sorted(s.ids.tolist() for s in trained(successor)) == sorted(
        s.ids.tolist() for s in written
    )
    assert {file.name for file in Path("next/data/images").iterdir()} == KEYS

    from_tokens = load(configure(Path("tokens"), "run/dump.jsonl"))
    assert sorted(keys_in([*trained(from_tokens), *from_tokens.held_out()])) == sorted(KEYS)


def test_a_changed_image_is_changed_data(pages):
    settings = configure(Path("run"), pages, data=KEEP)
    load(settings)
    Path("set/3.png").touch()
    assert not load(settings, frozen=True).data_changed
    Path("set/3.png").write_bytes(png(33))
    assert load(settings, frozen=True).data_changed

    now = KEYS - {image_key(png(3))} | {image_key(png(33))}
    Path("run/settings.toml").write_text(settings.to_toml())
    continued = load(configure(Path("next"), pages, data=KEEP, continue_from="run"))
    assert sorted(keys_in([*trained(continued), *continued.held_out()])) == sorted(now)
    again = load(settings)
    assert sorted(keys_in([*trained(again), *again.held_out()])) == sorted(now)

    shutil.rmtree("set")
    Path("next/settings.toml").write_text(settings.to_toml())
    assert load(configure(Path("last"), data=KEEP, continue_from="next")).census.images == 20


def test_a_run_and_its_successors_use_their_copies_of_images_that_are_gone(pages, monkeypatch):
    signed = {"https://a.invalid/1?secret": png(20)}
    monkeypatch.setattr("asyncdflash.data.formats.image_files.fetch", lambda url, _: signed[url])
    kit.write(Path("set/b.jsonl"), [{"messages": [asking(Q, *signed), ANSWER]}])
    settings = configure(Path("run"), "set", data=KEEP)
    load(settings)
    assert b"secret" not in Path("run/data/ready/images.json").read_bytes()
    signed.clear()
    Path("set/3.png").unlink()
    Path("set/4.png").touch()
    assert not load(settings, frozen=True).data_changed

    for earlier, name in (("run", "next"), ("next", "last")):
        Path(earlier, "settings.toml").write_text(settings.to_toml())
        for log in Path("set").glob("*.jsonl"):
            log.write_text(log.read_text() + json.dumps({"text": f"{name} {log} {Q}"}) + "\n")
        corpus = load(configure(Path(name), "set", data=KEEP, continue_from=earlier))
        assert not corpus.census.skipped
        found = keys_in([*trained(corpus), *corpus.held_out()])
        assert sorted(found) == sorted([*KEYS, image_key(png(20))])

    Path("last/settings.toml").write_text(settings.to_toml())
    Path("last/data/images", image_key(png(3))).unlink()
    with refused("continue_from"):
        load(configure(Path("other"), data=KEEP, continue_from="last"))


@pytest.mark.parametrize("section", ["data", "eval"])
def test_evaluation_copies_no_file_of_an_image(pages, section, monkeypatch):
    for seed in range(20):  # No other test has these in memory.
        Path(f"set/{seed}.png").write_bytes(png(seed) + section.encode())
    written = []
    write_bytes = Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", lambda *call: written.append(write_bytes(*call)))
    settings = configure(Path("run"), pages, eval={"path": [str(pages)] * (section == "eval")})
    _, tokenizer = image_target()
    vocabulary = vocabulary_for(settings, tokenizer)
    keys = keys_in(eval_prompts(settings, tokenizer, vocabulary))
    shutil.rmtree("set")
    assert len(png(0)) + len(section) not in written
    assert keys and all(image_key(vocabulary.images.file(key).content) == key for key in keys)


def test_records_with_large_images_are_checked_one_at_a_time(pages, monkeypatch):
    sizes = []
    check_batch = intake.Intake._check_batch

    def spy(self, batch):
        sizes.append(len(batch))
        return check_batch(self, batch)

    monkeypatch.setattr(intake.Intake, "_check_batch", spy)
    monkeypatch.setattr(intake, "_BATCH_IMAGE_BYTES", 1000)
    load(configure(Path("run"), pages))
    assert sizes == [1] * 20


def test_an_image_that_was_missing_is_read_once_it_is_there(pages):
    Path("set/3.png").rename("3.png")
    settings = configure(Path("run"), pages)
    (skipped,) = load(settings).census.skipped
    assert (skipped.reason, skipped.places) == (ImageCause.MISSING, ("set/a.jsonl:4",))
    assert not load(configure(Path("other"), pages, data={"image_folder": "."})).census.skipped
    Path("3.png").rename("set/3.png")
    assert not load(settings).census.skipped


def test_a_stored_image_that_is_lost_is_copied_again_and_a_changed_one_is_never_used(pages):
    settings = configure(Path("run"), pages)
    load(settings)
    key = image_key(png(3))
    stored = Path("run/data/images", key)
    stored.write_bytes(b"")
    corpus = load(settings, frozen=True)
    assert stored.read_bytes() == png(3)
    stored.write_bytes(png(4))
    with refused(cause=ImageFault.STORED_IMAGE_DAMAGED):
        corpus.chat.images.inputs(key)


def test_a_text_or_an_id_cannot_name_another_records_image(pages):
    prompt = np.array(load(configure(Path("run"), pages)).held_out()[0].ids)
    unknown = [*(prompt + (prompt >= 1 << 30)).tolist(), 50, 0]
    records = [
        {"prompt": mark_of(image_key(png(0))) + Q},
        {"input_ids": unknown, "loss_mask": [0] * len(prompt) + [1, 1]},
    ]
    paths = [pages, kit.write(Path("b.jsonl"), records)]
    (skipped,) = load(configure(Path("run"), *paths, data={"max_skipped": 0.5})).census.skipped
    assert (skipped.reason, skipped.count) == (ImageCause.MISSING, 2)
